"""Checks of arguments. Each message names the function, the argument, what came and what was expected."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from tvmops import dtypes
from tvmops.arrays import adapters
from tvmops.arrays.array import Array, Shape
from tvmops.errors import BadTypeError, BadValueError, OutOfRangeError
from tvmops.formats.spec import TARGETS
from tvmops.runtime import places
from tvmops.runtime.places import Place


def bad_value(function: str, name: str, came: str, expected: str) -> BadValueError:
    """The error to raise for an argument's value or shape."""
    return BadValueError(f"{function}: {name} {came}; expected {expected}")


def out_of_range(function: str, name: str, came: str, expected: str) -> OutOfRangeError:
    """The error to raise for a class label or an axis."""
    return OutOfRangeError(f"{function}: {name} {came}; expected {expected}")


def bad_type(function: str, name: str, came: str, expected: str) -> BadTypeError:
    """The error to raise for an argument's type."""
    return BadTypeError(f"{function}: {name} {came}; expected {expected}")


def _describe(value: Any) -> str:
    return "is None" if value is None else f"is {type(value).__name__} {value!r:.40}"


def _unwrapped(value: Any) -> Any:
    """The Python number in a NumPy scalar, or in a host array without axes that needs no gradient."""
    on_host = isinstance(value, np.ndarray | np.generic) or (
        getattr(value, "is_cpu", False) and not value.requires_grad
    )
    return value.item() if on_host and value.ndim == 0 else value


def number(function: str, name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A real number from `low` to `high`."""
    if type(value) is not float:
        value = _unwrapped(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise bad_type(function, name, _describe(value), "a number")
        try:
            value = float(value)
        except OverflowError:
            raise bad_value(function, name, "is too large", "a number that fits float64") from None
    if not low <= value <= high:
        limits = "" if low == -math.inf else f" from {low:g} to {high:g}" if high < 1e308 else f", finite and ≥ {low:g}"
        raise bad_value(function, name, f"is {value!r}", f"a number{limits}")
    return float(value)


def integer(function: str, name: str, value: Any) -> int:
    """An integer that fits int64."""
    value = value if type(value) is int else _unwrapped(value)
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise bad_type(function, name, _describe(value), "an integer")
    if not -(2**63) <= int(value) < 2**63:
        raise bad_value(function, name, f"is {value}", "an integer that fits int64")
    return int(value)


def flag(function: str, name: str, value: Any) -> bool:
    """True or False, or 1 or 0."""
    if type(value) is not bool and not (isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1)):
        raise bad_type(function, name, _describe(value), "True or False")
    return bool(value)


def choice(function: str, name: str, value: Any, choices: Collection[str]) -> str:
    """One of some words."""
    if not (isinstance(value, str) and value in choices):
        raise bad_value(function, name, f"is {value!r:.40}", "one of " + ", ".join(map(repr, choices)))
    return value


def axes(function: str, axis: Any, name: str, shape: Shape) -> set[int]:
    """The axes of the array `name` that an integer, several, or None for all stands for."""
    rank = len(shape)
    if axis is None:
        return set(range(rank))
    given = [integer(function, "axis", one) for one in (axis if isinstance(axis, tuple | list) else (axis,))]
    if not all(-rank <= one < rank for one in given):
        raise out_of_range(
            function,
            "axis",
            f"is {axis}",
            f"axes from {-rank} to {rank - 1}, as {name} has shape {shape}" if rank else f"None, as {name} has no axes",
        )
    found = {one % rank for one in given}
    if len(found) < len(given):
        raise bad_value(function, "axis", f"is {axis}", "each axis at most once")
    return found


def several(function: str, name: str, value: Any, count: int, purpose: str) -> tuple[Any, ...]:
    """A tuple or a list of `count` items."""
    if not isinstance(value, tuple | list) or len(value) != count:
        expected = {2: "a pair", 3: "a triple"}.get(count, f"a tuple of {count}")
        raise bad_type(function, name, _describe(value), f"{expected}, for {purpose}")
    return tuple(value)


def place(function: str, target: Any, name: str, first: Array) -> Place:
    """Where a call runs, given its `target` and its first array, the argument `name`."""
    found = first.place
    if target is not None and choice(function, "target", target, TARGETS) != found.device.target:
        if found is not places.HOST:
            expected = f"None or {found.device.target!r}, as {name} is on {found.device.name}"
            raise bad_value(function, "target", f"is {target!r}", expected)
        found = places.for_host_arrays(target)
    if first.dtype == "float64":
        require_float64(function, name, found)
    return found


def require_float64(function: str, name: str, place: Place) -> None:
    """Raise unless a call in `place` can take the argument `name`, which holds that type."""
    if not place.device.has_float64:
        raise bad_type(function, name, "holds float64", f"a narrower type, as {place.device.name} lacks cl_khr_fp64")


def floats(function: str, name: str, value: Any) -> Array:
    """An array of a float type."""
    array = adapters.wrap(function, name, value)
    if array.dtype not in dtypes.PRECISION:
        raise bad_type(function, name, f"holds {array.dtype}", "float32, float16, bfloat16 or float64")
    return array


def operand(function: str, name: str, value: Any) -> Array | float:
    """A plain number, or an array of any type."""
    if type(value) is float:
        return value
    return number(function, name, value) if type(value) is int else adapters.wrap(function, name, value)


def single(function: str, name: str, value: Any) -> Array | float:
    """A plain number, or an array with one element."""
    given = operand(function, name, value)
    if isinstance(given, Array) and given.size != 1:
        raise bad_value(function, name, f"has shape {given.shape}", "a number, or an array with one element")
    return given


def broadcasts(function: str, name: str, value: Array | float, shape: Shape) -> None:
    """Raise unless `value` broadcasts to `shape` without enlarging it."""
    if isinstance(value, Array) and value.shape != shape:
        pairs = zip(reversed(value.shape), reversed(shape), strict=False)
        if len(value.shape) > len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
            raise bad_value(function, name, f"has shape {value.shape}", f"one that broadcasts to {shape}")


def grad_output(function: str, value: Any, shape: Shape) -> Array | float:
    """The upstream gradient of a result of `shape`."""
    given = operand(function, "grad_output", value) if shape else single(function, "grad_output", value)
    adapters.refuse_tracked(function, ("grad_output",), (given,))
    if not shape:
        return given
    broadcasts(function, "grad_output", given, shape)
    return given
