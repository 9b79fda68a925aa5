"""Fast, exact training operators, compiled by TVM."""

from tvmops import lang
from tvmops.errors import Error
from tvmops.ops import linear as _linear  # noqa: F401
from tvmops.ops.clip_by_global_norm_ import clip_by_global_norm_
from tvmops.ops.decorators import elementwise, rowwise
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
from tvmops.ops.sigmoid_cross_entropy_with_logits import (
    sigmoid_cross_entropy_with_logits,
    sigmoid_cross_entropy_with_logits_and_grad,
    sigmoid_cross_entropy_with_logits_grad,
)
from tvmops.ops.sigmoid_focal_loss import sigmoid_focal_loss, sigmoid_focal_loss_and_grad, sigmoid_focal_loss_grad
from tvmops.ops.softmax_cross_entropy import (
    softmax_cross_entropy,
    softmax_cross_entropy_and_grad,
    softmax_cross_entropy_grad,
)
from tvmops.ops.softmax_focal_loss import softmax_focal_loss, softmax_focal_loss_and_grad, softmax_focal_loss_grad
from tvmops.runtime.kernels import load_bundle
from tvmops.tuning.api import tune
from tvmops.version import VERSION as _VERSION

__version__ = _VERSION

__all__ = [
    "Error",
    "clip_by_global_norm_",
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
    "rowwise",
    "sigmoid_cross_entropy_with_logits",
    "sigmoid_cross_entropy_with_logits_and_grad",
    "sigmoid_cross_entropy_with_logits_grad",
    "sigmoid_focal_loss",
    "sigmoid_focal_loss_and_grad",
    "sigmoid_focal_loss_grad",
    "softmax_cross_entropy",
    "softmax_cross_entropy_and_grad",
    "softmax_cross_entropy_grad",
    "softmax_focal_loss",
    "softmax_focal_loss_and_grad",
    "softmax_focal_loss_grad",
    "tune",
]


def __getattr__(name: str) -> object:
    """``tvmops.torch`` needs PyTorch, so it is imported when it is first asked for."""
    if name != "torch":
        raise AttributeError(f"module 'tvmops' has no attribute {name!r}")
    import importlib

    return importlib.import_module("tvmops.torch")
