"""The sigmoid focal loss and its gradient."""

from __future__ import annotations

from tvmops.computes.field import Field, at_least, fma, where
from tvmops.computes.graph import Graph
from tvmops.computes.sigmoid_loss import Edges, Formula, Labels, Terms, logistic, passes
from tvmops.computes.vector_math import FORMATS, LOG2_E, exp2_of_product, finite, power, with_sign_of


def _class_terms(graph: Graph, x: Field, hot: Field, weight: Field, edges: Edges) -> Terms:
    """``σ(s)^γ · sp(s)``, where s is -x for the labelled class and x elsewhere."""
    gamma, parts = graph.number("gamma"), logistic(x)
    s = where(hot, -x, x)
    wrong = s > 0
    error, confidence = where(wrong, parts.high, parts.low), where(wrong, parts.low, parts.high)
    softplus = at_least(s, 0) + parts.tail
    if graph.variant.endswith("square"):
        focus = error * error
    else:
        # log σ(s) is -sp(-s), which stays finite where σ(s) underflows.
        focus = exp2_of_product(gamma * -LOG2_E, finite(at_least(-s, 0)), parts.tail)
    slope = fma(confidence * gamma.astype(x.dtype), edges.finite(softplus), error)
    return Terms(softplus, where(hot, -slope, slope), weight, focus)


def _dense_terms(graph: Graph, x: Field, z: Field, weight: Field, edges: Edges) -> Terms:
    """``error^γ · entropy``, as functions of |x| and of the label's mass on each side of the prediction."""
    gamma, parts = graph.number("gamma"), logistic(x)
    positive, rest = x.view(FORMATS[x.dtype].signed) >= 0, 1 - z
    against, agreeing = where(positive, rest, z), where(positive, z, rest)
    missed, doubt = against * parts.high, agreeing * parts.low
    error, entropy = missed + doubt, parts.tail + edges.times(against, parts.magnitude)
    error_slope = (against - agreeing) * parts.high * parts.low
    bounded, gamma_narrow = edges.finite(entropy), gamma.astype(x.dtype)
    if graph.variant.endswith("square"):
        # One of the two factors goes into the slope, which spares it a division.
        slope = fma(bounded, error_slope * gamma_narrow, error * (missed - doubt))
        return Terms(edges.times(error, entropy), with_sign_of(x, slope), weight, error)
    error = at_least(error, FORMATS[x.dtype].smallest)
    slope = fma(bounded, error_slope / error * gamma_narrow, missed - doubt)
    return Terms(entropy, with_sign_of(x, slope), weight, power(error, gamma))


def _terms(graph: Graph, x: Field, labels: Labels, edges: Edges) -> Terms:
    positive, negative = (graph.number(name).astype(x.dtype) for name in ("alpha_positive", "alpha_negative"))
    if labels.row_class is None:
        balance = fma(labels.target, positive, (1 - labels.target) * negative)
        return _dense_terms(graph, x, labels.target, balance, edges)
    return _class_terms(graph, x, labels.target, where(labels.target, positive, negative), edges)


def _class_weight(graph: Graph, row_class: Field) -> list[Field]:
    return [graph.table("weight", row_class, default=1)]


forward, gradient, both, rescale = passes(Formula(_terms, _class_weight))
