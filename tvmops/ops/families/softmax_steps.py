"""What the softmax losses share in their kernels: the softmax of each row, their labels, and the steps around them.

A row is the middle axis of ``(outer, length, inner)``. Loss and gradient come from three passes over it: for its
peak, for its sums, and to write the gradient. With class labels, three numbers of each row let a later call make the
last pass alone. A lean kernel makes the first two passes in one: each sum says how it moves when the peak rises.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from tvmops.lang import dialect, elementary
from tvmops.lang.field import Axis, Field, Online, Rise, constant, fma, where
from tvmops.lang.graph import Axes, Graph, Map, Reduce, Step, online, position, running_peak, total
from tvmops.lang.vector_math import choose, exp_of_minus, finite, log1p, log2, masked, scaled, times
from tvmops.ops.families.loss_steps import divisor_of, is_ignored, reciprocal, reduced_results, refusal

#: Adding this changes no number, not even -0, so a term that may be left out becomes one masked addition.
NOTHING = -0.0


def log_of_one_plus(rest: Field) -> Field:
    """For a finite ``rest ≥ 0``."""
    exponent, part = log2(1 + rest)
    return where(rest > 1, (exponent + part) * math.log(2), log1p(rest))


class Softmax:
    """The parts of ``softmax(z)``. The peak's own term is kept out of the sum, so a confident row does not cancel."""

    def __init__(self, z: Field, along: Axis, peak: Field | None = None, coarse: bool = False) -> None:
        self.along, self.dtype, self._z = along, z.dtype, z
        self.peak = (running_peak if dialect.is_lean() else elementary.peak)(z, (along,)) if peak is None else peak
        #: For each element: how far it lies below the peak, e to the minus that, and whether it is a peak.
        self.gap = self.peak - z
        self.decay, self.is_top = exp_of_minus(self.gap, coarse), self.gap.equals(0)
        self._ties = self._on_top(constant(1, self.dtype))
        self._below = self._below_top(1)
        #: For each row: the sum of the decays less 1, the whole sum, and its logarithm.
        self.rest = self._rest()
        if dialect.is_lean() and peak is None:
            # A running peak is finite even where every class is masked, and such a row has no softmax.
            self.rest = where(self.rest < -0.5, math.nan, self.rest)
        self.whole, self.log_whole = 1 + self.rest, log_of_one_plus(self.rest)

    def _rest(self) -> Field:
        return self._less_one(self._below)

    def _online(self, terms: Field, moved: Callable[[Field, Rise], Field], *reads: Field) -> Field:
        return online(total(terms, (self.along,)), Online(self.peak, moved), *reads)

    def _on_top(self, terms: Field) -> Field:
        return self._online(where(self.is_top, terms, 0), lambda own, rise: where(rise.is_higher, 0, own))

    def _below_top(self, power: int) -> Field:
        """The sum of that power of the decays, without those of the peaks."""

        def raised(decay: Field) -> Field:
            return functools.reduce(operator.mul, [decay] * power)

        def moved(own: Field, rise: Rise) -> Field:
            return (own + where(rise.is_higher, self._ties, 0)) * raised(rise.decay)

        return self._online(where(self.is_top, NOTHING, raised(self.decay)), moved, self._ties)

    def _less_one(self, below_top: Field) -> Field:
        return (below_top + (self._ties - 1)).astype(self.dtype)

    def squares(self) -> Field:
        """``Σ decay²``, less 1."""
        return self._less_one(self._below_top(2))

    def sum(self, terms: Field) -> Field:
        """The sum over each row."""
        return total(terms, (self.along,)).astype(self.dtype)

    def on_and_off_top(self, terms: Field) -> tuple[Field, Field]:
        """The sums at the peaks and elsewhere, of terms that do not depend on the peak."""
        on = self._on_top(terms)
        off = self._online(where(self.is_top, 0, terms), lambda own, rise: own + where(rise.is_higher, on, 0), on)
        return on.astype(self.dtype), off.astype(self.dtype)

    def decays_but(self, is_left_out: Field) -> Field:
        """The sum of the other decays."""
        terms = where(is_left_out, NOTHING, self.decay)
        return self._online(terms, lambda own, rise: own * rise.decay).astype(self.dtype)

    def gaps(self, weight: Field) -> Field:
        """``Σ weight·gap``, where a weight of 0 hides an infinite gap."""
        if not dialect.is_lean():
            return self.sum(times(weight, self.gap))
        if self.along in weight.axes:
            mass = total(weight.over(self.gap.axes), (self.along,))
            terms = times(weight, self.gap)
            return self._online(terms, lambda own, rise: fma(mass, rise.height, own), mass).astype(self.dtype)
        # With one weight for the whole row, it is enough to look for 0 after the sum.
        count = total(constant(1, self.dtype).over(self.gap.axes), (self.along,))
        each = weight.astype("float64")
        summed = self._online(weight * self.gap, lambda own, rise: fma(count * each, rise.height, own), count)
        return where(weight.equals(0), 0, summed).astype(self.dtype)

    def spread(self) -> Field:
        """``Σ decay·gap``."""

        def moved(own: Field, rise: Rise) -> Field:
            return fma(self._below + self._ties, rise.height, own) * rise.decay

        return self._online(self.decay * finite(self.gap), moved, self._below, self._ties).astype(self.dtype)


