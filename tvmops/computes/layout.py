"""Bring an array into the form that kernels read."""

from __future__ import annotations

from tvmops.computes.graph import Copy, Graph, Map, Step


def copy(graph: Graph) -> list[Step]:
    """A copy between any two layouts. The variant names the elements' size."""
    axes = graph.axes(" ".join(name for name in graph.entry.slots() if name.startswith("axis")))
    return [Copy(axes, graph.variant)]


def convert(graph: Graph) -> list[Step]:
    """An array of any type, in the kernel's type."""
    axes = graph.axes("size")
    return [Map(axes, {"converted": graph.result(graph.operand("values", axes))})]
