"""A lean `Reduce`. It shares the results among threads as the simple one does, and differs in its passes.

Along a row, vectors begin where they would in the whole array, so they are aligned at any width. The few elements
before and after them are taken one by one. Which those are depends on the shape alone, so alignment changes no sum.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from tvm import tirx

from tvmops.lang.field import Field, Rise, Source, fma
from tvmops.lang.graph import Reduce, placeholder
from tvmops.lang.vector_math import FORMATS, exp_of_minus
from tvmops.schedules import passes
from tvmops.schedules.builder import Cell, Expr, greatest, index, least, pick
from tvmops.schedules.fields import COMBINE, RUN, Values, kind_of, name_of
from tvmops.schedules.gpu import collective, reduce, sums
from tvmops.schedules.gpu.builder import small, wide
from tvmops.schedules.gpu.lean import operands, streams
from tvmops.schedules.gpu.lean.streams import MOST_ELEMENTS, Stream
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.passes import Pass
from tvmops.schedules.sizes import Count

#: A row of fewer vectors than this has too large a share of its elements outside them.
_FEWEST_VECTORS = 4
#: The single elements on a trip that may reach past the end, where each needs a test.
_LAST_AT_ONCE = 3
#: Where lean kernels cannot cut an axis, they still take one that gives a thread at most this many elements.
_LONGEST_UNCUT = 1024


def _rise(old: Field, new: Field) -> Rise:
    # This is traced outside the dialect, since an approximation might err the same way at every rise.
    height = new - old
    return Rise(height > 0, fma(new, 0.5, old * -0.5).astype("float64") * 2, exp_of_minus(height).astype("float64"))


class _Running:
    """One thread's results of a pass, so far."""

    def __init__(self, f: Kernel, work: Pass) -> None:
        self._f, self.peaks = f, dict.fromkeys(field for field in work.reductions if kind_of(field) == "peak")
        self.others = [field for field in work.reductions if field not in self.peaks]
        self.cells = {field: f.zero(field.dtype) for field in self.others}
        self.cells |= {one: f.cell(f.arithmetic.constant(-FORMATS[one.dtype].largest, one.dtype)) for one in self.peaks}
        self._risen = {peak: placeholder(peak.axes, peak.dtype, Source("risen")) for peak in self.peaks}
        rises = {peak: _rise(peak, new) for peak, new in self._risen.items()}
        rules = {field: field.source.online for field in self.others if field.source and field.source.online}
        self._moved = {field: rule.moved(field, rises[rule.peak]) for field, rule in rules.items()}

    def rise(self, peaks: dict[Field, Expr]) -> None:
        """Go on with new peaks, which are no lower."""
        f = self._f
        known = {field: f.let(cell.value) for field, cell in self.cells.items()}
        known |= {self._risen[peak]: new for peak, new in peaks.items()}
        values = f.values(known.get)
        for field, value in ({field: values[moved] for field, moved in self._moved.items()} | peaks).items():
            self.cells[field].set(value)