class Labelled(Softmax):
    """With an int32 `label` for each row. It is the label's term that is kept apart, which takes one sum less.

    If another class is the peak, `log_whole` is then right only to the rounding of 1. A loss hides that unless the
    label's weight is far below the others', so one with such weights asks for `apart_from_peak` as well.
    """

    def __init__(
        self, z: Field, along: Axis, label: Field, apart_from_peak: bool = False, coarse: bool = False
    ) -> None:
        self.is_hot, self._apart_from_peak = label.equals(position(along)), apart_from_peak
        super().__init__(z, along, coarse=coarse)
        #: The label's probability, 1 less that, and minus its logarithm.
        self.chance, self.miss = self._own_decay / self.whole, self._others / self.whole
        self.surprise = self._own_gap + self.log_whole

    def _rest(self) -> Field:
        if dialect.is_lean():
            self._own_gap = self.peak - self.sum(where(self.is_hot, self._z, NOTHING))
        else:
            self._own_gap = self.sum(where(self.is_hot, self.gap, NOTHING))
        self._others = self.decays_but(self.is_hot)
        self._own_decay = exp_of_minus(self._own_gap)
        return super()._rest() if self._apart_from_peak else self._others + (self._own_decay - 1)


class Rows(NamedTuple):
    """What is known of each row before its logits are read."""

    #: Its class as int32, or -1 if it is ignored.
    label: Field
    #: That of its class. It is NaN for a label out of range that could not be refused.
    weight: Field


class Statistics(NamedTuple):
    """What the derivative needs of a row with a class label. The fields are named as the entries' parameters."""

    peak: Field
    #: The derivative of another class at the peak, before its share of the smoothing, and that of the label.
    peak_slope: Field
    label_slope: Field

    def slope(self, is_hot: Field, decay: Field, target: Field | None = None) -> Field:
        other = self.peak_slope * decay
        return where(is_hot, self.label_slope, other if target is None else other - target)


class Terms(NamedTuple):
    """Each row's loss and each element's derivative."""

    loss: Field
    slope: Field
    statistics: Statistics | None = None


#: It takes the logits. `Rows` is None for probabilities.
Formula = Callable[[Graph, Axes, Field, Rows | None], Terms]


def read_labels(graph: Graph, rows: Axes, classes: Axis, counts_weights: bool) -> tuple[Rows, Field, Field]:
    """The rows, the mean's divisor, and the number of labels out of range."""
    index = graph.operand("labels", rows, "int64")
    ignored = is_ignored(graph, index)
    invalid = ((index < 0) | (index >= graph.integer(classes.name))) & ~ignored
    weight = graph.table("weight", index, default=1, axis=classes)
    count = total(where(ignored, 0, weight) if counts_weights else choose(ignored, 0, 1, graph.precision))
    label = where(ignored, -1, where(invalid, 0, index)).astype("int32")
    return Rows(label, where(invalid, math.nan, weight)), count, total(choose(invalid, 1, 0, graph.precision))


def look_at_labels(graph: Graph, rows: Axes, stores: dict[str, Field], count: Field, faults: Field) -> list[Step]:
    """The steps that write `stores` and take the count, and on the host refuse a label that is out of range."""
    if not graph.can_refuse:
        return [Map(rows, stores, (count,))]
    return [Map(rows, stores, (count, faults)), refusal(graph, faults)]


def gradient_of(slope: Field, upstream: Field, skipped: Field) -> Field:
    """An element's gradient. A slope of 0 gives 0, and so does an infinite one with an upstream gradient of 0."""
    vanishing = choose(upstream.equals(0), math.inf, 0, slope.dtype)
    return masked(where(abs(slope).equals(vanishing), 0, upstream * slope), skipped)


def steps(graph: Graph, formula: Formula, counts_weights: bool) -> list[Step]:
    """The loss and its gradient. The caller leaves out what it does not want."""
    axes, real = graph.axes("outer length inner"), graph.precision
    rows, sample_weight = axes[::2], graph.operand("sample_weight", axes[::2])
    stores = {"upstream": scaled(sample_weight, graph.operand("grad_output", rows))}
    first: list[Step]
    if graph.variant == "dense":
        known, count = None, (graph.integer("outer") * graph.integer("inner")).astype("float64")
        first = [Map(rows, stores, when="dlogits")]
    else:
        read, count, faults = read_labels(graph, rows, axes[1], counts_weights)
        first = look_at_labels(graph, rows, stores | {"label": read.label, "row_weight": read.weight}, count, faults)
        known = Rows(graph.temporary("label", rows, "int32"), graph.temporary("row_weight", rows, real))
    divisor = divisor_of(graph, count)
    skipped = divisor.equals(0) if known is None else (known.label < 0) | divisor.equals(0)

    loss, slope, statistics = formula(graph, axes, graph.array("logits", axes), known)
    upstream = graph.temporary("upstream", rows, real) * reciprocal(graph, divisor)
    results = {"row_loss": loss, "dlogits": graph.result(gradient_of(slope, upstream, skipped), may_flush=True)}
    results |= statistics._asdict() if statistics else {}

    weighted = scaled(sample_weight, graph.temporary("row_loss", rows, real))
    if graph.lacks("losses"):
        # A sum alone is divided at the end, and so need not wait for the count.
        weighted = weighted if known is None else where(known.label < 0, 0, weighted)
    else:
        weighted = where(skipped, 0, weighted)
    summed = total(weighted)
    losses = {"losses": graph.result(weighted * reciprocal(graph, divisor))}
    return [
        *first,
        Reduce(axes, results, flush_subnormals=True),
        Map(rows, losses, (summed,), when=("||", "losses", "reduced")),
        reduced_results(graph, summed, divisor),
    ]
