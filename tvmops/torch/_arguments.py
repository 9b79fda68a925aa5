"""Arguments that the originals spell otherwise than the operators, or refuse where the operators take them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from tvmops.arrays import validate


def is_readable(tensor: Tensor) -> bool:
    """Whether its values can be read with no stall, and with no loss to a graph."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad
    return is_plain and not torch.compiler.is_compiling() and not torch._C._len_torch_dispatch_stack()


def number(value: Any) -> Any:
    """A bool, or a tensor with one element, as a number. Anything else is for the operator to check."""
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        value = value.item()
    return int(value) if isinstance(value, bool) else value


def as_float(function: str, name: str, value: Any) -> float:
    """``float(value)``, which also takes a string such as "inf"."""
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        refusal = validate.bad_type if isinstance(error, TypeError) else validate.bad_value
        raise refusal(function, name, f"is {value!r:.40}", "a number") from None


def warn_caller(message: str, depth: int) -> None:
    """Warn the caller `depth` frames above the function that calls this. A traced call is silent, to stay one graph."""
    if not torch.compiler.is_compiling():
        warnings.warn(message, stacklevel=depth + 2)


def old_reduction(reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    """The reduction that one of PyTorch's deprecated spellings stands for."""
    if size_average is None and reduce is None:
        spelling, reduction = f"reduction={reduction!r} is", "mean"
    else:
        spelling = "size_average and reduce are"
        reduction = (
            "none" if not (reduce is None or reduce) else "mean" if size_average is None or size_average else "sum"
        )
    warn_caller(f"{spelling} deprecated; use reduction={reduction!r}", 3)
    return reduction


def check_binary(function: str, name: str, labels: Tensor) -> None:
    """Raise if integers for a sigmoid loss are not 0 or 1. They are then classes, or marks of what to ignore."""
    if labels.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8) and is_readable(labels):
        low, high = map(int, labels.aminmax()) if labels.numel() else (0, 0)
        if low < 0 or high > 1:
            raise validate.bad_type(function, name, f"holds integers from {low} to {high}", "floats, or only 0 and 1")


def softmax_labels(function: str, name: str, logits: Tensor, labels: Tensor, ignore_index: Any) -> Tensor:
    """Labels with as many axes as the logits: probabilities, or one class for a vector of logits."""
    if labels.shape != logits.shape:
        return labels[0] if labels.shape == (1,) else labels
    if not labels.is_floating_point():
        came = f"has the shape of the logits, {tuple(labels.shape)}, and holds {labels.dtype}"
        raise validate.bad_type(function, name, came, "float probabilities, or class labels without the class axis")
    if ignore_index is not None and validate.integer(function, "ignore_index", ignore_index) >= 0:
        came = f"is {ignore_index}, while {name} holds probabilities"
        raise validate.bad_value(function, "ignore_index", came, "none, as only a class label can be ignored")
    return labels
