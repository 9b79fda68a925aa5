"""One norm over many arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvmops.arrays import device, operands
from tvmops.arrays.array import Array, Inputs, constant
from tvmops.arrays.output import Output
from tvmops.ops.declaration import declare
from tvmops.ops.families import norms
from tvmops.ops.families.list_norm import ENTRIES, Arrays, ListNorm
from tvmops.tracing.call import Saved


class _GlobalNorm(ListNorm):
    """The residual is the float64 norm."""

    def prepare(self, arrays: Arrays, p: float = 2.0) -> Inputs:
        """The p-norm of all elements of `arrays`, which may differ in shape and type.

        The result is float64 if one of them is, and else float32. It has the kind and the device of the first.

        >>> global_norm([np.float16([[3]]), np.float32([4, 0])])
        array(5., dtype=float32)
        """
        return self.checked(arrays, p)

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        arrays = self.here(inputs)
        result, exact = self.result(arrays, out), self.keep(arrays[0], (), "float64") if for_backward else None
        self.measure(self.tabled(arrays), result.address, exact)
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
        exact = self.residuals[0] if self.residuals else self.measure(self.tabled(arrays), 0)
        return tuple(
            self._gradient(upstream, x, exact) if need else None for x, need in zip(arrays, needs, strict=True)
        )


(global_norm,) = declare("global_norm", _GlobalNorm, (*ENTRIES, norms.GRADIENT))
