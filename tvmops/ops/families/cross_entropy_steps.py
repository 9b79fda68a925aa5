"""The terms of a softmax cross-entropy, which the linear one shares, and the gradient of any softmax loss."""

from __future__ import annotations

from tvmops import dtypes
from tvmops.lang.field import Field, fma, where
from tvmops.lang.graph import Axes, Graph, Map, Reduce, Step, position
from tvmops.lang.vector_math import exp_of_minus, masked, scaled, times
from tvmops.ops.families.loss_steps import is_ignored, reciprocal
from tvmops.ops.families.softmax_steps import Labelled, Rows, Softmax, Statistics, Terms, gradient_of


def _of_probabilities(softmax: Softmax, target: Field) -> Terms:
    # Where the target agrees with a confident row, only what lies off the peak is left of the slope.
    on_top, off_top = softmax.on_and_off_top(target)
    at_top = (off_top + (on_top - target)) * (1 / softmax.whole) - target * (softmax.rest / softmax.whole)
    slope = where(softmax.is_top, at_top, (on_top + off_top) / softmax.whole * softmax.decay - target)
    return Terms(softmax.gaps(target) + (on_top + off_top) * softmax.log_whole, slope)


def _may_be_coarse(graph: Graph) -> bool:
    """The gaps between numbers of a half type are all but exact, which leaves their decays more of the bound."""
    return graph.dtype in dtypes.HALVES


def _even_share(graph: Graph) -> Field:
    return (graph.number("label_smoothing") / graph.integer("length").astype("float64")).astype(graph.precision)


def _share_of(share: Field, weight: Field) -> Field:
    """Without a share there is no term, whatever the class weighs: one over the count of an absent class is inf."""
    return share * masked(weight, share.equals(0))


def _smoothing_target(graph: Graph, axes: Axes, label: Field) -> Field:
    if graph.variant == "unweighted":
        return _even_share(graph)
    return _share_of(where(label < 0, 0, _even_share(graph)), graph.column("weight", axes[1], default=1))


def terms(graph: Graph, axes: Axes, z: Field, rows: Rows | None) -> Terms:
    """``-Σ t·log p`` and ``p·Σt - t``, where t is the smoothed target times the class's weight.

    A class label's own share of t is kept apart from the smoothing, and so needs no one-hot array.
    """
    real, smoothing = graph.precision, graph.number("label_smoothing")
    kept = (1 - smoothing).astype(real)
    if rows is None:
        smoothed = fma(graph.array("probabilities", axes, real), kept, _even_share(graph))
        return _of_probabilities(Softmax(z, axes[1]), _share_of(smoothed, graph.column("weight", axes[1], default=1)))
    is_weighted = graph.variant != "unweighted"
    softmax = Labelled(z, axes[1], rows.label, apart_from_peak=is_weighted, coarse=_may_be_coarse(graph))
    own, target = scaled(rows.weight, kept), _smoothing_target(graph, axes, rows.label)
    # The label's own smoothing is kept out of the sum, which would cancel where the other classes weigh little.
    own_even = scaled(_even_share(graph), rows.weight) if is_weighted else target
    others = softmax.sum(where(softmax.is_hot, 0, target)) if is_weighted else smoothing.astype(real) - target
    mass = others + own_even
    loss = softmax.gaps(target) + mass * softmax.log_whole + times(own, softmax.surprise)
    at_label = others * softmax.chance - (own + own_even) * softmax.miss
    statistics = Statistics(softmax.peak, (mass + own) / softmax.whole, at_label)
    return Terms(loss, statistics.slope(softmax.is_hot, softmax.decay, target), statistics)


def gradient(graph: Graph) -> list[Step]:
    """The gradient of any softmax loss with class labels, in one pass, from the `Statistics` of its forward pass."""
    axes, real, divisor = graph.axes("outer length inner"), graph.precision, graph.operand("normalizer", (), "float64")
    rows, index = axes[::2], graph.operand("labels", axes[::2], "int64")
    scale = scaled(graph.operand("sample_weight", rows), graph.operand("grad_output", rows))
    # A label out of range has made its row's statistics NaN.
    inside = where((index < 0) | (index >= graph.integer("length")), 0, index)
    stores = {
        "label": where(is_ignored(graph, index) | divisor.equals(0), -1, inside).astype("int32"),
        "upstream": scale * reciprocal(graph, divisor),
    }
    label, upstream = graph.temporary("label", rows, "int32"), graph.temporary("upstream", rows, real)
    statistics = Statistics._make(graph.array(name, rows, real) for name in Statistics._fields)
    decay = exp_of_minus(statistics.peak - graph.array("logits", axes), _may_be_coarse(graph))
    slope = statistics.slope(label.equals(position(axes[1])), decay, _smoothing_target(graph, axes, label))
    dlogits = graph.result(gradient_of(slope, upstream, label < 0), may_flush=True)
    return [Map(rows, stores), Reduce(axes, {"dlogits": dlogits}, flush_subnormals=True)]
