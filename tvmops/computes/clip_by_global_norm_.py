"""Scale an array by a global norm. The norms themselves are those of `p_norm`."""

from __future__ import annotations

from tvmops.computes.graph import Graph, Map, Step
from tvmops.computes.vector_math import choose

_TINY = 2.0**-64


def scale(graph: Graph) -> list[Step]:
    """x times ``max_norm / (norm + eps)`` in place, if that is below 1 and the norm is at most ``largest``."""
    axes, real, norm = graph.axes("size"), graph.precision, graph.operand("norm", (), "float64")
    factor = graph.number("max_norm") / (norm + graph.number("eps"))
    # A factor too small for the arithmetic is applied in two parts.
    part = choose(factor < _TINY, _TINY, 1, "float64")
    scaled = graph.array("x", axes) * (factor / part).astype(real) * part.astype(real)
    return [Map(axes, {"x": graph.result(scaled)}, only_if=(factor < 1) & (norm <= graph.number("largest")))]
