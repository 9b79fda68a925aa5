"""Label smoothing and its gradient."""

from __future__ import annotations

from tvmops.computes.field import Field
from tvmops.computes.graph import Graph, Map, Step
from tvmops.computes.vector_math import scaled


def _share(fraction: Field, value: Field) -> Field:
    return scaled(fraction.astype(value.dtype), value)


def forward(graph: Graph) -> list[Step]:
    """``(1-ε)·x + ε·prior``. As an operand, x may hold integers."""
    axes, epsilon = graph.axes("size"), graph.number("epsilon")
    smoothed = _share(1 - epsilon, graph.operand("x", axes)) + _share(epsilon, graph.operand("prior", axes))
    return [Map(axes, {"smoothed": graph.result(smoothed)})]


def gradient(graph: Graph) -> list[Step]:
    """``(1-ε)·grad_output``."""
    axes = graph.axes("size")
    return [Map(axes, {"dx": graph.result(_share(1 - graph.number("epsilon"), graph.operand("grad_output", axes)))})]
