"""One norm over many arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tvmops import frameworks
from tvmops.frameworks import device, ndarray
from tvmops.frameworks.array import Array, constant
from tvmops.frameworks.call import Call, Inputs, Saved
from tvmops.frameworks.public import public
from tvmops.ops import checks, operands
from tvmops.ops import p_norm as norms
from tvmops.ops.output import Output
from tvmops.runtime.places import Address, moved

ENTRIES = norms.FORWARD, norms.SETTLE, norms.GRADIENT
_NOTHING = ndarray.wrap(np.empty(0, np.float32))


def as_list(function: str, arrays: Any) -> list[Any]:
    """The argument ``arrays``, which may be a single one."""
    if frameworks.is_array(arrays):
        return [arrays]
    if not isinstance(arrays, Iterable) or isinstance(arrays, str | dict):
        raise checks.bad_type(function, "arrays", f"is {type(arrays).__name__} {arrays!r:.40}", "a list of arrays")
    return list(arrays)


class Norms(Call):
    """Each array has a launch of its own, and their norms meet on their device. The residual is the float64 norm."""

    def prepare(self, name: str, arrays: list[Any], p: Any, target: Any) -> list[Array]:
        """Check the arguments, and return the inputs."""
        self.name, self.p, self.differentiable = name, checks.number(name, "p", p), len(arrays)
        self.inputs = tuple(f"arrays[{number}]" for number in range(len(arrays)))
        given = [checks.floats(name, *named) for named in zip(self.inputs, arrays, strict=True)]
        if self.p < 0 and not any(array.size for array in given):
            raise checks.bad_value(name, "arrays", "has no elements", "some, as p < 0")
        first = given[0] if given else _NOTHING
        widest = next((array for array in given if array.dtype == "float64"), first)
        self.dtype = "float64" if widest.dtype == "float64" else "float32"
        self.place = checks.place(name, target, "arrays[0]", first)
        if widest is not first:
            checks.place(name, self.place.device.target, self.inputs[given.index(widest)], widest)
        return given

    def result(self, arrays: Inputs, out: Any) -> Output:
        """Where the norm of arrays that are `here` goes."""
        like = arrays[0] if arrays else device.take(self.place, _NOTHING)
        return Output(self.name, like, (), self.dtype, out, arrays)

    def measure(self, arrays: Inputs, rounded: Address, exact: Array | None = None) -> Array:
        """Write the norm of arrays that are `here`, and return the float64 one."""
        present = [array for array in arrays if array.size]
        each = device.scratch(self.place, (len(present),), "float64")
        exact = exact or device.scratch(self.place, (), "float64")
        for number, array in enumerate(present):
            p, variant, precision = norms.power_of(self.p, array.dtype)
            run = self.place.kernel(norms.FORWARD, array.dtype, precision, variant)
            own = array if array.in_any_order() is not None else device.copy(array)
            run(1, own.size, 1, p, own.in_any_order(), 0, 0, moved(each.contiguous(), 8 * number))
        # Counts of non-zeros add up.
        p, variant, _ = norms.power_of(self.p or 1.0, "float64")
        run = self.place.kernel(norms.FORWARD, "float64", "float64", variant)
        run(1, each.size, 1, p, each.address, 0, 0, exact.address)
        self.place.kernel(norms.SETTLE, self.dtype, self.dtype)(1, *exact.operand(()), rounded, 0)
        return exact

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        arrays = self.here(inputs)
        result = self.result(arrays, out)
        self.measure(arrays, result.address, self.keep(arrays[0], (), "float64") if for_backward else None)
        return result.deliver()

    def _gradient(self, upstream: Array, x: Array, exact: Array) -> Any:
        (p, variant, precision), order = norms.power_of(self.p, x.dtype), x.order()
        dx, x = Output(self.name, x, x.shape, x.dtype, order=order, for_autograd=True), x.permuted(order)
        carried = device.scratch(self.place, (), precision)
        self.place.kernel(norms.SETTLE, x.dtype, precision)(1, *exact.operand(()), 0, carried.address)
        given = (*carried.operand(x.shape), *operands.slots(upstream, x.shape), *constant(1.0))
        self.place.kernel(norms.GRADIENT, x.dtype, precision, variant)(x.size, p, *given, x.contiguous(), dx.address)
        return dx.deliver()

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        arrays, upstream = self.here(saved()), self.take("grad_output", grad_output)
        exact = self.residuals[0] if self.residuals else self.measure(arrays, 0)
        return tuple(
            self._gradient(upstream, x, exact) if need else None for x, need in zip(arrays, needs, strict=True)
        )


@public
def global_norm(arrays: Iterable[Any], p: float = 2.0, *, target: str | None = None, out: Any = None) -> Any:
    """The p-norm of all elements of `arrays`, which may differ in shape and type.

    The result is float64 if one of them is, and else float32. It has the kind and the device of the first.

    >>> global_norm([np.float16([[3]]), np.float32([4, 0])])
    array(5., dtype=float32)
    """
    call = Norms()
    return frameworks.run(call, call.prepare("global_norm", as_list("global_norm", arrays), p, target), out)
