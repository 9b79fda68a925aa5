"""In place of ``torchvision.ops``."""

from __future__ import annotations

from torch import Tensor

import tvmops
from tvmops.torch._tensors import as_type, is_channels_last, loss_type, promoted, widened, with_channels_last

__all__ = ["sigmoid_focal_loss"]


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """The focal loss for `targets` of the shape of `inputs`. ``alpha=-1`` weighs both classes by 1."""
    if is_channels_last(inputs) and inputs.shape == targets.shape:
        return with_channels_last(lambda x, z: sigmoid_focal_loss(x, z, alpha, gamma, reduction), inputs, targets)
    dtype = loss_type(inputs, promoted(inputs.dtype, targets.dtype))
    loss = tvmops.sigmoid_focal_loss(
        widened(inputs, dtype, reduction),
        targets,
        gamma=gamma,
        alpha=None if alpha == -1 else alpha,
        ignore_index=None,
        label_kind="dense",
        reduction=reduction,
    )
    return as_type(loss, dtype)
