"""The pieces that make a chunk's logits, and those that take their gradient back through the layer."""

from __future__ import annotations

import functools
import sys

from tvmops import dtypes
from tvmops.formats.spec import Kind, Usage, params, sizes, usual
from tvmops.lang import graph as graphs
from tvmops.lang.field import where
from tvmops.lang.graph import Graph, Matmul, Move, Reduce, Step
from tvmops.lang.storage import stored_as
from tvmops.lang.vector_math import tanh
from tvmops.ops.families import products
from tvmops.ops.families.head import pieces
from tvmops.ops.families.head.pieces import CHUNK, DLOGITS, OWNER, PLACE, WRITING, kept_rows, piece, real_piece


def _move(graph: Graph, widens: bool = False, scatters: bool = False) -> list[Step]:
    """A chunk's rows out of a matrix, or back into one."""
    axes = graph.axes("rows features")
    values = graph.array("values", axes, None if widens else stored_as(graph.dtype))
    return [Move(axes, "result", values, kept_rows(graph), scatters)]


def _project(graph: Graph, is_mixed: bool = False) -> list[Step]:
    """``left · right``, in the type of the arithmetic. If it `is_mixed`, the left factor has that type too."""
    value = products.product(graph, left_type=graph.precision if is_mixed else None)
    return [Matmul("result", value, is_steady=True, limits={value.axes[0]: kept_rows(graph)})]


def _accumulate(graph: Graph, is_rounded: bool = False) -> list[Step]:
    """``left · right``, added to the result if ``accumulate``. The left factor is dlogits, or their transpose."""
    value = products.product(graph, left_type=None if is_rounded else graph.precision)
    (rows, depth), adds, kept = value.inputs[0].axes, graph.integer("accumulate") > 0, kept_rows(graph)
    is_transposed, has_work = graph.integer("left_transposed") > 0, (kept > 0) | ~adds
    limits = {
        rows: where(is_transposed, where(has_work, graph.integer("rows"), 0), kept),
        depth: where(is_transposed, kept, graph.integer("depth")),
    }
    return [Matmul("result", value + where(adds, graph.array("result", value.axes, graph.precision), 0), limits=limits)]


def _bias_sums(graph: Graph) -> list[Step]:
    """The sums over the middle axis, added to the result unless the chunk is the first."""
    axes = graph.axes("outer length inner")
    sums = graphs.total(graph.array("values", axes), axes[1:2]).astype(graph.precision)
    earlier = where(graph.integer("first") > 0, graph.array("result", axes[::2]), 0)
    return [Reduce(axes, {"result": sums + earlier}, limits={axes[1]: kept_rows(graph)})]


def _cap(graph: Graph) -> list[Step]:
    """``softcap · tanh(logits / softcap)``, which may take the product's place, and its derivative by the product."""
    axes, real, softcap = graph.axes("rows classes"), graph.precision, graph.number("softcap")
    product = graph.array("logits", axes) + graph.column("bias", axes[1], default=0)
    value, slope = tanh(product * (graph.number("logit_scale") / softcap).astype(real))
    stores = {"capped": value * softcap.astype(real), "steepness": slope * pieces.logit_scale(graph)}
    return [Reduce(axes, stores, flush_subnormals=True, limits={axes[0]: kept_rows(graph)}, is_steady=True)]


def _steepen(graph: Graph) -> list[Step]:
    """From the gradient by the capped logits to that by the product."""
    axes = graph.axes("rows classes")
    stores = pieces.dlogits_stores(graph.array("values", axes) * graph.array("steepness", axes))
    return [Reduce(axes, stores, flush_subnormals=True, limits={axes[0]: kept_rows(graph)})]


_MOVE = (*sizes("rows features"), *PLACE, *params(Kind.ARRAY, "order values result"))
_PROJECT = (*products.SHAPE, *PLACE, *params(Kind.ARRAY, "left right result"))
_ACCUMULATE = (*_PROJECT, *params(Kind.INTEGER, "accumulate"))
#: A call on a half type needs these in float32 if its other factor has that type.
_any_type = functools.partial(piece, OWNER, intermediate_types=("float32",))

GATHER = _any_type("gather", _MOVE, _move)
WIDEN = piece(OWNER, "widen", _MOVE, functools.partial(_move, widens=True), types=dtypes.HALVES)
SCATTER = real_piece(OWNER, "scatter", _MOVE, functools.partial(_move, scatters=True))
PROJECT = _any_type("project", _PROJECT, _project, tuned_as="logits")
PROJECT_MIXED = piece(OWNER, "project_mixed", _PROJECT, functools.partial(_project, is_mixed=True), types=dtypes.HALVES)
ACCUMULATE = _any_type("accumulate", _ACCUMULATE, _accumulate, tuned_as="product")
ACCUMULATE_ROUNDED = piece(
    OWNER, "accumulate_rounded", _ACCUMULATE, functools.partial(_accumulate, is_rounded=True), types=("bfloat16",)
)
BIAS_SUMS = real_piece(
    OWNER, "bias_sums", (*sizes("outer length inner"), *PLACE, *params(Kind.ARRAY, "values result")), _bias_sums
)
CAP = real_piece(
    OWNER,
    "cap",
    (*CHUNK, *params(Kind.NUMBER, "softcap"), *params(Kind.ARRAY, "capped steepness")),
    _cap,
    domain=lambda *_: {"softcap": ((sys.float_info.min, sys.float_info.max),)},
    usages=usual(Usage(absent=("bias",)), Usage(absent=("bias", "steepness"))),
)
STEEPEN = real_piece(
    OWNER,
    "steepen",
    (*sizes("rows classes"), *PLACE, *params(Kind.ARRAY, "values steepness"), *DLOGITS),
    _steepen,
    usages=usual(*WRITING),
)
ENTRIES = (GATHER, WIDEN, SCATTER, PROJECT, PROJECT_MIXED, ACCUMULATE, ACCUMULATE_ROUNDED, BIAS_SUMS, CAP, STEEPEN)
