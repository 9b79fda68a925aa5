"""The strides of a replacement's result.

The operators' results are contiguous, while an elementwise result of PyTorch's lies in memory as its first operand
does. So the inputs are permuted into that order, and the result is permuted back. Neither step copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def memory_order(x: Tensor) -> list[int]:
    """The axes of an elementwise result of `x`, outermost first.

    This is PyTorch's insertion sort, in which a broadcast axis is neither inside nor outside any other.
    """
    strides, shape, order = x.stride(), x.shape, list(range(x.dim()))
    for start in range(len(order) - 2, -1, -1):
        at = start
        for later in range(start + 1, len(order)):
            outer, inner = order[at], order[later]
            if strides[outer] == 0 or strides[inner] == 0:
                continue
            if strides[outer] > strides[inner]:
                break
            if strides[outer] < strides[inner] or shape[outer] < shape[inner]:
                order[at], order[later], at = inner, outer, later
    return order


def restored(result: Tensor, order: Sequence[int]) -> Tensor:
    """Undo ``permute(order)``."""
    return result.permute([order.index(axis) for axis in range(len(order))])


def _fits(value: Any, logits: Tensor) -> bool:
    if value is None:
        return True
    if not isinstance(value, Tensor) or value.dim() > logits.dim():
        return False
    aligned = logits.shape[logits.dim() - value.dim() :]
    return all(own == wanted or own == 1 for own, wanted in zip(value.shape, aligned, strict=True))


def _permuted(value: Tensor | None, order: Sequence[int]) -> Tensor | None:
    if value is None:
        return None
    missing = len(order) - value.dim()
    return (value[(None,) * missing] if missing else value).permute(order)


def dense_loss(
    loss: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    sample_weight: Tensor | None = None,
    follows_labels: bool = True,
    **options: Any,
) -> Tensor:
    """A `loss` of dense labels. Unreduced, it lies in memory as they or the logits do. Reduced, it reads in place."""
    is_reduced = options["reduction"] != "none"
    guide = labels if follows_labels and not is_reduced else logits
    if not guide.is_contiguous() and labels.shape == logits.shape:
        pos_weight = options.get("pos_weight")
        # A weight that does not fit is left as it is, for the operator to name its shape.
        if _fits(sample_weight, logits) and _fits(pos_weight, logits):
            order = memory_order(guide)
            if pos_weight is not None:
                options["pos_weight"] = _permuted(pos_weight, order)
            weight = _permuted(sample_weight, order)
            result = loss(logits.permute(order), labels.permute(order), sample_weight=weight, **options)
            return result if is_reduced else restored(result, order)
    return loss(logits, labels, sample_weight=sample_weight, **options)
