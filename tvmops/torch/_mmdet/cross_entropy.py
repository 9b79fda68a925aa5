"""mmdetection's ``CrossEntropyLoss``."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.arrays import validate
from tvmops.errors import also
from tvmops.torch import _errors, functional
from tvmops.torch._arguments import softmax_labels
from tvmops.torch._errors import with_original_errors
from tvmops.torch._mmdet.reducing import (
    Loss,
    check_matrix,
    normalizer_of,
    reduction_of,
    refuse_keywords,
    scale_of,
    typed,
)
from tvmops.torch._strides import dense_loss
from tvmops.torch._types import loss_type, promoted, widened


def _dense_cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return dense_loss(tvmops.sigmoid_cross_entropy_with_logits, logits, labels, **options)


def _own_masks(logits: Tensor, classes: Tensor) -> Tensor:
    """The logits of each region's own class."""
    try:
        return logits[torch.arange(logits.shape[0], device=logits.device), classes].squeeze(1)
    except IndexError as error:
        expected = f"the class of each region of cls_score {tuple(logits.shape)}"
        raise validate.out_of_range("CrossEntropyLoss", "weight", f"picks no masks ({error})", expected) from None


class CrossEntropyLoss(Loss):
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
        if not self.use_mask:
            refuse_keywords(self, kwargs)
        reduction = reduction_of(self, reduction_override)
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
            return _scaled(self, functional.binary_cross_entropy_with_logits(own, label, class_weight)[None])

        ignore_index = -100 if ignore_index is None else ignore_index
        counts = self.avg_non_ignore and avg_factor is None and reduction == "mean"
        form = _of_sigmoids if self.use_sigmoid else _of_softmax
        loss, dtype = form(self, cls_score, label, weight, class_weight, ignore_index, reduction, avg_factor, counts)
        return typed(loss, dtype, reduction, avg_factor)


def _scaled(own: Loss, loss: Tensor, divisor: int = 1) -> Tensor:
    scale = scale_of(own)
    return loss if scale == divisor else loss * (scale / divisor)


def _of_sigmoids(
    own: Loss, logits: Tensor, label: Tensor, weight: Any, class_weight: Any, ignore_index: int, *reducing: Any
) -> tuple[Tensor, torch.dtype]:
    (reduction, avg_factor, counts), is_dense = reducing, logits.dim() == label.dim()
    if not is_dense:
        check_matrix(own, "cls_score", logits)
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
        normalizer=None if counts else normalizer_of(own, reduction, avg_factor, logits.numel()),
    )
    # The kernel counts class labels, and mmdetection their elements.
    return _scaled(own, loss, 1 if is_dense else max(logits.shape[-1], 1)) if counts else loss, torch.float32


def _of_softmax(
    own: Loss, logits: Tensor, label: Tensor, weight: Any, class_weight: Any, ignore_index: int, *reducing: Any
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
        normalizer=None if counts else normalizer_of(own, reduction, avg_factor, rows),
    )
    return _scaled(own, loss) if counts else loss, dtype
