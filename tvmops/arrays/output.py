"""Where a result goes: to a new array, or to the user's ``out``."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tvmops import dtypes
from tvmops.arrays import adapters, device, validate
from tvmops.arrays.array import NUMPY, Array, Inputs, Shape


def check_writable(function: str, name: str, given: Any, array: Array | None, like: Array) -> Array:
    """The argument `name`, which a call on the device of `like` is to write. `array` is its `Array`, or None."""
    if not adapters.is_array(given) or isinstance(given, np.generic):
        raise validate.bad_type(function, name, f"is a {type(given).__name__}", "an array")
    array = array or adapters.wrap(function, name, given)
    adapters.refuse_tracked(function, (name,), (array,))
    if array.place.device is not like.place.device:
        came, expected = array.place.device.name, like.place.device.name
        raise validate.bad_value(function, name, f"is on {came}", f"it on {expected}, as the first array is")
    if given.is_neg() if adapters.is_tensor(array) else not array.writable:
        came = "is read-only" + ", or its library hands out only copies" * (array.framework is not NUMPY)
        raise validate.bad_value(function, name, came, "an array that can be written")
    reach = dtypes.ITEMSIZE[array.dtype]
    for stride, length in (
        sorted(zip(map(abs, array.strides), array.shape, strict=True)) if array.in_any_order() is None else ()
    ):
        if length > 1 and stride < reach and array.size:
            raise validate.bad_value(function, name, "may hold one element in several places", "distinct elements")
        reach += stride * (length - 1)
    return array


def needs_and_outs(function: str, needs: Any, out: Any, count: int, purpose: str) -> tuple[list[bool], tuple[Any, ...]]:
    """Those arguments of a function with several results: for each, whether it is needed, and an array or None."""
    wanted = [
        validate.flag(function, "needs", need) for need in validate.several(function, "needs", needs, count, purpose)
    ]
    outs = (None,) * count if out is None else validate.several(function, "out", out, count, purpose)
    used = [
        adapters.wrap(function, "out", one) for one, want in zip(outs, wanted, strict=True) if want and one is not None
    ]
    if any(one.overlaps(other) for one, other in itertools.combinations(used, 2)):
        raise validate.bad_value(function, "out", "holds two arrays that overlap", "separate arrays")
    return wanted, outs


def _check(function: str, out: Any, like: Array, shape: Shape, dtype: str) -> Array:
    array = check_writable(function, "out", out, None, like)
    if array.shape != shape:
        raise validate.bad_value(function, "out", f"has shape {array.shape}", str(shape))
    if array.dtype != dtype:
        raise validate.bad_type(function, "out", f"holds {array.dtype}", dtype)
    return device.take(like.place, array)


class Output:
    """A result of `shape` and `dtype`, of the same kind as `like`. A kernel writes it at `address`.

    ``out`` is written directly where that is safe: it must be contiguous, and apart from `inputs`, except that it may
    be the very array `in_place`. Otherwise the result is copied into it at the end.

    With `order`, the kernel writes it with the axes in that order. A new result is still contiguous, unless it is a
    gradient for autograd, which wants the layout of the input.
    """

    __slots__ = ("_copied_to", "_given", "_on_host", "_out", "address", "array")
    array: Array

    def __init__(
        self,
        function: str,
        like: Array,
        shape: Shape,
        dtype: str,
        out: Any = None,
        inputs: Inputs = (),
        in_place: Array | None = None,
        order: Shape | None = None,
        for_autograd: bool = False,
    ) -> None:
        self._out, self._on_host, self._copied_to = out, None, None
        if type(like) is device.Mirror:
            self._on_host = Output(function, like.host, shape, dtype, out, order=order, for_autograd=for_autograd)
            self.array = device.scratch(like.place, self._on_host.array.shape, dtype)
        elif out is None and order is None:
            self.array = self._given = like.framework.empty(shape, dtype, like)
        else:
            if out is not None:
                given = _check(function, out, like, shape, dtype)
            elif for_autograd and (empty_in_order := getattr(like.framework, "empty_in_order", None)):
                given = empty_in_order(shape, dtype, like, order)
            else:
                given = like.framework.empty(shape, dtype, like)
            self._given, self.array = given, given.permuted(order)
            if self.array.address is None or (out is not None and self._is_needed(inputs, in_place, order)):
                self._copied_to, self.array = self.array, device.scratch(like.place, self.array.shape, dtype)
        self.address = self.array.contiguous()

    def _is_needed(self, inputs: Inputs, in_place: Array | None, order: Shape | None) -> bool:
        """Whether the kernel may still have to read what it would write over."""
        own = self.array.address, self.array.dtype
        same = in_place is not None and (in_place.permuted(order).address, in_place.dtype) == own
        others = (value for value in inputs if isinstance(value, Array) and not (same and value is in_place))
        return any(map(self._given.overlaps, others))

    def finish(self) -> Array:
        """The array that the user is to receive, once the kernel has run."""
        if self._on_host:
            device.download(self.array, self._on_host.array)
            return self._on_host.finish()
        if self._copied_to:
            self._copied_to.assign(self.array)
        return self._given

    def deliver(self) -> Any:
        """What the user receives, once the kernel has run."""
        array = self.finish()
        if self._out is None:
            return array.framework.result(array)
        array.framework.mark_written([array.owner], array.place)
        return self._out
