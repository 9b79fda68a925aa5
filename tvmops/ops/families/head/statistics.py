"""A few numbers for each row that stand for its logits: found on a shard of the classes, and merged over the shards.

A head that is not sharded has one shard. Sums keep the peak's and the label's terms apart, so that a confident row does
not cancel.
"""

from __future__ import annotations

import math

from tvmops.lang import elementary
from tvmops.lang.field import Axis, Field, Online, at_least, is_nan, where
from tvmops.lang.graph import Axes, Graph, largest, online, position, running_peak, total
from tvmops.lang.vector_math import FORMATS, choose, exp_of_minus, finite, times
from tvmops.ops.families.head.pieces import logits_of
from tvmops.ops.families.softmax_steps import NOTHING, Softmax, log_of_one_plus

#: The first largest class has the largest key. That is this less the class, with the bit above it set for a NaN.
_LAST_CLASS = 2**31 - 1
#: Those that every operator needs.
BASIC = "peak rest others own"


def _class(graph: Graph, along: Axis) -> Field:
    return position(along) + graph.integer("first_class").astype("int32")


def is_label(graph: Graph, axes: Axes) -> Field:
    """Whether an element is that of its row's label."""
    return graph.array("label", axes[:1], "int32").equals(_class(graph, axes[1]))


def of_logits(graph: Graph, axes: Axes) -> dict[str, Field]:
    """The statistics of one shard, by name. With decay for e to the minus gap, they are:

    ========  =====================================================
    peak      the largest logit, or the lowest number if none is finite
    rest      Σ decay, less 1
    others    Σ decay over the classes but the label
    own       the label's logit, or 0 if it is in another shard
    mass      Σ weight over the classes but the label
    smoothed  Σ weight · gap over the same
    spread    Σ decay · gap
    squares   Σ decay², less 1
    mean      Σ logit, over the number of all classes
    best      the key of the first largest class, an integer
    ========  =====================================================
    """
    z, along, form = logits_of(graph, axes), axes[1], FORMATS[graph.precision]
    if graph.is_lean:
        peak = running_peak(z, (along,))
        is_highest = at_least(z, -form.largest).equals(peak)
    else:
        highest = elementary.peak(z, (along,))
        peak, is_highest = where(highest > -form.largest, highest, -form.largest), z.equals(highest)
    softmax, is_hot = Softmax(z, along, peak), is_label(graph, axes)
    weight = where(is_hot, 0, graph.column("weight", along, default=1))
    key = (_LAST_CLASS - _class(graph, along)).astype("uint32").over(axes)
    best = largest(where(is_nan(z), key | (_LAST_CLASS + 1), where(is_highest, key, 0)), (along,))
    best = online(best, Online(peak, lambda own, rise: where(rise.is_higher & (own <= _LAST_CLASS), 0, own)))
    return {
        "peak": softmax.peak,
        "rest": softmax.rest,
        "others": softmax.decays_but(is_hot),
        "own": softmax.sum(where(is_hot, z, NOTHING)),
        "mass": softmax.sum(weight),
        "smoothed": softmax.gaps(weight),
        "spread": softmax.spread(),
        "squares": softmax.squares(),
        "mean": (total(z, (along,)) / graph.integer("all_classes").astype("float64")).astype(z.dtype),
        "best": best.astype(form.unsigned),
    }


class Merged:
    """What follows for whole rows from the statistics of their shards, which are the second of `axes`."""

    def __init__(self, graph: Graph, axes: Axes) -> None:
        self._graph, self._axes = graph, axes
        self._shards = shards = Softmax(self._part("peak"), axes[1])
        whole, decay, gap = 1 + self._part("rest"), shards.decay, shards.gap
        ties = total(choose(shards.is_top, 1, 0, graph.precision), axes[1:])

        def less_one(part: Field, factor: Field) -> Field:
            terms = total(where(shards.is_top, part, factor * (1 + part)), axes[1:])
            return (terms + (ties - 1)).astype(graph.precision)

        rest = less_one(self._part("rest"), decay)
        # A row in which every class is masked has no softmax.
        rest = where(rest < 0, math.nan, rest)
        self.peak, self.whole, self.log_whole = shards.peak, 1 + rest, log_of_one_plus(rest)
        self.logsumexp = self.peak + self.log_whole
        #: For the label: its gap, its probability, 1 less that, and minus its logarithm.
        self.own_gap = self.peak - shards.sum(self._part("own"))
        self.chance = exp_of_minus(self.own_gap) / self.whole
        self.miss, self.surprise = shards.sum(decay * self._part("others")) / self.whole, self.own_gap + self.log_whole
        self.mass = shards.sum(self._part("mass"))
        self.smoothed = shards.sum(self._part("smoothed") + times(self._part("mass"), gap))
        #: The mean of the gaps under the softmax.
        self.mean_gap = shards.sum(decay * self._part("spread") + decay * finite(gap) * whole) / self.whole
        self.log_squares = log_of_one_plus(less_one(self._part("squares"), decay * decay)) - 2 * self.log_whole
        self.mean = shards.sum(self._part("mean"))

    def _part(self, name: str) -> Field:
        return self._graph.array(name, self._axes)

    def argmax(self) -> Field:
        """The first largest class, or the first NaN, as int64."""
        key = self._graph.array("best", self._axes, FORMATS[self._graph.precision].unsigned).astype("uint32")
        counts = self._part("peak").equals(self.peak) | (key > _LAST_CLASS)
        return _LAST_CLASS - (largest(where(counts, key, 0), self._axes[1:]) & _LAST_CLASS).astype("int64")
