"""A reduced loss's gradients, taken in its forward pass, with which they share most of their arithmetic."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.context import under_tracer
from tvmops.formats.spec import Entry, Kind, params, sizes
from tvmops.lang.graph import Graph, Map, Step
from tvmops.runtime import kernels
from tvmops.runtime.llvm import CPU
from tvmops.runtime.places import HOST
from tvmops.tracing.call import Call, Saved

#: The types whose gradient may be rounded before the upstream gradient scales it.
_TYPES = ("float32", "float64")
#: A factor outside this range could bring a gradient that has underflowed or overflowed back into view.
_LEAST, _MOST = 2.0**-30, 2.0**30


def _rescale(graph: Graph) -> list[Step]:
    axes = graph.axes("size")
    rescaled = graph.array("dlogits", axes) * graph.number("factor").astype(graph.precision)
    return [Map(axes, {"dlogits": graph.result(rescaled)})]


def rescaling(operator: str, formula: str = "") -> Entry:
    """The entry that multiplies a gradient by a number, in place."""
    scaling = (*sizes("size"), *params(Kind.NUMBER, "factor"), *params(Kind.ARRAY, "dlogits"))
    return Entry(operator, "rescale", scaling, _rescale, types=_TYPES, targets=("llvm",), formula=formula)


class EarlyGradients(Call):
    """A call whose forward pass may leave the gradients for an upstream gradient of 1 in `Call.early`."""

    rescale: Entry

    def may_be_early(self, dtype: str) -> bool:
        """On the host, scaling them later costs little or nothing. A GPU gains nothing: there the passes count."""
        return dtype in _TYPES and self.place is HOST and not under_tracer.get()

    @abc.abstractmethod
    def early_again(self, scale: float, inputs: Inputs, needs: Sequence[bool]) -> Sequence[Array | None]:
        """The gradients for the upstream gradient `scale`, by the kernel of the forward pass."""

    def correction(self, residuals: Sequence[Any]) -> float:
        """A further factor on the early gradients, given the addresses of the residuals."""
        return 1.0

    def scale_in_place(
        self, upstream: float, residuals: Sequence[Any], gradients: Sequence[tuple[str, int, Any]]
    ) -> bool:
        factor = upstream * self.correction(residuals)
        if not _LEAST <= abs(factor) <= _MOST:
            return False
        for dtype, size, address in gradients if factor != 1 else ():
            kernels.kernel(self.rescale, CPU, dtype, dtype)(size, factor, address)
        return True

    def scale_early(self, upstream: Array | float, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        """The result of `Call.backward`."""
        upstream = float(upstream.view()) if isinstance(upstream, Array) else upstream
        residuals = [one.address for one in self.residuals]
        try:
            gradients = (self.early or []).pop()
        except IndexError:
            gradients = ()
        if self.scale_in_place(upstream, residuals, ()):
            # A second backward pass takes the same two steps, so that it gives the same bits.
            gradients = gradients or self.early_again(1.0, saved(), needs)
            self.scale_in_place(upstream, residuals, [(one.dtype, one.size, one.start) for one in gradients if one])
        else:
            del gradients
            gradients = self.early_again(upstream * self.correction(residuals), saved(), needs)
        return tuple([one and one.framework.result(one) for one in gradients])
