"""An array over its p-norm along an axis, and the gradient of that.

For p of 2 the norm is taken here, while the row is in cache. For any other p it is given, in float64.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tvmops.computes import p_norm
from tvmops.computes.field import Field, at_least, constant, is_nan, where
from tvmops.computes.graph import Axes, Graph, Reduce, Step, total
from tvmops.computes.vector_math import FORMATS, choose, scaled, with_sign_of


class _Divisor(NamedTuple):
    #: ``max(norm, eps)``, in the carried form of `p_norm`.
    carried: Field
    is_eps: Field

    def into(self, value: Field) -> Field:
        return value * p_norm.shift_of(self.carried) / abs(self.carried)


def _divisor(graph: Graph, axes: Axes, x: Field) -> _Divisor:
    if graph.variant == "2":
        base, factor = p_norm.small_power(graph, abs(x), constant(2, "float64"), axes[1:2])
    else:
        base, factor = graph.array("norm", axes[::2], "float64"), constant(1, "float64")
    # The carried form cannot hold a smaller eps than this, and no norm that it can hold tells them apart.
    eps = graph.number("eps")
    eps = where(eps > 0, at_least(eps, FORMATS[graph.precision].smallest * 2.0**-64), eps)
    is_eps = base * factor < eps
    return _Divisor(p_norm.carry(graph, where(is_eps, eps, base), where(is_eps, 1, factor)), is_eps)


def forward(graph: Graph) -> list[Step]:
    """``x / max(norm, eps)``."""
    axes = graph.axes("outer length inner")
    x = graph.array("x", axes)
    return [Reduce(axes, {"normalized": graph.result(_divisor(graph, axes, x).into(x))})]


def _norm_slope(graph: Graph, axes: Axes, x: Field, divisor: _Divisor) -> Field:
    """The norm's derivative, for any p. At p = ±inf the ties share it."""
    p, magnitude = graph.number("p"), abs(x)
    is_tie = divisor.into(magnitude).equals(1)
    ties = total(choose(is_tie, 1, 0, graph.precision), axes[1:2]).astype(graph.precision)
    slope = where(abs(p) < math.inf, p_norm.any_slope(p, magnitude, divisor.carried), where(is_tie, 1 / ties, 0))
    return with_sign_of(x, where(p.equals(0) | magnitude.equals(0), 0, slope))


def gradient(graph: Graph) -> list[Step]:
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
