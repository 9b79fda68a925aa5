"""What the pieces of the head's routines have in common, and the two that end them."""

from __future__ import annotations

import functools

from tvmops.formats.spec import Entry, Kind, Usage, params, sizes, usual
from tvmops.lang import graph as graphs
from tvmops.lang.field import Field, constant, fma, where
from tvmops.lang.graph import Axes, Graph, Map, Scalars, Step
from tvmops.lang.storage import encode
from tvmops.lang.vector_math import scaled

#: The operator that owns the pieces which several share.
OWNER = "linear_cross_entropy"
piece = functools.partial(Entry, is_piece=True)
#: One that sees nothing but arrays in the type of the arithmetic.
real_piece = functools.partial(piece, types=("float32", "float64"), intermediate_types=("float32",))

#: The rows that are kept in all, and the chunk's first among them.
PLACE = (*params(Kind.OPERAND, "kept"), *params(Kind.INTEGER, "first"))
#: What a piece begins with that reads a chunk of logits.
CHUNK = (*sizes("rows classes"), *PLACE, *params(Kind.NUMBER, "logit_scale"), *params(Kind.ARRAY, "logits bias"))
DLOGITS = params(Kind.ARRAY, "dlogits rounded")
#: Most heads have no bias and no class weights. A piece that writes `DLOGITS` then writes one of the two.
PLAIN = Usage(absent=("bias", "teacher_bias", "weight"))
WRITING = tuple(Usage(absent=(*PLAIN.absent, name)) for name in ("dlogits", "rounded"))


def kept_rows(graph: Graph) -> Field:
    """How many of a chunk's rows are kept. A device is also given chunks with fewer than all, or with none."""
    return graph.operand("kept", (), "int64") - graph.integer("first")


def rounded_product(a: Field, b: Field) -> Field:
    """A plain product would fuse into ``peak - z``, and leave the peak itself a gap that is not 0."""
    return fma(a, b, constant(0, a.dtype))


def logit_scale(graph: Graph, whose: str = "") -> Field:
    """The factor on the logits."""
    return graph.number(f"{whose}logit_scale").astype(graph.precision)


def logits_of(graph: Graph, axes: Axes, whose: str = "") -> Field:
    """A chunk's product, with its bias and its scale."""
    product = graph.array(f"{whose}logits", axes)
    if not graph.lacks(f"{whose}bias"):
        product += graph.column(f"{whose}bias", axes[1], default=0)
    return rounded_product(product, logit_scale(graph, whose))


def dlogits_stores(value: Field) -> dict[str, Field]:
    """The stores of `DLOGITS`. The second is in bfloat16, for the products of a head in that type."""
    rounded = {"rounded": encode(value, "bfloat16", may_flush=True)} if value.dtype == "float32" else {}
    return rounded | {"dlogits": value}


def _total(graph: Graph) -> list[Step]:
    """The sum of the rows' losses."""
    axes = graph.axes("size")
    summed = graphs.total(graph.array("losses", axes))
    return [Map(axes, sums=(summed,)), Scalars({"reduced": summed.astype(graph.precision)})]


def _finish(graph: Graph) -> list[Step]:
    """``values · factor``, rounded to the kernel's type. The result may take the place of the values."""
    axes = graph.axes("size")
    values = graph.array("values", axes, graph.precision)
    finished = where(values.equals(0), values, scaled(values, graph.operand("factor", ())))
    return [Map(axes, {"result": graph.result(finished)})]


TOTAL = real_piece(OWNER, "total", (*sizes("size"), *params(Kind.ARRAY, "losses reduced")), _total, is_piece=False)
FINISH = Entry(
    OWNER,
    "finish",
    (*sizes("size"), *params(Kind.OPERAND, "factor"), *params(Kind.ARRAY, "values result")),
    _finish,
    usages=usual(),
    intermediate_types=("float32",),
)
