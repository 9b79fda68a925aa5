"""Gives a replacement's errors the class of its original's as well. All of it runs only after a call has failed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from tvmops.arrays import validate
from tvmops.errors import BadValueError, Error, also

P = ParamSpec("P")
T = TypeVar("T")
Classes = Iterator[type[Exception]]


def _title(function: Callable[..., Any]) -> str:
    return function.__qualname__.removesuffix(".forward")


def _refusal(
    function: Callable[..., Any], classes: Callable[..., Classes] | None, error: Exception, call: tuple[Any, Any]
) -> Exception:
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*call[0], **call[1])
    except TypeError:
        return error
    bound.apply_defaults()
    tensors = {
        name: value
        for name, value in bound.arguments.items()
        if signature.parameters[name].annotation in ("Tensor", None if value is None else "Tensor | None")
    }
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            came = "is None" if value is None else f"is a {type(value).__name__}"
            own = error if isinstance(error, Error) else validate.bad_type(_title(function), name, came, "a tensor")
            # An original in C++ raises the first, and one in Python the second.
            return also(own, TypeError, AttributeError)
    if not isinstance(error, Error):
        return error
    # PyTorch's kernels raise RuntimeError, and this subclass of it for a type that they lack.
    is_float = all(first.is_floating_point() for first in [*tensors.values()][:1])
    others = classes(**bound.arguments) if classes else ()
    return also(error, RuntimeError if is_float else NotImplementedError, *others)


def _refuse_script(function: Callable[..., Any]) -> None:
    came, expected = "cannot compile a call of tvmops", "torch.compile or torch.export"
    raise also(validate.bad_value(_title(function), "torch.jit.script", came, expected), RuntimeError)


def with_original_errors(
    classes: Callable[..., Classes] | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a replacement. Given its arguments by name, `classes` yields what the original raises before any kernel."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        def call(*arguments: P.args, **options: P.kwargs) -> T:
            try:
                return function(*arguments, **options)
            except (BadValueError, TypeError, AttributeError) as error:
                # Kept in a variable, it would form a cycle with this frame, and hold the tensors until a collection.
                raise _refusal(function, classes, error, (arguments, options)).with_traceback(
                    error.__traceback__
                ) from error.__cause__

        # torch.compile limits the graphs of each code object, so the replacements must not share one.
        call.__code__ = call.__code__.replace(co_name=function.__name__)
        call.__dict__["__prepare_scriptable__"] = functools.partial(_refuse_script, function)
        return functools.wraps(function)(call)

    return decorate


def _is_reduction(value: Any) -> bool:
    return isinstance(value, str) and value in ("none", "mean", "sum")


def of_binary_cross_entropy(input: Tensor, target: Tensor, **_: Any) -> Classes:
    if input.shape != target.shape:
        yield ValueError


def of_vision(inputs: Tensor, targets: Tensor, **_: Any) -> Classes:
    return of_binary_cross_entropy(inputs, targets)


def of_vision_boxes(boxes1: Tensor, boxes2: Tensor, **_: Any) -> Classes:
    if not (boxes1.dim() and boxes2.dim()):
        yield IndexError


def of_cross_entropy(input: Tensor, target: Tensor, **_: Any) -> Classes:
    if not input.dim() or not input.numel():
        yield IndexError
    if input.shape[:1] != target.shape[:1]:
        yield ValueError


def of_linear_cross_entropy(input: Tensor, linear_weight: Tensor, target: Tensor, **_: Any) -> Classes:
    if not input.numel() or not linear_weight.numel():
        yield IndexError
    if input.shape[:-1] != target.shape[:1]:
        yield ValueError


def of_mmcv(input: Tensor, target: Tensor, weight: Tensor | None, reduction: Any, **_: Any) -> Classes:
    has_rows = input.dim() == 2 and target.shape == input.shape[:1] and target.dtype == torch.int64
    if not (has_rows and (weight is None or weight.shape == input.shape[1:]) and _is_reduction(reduction)):
        yield AssertionError


def _of_override(reduction_override: Any) -> Classes:
    if reduction_override is not None and not _is_reduction(reduction_override):
        yield AssertionError


def of_mmdet(target: Any, reduction_override: Any, **_: Any) -> Classes:
    yield from _of_override(reduction_override)
    if not isinstance(target, Tensor):
        yield AssertionError


def of_mmdet_focal(pred: Tensor, target: Tensor, weight: Tensor | None, reduction_override: Any, **_: Any) -> Classes:
    yield from _of_override(reduction_override)
    if pred.dim() == target.dim():
        yield from of_binary_cross_entropy(pred, target)
    elif pred.dim() < 2 or not target.dim():
        yield IndexError
    if weight is not None and weight.shape != pred.shape:
        yield AssertionError if weight.dim() else IndexError


def of_mmdet_cross_entropy(self: Any, cls_score: Tensor, label: Tensor, reduction_override: Any, **_: Any) -> Classes:
    yield from _of_override(reduction_override)
    if not self.use_sigmoid:
        yield from of_cross_entropy(cls_score, label)
    elif cls_score.dim() == label.dim():
        yield from of_binary_cross_entropy(cls_score, label)
    elif not cls_score.dim() or label.dim() != 1 or label.dtype != torch.int64:
        yield IndexError


def of_transformers(num_items_in_batch: Any, **_: Any) -> Classes:
    if isinstance(num_items_in_batch, list | tuple):
        yield TypeError
