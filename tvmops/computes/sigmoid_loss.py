"""What the sigmoid losses share: labels, weights, the divisor, and the passes over the logits."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from tvmops.computes.field import Field, where
from tvmops.computes.graph import Axes, Graph, Map, Scalars, Step, position, total
from tvmops.computes.loss import has_rule, is_ignored, refusal, rescale
from tvmops.computes.vector_math import choose, exp_of_minus, log1p, scaled, times
from tvmops.runtime.labels import COUNT_LATE, IGNORE_INDEX, IGNORE_NEGATIVE, NEGATIVE_IS_BACKGROUND
from tvmops.runtime.plan import Size


class Logistic(NamedTuple):
    """The parts that σ and softplus of ``±x`` are made of. None of them cancels or overflows."""

    magnitude: Field
    #: e^-|x|
    decay: Field
    #: σ(|x|), σ(-|x|) and sp(-|x|)
    high: Field
    low: Field
    tail: Field


def logistic(x: Field) -> Logistic:
    """The parts of `x`."""
    magnitude = abs(x)
    decay = exp_of_minus(magnitude)
    high = 1 / (1 + decay)
    return Logistic(magnitude, decay, high, decay * high, log1p(decay))


class Labels(NamedTuple):
    """Dense labels, or class labels."""

    #: The dense label, or whether this column is the row's class.
    target: Field
    #: The row's class. None for dense labels.
    row_class: Field | None
    ignored: Field
    #: Where a class label is out of range.
    invalid: Field | None


class Terms(NamedTuple):
    """A loss is `value` times the `factors`, and its derivative by the logit `slope` times them."""

    factors: tuple[Field, ...]
    value: Field
    slope: Field


Formula = Callable[[Graph, Field, Labels], Terms]


def weights(graph: Graph, name: str, axes: Axes) -> Field:
    """An operand with a value for each element. In a plain kernel all have the same, so it stays in a register."""
    return graph.operand(name, () if "plain" in graph.variant else axes)


def _labels(graph: Graph, axes: Axes) -> Labels:
    if len(axes) == 1:
        dense = graph.operand("labels", axes)
        named = where(has_rule(graph, IGNORE_INDEX), graph.integer("ignore_index").astype(dense.dtype), math.nan)
        lowest = choose(has_rule(graph, IGNORE_NEGATIVE), 0, -math.inf, dense.dtype)
        return Labels(dense, None, dense.equals(named) | (dense < lowest), None)
    given, classes = graph.operand("labels", axes[:1], "int64"), graph.integer("classes")
    index = where((given < 0) & has_rule(graph, NEGATIVE_IS_BACKGROUND), classes, given)
    ignored = is_ignored(graph, given)
    invalid = ((index < 0) | (index > classes)) & ~ignored
    return Labels(index.astype("int32").equals(position(axes[1])), index, ignored, invalid)


def _steps(formula: Formula, graph: Graph, *, loss: bool, gradient: bool) -> list[Step]:
    real = graph.precision
    axes = graph.axes("rows classes" if graph.variant.startswith("class") else "rows")
    labels, normalizer = _labels(graph, axes), graph.operand("normalizer", (), "float64")
    counted, kept = graph.integer("counted") > 0, choose(labels.ignored, 0, 1, real)
    count, factors = total(kept), [weights(graph, "sample_weight", axes)]

    # A first look at the labels alone, where the count or the range check must precede the first write.
    steps: list[Step]
    counts_late = labels.invalid is None and loss
    if labels.invalid is None:
        is_early: Size = ("&&", "counted", ("<", "counted", COUNT_LATE))
        steps = [Map(axes, sums=(count,), when=is_early if loss else "counted")]
        divisor = where(counted & (graph.integer("counted") < COUNT_LATE) if loss else counted, count, normalizer)
    else:
        factors += [graph.operand("row_weight", axes[:1]), choose(labels.invalid, math.nan, 1, real)]
        steps, divisor = [Map(axes[:1], sums=(count,), when="counted")], where(counted, count, normalizer)
        if graph.can_refuse:
            faults = total(choose(labels.invalid, 1, 0, real))
            steps = [Map(axes[:1], sums=(count, faults)), refusal(graph, faults)]
    void = divisor.equals(0)
    skipped = labels.ignored | void

    terms = formula(graph, graph.array("logits", axes), labels)
    # Whatever does not vary along a row is multiplied once for the row.
    weight = functools.reduce(operator.mul, sorted([*factors, *terms.factors], key=lambda factor: len(factor.axes)))

    stores: dict[str, Field] = {}
    sums: tuple[Field, ...] = ()
    scalars: dict[str, Field] = {}
    if loss:
        value = where(skipped, 0, times(weight, terms.value))
        stores["losses"] = graph.result(value * where(void, 0, 1 / divisor).astype(real))
        sums = (total(value), total(kept)) if counts_late else (total(value),)
        final = where(counted, sums[-1], normalizer) if counts_late else divisor
        reduced = where(final.equals(0), 0, sums[0] / final)
        scalars = {"reduced": reduced.astype("float64" if graph.dtype == "float64" else "float32"), "divisor": final}
    if gradient:
        if loss:
            upstream = (graph.operand("grad_scale", (), "float64") / divisor).astype(real)
        else:
            upstream = weights(graph, "grad_output", axes) * (1 / divisor).astype(real)
        stores["dlogits"] = graph.result(where(skipped, 0, scaled(weight, upstream) * terms.slope))
    steps.append(Map(axes, stores, sums, flush_subnormals=True))
    return [*steps, Scalars(scalars)] if scalars else steps


def passes(formula: Formula) -> tuple[Callable[[Graph], list[Step]], ...]:
    """The computes of the forward pass, of the gradient, of both at once, and of scaling a gradient in place."""
    wanted = ((True, False), (False, True), (True, True))
    return *(functools.partial(_steps, formula, loss=loss, gradient=gradient) for loss, gradient in wanted), rescale
