"""The operators with a label for each row. From its statistics they find a row's results, and then its slopes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tvmops.formats.spec import Kind, Param, params, sizes, usual
from tvmops.lang.field import Field, where
from tvmops.lang.graph import Axes, Graph, Reduce, Step
from tvmops.lang.vector_math import exp_of_minus
from tvmops.ops.families.head import chunks, pieces, statistics
from tvmops.ops.families.head.chunks import Chunk, Gradients, Held, Layer
from tvmops.ops.families.head.pieces import CHUNK, DLOGITS, PLAIN, WRITING, real_piece
from tvmops.ops.families.head.rows import Rows
from tvmops.ops.families.head.statistics import Merged
from tvmops.tracing.routines import Given, Holds

#: What `Formula.results` must give for the slopes: the row's peak, and three numbers that make any slope of it.
_SLOPES = "top label_slope peak_slope further_slope"
_LABELS = (*params(Kind.INTEGER, "first_class"), *params(Kind.ARRAY, "label weight"))
HOLDS = {"labels": Holds("rows", "int64", is_required=True)}


class Formula:
    """The three pieces of one operator.

    `results` takes the merged statistics of `needs`, and gives the stores among its `own` parameters and `_SLOPES`.
    `further` takes the gaps, their decays and ``further_slope``. It gives what a class other than the label has in its
    slope besides ``peak_slope · decay``.
    """

    def __init__(
        self,
        operator: str,
        needs: str,
        own: tuple[Param, ...],
        results: Callable[[Graph, Axes, Merged], dict[str, Field]],
        further: Callable[[Graph, Field, Field, Field], Field],
    ) -> None:
        self.names, self._results, self._further = f"{statistics.BASIC} {needs}", results, further
        found, slopes = params(Kind.ARRAY, self.names), params(Kind.ARRAY, _SLOPES)
        all_classes = params(Kind.INTEGER, "all_classes")
        self.entries = self.statistics, self.results, self.slopes = (
            real_piece(
                operator,
                "statistics",
                (*CHUNK, *_LABELS, *all_classes, *found),
                self._of_logits,
                usages=usual(PLAIN),
            ),
            real_piece(operator, "results", (*sizes("rows shards"), *found, *own, *slopes), self._of_statistics),
            real_piece(
                operator, "slopes", (*CHUNK, *_LABELS, *slopes, *DLOGITS), self._of_slopes, usages=usual(*WRITING)
            ),
        )

    def _of_logits(self, graph: Graph) -> list[Step]:
        axes = graph.axes("rows classes")
        every, limits = statistics.of_logits(graph, axes), {axes[0]: pieces.kept_rows(graph)}
        stores = {name: every[name] for name in self.names.split()}
        return [Reduce(axes, stores, flush_subnormals=True, limits=limits, is_steady=True)]

    def _of_statistics(self, graph: Graph) -> list[Step]:
        axes = graph.axes("rows shards")
        merged = Merged(graph, axes)
        return [Reduce(axes, {"top": merged.peak, **self._results(graph, axes[:1], merged)}, is_steady=True)]

    def _of_slopes(self, graph: Graph) -> list[Step]:
        axes = graph.axes("rows classes")
        top, label_slope, peak_slope, further_slope = (graph.array(name, axes[:1]) for name in _SLOPES.split())
        gap = top - pieces.logits_of(graph, axes)
        decay = exp_of_minus(gap)
        other = peak_slope * decay + self._further(graph, gap, decay, further_slope)
        slope = where(statistics.is_label(graph, axes), label_slope, other) * pieces.logit_scale(graph)
        limits = {axes[0]: pieces.kept_rows(graph)}
        return [Reduce(axes, pieces.dlogits_stores(slope), flush_subnormals=True, limits=limits)]


class Passes:
    """One run of a `Formula`. `own` gives the further arguments of its results, for the rows from one on.

    Where the classes are sharded, `given` has ``first_class``, ``all_classes`` and ``exchange`` too. Under autograd
    it may have ``held``.
    """

    def __init__(
        self, formula: Formula, rows: Rows, dtype: str, given: Any, own: Callable[[Given], dict[str, Given]]
    ) -> None:
        self._formula, self._rows, self._given, self._own = formula, rows, given, own
        self._layers, self._slopes = [Layer.of(given, dtype)], rows.new(_SLOPES)
        self._gradients = Gradients(given.dx, given.dw, given.dbias)

    def _labels(self, chunk: Chunk) -> dict[str, Given]:
        run, first_class = self._rows.run, getattr(self._given, "first_class", 0)
        return chunk.logits | {
            "first_class": first_class,
            "label": run.moved(self._rows.label, chunk.first, "int32"),
            "weight": run.moved(getattr(self._given, "weight", 0), first_class, self._rows.real),
        }

    def _measure(self, chunk: Chunk, found: dict[str, Given]) -> None:
        rows, all_classes = self._rows, classes_of(self._given)
        arguments = self._labels(chunk) | rows.at(chunk.first, **found)
        rows.run.launch(self._formula.statistics, rows.real, all_classes=all_classes, **arguments)

    def _conclude(self, first: Given, count: Given, shards: int, found: dict[str, Given]) -> None:
        rows = self._rows
        arguments = rows.at(first * shards, **found) | rows.at(first, **self._slopes) | self._own(first)
        rows.run.launch(self._formula.results, rows.real, rows=count, shards=shards, **arguments)

    def _slope(self, chunk: Chunk) -> None:
        rows = self._rows
        arguments = self._labels(chunk) | rows.at(chunk.first, **self._slopes) | chunk.dlogits
        rows.run.launch(self._formula.slopes, rows.real, rows.run.any(*self._gradients), **arguments)

    def _chunks(self, gradients: Gradients, held: Held | None) -> Iterator[Chunk]:
        return chunks.of(self._rows, self._given.classes, self._layers, gradients, held)

    def run(self) -> None:
        rows, names, held = self._rows, self._formula.names, getattr(self._given, "held", None)
        known = held.statistics if held and held.serves(rows) else None

        def measure_all(found: dict[str, Given]) -> None:
            for chunk in self._chunks(Gradients(), None if held is None or held.rows else held):
                self._measure(chunk, found)

        if known is None and (exchange := getattr(self._given, "exchange", None)):
            # A slope needs the statistics of every shard, so it cannot follow in the same loop.
            known = exchange(names.split(), rows.all, measure_all)
        if known:
            self._conclude(0, rows.count, *known)
            for chunk in self._chunks(self._gradients, held) if any(self._gradients) else ():
                self._slope(chunk)
        else:
            known = 1, rows.new(names)
            for chunk in self._chunks(self._gradients, held):
                self._measure(chunk, known[1])
                self._conclude(chunk.first, chunk.count, *known)
                self._slope(chunk)
        if held:
            held.statistics = known


def classes_of(given: Any) -> Given:
    """The classes of all shards, from a routine's arguments."""
    return getattr(given, "all_classes", given.classes)
