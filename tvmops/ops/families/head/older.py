"""`linear_cross_entropy` as release 0.1.0 ran it, for its bundles and for the C programs that call these entries.

It multiplies the ignored rows too, and takes neither `sample_weight`, `z_loss` nor mixed types.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

from tvmops import dtypes
from tvmops.formats.spec import Domain, Entry, Kind, Operand, params, sizes
from tvmops.lang import graph as graphs
from tvmops.lang.field import where
from tvmops.lang.graph import Graph, Map, Matmul, Reduce, Scalars, Step
from tvmops.lang.vector_math import tanh
from tvmops.ops.families import products, softmax_steps
from tvmops.ops.families.cross_entropy_steps import terms
from tvmops.ops.families.head import chunks
from tvmops.ops.families.head.pieces import OWNER, TOTAL, rounded_product
from tvmops.ops.families.loss import MOST_CLASSES
from tvmops.ops.families.loss_steps import divisor_of, reciprocal
from tvmops.tracing.routines import Launcher


def _labels(graph: Graph) -> list[Step]:
    """For all rows: each one's class, weight and upstream gradient, and the divisor."""
    rows, classes = graph.axes("rows classes")
    read, count, faults = softmax_steps.read_labels(graph, (rows,), classes, counts_weights=True)
    stores = {"label": read.label, "row_weight": read.weight, "upstream": graph.operand("grad_output", (rows,))}
    divisor = divisor_of(graph, count)
    return [*softmax_steps.look_at_labels(graph, (rows,), stores, count, faults), Scalars({"divisor": divisor})]


def _logits(graph: Graph) -> list[Step]:
    """``left · right``, not rounded to the kernel's type."""
    return [Matmul("result", products.product(graph), is_steady=True)]


def _both(graph: Graph) -> list[Step]:
    """A chunk's losses over the divisor, and the gradient by its product, which may take the product's place."""
    axes, real, divisor = graph.axes("outer length inner"), graph.precision, graph.operand("divisor", (), "float64")
    rows, scale = axes[::2], graph.number("logit_scale")
    z, steepness = graph.array("logits", axes) + graph.column("bias", axes[1], default=0), scale.astype(real)
    if graph.variant == "capped":
        value, slope = tanh(z * (scale / graph.number("softcap")).astype(real))
        z, steepness = rounded_product(value, graph.number("softcap").astype(real)), slope * steepness
    else:
        z = rounded_product(z, steepness)
    known = softmax_steps.Rows(graph.array("label", rows, "int32"), graph.array("row_weight", rows))
    loss, slope, _ = terms(graph, axes, z, known)
    skipped, factor = (known.label < 0) | divisor.equals(0), reciprocal(graph, divisor)
    dlogits = softmax_steps.gradient_of(slope, graph.array("upstream", rows) * factor * steepness, skipped)
    return [Reduce(axes, {"losses": where(skipped, 0, loss * factor), "dlogits": dlogits}, flush_subnormals=True)]


def _kept(graph: Graph) -> list[Step]:
    """x with zeros in its ignored rows, whose NaN would otherwise reach the weight's gradient."""
    axes = graph.axes("rows features")
    skipped = (graph.operand("label", axes[:1], "int64") < 0) | graph.operand("divisor", (), "float64").equals(0)
    return [Map(axes, {"kept": where(skipped, 0, graph.array("x", axes))})]


def _product(graph: Graph) -> list[Step]:
    """``left · right``, added to the result if ``accumulate``. Only the right factor has the kernel's type."""
    value = products.product(graph, left_type=graph.precision)
    earlier = graph.array("result", value.axes, graph.precision)
    return [Matmul("result", value + where(graph.integer("accumulate") > 0, earlier, 0))]


def _columns(graph: Graph) -> list[Step]:
    """The sums over the middle axis, added to the result if ``accumulate``."""
    axes = graph.axes("outer length inner")
    sums = graphs.total(graph.array("values", axes), axes[1:2]).astype(graph.precision)
    earlier = where(graph.integer("accumulate") > 0, graph.array("result", axes[::2]), 0)
    return [Reduce(axes, {"result": sums + earlier})]


def _domain(_: str, variant: str) -> Domain:
    softcap = (0, 0) if variant == "plain" else (sys.float_info.min, sys.float_info.max)
    return {"length": ((1, MOST_CLASSES),), "label_smoothing": ((0, 1),), "softcap": (softcap,)}


