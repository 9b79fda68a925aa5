"""What all losses share, in their kernels: the rules for their labels and their divisor."""

from __future__ import annotations

from tvmops import dtypes
from tvmops.formats import labels
from tvmops.lang.field import Field, where
from tvmops.lang.graph import Graph, Scalars


def has_rule(graph: Graph, rule: int) -> Field:
    """Whether one of `tvmops.formats.labels` applies."""
    return (graph.integer("label_rules") & rule) > 0


def is_ignored(graph: Graph, index: Field) -> Field:
    """For int64 class labels."""
    named = index.equals(graph.integer("ignore_index")) & has_rule(graph, labels.IGNORE_INDEX)
    return named | ((index < 0) & has_rule(graph, labels.IGNORE_NEGATIVE))


def refusal(graph: Graph, faults: Field) -> Scalars:
    """The step that ends a call on the host, given the number of labels out of range."""
    return Scalars(require=faults.equals(0) | has_rule(graph, labels.NAN_OUT_OF_RANGE))


def divisor_of(graph: Graph, count: Field) -> Field:
    """The mean's `count`, or the normalizer."""
    return where(graph.integer("counted") > 0, count, graph.operand("normalizer", (), "float64"))


def reciprocal(graph: Graph, divisor: Field) -> Field:
    """The factor that a divisor stands for: 0 for one of 0."""
    return where(divisor.equals(0), 0, 1 / divisor).astype(graph.precision)


def reduced_results(graph: Graph, summed: Field, divisor: Field) -> Scalars:
    """The last step of a loss."""
    reduced = where(divisor.equals(0), 0, summed / divisor).astype(dtypes.PRECISION[graph.dtype])
    return Scalars({"reduced": reduced, "divisor": divisor})
