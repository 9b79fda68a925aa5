"""A lean `Map`. Each warp takes tiles of whole vectors, and all threads share the few elements behind the last.

Where the step has a shortcut, a trip tries that. If it meets a doubt, it goes through its elements one by one.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Map
from tvmops.schedules.builder import Cell, Expr, index, pick, quotient
from tvmops.schedules.fields import RUN, Values, cell_of, columns_of, computed, is_read_by, kind_of, name_of
from tvmops.schedules.gpu import sums
from tvmops.schedules.gpu.builder import small, wide
from tvmops.schedules.gpu.lean import operands, streams
from tvmops.schedules.gpu.lean.fusion import Streaming
from tvmops.schedules.gpu.lean.streams import MOST_ELEMENTS, Stream
from tvmops.schedules.gpu.map import fields_of, has_cells, lanes_of, tasks_of
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.planner import elements
from tvmops.schedules.sizes import Count, combine


class Span(enum.Enum):
    """How many rows a unit may lie in. For an operand that is repeated, a row is a run of one value."""

    ONE = "in_a_row"
    TWO = "in_two_rows"
    ANY = "in_any_rows"


class _Inputs:
    """What `roots` read at each position."""

    def __init__(self, f: Kernel, step: Map, roots: Sequence[Field], span: Span) -> None:
        fields = [field for field in reachable(roots, stop=functools.partial(is_read_by, step)) if field.axes]
        self._f, self._span, usage = f, span, f.program.usage
        own = [field for field in fields if field.axes == step.axes and kind_of(field) in ("array", "operand")]
        self._repeated = {one: operands.Repeated(f, one) for one in own if name_of(one) in usage.repeated}
        self._cells = [field for field in fields if kind_of(field) == "cell"]
        #: The arrays and operands that are streams, each with its elements at one position.
        widths = {field: 1 for field in own if field not in self._repeated}
        widths |= {field.inputs[0]: cell_of(field)[1] for field in self._cells}
        self.streams = {field: (Stream.of(f, field), width) for field, width in widths.items()}
        for field in (field for field in widths if kind_of(field) == "operand"):
            size = elements(step.axes) * widths[field]
            f.program.requirements.append(operands.is_in_order(field) & operands.part(field, "inner").equals(size))
        self._columns = dict.fromkeys(field for field in fields if kind_of(field) == "index")
        self._numbered = streams.numbered(fields)
        self._matches = streams.matches(fields, step.axes[-1])
        self._of_rows = [field for field in fields if field.axes != step.axes and field not in self._columns]
        if self._of_rows or self._columns:
            self._by_width, rows = operands.Divider(f, Count(step.axes[1].name)), Count(step.axes[0].name)
            f.program.requirements += [Count(step.axes[1].name) < streams.EXACT_COLUMNS] * bool(self._numbered)
            given = (one for one in reachable(self._of_rows, stop=lambda one: not one.axes) if one.axes)
            self._per_row = {
                one: operands.PerRow(f, one, [operands.held_type(f.program, one)], rows)
                for one in given
                if kind_of(one) == "operand"
            }

    def _row(self, row: Expr, column: Expr) -> dict[Field, Expr]:
        """The fields of a row, and for each test of the index how far past `column` it holds."""

        def known(field: Field) -> Expr | None:
            if kind_of(field) == "array":
                return self._f.array(name_of(field), field.dtype).load(wide(row))
            return self._per_row[field].at(row) if field in self._per_row else None

        values = self._f.values(known)
        found = {field: values[field] for field in self._of_rows} | dict.fromkeys(self._columns, column)
        found |= {field: self._f.let(tirx.Cast(field.dtype, column)) for field in self._numbered}
        for test, value in self._matches.items():
            found[test] = self._f.let(tirx.Cast("uint32", values[value]) - tirx.Cast("uint32", column))
        return found

    def _rows(self, position: Expr, lanes: int) -> list[dict[Field, Expr]]:
        f = self._f
        if lanes > 1 and self._span is Span.ANY:
            return [self._rows(position + lane, 1)[0] for lane in range(lanes)]
        row, column = self._by_width(position)
        found = [self._row(row, column)] * lanes
        if lanes > 1 and self._span is Span.TWO:
            left = f.let(self._by_width.divisor - column)
            following = self._row(f.let(pick(left < lanes, row + 1, row)), f.let(small(0) - left))
            for lane in range(1, lanes):
                is_past = f.let(left <= lane)
                found[lane] = {one: f.let(tirx.Select(is_past, following[one], own)) for one, own in found[0].items()}
        return [
            known
            | {one: known[one] + lane for one in self._columns}
            | {one: tirx.Add(known[one], f.arithmetic.constant(lane, one.dtype)) for one in self._numbered if lane}
            | {test: known[test] == tirx.const(lane, "uint32") for test in self._matches}
            for lane, known in enumerate(found)
        ]

    def read(self, positions: Sequence[Expr], lanes: int, is_aligned: Expr | None) -> list[list[Values]]:
        """The fields at the `lanes` positions from each of `positions`."""
        begun = [
            {field: stream.reading(position * width, lanes * width) for field, (stream, width) in self.streams.items()}
            for position in positions
        ]
        streams.load_all(self._f, is_aligned, (start for unit in begun for start, _ in unit.values()))
        found = []
        for position, unit in zip(positions, begun, strict=True):
            known = self._rows(position, lanes) if self._of_rows or self._columns else [{} for _ in range(lanes)]
            read = {field: finish() for field, (_, finish) in unit.items()}
            read |= {field: [read[field.inputs[0]][cell_of(field)[0]]] for field in self._cells}
            for field, reader in self._repeated.items():
                is_one = self._span is Span.ONE
                read[field] = (
                    [reader.at(position)] * lanes if is_one else [reader.at(position + n) for n in range(lanes)]
                )
            for lane, own in enumerate(known):
                own.update({field: values[lane] for field, values in read.items()})
            found.append([self._f.values(own.get) for own in known])
        return found


class _Loops:
    """The loops of one thread. It keeps its sums divided by `RUN`, so that none overflows where its mean is finite."""

    def __init__(self, f: Kernel, step: Map, span: Span) -> None:
        self._f, self._step, self.totals = f, step, [f.zero("float64") for _ in step.sums]
        self._terms, quick = [total.inputs[0] for total in step.sums], step.shortcut
        roots = [*computed(step.stores.values()), *self._terms]
        self.inputs = _Inputs(f, step, [*quick.stores.values(), *quick.terms, *quick.doubts] if quick else roots, span)
        self.outputs = {name: Stream.to(f, name, store) for name, store in step.stores.items()}
        with f.pinning(False):
            self._careful = _Inputs(f, step, roots, span) if quick else self.inputs

    def _writing(
        self, stores: dict[str, Field], units: Sequence[tuple[Expr, list[Values]]]
    ) -> list[Callable[..., None]]:
        return [
            self.outputs[name].writing(position * len(columns_of(store)), streams.elements_of(store, lanes))
            for position, lanes in units
            for name, store in stores.items()
        ]

    def _runs(self, terms: Sequence[Field], lanes: Sequence[Values], is_scaled: bool) -> list[tuple[Cell, Cell]]:
        """The sums of some terms in their own type, each with the total that it is for."""
        f, math, found = self._f, self._f.arithmetic, []
        for term, total in zip(terms, self.totals, strict=True):
            for first in range(0, len(lanes), RUN):
                found.append((run := f.cell(math.constant(-0.0, term.dtype)), total))
                for values in lanes[first : first + RUN]:
                    if is_scaled:
                        share = math.constant(1 / RUN, term.dtype)
                        run.set(math.function("fma", term.dtype, values[term], share, run.value))
                    else:
                        streams.add(f, run, values, term)
        return found

    def _add(self, runs: Sequence[tuple[Cell, Cell]], factor: float) -> None:
        math = self._f.arithmetic
        for run, total in runs:
            more = math.convert(run.value, str(run.value.ty), "float64")
            total.set(math.function("fma", "float64", more, math.constant(factor, "float64"), total.value))

    def careful(self, positions: Sequence[Expr], lanes: int = 1, aligned: Sequence[Expr | None] = (None, None)) -> None:
        """Take some units by the whole formula. `aligned` tells whether the inputs are, and the outputs."""
        units = self._careful.read(positions, lanes, aligned[0])
        self._add(self._runs(self._terms, [values for unit in units for values in unit], is_scaled=True), 1)
        moves = self._writing(self._step.stores, list(zip(positions, units, strict=True)))
        streams.either_way(self._f, aligned[1], moves)

    def trip(self, first: Expr, count: int, distance: int, lanes: int, aligned: Sequence[Expr]) -> None:
        """Take `count` units of `lanes` positions, which lie `distance` positions apart."""
        f, quick = self._f, self._step.shortcut
        positions = [first + number * distance for number in range(count)]
        if not quick:
            self.careful(positions, lanes, aligned)
            return
        units = self.inputs.read(positions, lanes, aligned[0])
        every = [values for unit in units for values in unit]
        runs = self._runs(quick.terms, every, is_scaled=False)
        moves = self._writing(quick.stores, list(zip(positions, units, strict=True)))
        infinity = f.arithmetic.constant(float("inf"), f.program.precision)
        doubts = [values[doubt] for values in every for doubt in quick.doubts]
        doubts += [
            tirx.Not(f.arithmetic.function("fabs", f.program.precision, run.value) < infinity) for run, _ in runs
        ]
        # One instruction tests two numbers for NaN, if the compiler finds them side by side.
        pairs = (functools.reduce(tirx.bitwise_or, doubts[first : first + 2]) for first in range(0, len(doubts), 2))
        is_doubtful = functools.reduce(tirx.bitwise_or, pairs, tirx.const(False))
        with f.when(is_doubtful), f.pinning(False), f.rolled(small(count * lanes)) as number:
            self.careful([f.let(first + (number >> lanes.bit_length() - 1) * distance + (number & lanes - 1))])
        with f.otherwise():
            self._add(runs, 1 / RUN)
            streams.either_way(f, aligned[1], moves)


def _one_by_one(f: Kernel, loops: _Loops, first: Expr, count: Expr, block: Expr, blocks: Expr) -> None:
    with f.pinning(False), f.rolled(small(count), block * f.threads + f.thread, blocks * f.threads) as number:
        loops.careful([f.let(small(first) + number)])


def _unit(program: Program, step: Map, span: Span) -> int:
    """The neighbouring positions that a thread takes.

    More than a vector share the work for their row. Stores would then fill only part of a sector each.
    """
    has_rows = any(field.axes != step.axes for field in fields_of(step)) and not has_cells(step)
    return RUN if has_rows and not step.stores and span is not Span.ANY else lanes_of(program, step)


def visit(f: Kernel, step: Map, size: Expr, block: Expr, blocks: Expr, span: Span = Span.ONE) -> list[Cell]:
    """The loops of one of several blocks. They give this thread's sums, divided by `RUN`."""
    # With two rows to a vector and results to hold, there are no registers to spare.
    pins = span is not Span.TWO or not step.stores
    with f.pinning(pins):
        loops, lanes, warp = _Loops(f, step, span), _unit(f.program, step, span), min(f.threads, 32)
    inputs = loops.inputs.streams.values()
    count = streams.units_at_once(f.program, inputs, lanes)
    widths = {name: len(columns_of(store)) for name, store in step.stores.items()}
    outputs = [(stream, widths[name]) for name, stream in loops.outputs.items()]
    aligned = [
        streams.all_aligned(f, (stream for stream, width in group if stream.fills_vectors(width * lanes)), 0)
        for group in (inputs, outputs)
    ]
    size = f.let(size if step.only_if is None else pick(f.uniform(step.only_if), size, 0))
    units = f.let(quotient(size, warp * count * lanes) * (warp * count))
    start = (block * f.threads + (f.thread & -warp)) * count + (f.thread & warp - 1)
    with f.pinning(pins), f.rolled(small(units), start, blocks * (f.threads * count)) as unit:
        loops.trip(f.let(unit * lanes), count, warp * lanes, lanes, aligned)
    _one_by_one(f, loops, units * lanes, size - units * lanes, block, blocks)
    return loops.totals


