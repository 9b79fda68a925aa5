"""One norm over many arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tvmops import frameworks
from tvmops.errors import BadValueError
from tvmops.frameworks import device, ndarray
from tvmops.frameworks.array import Array
from tvmops.frameworks.eager import public
from tvmops.ops import checks
from tvmops.ops import p_norm as norms
from tvmops.ops.output import Output
from tvmops.runtime.places import moved

ENTRIES = norms.FORWARD, norms.SETTLE


class Norms:
    """The checked arguments of a call. Each array has a launch of its own, and their norms meet on their device."""

    def __init__(self, function: str, arrays: Any, p: Any, target: Any) -> None:
        if not (frameworks.is_array(arrays) or isinstance(arrays, Iterable)) or isinstance(arrays, str | dict):
            raise checks.bad_type(function, "arrays", f"is {type(arrays).__name__} {arrays!r:.40}", "a list of arrays")
        self.function, self.p = function, checks.number(function, "p", p)
        self.originals = [arrays] if frameworks.is_array(arrays) else list(arrays)
        self.names = tuple(f"arrays[{number}]" for number in range(len(self.originals)))
        self.given = [checks.floats(function, *named) for named in zip(self.names, self.originals, strict=True)]
        frameworks.refuse_tracked(function, self.names, self.given)
        if self.p < 0 and not any(array.size for array in self.given):
            raise checks.bad_value(function, "arrays", "has no elements", "some, as p < 0")
        first = self.given[0] if self.given else ndarray.wrap(np.empty(0, np.float32))
        widest = next((array for array in self.given if array.dtype == "float64"), first)
        self.dtype = "float64" if widest.dtype == "float64" else "float32"
        self.place = checks.place(function, target, "arrays[0]", first)
        if widest is not first:
            checks.place(function, self.place.device.target, self.names[self.given.index(widest)], widest)
        self.arrays = [self._take(*named) for named in zip(self.names, self.given, strict=True)]
        self.like = device.take(self.place, first)

    def _take(self, name: str, array: Array) -> Array:
        try:
            return device.take(self.place, array)
        except BadValueError as error:
            raise BadValueError(f"{self.function}: {name} {error}") from None

    def compute(self, result: Output) -> Array:
        """Write the rounded norm, and return the float64 one."""
        present = [array for array in self.arrays if array.size]
        each, exact = (device.scratch(self.place, shape, "float64") for shape in ((len(present),), ()))
        for number, array in enumerate(present):
            p, variant, precision = norms.power_of(self.p, array.dtype)
            run = self.place.kernel(norms.FORWARD, array.dtype, precision, variant)
            own = array if array.address is not None else device.copy(array)
            run(1, own.size, 1, p, own.address, 0, 0, moved(each.contiguous(), 8 * number))
        # Counts of non-zeros add up.
        p, variant, _ = norms.power_of(self.p or 1.0, "float64")
        run = self.place.kernel(norms.FORWARD, "float64", "float64", variant)
        run(1, each.size, 1, p, each.address, 0, 0, exact.address)
        self.place.kernel(norms.SETTLE, self.dtype, self.dtype)(1, *exact.operand(()), result.address, 0)
        return exact


@public
def global_norm(arrays: Iterable[Any], p: float = 2.0, *, target: str | None = None, out: Any = None) -> Any:
    """The p-norm of all elements of `arrays`, which may differ in shape and type. It has no gradient.

    The result is float64 if one of them is, and else float32. It has the kind and the device of the first.

    >>> global_norm([np.float16([[3]]), np.float32([4, 0])])
    array(5., dtype=float32)
    """
    call = Norms("global_norm", arrays, p, target)
    result = Output(call.function, call.like, (), call.dtype, out, call.arrays)
    call.compute(result)
    return result.deliver()
