"""The matrix product. Its gradients are the same product with one factor transposed."""

from __future__ import annotations

from tvmops.computes.graph import Graph, Matmul, Step, product


def forward(graph: Graph) -> list[Step]:
    """``scale · left · right``."""
    rows, depth, columns = graph.axes("rows depth columns")
    left, right = graph.array("left", (rows, depth)), graph.array("right", (depth, columns))
    return [Matmul("result", graph.result(product(left, right) * graph.number("scale").astype(graph.precision)))]