def _spans(program: Program, step: Map) -> dict[Span, Count]:
    """The kernels that the step needs, each with whether it can take a call."""
    fields, lanes = fields_of(step), _unit(program, step, Span.ONE)

    def is_whole(count: Count) -> Count:
        return (count // lanes * lanes).equals(count)

    repeated = [one for one in fields if kind_of(one) == "operand" and name_of(one) in program.usage.repeated]
    if repeated:
        runs = (is_whole(operands.part(one, "inner_repeat")) | operands.is_single(name_of(one)) for one in repeated)
        return {Span.ONE: combine("&&", *runs), Span.ANY: Count(1)}
    if lanes == 1 or all(field.axes == step.axes for field in fields):
        return {Span.ONE: Count(1)}
    width = Count(step.axes[1].name)
    spans = {Span.ONE: is_whole(width), Span.TWO: width > lanes - 1, Span.ANY: Count(1)}
    if lanes <= 4:
        # Two rows for so few positions would save nothing.
        del spans[Span.TWO]
    # The rarer usages get one kernel, which keeps the time to compile them short.
    return spans if program.is_first_usage else dict([*spans.items()][1:2])


def schedule(program: Program, fused: Streaming) -> None:
    """Add the launches of a map, of which a call takes one."""
    step, rider = fused
    size, tasks = program.derive("size", elements(step.axes)), tasks_of(program, step)
    cells = [cell_of(field)[1] for field in fields_of(step) if kind_of(field) == "cell"]
    widest = max(1, *cells, *(len(columns_of(store)) for store in step.stores.values()), 0)
    spans, is_left = _spans(program, step), Count(1)
    program.requirements += [size * widest < MOST_ELEMENTS + 1, combine("||", *spans.values())]
    if rider or lanes_of(program, step) == 1:
        program.requirements += [Count(step.axes[0].name) < MOST_ELEMENTS // 2, size > 0]
    partials = sums.Partials(program, (*step.sums, *(rider.sums if rider else ())), tasks)
    for span, fits in spans.items():
        role = "lean_map" if len(spans) == 1 else f"lean_map_{span.value}"
        f = streams.lean(program.launch(role, (is_left & fits).pick(tasks, 0), program.knobs["map_threads"]))
        is_left = fits.pick(0, is_left)
        block, blocks = f.let(small(f.task)), f.let(f.small_slot(tasks))
        totals = visit(f, step, f.slot(size), block, blocks, span)
        if rider:
            loops = _Loops(f, replace(rider, shortcut=None), span)
            rows = program.derive("rows", Count(rider.when).pick(elements(rider.axes), 0))
            _one_by_one(f, loops, index(0), f.slot(rows), block, blocks)
            totals += loops.totals
        partials.leave(f, [total.value for total in totals], RUN)
