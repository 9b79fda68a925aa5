"""In place of ``mmdet.models.losses``, with the weights and the reduction inside the kernel."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.arrays import validate
from tvmops.errors import also
from tvmops.torch import _errors, functional
from tvmops.torch._arguments import is_readable, number, old_reduction, softmax_labels
from tvmops.torch._errors import with_original_errors
from tvmops.torch._strides import dense_loss
from tvmops.torch._types import as_type, loss_type, promoted, widened

__all__ = ["CrossEntropyLoss", "FocalLoss"]

#: What mmdetection adds to ``avg_factor``.
_EPSILON = torch.finfo(torch.float32).eps
_LARGEST = torch.finfo(torch.float32).max


class _Loss(torch.nn.Module):  # type: ignore[misc]
    reduction: str
    loss_weight: float

    def _reduction(self, override: Any) -> str:
        if override is not None:
            return validate.choice(type(self).__name__, "reduction", override, ("none", "sum", "mean"))
        return old_reduction(self.reduction) if self.reduction == "elementwise_mean" else self.reduction

    def _check_matrix(self, name: str, logits: Tensor) -> None:
        """The operators would take the last of any number of axes for the classes."""
        if logits.dim() != 2:
            expected = "(rows, classes) for class labels, or the shape of the labels"
            raise validate.bad_value(type(self).__name__, name, f"has shape {tuple(logits.shape)}", expected)

    def _scale(self) -> float:
        scale = self.loss_weight
        if (type(scale) is float or type(scale) is int) and -_LARGEST <= scale <= _LARGEST:
            return scale
        return validate.number(type(self).__name__, "loss_weight", number(scale), -_LARGEST, _LARGEST)

    def _normalizer(self, reduction: str, avg_factor: Any, elements: int) -> Any:
        """The one divisor that stands for the mean and for `loss_weight`."""
        if avg_factor is not None and reduction == "sum":
            name = type(self).__name__
            raise validate.bad_value(name, "avg_factor", 'was given with reduction="sum"', '"mean" or "none"')
        if isinstance(avg_factor, Tensor) and avg_factor.numel() == 1 and is_readable(avg_factor):
            avg_factor = avg_factor.item()
        try:
            divisor = 1 if reduction != "mean" else elements if avg_factor is None else avg_factor + _EPSILON
        except TypeError:
            came = f"is {avg_factor!r:.40}"
            raise validate.bad_type(type(self).__name__, "avg_factor", came, "a number or a tensor") from None
        scale = self._scale()
        return divisor if scale == 1 else divisor / scale if scale else math.inf


def _typed(loss: Tensor, dtype: torch.dtype, reduction: str, avg_factor: Any) -> Tensor:
    """A tensor that divides the sum lends it its type and its axes."""
    if reduction != "mean" or not isinstance(avg_factor, Tensor):
        return as_type(loss, dtype)
    own = avg_factor.dtype if avg_factor.is_floating_point() else torch.float32
    if avg_factor.dim():
        return as_type(loss, own).reshape(avg_factor.shape)
    return as_type(loss, promoted(dtype, own))


class FocalLoss(_Loss):
    """The sigmoid focal loss, for labels of the logits' shape or a class in each row. The mean is over elements."""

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
        if use_sigmoid is not True:
            raise also(validate.bad_value("FocalLoss", "use_sigmoid", f"is {use_sigmoid!r}", "True"), AssertionError)
        if activated:
            raise validate.bad_value("FocalLoss", "activated", "is True", "False, and logits in place of probabilities")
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
        reduction, is_dense, dtype = self._reduction(reduction_override), pred.dim() == target.dim(), pred.dtype
        if not is_dense:
            self._check_matrix("pred", pred)
        if weight is not None:
            dtype = promoted(dtype, weight.dtype)
            weight = _fitted(weight, pred, is_dense)
        dtype = loss_type(pred, dtype)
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
            normalizer=self._normalizer(reduction, avg_factor, pred.numel()),
        )
        return _typed(loss, dtype, reduction, avg_factor)


