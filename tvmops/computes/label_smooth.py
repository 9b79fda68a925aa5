"""Label smoothing and its gradient."""

from __future__ import annotations

import math

from tvmops.computes.field import Field, where
from tvmops.computes.graph import Graph, Map, Step
from tvmops.computes.vector_math import choose


def _share(fraction: Field, value: Field) -> Field:
    """The product, where none of infinity is 0."""
    fraction = fraction.astype(value.dtype)
    vanishing = choose(fraction.equals(0), math.inf, math.nan, value.dtype)
    return where(abs(value).equals(vanishing), 0, fraction * value)


def forward(graph: Graph) -> list[Step]:
    """``(1-ε)·x + ε·prior``. As an operand, x may hold integers."""
    axes, epsilon = graph.axes("size"), graph.number("epsilon")
    smoothed = _share(1 - epsilon, graph.operand("x", axes)) + _share(epsilon, graph.operand("prior", axes))
    return [Map(axes, {"smoothed": graph.result(smoothed)})]


def gradient(graph: Graph) -> list[Step]:
    """``(1-ε)·grad_output``."""
    axes = graph.axes("size")
    return [Map(axes, {"dx": graph.result(_share(1 - graph.number("epsilon"), graph.operand("grad_output", axes)))})]
