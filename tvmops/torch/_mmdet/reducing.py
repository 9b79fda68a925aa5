"""What mmdetection's losses share: the reduction, ``avg_factor`` and ``loss_weight``."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tvmops.arrays import validate
from tvmops.errors import also
from tvmops.torch._arguments import is_readable, number, old_reduction
from tvmops.torch._types import as_type, promoted, widened

#: What mmdetection adds to ``avg_factor``.
_EPSILON = torch.finfo(torch.float32).eps
_LARGEST = torch.finfo(torch.float32).max


class Loss(torch.nn.Module):  # type: ignore[misc]
    """A loss with the two options that all have."""

    reduction: str
    loss_weight: float


def require_sigmoid(loss: Loss, use_sigmoid: Any) -> None:
    if use_sigmoid is not True:
        refusal = validate.bad_value(type(loss).__name__, "use_sigmoid", f"is {use_sigmoid!r}", "True")
        raise also(refusal, AssertionError)


def refuse_keywords(loss: Loss, keywords: Mapping[str, Any]) -> None:
    if keywords:
        raise validate.bad_type(type(loss).__name__, next(iter(keywords)), "was given", "no such argument")


def check_shape(loss: Loss, name: str, given: Tensor, shape: tuple[int, ...]) -> None:
    """The operators would broadcast."""
    if given.shape != shape:
        refusal = validate.bad_value(type(loss).__name__, name, f"has shape {tuple(given.shape)}", f"{tuple(shape)}")
        raise also(refusal, AssertionError, ValueError, IndexError)


def reduction_of(loss: Loss, override: Any) -> str:
    if override is not None:
        return validate.choice(type(loss).__name__, "reduction", override, ("none", "sum", "mean"))
    return old_reduction(loss.reduction) if loss.reduction == "elementwise_mean" else loss.reduction


def check_matrix(loss: Loss, name: str, logits: Tensor) -> None:
    """The operators would take the last of any number of axes for the classes."""
    if logits.dim() != 2:
        expected = "(rows, classes) for class labels, or the shape of the labels"
        raise validate.bad_value(type(loss).__name__, name, f"has shape {tuple(logits.shape)}", expected)


def scale_of(loss: Loss) -> float:
    scale = loss.loss_weight
    if (type(scale) is float or type(scale) is int) and -_LARGEST <= scale <= _LARGEST:
        return scale
    return validate.number(type(loss).__name__, "loss_weight", number(scale), -_LARGEST, _LARGEST)


def normalizer_of(loss: Loss, reduction: str, avg_factor: Any, elements: int) -> Any:
    """The one divisor that stands for the mean and for `loss_weight`."""
    if avg_factor is not None and reduction == "sum":
        name = type(loss).__name__
        raise validate.bad_value(name, "avg_factor", 'was given with reduction="sum"', '"mean" or "none"')
    if isinstance(avg_factor, Tensor) and avg_factor.numel() == 1 and is_readable(avg_factor):
        avg_factor = avg_factor.item()
    try:
        divisor = 1 if reduction != "mean" else elements if avg_factor is None else avg_factor + _EPSILON
    except TypeError:
        came = f"is {avg_factor!r:.40}"
        raise validate.bad_type(type(loss).__name__, "avg_factor", came, "a number or a tensor") from None
    scale = scale_of(loss)
    return divisor if scale == 1 else divisor / scale if scale else math.inf


def typed(loss: Tensor, dtype: torch.dtype, reduction: str, avg_factor: Any) -> Tensor:
    """A tensor that divides the sum lends it its type and its axes."""
    if reduction != "mean" or not isinstance(avg_factor, Tensor):
        return as_type(loss, dtype)
    own = avg_factor.dtype if avg_factor.is_floating_point() else torch.float32
    if avg_factor.dim():
        return as_type(loss, own).reshape(avg_factor.shape)
    return as_type(loss, promoted(dtype, own))


def reduced(
    loss: Loss,
    operator: Callable[..., Tensor],
    arrays: tuple[Any, ...],
    dtype: torch.dtype,
    weight: Tensor | None,
    avg_factor: Any,
    override: str | None,
    elements: int,
    **options: Any,
) -> Tensor:
    """The result of `operator`, whose unreduced loss has so many `elements`, and the type `dtype` before its weight."""
    reduction, dtype = reduction_of(loss, override), dtype if weight is None else promoted(dtype, weight.dtype)
    result = operator(
        widened(arrays[0], dtype, reduction),
        *arrays[1:],
        sample_weight=weight,
        reduction=reduction,
        normalizer=normalizer_of(loss, reduction, avg_factor, elements),
        **options,
    )
    return typed(result, dtype, reduction, avg_factor)
