"""In place of ``mmcv.ops``. A mean divides by all rows."""

from __future__ import annotations

import torch
from torch import Tensor

import tvmops
from tvmops.arrays import validate
from tvmops.torch import _errors
from tvmops.torch._arguments import as_float
from tvmops.torch._errors import with_original_errors
from tvmops.torch._types import as_type, loss_type

__all__ = ["SigmoidFocalLoss", "SoftmaxFocalLoss", "sigmoid_focal_loss", "softmax_focal_loss"]


def _check_shapes(function: str, logits: Tensor, weight: Tensor | None) -> None:
    """The operators would take the last of any number of axes for the classes, and a weight for background."""
    if logits.dim() != 2:
        raise validate.bad_value(function, "input", f"has shape {tuple(logits.shape)}", "(rows, classes)")
    if weight is not None and weight.shape != logits.shape[1:]:
        expected = f"({logits.shape[1]},), one for each class"
        raise validate.bad_value(function, "weight", f"has shape {tuple(weight.shape)}", expected)


def _typed(loss: Tensor, logits: Tensor, reduction: str) -> Tensor:
    dtype = logits.dtype
    return as_type(loss, dtype if reduction == "none" else loss_type(logits, dtype))


@with_original_errors(_errors.of_mmcv)
def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The focal loss for a class in each row. The number of classes is background, and so is a negative label."""
    _check_shapes("sigmoid_focal_loss", input, weight)
    loss = tvmops.sigmoid_focal_loss(
        input,
        target,
        gamma=as_float("sigmoid_focal_loss", "gamma", gamma),
        alpha=None if alpha is None else as_float("sigmoid_focal_loss", "alpha", alpha),
        weight=weight,
        ignore_index=None,
        negative_labels="background",
        label_kind="class",
        reduction=reduction,
    )
    return _typed(loss, input, reduction)


@with_original_errors(_errors.of_mmcv)
def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The focal loss of each row's softmax. A negative label has no loss, but counts in the mean."""
    _check_shapes("softmax_focal_loss", input, weight)
    loss = tvmops.softmax_focal_loss(
        input,
        target,
        gamma=as_float("softmax_focal_loss", "gamma", gamma),
        alpha=None if alpha is None else as_float("softmax_focal_loss", "alpha", alpha),
        weight=weight,
        negative_labels="ignore",
        reduction=reduction,
        normalizer=target.numel() if reduction == "mean" else None,
    )
    return _typed(loss, input, reduction)


class _FocalLoss(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, gamma: float, alpha: float, weight: Tensor | None = None, reduction: str = "mean") -> None:
        super().__init__()
        self.gamma, self.alpha, self.reduction = gamma, alpha, reduction
        self.register_buffer("weight", weight)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, alpha={self.alpha}, reduction={self.reduction}"


class SigmoidFocalLoss(_FocalLoss):
    """`sigmoid_focal_loss` as a Module."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return sigmoid_focal_loss(input, target, self.gamma, self.alpha, self.weight, self.reduction)


class SoftmaxFocalLoss(_FocalLoss):
    """`softmax_focal_loss` as a Module."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return softmax_focal_loss(input, target, self.gamma, self.alpha, self.weight, self.reduction)
