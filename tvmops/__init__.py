"""Fast, exact training operators, compiled by TVM."""

from tvmops import lang
from tvmops.errors import Error
from tvmops.ops import linear as _linear  # noqa: F401
from tvmops.ops import mmdet_box_loss as _mmdet_box_loss  # noqa: F401
from tvmops.ops import mmdet_dice_loss as _mmdet_dice_loss  # noqa: F401
from tvmops.ops import probability_focal_loss as _probability_focal_loss  # noqa: F401
from tvmops.ops import squared_error as _squared_error  # noqa: F401
from tvmops.ops.box_iou_loss import box_iou_loss
from tvmops.ops.clip_by_global_norm_ import clip_by_global_norm_
from tvmops.ops.decorators import elementwise, rowwise
from tvmops.ops.dice_loss import dice_loss
from tvmops.ops.distribution_focal_loss import distribution_focal_loss
from tvmops.ops.global_norm import global_norm
from tvmops.ops.label_smooth import label_smooth, label_smooth_grad
from tvmops.ops.linear_cross_entropy import (
    linear_cross_entropy,
    linear_cross_entropy_and_grad,
    linear_cross_entropy_grad,
)
from tvmops.ops.linear_divergence import linear_divergence, linear_divergence_and_grad, linear_divergence_grad
from tvmops.ops.linear_token_stats import linear_token_stats, linear_token_stats_grad
from tvmops.ops.mul import mul, mul_grad
from tvmops.ops.normalize import normalize, normalize_grad
from tvmops.ops.p_norm import p_norm, p_norm_grad
from tvmops.ops.quality_focal_loss import quality_focal_loss
from tvmops.ops.sigmoid_cross_entropy_with_logits import (
    sigmoid_cross_entropy_with_logits,
    sigmoid_cross_entropy_with_logits_and_grad,
    sigmoid_cross_entropy_with_logits_grad,
)
from tvmops.ops.sigmoid_focal_loss import sigmoid_focal_loss, sigmoid_focal_loss_and_grad, sigmoid_focal_loss_grad
from tvmops.ops.smooth_l1_loss import smooth_l1_loss
from tvmops.ops.softmax_cross_entropy import (
    softmax_cross_entropy,
    softmax_cross_entropy_and_grad,
    softmax_cross_entropy_grad,
)
from tvmops.ops.softmax_focal_loss import softmax_focal_loss, softmax_focal_loss_and_grad, softmax_focal_loss_grad
from tvmops.ops.varifocal_loss import varifocal_loss
from tvmops.runtime.kernels import load_bundle
from tvmops.tuning.api import tune
from tvmops.version import VERSION as _VERSION

__version__ = _VERSION

box_iou_loss_grad, box_iou_loss_and_grad = box_iou_loss.grad, box_iou_loss.and_grad
dice_loss_grad, dice_loss_and_grad = dice_loss.grad, dice_loss.and_grad
distribution_focal_loss_grad, distribution_focal_loss_and_grad = (
    distribution_focal_loss.grad,
    distribution_focal_loss.and_grad,
)
quality_focal_loss_grad, quality_focal_loss_and_grad = quality_focal_loss.grad, quality_focal_loss.and_grad
smooth_l1_loss_grad, smooth_l1_loss_and_grad = smooth_l1_loss.grad, smooth_l1_loss.and_grad
varifocal_loss_grad, varifocal_loss_and_grad = varifocal_loss.grad, varifocal_loss.and_grad

__all__ = [
    "Error",
    "box_iou_loss",
    "box_iou_loss_and_grad",
    "box_iou_loss_grad",
    "clip_by_global_norm_",
    "dice_loss",
    "dice_loss_and_grad",
    "dice_loss_grad",
    "distribution_focal_loss",
    "distribution_focal_loss_and_grad",
    "distribution_focal_loss_grad",
    "elementwise",
    "global_norm",
    "label_smooth",
    "label_smooth_grad",
    "lang",
    "linear_cross_entropy",
    "linear_cross_entropy_and_grad",
    "linear_cross_entropy_grad",
    "linear_divergence",
    "linear_divergence_and_grad",
    "linear_divergence_grad",
    "linear_token_stats",
    "linear_token_stats_grad",
    "load_bundle",
    "mul",
    "mul_grad",
    "normalize",
    "normalize_grad",
    "p_norm",
    "p_norm_grad",
    "quality_focal_loss",
    "quality_focal_loss_and_grad",
    "quality_focal_loss_grad",
    "rowwise",
    "sigmoid_cross_entropy_with_logits",
    "sigmoid_cross_entropy_with_logits_and_grad",
    "sigmoid_cross_entropy_with_logits_grad",
    "sigmoid_focal_loss",
    "sigmoid_focal_loss_and_grad",
    "sigmoid_focal_loss_grad",
    "smooth_l1_loss",
    "smooth_l1_loss_and_grad",
    "smooth_l1_loss_grad",
    "softmax_cross_entropy",
    "softmax_cross_entropy_and_grad",
    "softmax_cross_entropy_grad",
    "softmax_focal_loss",
    "softmax_focal_loss_and_grad",
    "softmax_focal_loss_grad",
    "tune",
    "varifocal_loss",
    "varifocal_loss_and_grad",
    "varifocal_loss_grad",
]


def __getattr__(name: str) -> object:
    """``tvmops.torch`` needs PyTorch, so it is imported when it is first asked for."""
    if name != "torch":
        raise AttributeError(f"module 'tvmops' has no attribute {name!r}")
    import importlib

    return importlib.import_module("tvmops.torch")