class _Sweep:
    """One pass of one thread. Offsets count from the first element of its chunk."""

    def __init__(self, thread: Across, work: Pass, running: _Running) -> None:
        self._thread, self._work, self._running, f = thread, work, running, thread.f
        outside = thread.values()
        self._given = {field: outside[field] for field in work.given if field not in running.peaks}
        self._first = f.let(thread.chunk * f.slot(thread.template.chunk))
        self.count = f.let(small(greatest(least(thread.end - self._first, f.slot(thread.template.chunk)), 0)))
        self.origin = f.let(thread.origin() + self._first * thread.inner)
        read = (field for field in work.leaves if kind_of(field) in ("array", "operand"))
        with f.pinning(not _is_rare(work)):
            self.inputs = {field: Stream.of(f, field, self._origin_of(field)) for field in read}
            # A pass that has one store is left out where that is not wanted.
            self.outputs = {
                name: Stream.to(f, name, store, self.origin, is_required=len(work.stores) > 1)
                for name, store in work.stores.items()
            }
            self.count, self.lead = (f.pinned(one) if f.pins else one for one in (self.count, thread.lead(self)))
        self._numbered = dict.fromkeys(streams.numbered(work.fields))
        f.program.requirements += [passes.extents(thread.template.step)[1] < streams.EXACT_COLUMNS] * bool(
            self._numbered
        )
        self._matches = streams.matches(work.fields, thread.template.step.axes[1])

    def _origin_of(self, field: Field) -> Expr:
        """An operand has all the elements, or one row for all rows."""
        f, (rows, length, _) = self._thread.f, passes.extents(self._thread.template.step)
        if kind_of(field) == "array":
            return self.origin
        is_whole, is_row = (operands.part(field, "inner").equals(size) for size in (rows * length, length))
        f.program.requirements.append(operands.is_in_order(field) & (is_whole | is_row))
        return f.let(pick(f.slot(f.program.derive("whole", is_whole)) > 0, self.origin, self._first))

    def _lanes(self, at: Expr, read: dict[Field, list[Expr]], lanes: int, peaks: dict[Field, Expr]) -> list[Values]:
        f = self._thread.f
        column = f.let(small(self._first) + at)

        @functools.cache
        def distance(test: Field) -> Expr:
            return f.let(tirx.Cast("uint32", self._given[self._matches[test]]) - tirx.Cast("uint32", column))

        known = {test: distance(test) for test in self._matches if self._matches[test] in self._given}

        def supply(lane: int, field: Field) -> Expr | None:
            if kind_of(field) == "index":
                return column + lane
            if field in self._numbered:
                return tirx.Add(tirx.Cast(field.dtype, column), f.arithmetic.constant(lane, field.dtype))
            if kind_of(field) == "column":
                return f.look_up(field, wide(column + lane), f.wanted(name_of(field)))
            if field in known:
                return known[field] == tirx.const(lane, "uint32")
            return read[field][lane] if field in read else peaks.get(field, self._given.get(field))

        return [f.values(functools.partial(supply, lane)) for lane in range(lanes)]

    def trip(
        self,
        first: Expr,
        count: int,
        distance: Expr,
        end: Expr | None,
        lanes: int = 1,
        aligned: Sequence[Expr | None] = (None, None),
    ) -> None:
        """Take `count` units of `lanes` elements that lie `distance` apart, or those that begin before `end`."""
        f, running, peaks, inner = self._thread.f, self._running, dict[Field, Expr](), small(self._thread.inner)
        inside = [
            tirx.const(True) if end is None else f.let(first + distance * number < end) for number in range(1, count)
        ]
        # A unit that is not there repeats the first, so that no load is under a condition.
        places = [first, *(f.let(pick(test, first + distance * n, first)) for n, test in enumerate(inside, 1))]
        begun = [{field: one.reading(at * inner, lanes) for field, one in self.inputs.items()} for at in places]
        streams.load_all(f, aligned[0], (start for unit in begun for start, _ in unit.values()))
        units = [
            self._lanes(at, {field: finish() for field, (_, finish) in unit.items()}, lanes, peaks)
            for at, unit in zip(places, begun, strict=True)
        ]
        for peak in running.peaks:
            terms = [running.cells[peak].value, *(values[peak.inputs[0]] for unit in units for values in unit)]
            peaks[peak] = f.let(functools.reduce(functools.partial(f.arithmetic.function, "fmax", peak.dtype), terms))
        running.rise(peaks)
        for start in range(0, count, RUN // lanes):
            # Adding to -0 changes nothing, so the compiler drops the first addition.
            runs = {
                one: f.cell(f.arithmetic.constant(-0.0 * ("float" in one.dtype), one.inputs[0].dtype))
                for one in running.others
            }
            for number in range(start, min(start + RUN // lanes, count)):
                with f.when(inside[number - 1]) if number else contextlib.nullcontext():
                    self._take(places[number] * inner, units[number], runs, aligned[1])
            for field, run in runs.items():
                total, more = running.cells[field], f.arithmetic.convert(run.value, field.inputs[0].dtype, field.dtype)
                total.set(f.arithmetic.binary(COMBINE[kind_of(field)], field.dtype, total.value, more))

    def _take(self, at: Expr, lanes: list[Values], runs: dict[Field, Cell], is_aligned: Expr | None) -> None:
        f = self._thread.f
        for values in lanes:
            for field, run in runs.items():
                if kind_of(field) == "sum":
                    streams.add(f, run, values, field.inputs[0])
                else:
                    run.set(tirx.Max(run.value, values[field.inputs[0]]))
        stores = self._work.stores
        if moves := [self.outputs[name].writing(at, streams.elements_of(stores[name], lanes)) for name in stores]:
            streams.either_way(f, is_aligned, moves)


def _is_rare(work: Pass) -> bool:
    """Whether only some results need the pass, which is then kept short and not quick."""
    return work.needed is not None and bool(work.needed.axes)


class Across(reduce.Thread):
    """It takes single elements, several at once. Neighbouring threads take neighbouring ones."""

    prefix = "lean_across_"

    def __init__(self, template: reduce.Cuts, f: Kernel, is_split: bool = False) -> None:
        super().__init__(template, streams.lean(f), is_split)
        #: A result that is there, for what all threads read.
        self._own = f.let(small(least(self.result, f.slot(template.results) - 1)))

    def origin(self) -> Expr:
        """The place of the result's first element."""
        if self.has_rows or len(self.template.step.axes) == 2:
            return self.result * self.length
        outer, column = operands.Divider(self.f, passes.extents(self.template.step)[2])(self._own)
        return wide(outer) * self.length * self.inner + wide(column)

    def operand(self, field: Field) -> Expr:
        program = self.f.program
        types = ("int64", "int32") if field.dtype == "int64" else (program.precision, program.dtype, "int64")
        return operands.PerRow(self.f, field, types, self.template.results).at(self._own)

    def lead(self, sweep: _Sweep) -> Expr:
        """The elements before the first vector."""
        return small(0)

    def _visit(self, sweep: _Sweep, is_rare: bool) -> None:
        f, members = self.f, self.groups.members
        count = 1 if is_rare else streams.units_at_once(f.program, ((one, 1) for one in sweep.inputs.values()), 1)
        # Each element takes a register, and so does all that one pass leaves for another.
        count = min(count, RUN // 2) if sum(not _is_rare(work) for work in self.template.passes) > 1 else count
        first, few = f.cell(small(self.member)), min(count, _LAST_AT_ONCE)
        if not is_rare:
            with f.rolled(sweep.count - members * (count - 1), first.value, members * count) as at:
                sweep.trip(f.let(at), count, members, None)
                first.set(at + members * count)
        with f.rolled(sweep.count, first.value, members * few) as at:
            sweep.trip(f.let(at), few, members, sweep.count)

    def sweep(self, work: Pass) -> None:
        f, running = self.f, _Running(self.f, work)
        # All threads must come to what is pinned. The others skip a rare pass's preparations too.
        sweep = None if _is_rare(work) else _Sweep(self, work, running)
        with f.when(self.takes_part(work)):
            self._visit(sweep or _Sweep(self, work, running), _is_rare(work))

        def of_group(field: Field) -> Expr:
            return collective.across(f, self.groups, COMBINE[kind_of(field)], field.dtype, running.cells[field].value)

        self.known |= (peaks := {peak: of_group(peak) for peak in running.peaks})
        running.rise(peaks)
        self.known |= {field: of_group(field) for field in running.others}

    def totals(self) -> list[Expr]:
        """This thread's share of each of the step's sums."""
        f, totals = self.f, [self.f.zero("float64") for _ in self.template.step.sums]
        with f.when(tirx.all(self.active, self.member == 0)):
            values = self.values()
            f.store_results(passes.result_stores(self.template.step), [values], self.result, index(1))
            for total, field in zip(totals, self.template.step.sums, strict=True):
                total.set(f.arithmetic.convert(values[field.inputs[0]], field.inputs[0].dtype, "float64"))
        return [total.value for total in totals]


class Rare(Across):
    """It makes a pass that few results need."""

    prefix = "rare_"


class Along(Across):
    """It takes vectors of a row."""

    prefix, has_rows = "lean_along_", True

    def lead(self, sweep: _Sweep) -> Expr:
        return self.f.let(tirx.Min(small((index(0) - sweep.origin) & (self.f.program.lanes - 1)), sweep.count))

    def _visit(self, sweep: _Sweep, is_rare: bool) -> None:
        f, members, lanes = self.f, self.groups.members, self.f.program.lanes
        if is_rare:
            super()._visit(sweep, is_rare)
            return
        lead, inputs = sweep.lead, sweep.inputs.values()
        end = f.let(lead + ((sweep.count - lead) & -lanes))
        aligned = [
            streams.all_aligned(f, (one for one in group if one.fills_vectors(lanes)), lead)
            for group in (inputs, sweep.outputs.values())
        ]
        count, distance = streams.units_at_once(f.program, ((one, 1) for one in inputs), lanes), f.let(members * lanes)
        with f.rolled(end, lead + small(self.member) * lanes, distance * count) as at:
            sweep.trip(f.let(at), count, distance, end, lanes, aligned)
        with f.rolled(sweep.count - end + lead, small(self.member), members) as number:
            sweep.trip(f.let(pick(number < lead, number, number - lead + end)), 1, members, None)


class OfOneRow(Along):
    """It takes vectors of a row that is all of its array."""

    def lead(self, sweep: _Sweep) -> Expr:
        return small(0)


def schedule(program: Program, step: Reduce) -> None:
    """Add the launches of `step`."""
    template, (_, length, inner) = reduce.Template(program, step), passes.extents(step)
    is_along = program.derive("along", inner.equals(1) & (length > _FEWEST_VECTORS * program.lanes - 1))
    kinds: list[tuple[type[Across], Count]] = [(Along, is_along), (Across, is_along.equals(0))]
    if not program.is_first_usage and len(step.axes) == 2:
        # The rarer usages get one kernel, which keeps the time to compile them short.
        kinds = [(Along, Count(1))]
    has_peak = any(kind_of(field) == "peak" for work in template.passes for field in work.reductions)
    # Only a norm or a sum is often long with few results. Each further launch for a cut axis takes time to compile.
    may_split = bool(template.passes) and not (has_peak or step.sums or template.passes[-1].stores)
    if not may_split:
        program.requirements.append(template.chunks.equals(1) | (length < template.members * _LONGEST_UNCUT + 1))
        template.chunk, template.chunks = program.derive("chunk", length), Count(1)
    extent = template.chunk.at_most(length)
    program.requirements += [extent * inner < MOST_ELEMENTS + 1, extent < MOST_ELEMENTS // 2]
    program.requirements += [template.results < MOST_ELEMENTS, length < MOST_ELEMENTS + 1]
    tasks = program.derive("tasks", (template.chunks > 1).pick(0, template.tiles))
    partials = sums.Partials(program, step.sums, tasks)
    for kind, applies in kinds:
        thread = kind(template, program.launch(f"{kind.prefix}reduce", applies.pick(tasks, 0), template.threads))
        for work in template.passes:
            thread.sweep(work)
        partials.leave(thread.f, thread.totals())
    if may_split:
        reduce.split(program, template, lambda work: [(Rare, Count(1))] if _is_rare(work) else kinds)