def _dense_focal_loss(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return dense_loss(tvmops.sigmoid_focal_loss, logits, labels, **options)


def _dense_cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return dense_loss(tvmops.sigmoid_cross_entropy_with_logits, logits, labels, **options)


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


def _own_masks(logits: Tensor, classes: Tensor) -> Tensor:
    """The logits of each region's own class."""
    try:
        return logits[torch.arange(logits.shape[0], device=logits.device), classes].squeeze(1)
    except IndexError as error:
        expected = f"the class of each region of cls_score {tuple(logits.shape)}"
        raise validate.out_of_range("CrossEntropyLoss", "weight", f"picks no masks ({error})", expected) from None


class CrossEntropyLoss(_Loss):
    """Cross-entropy of a softmax, of sigmoids, or of the mask of each region's class.

    The mean is over all elements of the loss, or with `avg_non_ignore` over those whose label is not ignored. With
    `use_sigmoid`, negative labels are ignored too, and `class_weight` weighs the positives.
    """

    def __init__(
        self,
        use_sigmoid: bool = False,
        use_mask: bool = False,
        reduction: str = "mean",
        class_weight: Any = None,
        ignore_index: int | None = None,
        loss_weight: float = 1.0,
        avg_non_ignore: bool = False,
    ) -> None:
        super().__init__()
        if use_sigmoid and use_mask:
            refusal = validate.bad_value(
                "CrossEntropyLoss", "use_mask", "was given with use_sigmoid", "only one of the two"
            )
            raise also(refusal, AssertionError)
        if ignore_index is not None and not avg_non_ignore and reduction == "mean":
            message = "CrossEntropyLoss: the mean counts ignored labels too; avg_non_ignore=True leaves them out"
            warnings.warn(message, stacklevel=2)
        self.use_sigmoid, self.use_mask, self.class_weight = use_sigmoid, use_mask, class_weight
        self.reduction, self.loss_weight = reduction, loss_weight
        self.ignore_index, self.avg_non_ignore = ignore_index, avg_non_ignore

    def extra_repr(self) -> str:
        return f"avg_non_ignore={self.avg_non_ignore}"

    @with_original_errors(_errors.of_mmdet_cross_entropy)
    def forward(
        self,
        cls_score: Tensor,
        label: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """With `use_mask`, `label` is the masks, `weight` the class of each, and any other keyword has no effect."""
        if kwargs and not self.use_mask:
            raise validate.bad_type("CrossEntropyLoss", next(iter(kwargs)), "was given", "no such argument")
        reduction = self._reduction(reduction_override)
        ignore_index = self.ignore_index if ignore_index is None else ignore_index
        class_weight = self.class_weight
        if class_weight is not None:
            wide = promoted(cls_score.dtype, torch.float32)
            try:
                class_weight = torch.as_tensor(class_weight, dtype=wide, device=cls_score.device)
            except TypeError:
                raise validate.bad_type(
                    "CrossEntropyLoss", "class_weight", f"is {class_weight!r:.40}", "numbers"
                ) from None
        if self.use_mask:
            if reduction != "mean" or avg_factor is not None or ignore_index is not None or weight is None:
                expected = 'the classes as weight, reduction="mean", and neither avg_factor nor ignore_index'
                raise also(validate.bad_value("CrossEntropyLoss", "use_mask", "is True", expected), AssertionError)
            own = _own_masks(cls_score, weight)
            return self._scaled(functional.binary_cross_entropy_with_logits(own, label, class_weight)[None])

        ignore_index = -100 if ignore_index is None else ignore_index
        counts = self.avg_non_ignore and avg_factor is None and reduction == "mean"
        form = self._of_sigmoids if self.use_sigmoid else self._of_softmax
        loss, dtype = form(cls_score, label, weight, class_weight, ignore_index, reduction, avg_factor, counts)
        return _typed(loss, dtype, reduction, avg_factor)

    def _scaled(self, loss: Tensor, divisor: int = 1) -> Tensor:
        scale = self._scale()
        return loss if scale == divisor else loss * (scale / divisor)

    def _of_sigmoids(
        self, logits: Tensor, label: Tensor, weight: Any, class_weight: Any, ignore_index: int, *reducing: Any
    ) -> tuple[Tensor, torch.dtype]:
        (reduction, avg_factor, counts), is_dense = reducing, logits.dim() == label.dim()
        if not is_dense:
            self._check_matrix("cls_score", logits)
            if weight is not None and weight.numel() != logits.shape[0]:
                expected = f"a value for each of the {logits.shape[0]} rows"
                raise validate.bad_value("CrossEntropyLoss", "weight", f"has shape {tuple(weight.shape)}", expected)
            weight = weight if weight is None or weight.dim() == 1 else weight.flatten()
        loss = (_dense_cross_entropy if is_dense else tvmops.sigmoid_cross_entropy_with_logits)(
            widened(logits, torch.float32, reduction),
            label,
            pos_weight=class_weight,
            sample_weight=weight,
            ignore_index=ignore_index,
            negative_labels="ignore",
            label_kind="dense" if is_dense else "class",
            reduction=reduction,
            normalizer=None if counts else self._normalizer(reduction, avg_factor, logits.numel()),
        )
        # The kernel counts class labels, and mmdetection their elements.
        return self._scaled(loss, 1 if is_dense else max(logits.shape[-1], 1)) if counts else loss, torch.float32

    def _of_softmax(
        self, logits: Tensor, label: Tensor, weight: Any, class_weight: Any, ignore_index: int, *reducing: Any
    ) -> tuple[Tensor, torch.dtype]:
        (reduction, avg_factor, counts), axis = reducing, min(logits.dim() - 1, 1)
        is_dense, dtype = label.dim() == logits.dim(), logits.dtype
        if is_dense:
            label = softmax_labels("CrossEntropyLoss", "label", logits, label, ignore_index)
            is_dense = label.dim() == logits.dim()
        dtype = promoted(dtype, label.dtype) if is_dense else dtype
        dtype = loss_type(logits, dtype if weight is None else promoted(dtype, torch.float32))
        if counts and (is_dense or class_weight is not None):
            # The kernel's own mean would divide by the rows, or by the labels' weights.
            avg_factor, counts = torch.count_nonzero(label != ignore_index), False
        rows = logits.numel() // max(logits.shape[axis], 1) if is_dense and logits.dim() else label.numel()
        loss = tvmops.softmax_cross_entropy(
            widened(logits, dtype, reduction),
            label,
            axis=axis,
            weight=class_weight,
            sample_weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            normalizer=None if counts else self._normalizer(reduction, avg_factor, rows),
        )
        return self._scaled(loss) if counts else loss, dtype
