"""The pieces of the cross-entropy of a linear layer, which is taken a chunk of rows at a time.

Logits, their gradient and the sums of the three gradients are all held in the type of the arithmetic.
"""

from __future__ import annotations

from tvmops.lang import graph as graphs
from tvmops.lang.field import Field, constant, fma, where
from tvmops.lang.graph import Graph, Map, Matmul, Reduce, Scalars, Step
from tvmops.lang.vector_math import scaled, tanh
from tvmops.ops.families import products, softmax_steps
from tvmops.ops.families.cross_entropy_steps import terms
from tvmops.ops.families.loss_steps import divisor_of, reciprocal


def labels(graph: Graph) -> list[Step]:
    """For all rows: each one's class, weight and upstream gradient, and the divisor."""
    rows, classes = graph.axes("rows classes")
    read, count, faults = softmax_steps.read_labels(graph, (rows,), classes, counts_weights=True)
    stores = {"label": read.label, "row_weight": read.weight, "upstream": graph.operand("grad_output", (rows,))}
    divisor = divisor_of(graph, count)
    return [*softmax_steps.look_at_labels(graph, (rows,), stores, count, faults), Scalars({"divisor": divisor})]


def logits(graph: Graph) -> list[Step]:
    """``left · right``, not rounded to the kernel's type. A token's logits do not depend on the rest of its batch."""
    return [Matmul("result", products.product(graph), is_steady=True)]


def _rounded_product(a: Field, b: Field) -> Field:
    """A plain product would fuse into ``peak - z``, and leave the peak itself a gap that is not 0."""
    return fma(a, b, constant(0, a.dtype))


def both(graph: Graph) -> list[Step]:
    """A chunk's losses over the divisor, and the gradient by its product, which may take the product's place."""
    axes, real, divisor = graph.axes("outer length inner"), graph.precision, graph.operand("divisor", (), "float64")
    rows, scale = axes[::2], graph.number("logit_scale")
    z, steepness = graph.array("logits", axes) + graph.column("bias", axes[1], default=0), scale.astype(real)
    if graph.variant == "capped":
        value, slope = tanh(z * (scale / graph.number("softcap")).astype(real))
        z, steepness = _rounded_product(value, graph.number("softcap").astype(real)), slope * steepness
    else:
        z = _rounded_product(z, steepness)
    known = softmax_steps.Rows(graph.array("label", rows, "int32"), graph.array("row_weight", rows))
    loss, slope, _ = terms(graph, axes, z, known)
    skipped, factor = (known.label < 0) | divisor.equals(0), reciprocal(graph, divisor)
    dlogits = softmax_steps.gradient_of(slope, graph.array("upstream", rows) * factor * steepness, skipped)
    return [Reduce(axes, {"losses": where(skipped, 0, loss * factor), "dlogits": dlogits}, flush_subnormals=True)]


def kept(graph: Graph) -> list[Step]:
    """x with zeros in its ignored rows, whose NaN would otherwise reach the weight's gradient."""
    axes = graph.axes("rows features")
    skipped = (graph.operand("label", axes[:1], "int64") < 0) | graph.operand("divisor", (), "float64").equals(0)
    return [Map(axes, {"kept": where(skipped, 0, graph.array("x", axes))})]


def product(graph: Graph) -> list[Step]:
    """``left · right``, added to the result if ``accumulate``. Only the right factor has the kernel's type."""
    value = products.product(graph, left_type=graph.precision)
    earlier = graph.array("result", value.axes, graph.precision)
    return [Matmul("result", value + where(graph.integer("accumulate") > 0, earlier, 0))]


def columns(graph: Graph) -> list[Step]:
    """The sums over the middle axis, added to the result if ``accumulate``."""
    axes = graph.axes("outer length inner")
    sums = graphs.total(graph.array("values", axes), axes[1:2]).astype(graph.precision)
    return [
        Reduce(axes, {"result": sums + where(graph.integer("accumulate") > 0, graph.array("result", axes[::2]), 0)})
    ]


def total(graph: Graph) -> list[Step]:
    """The sum of the rows' losses."""
    axes = graph.axes("size")
    summed = graphs.total(graph.array("losses", axes))
    return [Map(axes, sums=(summed,)), Scalars({"reduced": summed.astype(graph.precision)})]


def finish(graph: Graph) -> list[Step]:
    """``values · factor``, rounded to the kernel's type. The result may take the place of the values."""
    axes = graph.axes("size")
    values = graph.array("values", axes, graph.precision)
    return [
        Map(
            axes, {"result": graph.result(where(values.equals(0), values, scaled(values, graph.operand("factor", ()))))}
        )
    ]
