"""Fast, exact training operators, compiled by TVM."""

from tvmops.errors import Error
from tvmops.ops.label_smooth import label_smooth, label_smooth_grad
from tvmops.ops.mul import mul, mul_grad
from tvmops.ops.p_norm import p_norm, p_norm_grad
from tvmops.ops.sigmoid_cross_entropy_with_logits import (
    sigmoid_cross_entropy_with_logits,
    sigmoid_cross_entropy_with_logits_and_grad,
    sigmoid_cross_entropy_with_logits_grad,
)
from tvmops.ops.sigmoid_focal_loss import sigmoid_focal_loss, sigmoid_focal_loss_and_grad, sigmoid_focal_loss_grad
from tvmops.runtime.kernels import load_bundle
from tvmops.tuning import tune

__version__ = "0.1.0"

__all__ = [
    "Error",
    "label_smooth",
    "label_smooth_grad",
    "load_bundle",
    "mul",
    "mul_grad",
    "p_norm",
    "p_norm_grad",
    "sigmoid_cross_entropy_with_logits",
    "sigmoid_cross_entropy_with_logits_and_grad",
    "sigmoid_cross_entropy_with_logits_grad",
    "sigmoid_focal_loss",
    "sigmoid_focal_loss_and_grad",
    "sigmoid_focal_loss_grad",
    "tune",
]
