"""The plain matrix product, which `mul` and the linear layer both launch."""

from __future__ import annotations

from tvmops import dtypes
from tvmops.arrays.matrix import Matrix
from tvmops.arrays.output import Output
from tvmops.formats.spec import Entry, Kind, params, sizes
from tvmops.lang import graph as graphs
from tvmops.lang.field import Field
from tvmops.lang.graph import Graph, Matmul, Step
from tvmops.runtime.places import Place

#: The parameters that every entry with a product begins with.
SHAPE = (*sizes("rows depth columns"), *params(Kind.INTEGER, "left_transposed right_transposed"))


def shape_of(left: Matrix, right: Matrix) -> tuple[int, ...]:
    """The values of `SHAPE`."""
    return left.rows, left.columns, right.columns, left.column_major, right.column_major


def product(graph: Graph, left_type: str | None = None, right_type: str | None = None) -> Field:
    """That of the arrays ``left`` and ``right``. Each has the kernel's type, unless it is given another."""
    rows, depth, columns = graph.axes("rows depth columns")
    left = graph.floats("left", (rows, depth), left_type or graph.dtype)
    return graphs.product(left, graph.floats("right", (depth, columns), right_type or graph.dtype))


def _scaled(graph: Graph) -> list[Step]:
    """``scale · left · right``."""
    return [Matmul("result", graph.result(product(graph) * graph.number("scale").astype(graph.precision)))]


SCALED = Entry(
    "mul", "forward", (*SHAPE, *params(Kind.NUMBER, "scale"), *params(Kind.ARRAY, "left right result")), _scaled
)


def multiply(place: Place, dtype: str, left: Matrix, right: Matrix, scale: float, result: Output) -> None:
    """Launch `SCALED`."""
    kernel = place.kernel(SCALED, dtype, dtypes.PRECISION[dtype])
    kernel(*shape_of(left, right), scale, left.address, right.address, result.address)
