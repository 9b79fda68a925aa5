"""mmdetection's focal losses."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.arrays import validate
from tvmops.errors import also
from tvmops.ops.probability_focal_loss import probability_focal_loss
from tvmops.torch import _errors
from tvmops.torch._arguments import is_readable, number
from tvmops.torch._errors import with_original_errors
from tvmops.torch._mmdet.reducing import (
    Loss,
    check_matrix,
    check_shape,
    normalizer_of,
    reduced,
    reduction_of,
    require_sigmoid,
    typed,
)
from tvmops.torch._strides import dense_loss
from tvmops.torch._types import loss_type, promoted, widened


class FocalLoss(Loss):
    """The sigmoid focal loss, for labels of the logits' shape or a class in each row. The mean is over elements.

    With `activated`, it takes probabilities.
    """

    def __init__(
        self,
        use_sigmoid: bool = True,
        gamma: float = 2.0,
        alpha: float = 0.25,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        activated: bool = False,
    ) -> None:
        super().__init__()
        require_sigmoid(self, use_sigmoid)
        self.use_sigmoid, self.gamma, self.alpha, self.activated = use_sigmoid, gamma, alpha, activated
        self.reduction, self.loss_weight = reduction, loss_weight

    @with_original_errors(_errors.of_mmdet_focal)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """`weight` has a value for each row, or one for each element in any shape."""
        reduction, is_dense, dtype = reduction_of(self, reduction_override), pred.dim() == target.dim(), pred.dtype
        if not is_dense:
            check_matrix(self, "pred", pred)
        if weight is not None:
            dtype = promoted(dtype, weight.dtype)
            weight = _fitted(weight, pred, is_dense or self.activated)
        dtype = loss_type(pred, dtype)
        if self.activated:
            check_shape(self, "target", target, pred.shape if is_dense else pred.shape[:1])
            arrays, reducing = (
                (pred, target, None if is_dense else 1.0),
                (dtype, weight, avg_factor, reduction_override),
            )
            options = {"gamma": number(self.gamma), "alpha": number(self.alpha)}
            return reduced(self, probability_focal_loss, arrays, *reducing, pred.numel(), **options)
        loss = (_dense_focal_loss if is_dense else tvmops.sigmoid_focal_loss)(
            widened(pred, dtype, reduction),
            target,
            gamma=number(self.gamma),
            alpha=number(self.alpha),
            sample_weight=weight,
            ignore_index=None,
            negative_labels=None if is_dense else "background",
            label_kind="dense" if is_dense else "class",
            reduction=reduction,
            normalizer=normalizer_of(self, reduction, avg_factor, pred.numel()),
        )
        return typed(loss, dtype, reduction, avg_factor)


def _dense_focal_loss(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return dense_loss(tvmops.sigmoid_focal_loss, logits, labels, **options)


def _fitted(weight: Tensor, pred: Tensor, is_dense: bool) -> Tensor:
    """`weight` in the shape that the operator takes."""
    own, shape = weight.shape, pred.shape
    if len(shape) == 2 and own and own[0] == shape[0] == weight.numel():
        return weight if len(own) == (2 if is_dense else 1) else weight.reshape(shape[0], 1)
    if own == shape:
        return weight
    if weight.numel() == pred.numel() and (len(shape) <= 2 or len(own) == 1):
        return weight.reshape(shape)
    if own and len(own) == len(shape) and own[0] == shape[0]:
        return weight
    expected = f"a value for each row or each element of pred {tuple(shape)}"
    raise validate.bad_value("FocalLoss", "weight", f"has shape {tuple(own)}", expected)


def _over_classes(weight: Tensor | None, pred: Tensor) -> Tensor | None:
    """A weight of the sums over the second axis, as that of their terms."""
    if weight is None or not weight.dim():
        return weight
    rows = (pred.shape[0], *pred.shape[2:])
    if weight.shape != rows:
        aligned = zip(weight.shape[::-1], rows[::-1], strict=False)
        if weight.dim() > len(rows) or any(own not in (1, wanted) for own, wanted in aligned):
            expected = f"a value for each row, {rows}"
            raise validate.bad_value("QualityFocalLoss", "weight", f"has shape {tuple(weight.shape)}", expected)
        weight = weight.expand(rows)
    return weight.unsqueeze(1)


class QualityFocalLoss(Loss):
    """The quality focal loss, summed over the classes. With `activated`, it takes probabilities."""

    def __init__(
        self,
        use_sigmoid: bool = True,
        beta: float = 2.0,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        activated: bool = False,
    ) -> None:
        super().__init__()
        require_sigmoid(self, use_sigmoid)
        self.use_sigmoid, self.beta, self.activated = use_sigmoid, beta, activated
        self.reduction, self.loss_weight = reduction, loss_weight

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """`target` has the shape of `pred`, or is each row's class and quality. `weight` has a value for each row."""
        if isinstance(target, Tensor):
            check_shape(self, "target", target, pred.shape)
            labels: tuple[Tensor, ...] = (target,)
        else:
            labels = validate.several("QualityFocalLoss", "target", target, 2, "the classes and their qualities")
            for one in labels:
                check_shape(self, "target", one, pred.shape[:1])
        if labels[1:] or pred.dim() < 2:
            check_matrix(self, "pred", pred)
        reduction = reduction_of(self, reduction_override)
        dtype = loss_type(pred, pred.dtype if weight is None else promoted(pred.dtype, weight.dtype))
        operator, options = tvmops.quality_focal_loss, {"beta": number(self.beta)}
        if self.activated:
            operator, options = probability_focal_loss, {"gamma": number(self.beta), "is_quality": 1}
        loss = operator(
            widened(pred, promoted(dtype, torch.float32), reduction),
            *labels,
            sample_weight=_over_classes(weight, pred),
            reduction=reduction,
            normalizer=normalizer_of(self, reduction, avg_factor, math.prod((pred.shape[0], *pred.shape[2:]))),
            **options,
        )
        return typed(loss.sum(1) if reduction == "none" else loss, dtype, reduction, avg_factor)


