"""The softmax focal loss and its gradient."""

from __future__ import annotations

from tvmops.computes.field import Field, at_least, fma, where
from tvmops.computes.graph import Axes, Graph, Step
from tvmops.computes.loss import rescale as rescale
from tvmops.computes.softmax import Labelled, Rows, steps
from tvmops.computes.vector_math import FORMATS, power, times


def _terms(graph: Graph, axes: Axes, z: Field, rows: Rows | None) -> tuple[Field, Field]:
    """``-a·(1-p)^γ·log p``, whose derivative is that of ``-log p`` times ``a·(1-p)^γ·(1 - γ·p·log p / (1-p))``."""
    assert rows
    real, gamma, hot = graph.precision, graph.number("gamma"), Labelled(z, axes[1], rows.label)
    miss = at_least(hot.miss, FORMATS[real].smallest)
    focus = rows.weight * graph.number("alpha").astype(real) * power(miss, gamma)
    factor = focus * fma(times(hot.chance, hot.surprise) / miss, gamma.astype(real), 1)
    return times(focus, hot.surprise), where(hot.is_hot, -factor * hot.miss, factor / hot.whole * hot.decay)


def both(graph: Graph) -> list[Step]:
    """The loss, its gradient, or the two."""
    return steps(graph, _terms, counts_weights=False)
