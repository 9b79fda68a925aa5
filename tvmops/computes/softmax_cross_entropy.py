"""Softmax cross-entropy and its gradient."""

from __future__ import annotations

from tvmops.computes.field import Field, fma, where
from tvmops.computes.graph import Axes, Graph, Step
from tvmops.computes.loss import rescale as rescale
from tvmops.computes.softmax import Labelled, Rows, Softmax, steps
from tvmops.computes.vector_math import times


def _of_probabilities(softmax: Softmax, target: Field) -> tuple[Field, Field]:
    # Where the target agrees with a confident row, only what lies off the peak is left of the slope.
    on_top, off_top = softmax.sum(where(softmax.is_top, target, 0)), softmax.sum(where(softmax.is_top, 0, target))
    at_top = (off_top + (on_top - target)) * (1 / softmax.whole) - target * (softmax.rest / softmax.whole)
    slope = where(softmax.is_top, at_top, (on_top + off_top) / softmax.whole * softmax.decay - target)
    return softmax.sum(times(target, softmax.gap)) + (on_top + off_top) * softmax.log_whole, slope


def terms(graph: Graph, axes: Axes, z: Field, rows: Rows | None) -> tuple[Field, Field]:
    """``-Σ t·log p`` and ``p·Σt - t``, where t is the smoothed target times the class's weight.

    A class label's own share of t is kept apart from the smoothing, and so needs no one-hot array.
    """
    real, smoothing, weight = (
        graph.precision,
        graph.number("label_smoothing"),
        graph.column("weight", axes[1], default=1),
    )
    kept, even = (1 - smoothing).astype(real), (smoothing / graph.integer("length").astype("float64")).astype(real)
    if rows is None:
        return _of_probabilities(
            Softmax(z, axes[1]), fma(graph.array("probabilities", axes, real), kept, even) * weight
        )
    is_weighted = graph.variant != "unweighted"
    softmax, own = Labelled(z, axes[1], rows.label, apart_from_peak=is_weighted), rows.weight * kept
    target = where(rows.label < 0, 0, even) * weight if is_weighted else even
    mass = softmax.sum(target) if is_weighted else smoothing.astype(real)
    loss = softmax.sum(times(target, softmax.gap)) + mass * softmax.log_whole + times(own, softmax.surprise)
    at_label = mass * softmax.chance - own * softmax.miss
    return loss, where(softmax.is_hot, at_label, (mass + own) / softmax.whole * softmax.decay) - target


def both(graph: Graph) -> list[Step]:
    """The loss, its gradient, or the two."""
    return steps(graph, terms, counts_weights=True)