_entry = functools.partial(Entry, OWNER)
_real = functools.partial(_entry, types=("float32", "float64"), intermediate_types=("float32",))
_ACCUMULATE, _FACTORS = params(Kind.INTEGER, "accumulate"), params(Kind.ARRAY, "left right result")
ENTRIES = _LABELS, LOGITS, _BOTH, _KEPT, _PRODUCT, _COLUMNS = (
    _real(
        "labels",
        (
            *sizes("rows classes"),
            *params(Kind.INTEGER, "ignore_index label_rules counted"),
            *params(Kind.OPERAND, "labels normalizer grad_output"),
            *params(Kind.ARRAY, "weight label row_weight upstream divisor"),
        ),
        _labels,
    ),
    _entry("logits", (*products.SHAPE, *_FACTORS), _logits),
    _real(
        "both",
        (
            *sizes("outer length inner"),
            *params(Kind.NUMBER, "label_smoothing logit_scale softcap"),
            *params(Kind.OPERAND, "divisor"),
            *params(Kind.ARRAY, "logits bias weight label row_weight upstream losses dlogits"),
        ),
        _both,
        ("plain", "capped"),
        domain=_domain,
    ),
    _entry(
        "kept", (*sizes("rows features"), *params(Kind.OPERAND, "label divisor"), *params(Kind.ARRAY, "x kept")), _kept
    ),
    _entry("product", (*products.SHAPE, *_ACCUMULATE, *_FACTORS), _product, intermediate_types=("float32",)),
    _real("columns", (*sizes("outer length inner"), *_ACCUMULATE, *params(Kind.ARRAY, "values result")), _columns),
)


def run(run: Launcher, dtype: str, given: Any) -> None:
    """The sequence, for the arguments of the routine of `linear_cross_entropy`."""
    real, rows, classes, features = dtypes.PRECISION[dtype], given.rows, given.classes, given.features
    label, row_weight, upstream, own_losses = run.scratch(rows, "int32", real, real, real)
    (divisor,), losses = run.scratch(1, "float64"), given.losses or (given.reduced and own_losses)
    shared = ("rows", "classes", "ignore_index", "label_rules", "counted", "labels", "normalizer", "grad_output")
    run.launch(
        _LABELS,
        real,
        **{name: getattr(given, name) for name in (*shared, "weight")},
        **{"label": label, "row_weight": row_weight, "upstream": upstream, "divisor": divisor},
    )
    divisor = Operand(divisor, dtypes.CODE["float64"], 0.0, 1, 1, 1, 1)
    most = max(chunks.CHUNK_BYTES // max((classes + features) * dtypes.ITEMSIZE[real], 1), 1)
    step = math.ceil(rows / math.ceil(rows / most)) if rows else 1
    (z,), (kept,) = (run.scratch(min(step, rows) * width, real) for width in (classes, features * bool(given.dw)))

    def multiply(entry: Entry, dtype: str, when: Any, *arguments: Any) -> None:
        run.launch(entry, dtype, when, **dict(zip(entry.slots(), arguments, strict=True)))

    # Without rows there is one empty chunk, which makes the gradients 0.
    for first in range(0, max(rows, 1), step):
        count, x, later = min(step, rows - first), run.moved(given.x, first * features, dtype), first > 0
        own_label, dx = run.moved(label, first, "int32"), run.moved(given.dx, first * features, real)
        multiply(LOGITS, dtype, 1, count, features, classes, 0, not given.w_transposed, x, given.w, z)
        run.launch(
            _BOTH,
            real,
            **{name: getattr(given, name) for name in ("label_smoothing", "logit_scale", "softcap", "bias", "weight")},
            **{"outer": count, "length": classes, "inner": 1, "divisor": divisor, "logits": z, "label": own_label},
            row_weight=run.moved(row_weight, first, real),
            upstream=run.moved(upstream, first, real),
            losses=run.moved(losses, first, real),
            dlogits=z if given.dx or given.dw or given.dbias else 0,
        )
        multiply(_PRODUCT, dtype, dx, count, classes, features, 0, given.w_transposed, 0, z, given.w, dx)
        labels = Operand(own_label, dtypes.CODE["int32"], 0.0, 1, 1, max(count, 1), 1)
        run.launch(_KEPT, dtype, given.dw, rows=count, features=features, label=labels, divisor=divisor, x=x, kept=kept)
        multiply(_PRODUCT, real, given.dw, classes, count, features, 1, 0, later, z, kept, given.dw)
        multiply(_COLUMNS, real, given.dbias, 1, count, classes, later, z, given.dbias)
    run.launch(TOTAL, real, given.reduced, size=rows, losses=losses, reduced=given.reduced)