def _dense_varifocal_loss(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return dense_loss(tvmops.varifocal_loss, logits, labels, **options)


class VarifocalLoss(Loss):
    """The varifocal loss, for labels of the logits' shape. The mean is over elements."""

    def __init__(
        self,
        use_sigmoid: bool = True,
        alpha: float = 0.75,
        gamma: float = 2.0,
        iou_weighted: bool = True,
        reduction: str = "mean",
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        require_sigmoid(self, use_sigmoid)
        if alpha < 0:
            raise also(validate.bad_value("VarifocalLoss", "alpha", f"is {alpha!r}", "0 or more"), AssertionError)
        self.use_sigmoid, self.alpha, self.gamma, self.iou_weighted = use_sigmoid, alpha, gamma, iou_weighted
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
        options = {"alpha": number(self.alpha), "gamma": number(self.gamma), "iou_weighted": bool(self.iou_weighted)}
        reducing = (promoted(pred.dtype, torch.float32), weight, avg_factor, reduction_override, pred.numel())
        return reduced(self, _dense_varifocal_loss, (pred, target), *reducing, **options)


def _check_positions(positions: Tensor, bins: int) -> None:
    if positions.numel() and is_readable(positions):
        low, high = map(float, positions.aminmax())
        if low < 0 or high > bins - 1:
            came, expected = f"holds values from {low:g} to {high:g}", f"positions from 0 to {bins - 1}"
            raise validate.out_of_range("DistributionFocalLoss", "target", came, expected)


class DistributionFocalLoss(Loss):
    """The distribution focal loss, with the bins on the second axis. The mean is over rows."""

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
        """`target` has each row's position among the bins, and `weight` broadcasts to it."""
        pred = pred.movedim(1, -1) if pred.dim() > 2 else pred
        check_shape(self, "target", target, pred.shape[:-1])
        if pred.dim():
            _check_positions(target, pred.shape[-1])
        dtype = promoted(promoted(pred.dtype, torch.float32), target.dtype)
        reducing = (dtype, weight, avg_factor, reduction_override, target.numel())
        return reduced(self, tvmops.distribution_focal_loss, (pred, target), *reducing)
