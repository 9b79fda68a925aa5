"""Sigmoid cross-entropy and its gradient."""

from __future__ import annotations

from tvmops.computes.field import Field, fma, where
from tvmops.computes.graph import Graph
from tvmops.computes.sigmoid_loss import Edges, Formula, Labels, Terms, logistic, passes, weights
from tvmops.computes.vector_math import FORMATS, choose, with_sign_of


def _terms(graph: Graph, x: Field, labels: Labels, edges: Edges) -> Terms:
    """``w·z·sp(-x) + (1-z)·sp(x)``, as a function of |x| and of the label's mass on each side of the prediction."""
    z = labels.target if labels.row_class is None else choose(labels.target, 1, 0, x.dtype)
    yes, no = edges.times(z, weights(graph, "pos_weight", x.axes)), 1 - z
    parts, positive = logistic(x), x.view(FORMATS[x.dtype].signed) >= 0
    against, agreeing = where(positive, no, yes), where(positive, yes, no)
    value = fma(yes + no, parts.tail, edges.times(against, parts.magnitude))
    return Terms(value, with_sign_of(x, (against - agreeing * parts.decay) * parts.high))


forward, gradient, both, rescale = passes(Formula(_terms))
