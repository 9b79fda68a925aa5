"""What the sigmoid losses share in their kernels: labels, weights, the divisor, and the passes over the logits."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from tvmops.formats.labels import COUNT_LATE, IGNORE_INDEX, IGNORE_NEGATIVE, NEGATIVE_IS_BACKGROUND
from tvmops.lang.field import Field, at_least, at_most, constant, fma, is_nan, where
from tvmops.lang.graph import Axes, Graph, Map, Shortcut, Step, position, total
from tvmops.lang.vector_math import FORMATS, choose, finite, scaled, times
from tvmops.ops.families.loss_steps import divisor_of, has_rule, is_ignored, reciprocal, reduced_results, refusal


class Labels(NamedTuple):
    """Dense labels, or class labels."""

    #: The dense label, or whether this column is the row's class.
    target: Field
    #: The row's class. None for dense labels.
    row_class: Field | None
    ignored: Field
    #: Where a class label is out of range.
    invalid: Field | None


class Edges(NamedTuple):
    """The operations that infinities need. Without them, a result is either right or NaN."""

    times: Callable[[Field, Field], Field] = times
    scaled: Callable[[Field, Field], Field] = scaled
    finite: Callable[[Field], Field] = finite


_NO_EDGES = Edges(operator.mul, operator.mul, lambda x: x)


class Balance(NamedTuple):
    """A factor, by its values for the labels 1 and 0."""

    positive: Field
    negative: Field

    def times(self, factor: Field) -> Balance:
        return Balance(factor * self.positive, factor * self.negative)

    def at(self, labels: Labels) -> Field:
        if labels.row_class is None:
            return fma(labels.target, self.positive, (1 - labels.target) * self.negative)
        return where(labels.target, *self)


class Terms(NamedTuple):
    """A loss is ``balance · focus · value``, and its derivative by the logit ``balance · focus · slope``.

    A loss has both of the first two factors, or neither.
    """

    value: Field
    slope: Field
    balance: Balance | None = None
    focus: Field | None = None
    #: Whether `slope` is by the negated logit at a row's class.
    is_mirrored: bool = False


def _weighted(terms: Terms, labels: Labels, weight: Field, upstream: Field, edges: Edges) -> tuple[Field, Field]:
    """The loss and its gradient. The factors come in one order with and without edges, so both give the same bits."""
    slope = where(labels.target, -terms.slope, terms.slope) if terms.is_mirrored else terms.slope
    scale = edges.scaled(weight, upstream)
    if terms.balance is None or terms.focus is None:
        # Only this loss can have an infinite slope, from an infinite weight of its own.
        return edges.scaled(weight, terms.value), edges.scaled(scale, slope)
    shared = terms.balance.at(labels) * terms.focus
    return edges.scaled(edges.scaled(weight, shared), terms.value), edges.scaled(scale, shared) * slope


def _lean_weighted(terms: Terms, labels: Labels, weight: Field, upstream: Field, edges: Edges) -> tuple[Field, Field]:
    """A GPU's shortcut multiplies the balance's two values, which many elements share."""
    if terms.balance is None or terms.focus is None or edges is not _NO_EDGES:
        return _weighted(terms, labels, weight, upstream, edges)
    shared = terms.balance.times(weight)
    signed = Balance(-shared.positive, shared.negative) if terms.is_mirrored else shared
    factor, scale = (one.at(labels) * terms.focus for one in (shared, signed.times(upstream)))
    return factor * terms.value, scale * terms.slope


class Formula(NamedTuple):
    """A loss's terms from the logits, and for class labels any factor on a whole row."""

    terms: Callable[[Graph, Field, Labels, Edges], Terms]
    row_factors: Callable[[Graph, Field], list[Field]] = lambda *_: []


def weights(graph: Graph, name: str, axes: Axes) -> Field:
    """An operand with a value for each element. In a plain kernel all have the same, so it stays in a register."""
    return graph.operand(name, () if "plain" in graph.variant else axes)


def _labels(graph: Graph, axes: Axes) -> Labels:
    if len(axes) == 1:
        dense = graph.operand("labels", axes)
        named = where(has_rule(graph, IGNORE_INDEX), graph.integer("ignore_index").astype(dense.dtype), math.nan)
        lowest = choose(has_rule(graph, IGNORE_NEGATIVE), 0, -math.inf, dense.dtype)
        return Labels(dense, None, dense.equals(named) | (dense < lowest), None)
    given, classes = graph.operand("labels", axes[:1], "int64"), graph.integer("classes").astype("int32")
    ignored, negative = is_ignored(graph, given), where(has_rule(graph, NEGATIVE_IS_BACKGROUND), classes, -1)
    if graph.is_lean:
        # The two halves of the label are compared apart, as a GPU holds them.
        high = (given >> 32).astype("int32")
        index = where(high.equals(0), given.astype("int32"), where(high < 0, negative, -1))
    else:
        narrow = at_most(at_least(given, -1), 2**31 - 1).astype("int32")
        index = where(narrow < 0, negative, narrow)
    invalid = (index.view("uint32") > classes.view("uint32")) & ~ignored
    return Labels(index.equals(position(axes[1])), index.astype("int64"), ignored, invalid)


