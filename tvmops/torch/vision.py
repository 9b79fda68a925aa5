"""In place of ``torchvision.ops``."""

from __future__ import annotations

from torch import Tensor

import tvmops
from tvmops.torch import _errors
from tvmops.torch._arguments import check_binary, number
from tvmops.torch._errors import with_original_errors
from tvmops.torch._strides import dense_loss
from tvmops.torch._types import as_type, loss_type, promoted, widened

__all__ = ["sigmoid_focal_loss"]


@with_original_errors(_errors.of_vision)
def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """The focal loss for `targets` of the shape of `inputs`. ``alpha=-1`` weighs both classes by 1."""
    if not (dtype := targets.dtype).is_floating_point:
        check_binary("sigmoid_focal_loss", "targets", targets)
    dtype, alpha = loss_type(inputs, promoted(inputs.dtype, dtype)), number(alpha)
    loss = dense_loss(
        tvmops.sigmoid_focal_loss,
        widened(inputs, dtype, reduction),
        targets,
        gamma=number(gamma),
        alpha=None if not isinstance(alpha, Tensor) and alpha == -1 else alpha,
        ignore_index=None,
        label_kind="dense",
        reduction=reduction,
    )
    return as_type(loss, dtype)
