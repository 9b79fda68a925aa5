"""Where a result goes: to a new array, or to the user's ``out``."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvmops import frameworks
from tvmops.frameworks import ndarray
from tvmops.frameworks.array import Array, Shape
from tvmops.frameworks.call import Inputs
from tvmops.ops import checks


def _check(function: str, out: Any, shape: Shape, dtype: str) -> Array:
    if not hasattr(out, "__dlpack__") or isinstance(out, np.generic):
        raise checks.bad_type(function, "out", f"is a {type(out).__name__}", "an array")
    array = frameworks.wrap(function, "out", out)
    frameworks.refuse_tracked(function, ("out",), (array,))
    if array.shape != shape:
        raise checks.bad_value(function, "out", f"has shape {array.shape}", str(shape))
    if array.dtype != dtype:
        raise checks.bad_type(function, "out", f"holds {array.dtype}", dtype)
    values = array.view()
    if not values.flags.writeable or (frameworks.is_tensor(array) and out.is_neg()):
        raise checks.bad_value(function, "out", "is read-only", "an array that can be written")
    reach = values.itemsize
    for stride, length in sorted((abs(stride), length) for stride, length in zip(values.strides, shape, strict=True)):
        if length > 1 and stride < reach and values.size:
            raise checks.bad_value(function, "out", "may hold one element in several places", "distinct elements")
        reach += stride * (length - 1)
    return array


def overlaps(array: Array, other: Any) -> bool:
    """Whether `other` is an array that may share memory with `array`."""
    return isinstance(other, Array) and np.may_share_memory(array.view(), other.view())


class Output:
    """A result of `shape` and `dtype`, of the same kind as `like`. A kernel writes it at `address`.

    ``out`` is written directly where that is safe: it must be contiguous, and apart from `inputs`, except that it may
    be the very array `in_place`. Otherwise the result is copied into it at the end.
    """

    __slots__ = ("_given", "_out", "address", "array")

    def __init__(
        self,
        function: str,
        like: Array,
        shape: Shape,
        dtype: str,
        out: Any = None,
        inputs: Inputs = (),
        in_place: Array | None = None,
    ) -> None:
        self._out = out
        if out is None:
            self.array = like.framework.empty(shape, dtype, like)
        else:
            given = self._given = _check(function, out, shape, dtype)
            same = in_place is not None and (in_place.address, in_place.dtype) == (given.address, dtype)
            clash = any(overlaps(given, value) for value in inputs if not (same and value is in_place))
            self.array = ndarray.empty(shape, dtype) if clash or given.address is None else given
        self.address = self.array.contiguous()

    def deliver(self) -> Any:
        """What the user receives, once the kernel has run."""
        if self._out is None:
            return self.array.framework.result(self.array)
        if self.array is not self._given:
            np.copyto(self._given.view(), self.array.view())
        self._given.framework.mark_written(self._given)
        return self._out
