"""An array over its p-norm along an axis, and the gradient of that.

For p of 2 the norm is taken here, while the row is in cache. For any other p it is given, in float64.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvmops import dtypes
from tvmops.arrays import adapters, device, operands, validate
from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.output import Output
from tvmops.formats.spec import Domain, Entry, Kind, Param, params, sizes, usual
from tvmops.lang.field import Field, at_least, constant, is_nan, where
from tvmops.lang.graph import Axes, Graph, Reduce, Step, total
from tvmops.lang.vector_math import FORMATS, choose, scaled, with_sign_of
from tvmops.ops.declaration import (
    Floats,
    NotNegative,
    declare,
)
from tvmops.ops.families import norms
from tvmops.runtime.places import Address
from tvmops.tracing.call import Call, Saved


class _Divisor(NamedTuple):
    #: ``max(norm, eps)``, in the carried form of `p_norm`.
    carried: Field
    is_eps: Field

    def into(self, value: Field) -> Field:
        return value * norms.shift_of(self.carried) / abs(self.carried)


def _divisor(graph: Graph, axes: Axes, x: Field) -> _Divisor:
    if graph.variant == "2":
        base, factor, *_ = norms.small_power(graph, abs(x), constant(2, "float64"), axes[1:2])
    else:
        base, factor = graph.array("norm", axes[::2], "float64"), constant(1, "float64")
    # The carried form cannot hold a smaller eps than this, and no norm that it can hold tells them apart.
    eps = graph.number("eps")
    eps = where(eps > 0, at_least(eps, FORMATS[graph.precision].smallest * 2.0**-64), eps)
    is_eps = base * factor < eps
    return _Divisor(norms.carry(graph, where(is_eps, eps, base), where(is_eps, 1, factor)), is_eps)


def _forward(graph: Graph) -> list[Step]:
    """``x / max(norm, eps)``."""
    axes = graph.axes("outer length inner")
    x = graph.array("x", axes)
    return [Reduce(axes, {"normalized": graph.result(_divisor(graph, axes, x).into(x))})]


def _norm_slope(graph: Graph, axes: Axes, x: Field, divisor: _Divisor) -> Field:
    """The norm's derivative, for any p. At p = ±inf the ties share it."""
    p, magnitude = graph.number("p"), abs(x)
    is_tie = divisor.into(magnitude).equals(1)
    ties = total(choose(is_tie, 1, 0, graph.precision), axes[1:2]).astype(graph.precision)
    slope = where(abs(p) < math.inf, norms.any_slope(p, magnitude, divisor.carried), where(is_tie, 1 / ties, 0))
    return with_sign_of(x, where(p.equals(0) | magnitude.equals(0), 0, slope))


def _gradient(graph: Graph) -> list[Step]:
    """``scale · (g - slope · Σ g·y) / norm``, with y the result and slope the norm's derivative."""
    axes = graph.axes("outer length inner")
    x, upstream = (
        graph.array("x", axes),
        graph.array("grad_output", axes) * graph.number("scale").astype(graph.precision),
    )
    divisor = _divisor(graph, axes, x)
    y = divisor.into(x)
    along = total(upstream * y, axes[1:2]).astype(graph.precision)
    if graph.variant == "2":
        lost = y * along
    else:
        lost = where(is_nan(along), along, scaled(along, _norm_slope(graph, axes, x, divisor)))
    return [Reduce(axes, {"dx": graph.result(divisor.into(upstream - where(divisor.is_eps, 0, lost)))})]


def _domain(_: str, variant: str) -> Domain:
    return {"p": ((2, 2) if variant == "2" else (-math.inf, math.inf),), "eps": ((0, sys.float_info.max),)}


def _entry(step: str, compute: Callable[[Graph], list[Step]], *own: Param) -> Entry:
    shared = (*sizes("outer length inner"), *params(Kind.NUMBER, "p eps"), *params(Kind.ARRAY, "x norm"))
    return Entry("normalize", step, (*shared, *own), compute, ("2", "general"), domain=_domain, usages=usual())


_FORWARD = _entry("forward", _forward, *params(Kind.ARRAY, "normalized"))
_GRADIENT = _entry("gradient", _gradient, *params(Kind.NUMBER, "scale"), *params(Kind.ARRAY, "grad_output dx"))


class _Normalize(Call):
    inputs = ("x",)

    def prepare(
        self, x: Floats, p: float = 2.0, *, axis: int | Sequence[int] | None = -1, eps: NotNegative = 1e-12
    ) -> Inputs:
        """``x / max(p_norm(x, p, axis=axis), eps)``, in the shape of x. The norm need not fit the type of x.

        >>> normalize(np.array([[3e20, 4e20], [0, 0]], np.float32))
        array([[0.6, 0.8],
               [0. , 0. ]], dtype=float32)
        """
        self.locate("x", x)
        name, array = self.name, x if self.is_companion else adapters.autocast(x, "norm")
        self.power, self.eps = norms.power_of(p, array.dtype), eps
        self.view, *further = norms.views(array.shape, validate.axes(name, axis, "x", array.shape))
        if further:
            raise validate.bad_value(name, "axis", f"is {axis}", "one axis, or several that are adjacent")
        return (array,)

    def _launch(self, entry: Entry, x: Array, *last: Address | float) -> None:
        if not x.size:
            return
        (outer, _, inner), values, (p, variant, precision) = self.view, x.contiguous(), self.power
        if norm := None if variant == "2" else device.scratch(self.place, (outer * inner,), "float64"):
            self.place.kernel(norms.FORWARD, x.dtype, precision, variant)(*self.view, p, values, 0, 0, norm.address)
        run = self.place.kernel(entry, x.dtype, dtypes.PRECISION[x.dtype], "2" if variant == "2" else "general")
        run(*self.view, p, self.eps, values, norm.address if norm else 0, *last)

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        (x,) = self.here(inputs)
        result = Output(self.name, x, x.shape, x.dtype, out, (x,), x)
        self._launch(_FORWARD, x, result.address)
        return result.deliver()

    def _gradient(self, upstream: Array, scale: float, x: Array, out: Any) -> Any:
        upstream, x = self.take("grad_output", upstream), self.take("x", x)
        dx = Output(self.name, x, x.shape, x.dtype, out, (x, upstream))
        self._launch(_GRADIENT, x, scale, upstream.contiguous(), dx.address)
        return dx.deliver()

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        return (self._gradient(grad_output, 1.0, saved()[0], None),)

    def gradient(self, inputs: Inputs, out: Any, grad_output: Any) -> Any:
        (x,) = inputs
        return self._gradient(*operands.full_grad_output(self.name, grad_output, self.place, x.shape, x.dtype), x, out)


normalize, normalize_grad = declare(
    "normalize",
    _Normalize,
    (_FORWARD, _GRADIENT, norms.FORWARD),
    grad="""The gradient of `normalize`. Where the norm is below `eps`, it is ``grad_output / eps``.

    `grad_output` is a number, or an array of the type of x that broadcasts to it. At p = ±inf, ties share the slope.

    >>> normalize_grad([1.0, 0.0], [3.0, 4.0])
    array([ 0.128, -0.096])
    """,
)