def _is_unusual(graph: Graph, dense: Field, divisor: Field) -> Field:
    """Whether a dense label may be skipped. As unsigned integers, the numbers from 0 to 1 come before all others."""
    form, named = FORMATS[dense.dtype], graph.integer("ignore_index")
    always = (has_rule(graph, IGNORE_INDEX) & (named >= 0) & (named <= 1)) | divisor.equals(0)
    return dense.view(form.unsigned) >= choose(always, 0, (form.bias << form.fraction_bits) + 1, form.unsigned)


def _first_look(graph: Graph, axes: Axes, labels: Labels, count: Field, loss: bool) -> tuple[list[Step], Field]:
    """The steps on the labels alone, where the count or the range check must precede the first write; the divisor."""
    if labels.invalid is None and loss:
        counted, normalizer = graph.integer("counted"), graph.operand("normalizer", (), "float64")
        step = Map(axes, sums=(count,), when=("&&", "counted", ("<", "counted", COUNT_LATE)))
        return [step], where((counted > 0) & (counted < COUNT_LATE), count, normalizer)
    if labels.invalid is None or not graph.can_refuse:
        return [Map(axes[:1], sums=(count,), when="counted")], divisor_of(graph, count)
    faults = total(choose(labels.invalid, 1, 0, graph.precision))
    return [Map(axes[:1], sums=(count, faults)), refusal(graph, faults)], divisor_of(graph, count)


def steps(formula: Formula, graph: Graph, *, loss: bool, gradient: bool) -> list[Step]:
    """The compute of the loss, of its gradient, or of both at once."""
    real, axes = graph.precision, graph.axes("rows classes" if graph.variant.startswith("class") else "rows")
    x, labels = graph.array("logits", axes), _labels(graph, axes)
    kept = choose(labels.ignored, 0, 1, real)
    found, divisor = _first_look(graph, axes, labels, total(kept), loss)
    # A sum alone is divided at the end, and so need not wait for the count.
    is_sum_alone = graph.lacks("losses") and not gradient
    skipped = labels.ignored if is_sum_alone else labels.ignored | divisor.equals(0)
    sample_weight = weights(graph, "sample_weight", axes)

    def weight_by(times_weight: Callable[[Field, Field], Field]) -> Field:
        if labels.row_class is None or labels.invalid is None:
            return sample_weight
        own = formula.row_factors(graph, labels.row_class)
        by_row = functools.reduce(times_weight, own, graph.operand("row_weight", axes[:1]))
        return times_weight(where(skipped, 0, where(labels.invalid, math.nan, by_row)), sample_weight)

    upstream = constant(1, real)
    if loss and gradient:
        upstream = (graph.operand("grad_scale", (), "float64") / divisor).astype(real)
    elif gradient:
        upstream = weights(graph, "grad_output", axes) * (1 / divisor).astype(real)
    counts_late = loss and labels.row_class is None

    def results(edges: Edges, masked: Callable[[Field], Field]) -> tuple[dict[str, Field], list[Field]]:
        """The stores, and the loss and the gradient before they are divided or rounded."""
        terms, stores, values = formula.terms(graph, x, labels, edges), {}, []
        weight = weight_by(edges.scaled)
        value, slope = (_lean_weighted if graph.is_lean else _weighted)(terms, labels, weight, upstream, edges)
        if loss:
            values.append(masked(value))
            stores["losses"] = graph.result(values[0] * reciprocal(graph, divisor), may_flush=True)
        if gradient:
            values.append(masked(slope))
            stores["dlogits"] = graph.result(values[-1], may_flush=True)
        return stores, values

    def without_skipped(value: Field) -> Field:
        return where(skipped, 0, value)

    stores, values = results(Edges(), without_skipped)
    sums = tuple(map(total, [values[0], kept][: loss + counts_late]))
    shortcut = None
    # A row of class labels that is skipped has the weight 0, which is enough unless it meets an infinity.
    if graph.is_lean:
        quick, values = results(_NO_EDGES, without_skipped if labels.row_class is None else lambda value: value)
        doubts = [is_nan(value) for name, value in zip(quick, values, strict=True) if not graph.lacks(name)]
        shortcut = Shortcut(quick, (values[0], kept)[: len(sums)], tuple(doubts))
    elif "plain" in graph.variant:
        quick, values = results(_NO_EDGES, lambda value: value)
        doubts = [] if labels.row_class is not None else [_is_unusual(graph, labels.target, divisor)]
        doubts.append(functools.reduce(operator.or_, map(is_nan, values)))
        shortcut = Shortcut(quick, (values[0], constant(1, real))[: len(sums)], tuple(doubts))
    found.append(Map(axes, stores, sums, flush_subnormals=True, shortcut=shortcut))
    if not loss:
        return found
    final = where(graph.integer("counted") > 0, sums[1], divisor) if counts_late else divisor
    return [*found, reduced_results(graph, sums[0], final)]
