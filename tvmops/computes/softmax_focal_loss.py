"""The softmax focal loss and its gradient."""

from __future__ import annotations

from tvmops.computes.field import Field, at_least, fma
from tvmops.computes.graph import Axes, Graph, Step
from tvmops.computes.softmax import Labelled, Rows, Statistics, Terms, steps
from tvmops.computes.vector_math import FORMATS, power, scaled, times


def _terms(graph: Graph, axes: Axes, z: Field, rows: Rows | None) -> Terms:
    """``-a·(1-p)^γ·log p``, whose derivative is that of ``-log p`` times ``a·(1-p)^γ·(1 - γ·p·log p / (1-p))``."""
    assert rows
    real, gamma, hot = graph.precision, graph.number("gamma"), Labelled(z, axes[1], rows.label)
    miss = at_least(hot.miss, FORMATS[real].smallest)
    focus = scaled(rows.weight, graph.number("alpha").astype(real)) * power(miss, gamma)
    factor = focus * fma(times(hot.chance, hot.surprise) / miss, gamma.astype(real), 1)
    statistics = Statistics(hot.peak, factor / hot.whole, -factor * hot.miss)
    return Terms(times(focus, hot.surprise), statistics.slope(hot.is_hot, hot.decay), statistics)


def both(graph: Graph) -> list[Step]:
    """The loss, its gradient, or the two."""
    return steps(graph, _terms, counts_weights=False)
