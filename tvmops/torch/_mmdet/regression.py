"""mmdetection's losses of boxes and other real numbers."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.arrays import validate
from tvmops.errors import also
from tvmops.ops.mmdet_box_loss import mmdet_box_loss
from tvmops.ops.squared_error import squared_error
from tvmops.torch import _errors
from tvmops.torch._arguments import number
from tvmops.torch._errors import with_original_errors
from tvmops.torch._mmdet.reducing import (
    Loss,
    check_shape,
    reduced,
    refuse_keywords,
)
from tvmops.torch._strides import dense_loss
from tvmops.torch._types import loss_type, promoted

#: For each ``mode`` of ``IoULoss``: the ``power`` of the operator.
_POWERS = {"log": 0, "linear": 1, "square": 2}


def _dense_smooth_l1_loss(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    return dense_loss(tvmops.smooth_l1_loss, x, y, follows_labels=False, **options)


def _distance(
    loss: Loss, pred: Tensor, target: Tensor, weight: Tensor | None, avg_factor: Any, override: Any, beta: float
) -> Tensor:
    if not (pred.numel() or target.numel()):
        # Without any boxes, the original does not look at the shapes.
        target, weight = target.reshape(pred.shape), None if weight is None else weight.new_zeros(())
    check_shape(loss, "target", target, pred.shape)
    reducing = (promoted(pred.dtype, target.dtype), weight, avg_factor, override, pred.numel())
    return reduced(loss, _dense_smooth_l1_loss, (pred, target), *reducing, beta=beta)


class L1Loss(Loss):
    """The L1 loss. The mean is over elements."""

    def __init__(self, reduction: str = "mean", loss_weight: float = 1.0) -> None:
        super().__init__()
        self.reduction, self.loss_weight = reduction, loss_weight

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """`weight` broadcasts to `pred`."""
        return _distance(self, pred, target, weight, avg_factor, reduction_override, beta=0.0)


class SmoothL1Loss(Loss):
    """The smooth L1 loss. The mean is over elements."""

    def __init__(self, beta: float = 1.0, reduction: str = "mean", loss_weight: float = 1.0) -> None:
        super().__init__()
        self.beta, self.reduction, self.loss_weight = beta, reduction, loss_weight

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """`weight` broadcasts to `pred`."""
        refuse_keywords(self, kwargs)
        return _distance(self, pred, target, weight, avg_factor, reduction_override, beta=number(self.beta))


def _dense_squared_error(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    return dense_loss(squared_error, x, y, follows_labels=False, **options)


class MSELoss(Loss):
    """The squared error. The mean is over elements."""

    def __init__(self, reduction: str = "mean", loss_weight: float = 1.0) -> None:
        super().__init__()
        self.reduction, self.loss_weight = reduction, loss_weight

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """`weight` broadcasts to `pred`."""
        check_shape(self, "target", target, pred.shape)
        dtype = loss_type(pred, promoted(pred.dtype, target.dtype))
        reducing = (dtype, weight, avg_factor, reduction_override, pred.numel())
        return reduced(self, _dense_squared_error, (pred, target), *reducing)


def _overlap(
    loss: Loss, pred: Tensor, target: Tensor, weight: Tensor | None, avg_factor: Any, override: Any, **options: Any
) -> Tensor:
    if weight is not None and weight.dim() > 1:
        check_shape(loss, "weight", weight, pred.shape)
        weight = weight.mean(-1) if weight.is_floating_point() else weight.float().mean(-1)
    if pred.shape == (0,) or (target.shape == (0,) and not pred.numel()):
        pred, target = pred.reshape(0, 4), target.reshape(0, 4)
    check_shape(loss, "target", target, pred.shape)
    keeps_half = pred.dtype == torch.float16 and options["kind"] in ("iou", "giou")
    dtype = pred.dtype if keeps_half else promoted(pred.dtype, target.dtype)
    dtype = promoted(dtype, torch.float32) if options["kind"] == "ciou" else dtype
    reducing = (dtype, weight, avg_factor, override, pred.numel() // 4)
    return reduced(loss, mmdet_box_loss, (pred, target), *reducing, **options)


class IoULoss(Loss):
    """``-log IoU``, ``1 - IoU`` or ``1 - IoU²``, for the `mode` "log", "linear" or "square"."""

    def __init__(
        self,
        linear: bool = False,
        eps: float = 1e-6,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        mode: str = "log",
    ) -> None:
        super().__init__()
        if mode not in list(_POWERS):
            refusal = validate.bad_value("IoULoss", "mode", f"is {mode!r:.40}", "'log', 'linear' or 'square'")
            raise also(refusal, AssertionError)
        if linear:
            warnings.warn('IoULoss: linear=True is deprecated; use mode="linear"', stacklevel=2)
        self.mode, self.linear, self.eps = "linear" if linear else mode, linear, eps
        self.reduction, self.loss_weight = reduction, loss_weight

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """`weight` has a value for each box, or one for each coordinate, of which a box takes the mean."""
        refuse_keywords(self, kwargs)
        options = {"eps": number(self.eps), "power": _POWERS[validate.choice("IoULoss", "mode", self.mode, _POWERS)]}
        return _overlap(self, pred, target, weight, avg_factor, reduction_override, kind="iou", **options)


class _BoxLoss(Loss):
    def __init__(self, eps: float = 1e-6, reduction: str = "mean", loss_weight: float = 1.0) -> None:
        super().__init__()
        self.eps, self.reduction, self.loss_weight = eps, reduction, loss_weight


class GIoULoss(_BoxLoss):
    """1 minus the generalised IoU."""

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """`weight` is as for `IoULoss`."""
        refuse_keywords(self, kwargs)
        return _overlap(self, pred, target, weight, avg_factor, reduction_override, kind="giou", eps=number(self.eps))


class DIoULoss(_BoxLoss):
    """1 minus the distance IoU."""

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """`weight` is as for `IoULoss`."""
        refuse_keywords(self, kwargs)
        return _overlap(self, pred, target, weight, avg_factor, reduction_override, kind="diou", eps=number(self.eps))


class CIoULoss(_BoxLoss):
    """1 minus the complete IoU."""

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """`weight` is as for `IoULoss`."""
        refuse_keywords(self, kwargs)
        return _overlap(self, pred, target, weight, avg_factor, reduction_override, kind="ciou", eps=number(self.eps))
