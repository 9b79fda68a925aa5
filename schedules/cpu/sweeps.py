"""The three inner loops of a pass: along long rows, over many short rows at once, and across rows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from tvm import tirx

from tvmops import dtypes
from tvmops.lang.field import Field
from tvmops.lang.graph import FOLD, Axes, Reduce
from tvmops.schedules.builder import Cell, Expr, index, least, pick, quotient, remainder, type_of
from tvmops.schedules.cpu.builder import Memory, convert, counting, first_lanes, shuffle, spread, zeros
from tvmops.schedules.cpu.machine import CACHE_LINE
from tvmops.schedules.cpu.operands import Block
from tvmops.schedules.cpu.program import Kernel
from tvmops.schedules.cpu.tiles import SHORT, Staged, Tile
from tvmops.schedules.cpu.turning import Turner
from tvmops.schedules.cpu.vectorise import Vectors, from_memory
from tvmops.schedules.fields import COMBINE, RUN, kind_of, name_of
from tvmops.schedules.passes import Pass

#: The shortest row whose results bypass the caches. Its two ends do not.
_STREAMED_ROW = 256


def extents(f: Kernel, axes: Axes) -> tuple[Expr, ...]:
    """The outer, the reduced and the inner extent, which is 1 for rows."""
    return (*(f.slot(axis.name) for axis in axes), index(1))[:3]


class Sweep:
    """Makes one pass over `tile`. `given` and `found` hold a value for each result: what it reads, and its reductions.

    A pass that `looks_ahead` has its own elements in cache, and fetches the next tile's while it computes.
    """

    def __init__(
        self,
        f: Kernel,
        step: Reduce,
        work: Pass,
        tile: Tile,
        given: dict[Field, Memory],
        found: dict[Field, Memory],
        operands: dict[Field, Staged],
        looks_ahead: bool,
        longest_short: int,
    ) -> None:
        self.f, self.stores, self.tile, self.given, self.found = f, work.stores, tile, given, found
        self.longest_short = longest_short
        self.lanes, self.wide = f.program.lanes, f.program.lanes * f.program.knobs["reduce_vectors"]
        outer, self.length, self.inner = extents(f, step.axes)
        self.has_inner, self.folds, self.is_steady = len(step.axes) == 3, step.folds, step.is_steady
        self.size = f.let(outer * self.length * self.inner)
        #: Elements from the tile's start to the array's end. A vector may read past its row, but not past this.
        self.readable = f.let(self.size - tile.first_element)
        self.arrays = {
            field: f.array(name_of(field), field.dtype).from_element(tile.first_element)
            for field in work.leaves
            if kind_of(field) == "array"
        }
        self.operands = {field: operands[field] for field in work.leaves if kind_of(field) == "operand"}
        self.arrays |= {field: operand.memory for field, operand in self.operands.items()}
        self.columns = {field: self._column_or_default(field) for field in work.leaves if kind_of(field) == "column"}
        self.next_tile = f.let(tile.outers * tile.rows) if looks_ahead else None
        #: Fields with a place for each element of the tile: those that it leaves there, and those that it finds there.
        self.keeps: dict[Field, Memory] = {}
        self.kept: dict[Field, Memory] = {}

    def _column_or_default(self, field: Field) -> Block:
        f, address, default = self.f, self.f.slot(name_of(field)), self.f.scratch(self.wide, field.dtype)
        assert field.source
        default.store(0, spread(tirx.const(field.source.default, field.dtype), self.wide))
        memory = f.memory(pick(address == 0, default.address, address), field.dtype)
        return Block(memory, f.let(pick(address == 0, 0, -1)))

    def write(self) -> None:
        """Emit the loops, and the choice between them."""
        f = self.f
        if self.has_inner:
            with f.when(self.inner > 1):
                self._across()
        with f.otherwise() if self.has_inner else contextlib.nullcontext():
            if self.stores and (self.operands or self.kept or self.folds or self.is_steady):
                self._along()
                return
            # Results have to be turned back, which only the shortest rows make up for.
            with f.when(self.length > (SHORT if self.stores else self.longest_short)):
                self._along()
            with f.otherwise():
                self._short_rows()

    def _values(
        self, lanes: int, element: Callable[[Memory], Expr], known: dict[Field, Expr], row: Expr, along: bool = False
    ) -> Vectors:
        """The fields at one vector. Its lanes lie `along` the axis from `row` on, or are all at `row`."""
        row = self.tile.first_row + row

        def supply(field: Field) -> Expr | None:
            if field in self.arrays:
                return element(self.arrays[field])
            if field in self.kept:
                return element(self.kept[field])
            if field in self.columns:
                column = self.columns[field]
                return column.load(row, lanes, self.length - row) if along else spread(column.load(row, 1), lanes)
            if kind_of(field) == "index":
                return counting(row, lanes) if along else spread(convert(row, "int32"), lanes)
            return known.get(field)

        return self.f.vectors(lanes, supply)

    def _known(self, read: Callable[[Memory], Expr]) -> dict[Field, Expr]:
        return {field: from_memory(read(memory), field) for field, memory in self.given.items()}

    def _runs(self, lanes: int) -> dict[Field, Cell]:
        """A variable for each reduction, in the type of its terms."""
        return {field: self.f.cell(zeros(field.inputs[0].dtype, lanes)) for field in self.found}

    def _add(self, runs: dict[Field, Cell], values: Vectors) -> None:
        for field, run in runs.items():
            run.set(COMBINE[kind_of(field)](run.value, values[field.inputs[0]]))

    def _prefetch(self, at: Expr, lanes: int, distance: int | None = None) -> None:
        usual = self.f.program.knobs["reduce_prefetch"]
        for memory in self.arrays.values() if usual else ():
            size, distance = dtypes.ITEMSIZE[memory.dtype], usual if distance is None else distance
            for line in range(0, lanes * size, CACHE_LINE):
                memory.prefetch(at + (distance + line) // size)
                if self.next_tile is not None:
                    memory.prefetch(at + self.next_tile + line // size, level=2)

    def _result(self, name: str) -> Memory:
        return self.f.array(name, self.stores[name].dtype).from_element(self.tile.first_element)

    def _may_stream(self, name: str, at: Expr | None) -> Expr:
        """Whether a result is too large for the caches, is not written over an input, and has a line begin `at`."""
        memory = self._result(name)
        large = self.size * dtypes.ITEMSIZE[memory.dtype] >= self.f.program.knobs["reduce_stream_megabytes"] << 20
        apart = [tirx.NE(memory.address, given.address) for given in self.arrays.values()]
        lined_up = [] if at is None else [(memory.address_of(at) & (CACHE_LINE - 1)) == 0]
        return self.f.let(pick(tirx.all(large, *apart, *lined_up), 1, 0)) > 0

    def _streaming(self, origin: Expr) -> tuple[dict[str, Expr] | None, Expr]:
        """Whether the row's results bypass the caches, and the elements before the first whole cache line."""
        if not self.stores or self.is_steady:
            return None, index(0)
        # The first result decides where the row's whole vectors begin.
        (first, *others), is_long = self.stores, self.tile.rows >= _STREAMED_ROW
        streamed, memory = {first: tirx.And(is_long, self._may_stream(first, None))}, self._result(first)
        head = quotient((0 - memory.address_of(origin)) & (CACHE_LINE - 1), dtypes.ITEMSIZE[memory.dtype])
        head = self.f.let(pick(streamed[first], head, 0))
        return streamed | {name: tirx.And(is_long, self._may_stream(name, origin + head)) for name in others}, head

    def _store(
        self, values: Vectors, result: Expr, at: Expr, count: Expr | None, streamed: dict[str, Expr] | None = None
    ) -> None:
        """Write a vector of the tile's row `result`."""
        f, position = self.f, self.tile.first_element + at
        for field, memory in self.keeps.items():
            memory.store(at, values[field], count)
        foldable = {name: values[field] for name, field in self.stores.items() if name in self.folds}
        plain = {name: field for name, field in self.stores.items() if name not in foldable}
        f.store_results(plain, values, position, count, streamed)
        for name, value in foldable.items():
            with f.when(f.slot(self.folds[name]) == 0):
                f.store_results({name: self.stores[name]}, values, position, count, streamed)
            with f.otherwise(), f.when(f.wanted(name)):
                row, total = self.tile.first_result + result, f.cell(value)
                memory = f.array(name, self.stores[name].dtype).from_element(
                    (quotient(row, FOLD) - result) * self.length
                )
                with f.when(remainder(row, FOLD) > 0):
                    total.set(memory.load(at, type_of(value)[1], count) + value)
                memory.store(at, total.value, count)

    def _ends(self, result: Expr, origin: Expr, start: Expr, stop: Expr) -> dict[Field, Cell]:
        """At most a run of single vectors, of which the last may be partial."""
        f, lanes = self.f, self.lanes
        known, runs = self._known(lambda memory: spread(memory.load(result), lanes)), self._runs(lanes)
        with f.loop(start, stop, lanes) as at:
            self._prefetch(at, lanes)
            left = (stop if self.operands else self.readable) - at
            values = self._values(lanes, lambda memory: memory.load(at, lanes, left), known, at - origin, True)
            for field, run in runs.items():
                combined = COMBINE[kind_of(field)](run.value, values[field.inputs[0]])
                run.set(tirx.Select(first_lanes(stop - at, lanes), combined, run.value))
            self._store(values, result, at, stop - at)
        return runs

    @contextlib.contextmanager
    def _each_row(self) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the tile's rows. It gives the number of each, and where it starts."""
        flat = dict(self.arrays)
        with self.f.loop(0, self.tile.outers) as result:
            origin = self.f.let(result * self.length)
            for field, operand in self.operands.items():
                self.arrays[field] = operand.memory.from_element(result * operand.pitch - origin)
            yield result, origin
        self.arrays = flat

    def fill(self, kept: dict[Field, Memory]) -> None:
        """Emit a loop that does nothing but compute these fields and leave them in their memory."""
        f, lanes, rows = self.f, self.lanes, self.tile.rows
        with self._each_row() as (result, origin):
            known = self._known(lambda memory: spread(memory.load(result), lanes))
            with f.loop(origin, origin + rows, lanes) as at:
                left = origin + rows - at
                values = self._values(lanes, lambda memory: memory.load(at, lanes, left), known, at - origin, True)
                for field, memory in kept.items():
                    memory.store(at, values[field])

    def _along(self) -> None:
        f, lanes, wide, rows = self.f, self.lanes, self.wide, self.tile.rows
        with self._each_row() as (result, origin):
            totals = {field: f.cell(zeros(field.dtype, lanes)) for field in self.found}
            streamed, head = self._streaming(origin)
            first, end = f.let(origin + head), f.let(origin + rows - remainder(rows - head, wide))
            if self.stores:
                self._ends(result, origin, origin, first)
            else:
                # A short row does without the wide vectors, whose folding would cost more than its terms.
                end = f.let(pick(rows <= RUN * lanes // 2, first, end))
            known = self._known(lambda memory: spread(memory.load(result), wide))
            with f.loop(first, end, RUN * wide) as start:
                runs = self._runs(wide)
                with f.loop(start, least(start + RUN * wide, end), wide) as at:
                    self._prefetch(at, wide)
                    values = self._values(wide, lambda memory: memory.load(at, wide), known, at - origin, True)
                    self._add(runs, values)
                    self._store(values, result, at, None, streamed)
                for field, run in runs.items():
                    combine, total = COMBINE[kind_of(field)], totals[field]
                    total.set(combine(total.value, convert(f.fold(run.value, combine, lanes), field.dtype)))
            for field, run in self._ends(result, origin, end, f.let(origin + rows)).items():
                combine = COMBINE[kind_of(field)]
                total = f.cell(convert(f.fold(run.value, combine), field.dtype))
                with f.when(end > first):
                    total.set(combine(total.value, f.fold(totals[field].value, combine)))
                self.found[field].store(result, total.value)

    def _shuffled(self, origin: Expr, width: int, column: int, memory: Memory) -> Expr:
        rows = memory.load(origin, self.lanes * width)
        return self.f.let(shuffle([rows], [column + width * lane for lane in range(self.lanes)]))

    def _shuffled_rows(self, width: int) -> Expr:
        """Take the whole vectors of rows, if they have just this width. It gives how many rows that were."""
        f, lanes = self.f, self.lanes
        end = f.let(pick(self.length == width, self.tile.outers - remainder(self.tile.outers, lanes), 0))
        with f.loop(0, end, lanes) as result:
            known, runs = self._known(lambda memory: memory.load(result, lanes)), self._runs(lanes)
            self._prefetch(result * width, lanes * width)
            for row in range(width):
                element = functools.partial(self._shuffled, result * width, width, row)
                self._add(runs, self._values(lanes, element, known, row))
            for field, run in runs.items():
                self.found[field].store(result, convert(run.value, field.dtype))
        return end

    def _short_rows(self) -> None:
        f, tile, width = self.f, self.tile, None if self.stores else self.f.program.knobs.get("reduce_width")
        first, turner = self._shuffled_rows(width) if width else index(0), Turner(f, self.length)
        lanes, readable = turner.rows, f.let(tile.outers * self.length) if self.operands else self.readable
        results = {name: turner.room(field.dtype) for name, field in self.stores.items()}
        with f.loop(first, tile.outers, lanes) as result:
            origin = f.let(result * self.length)
            read = (*self.arrays.values(), *self.kept.values())
            turned = {memory: turner.turned(memory.from_element(origin), readable - origin) for memory in read}
            known = self._known(lambda memory: memory.load(result, lanes))
            totals = {field: f.cell(zeros(field.dtype, lanes)) for field in self.found}
            with f.loop(0, self.length, RUN) as start:
                runs = self._runs(lanes)
                with f.loop(start, least(start + RUN, self.length)) as row:
                    self._prefetch(origin + (self.length + row) * lanes, lanes, 0)
                    values = self._values(lanes, lambda memory: turned[memory].load(row * lanes, lanes), known, row)
                    self._add(runs, values)
                    for name, memory in results.items():
                        memory.store(row * lanes, values[self.stores[name]])
                for field, run in runs.items():
                    totals[field].set(COMBINE[kind_of(field)](totals[field].value, convert(run.value, field.dtype)))
            for field, total in totals.items():
                self.found[field].store(result, total.value)
            for name, memory in results.items():
                to = self._result(name).from_element(origin)
                with f.when(f.wanted(name)):
                    turner.turn_back(memory, to, least(lanes, tile.outers - result), self._may_stream(name, origin))

    def _across(self) -> None:
        f, lanes, tile = self.f, self.lanes, self.tile
        # A pass that only writes takes one row after another, so that it fills whole lines.
        together = f.program.knobs["reduce_rows"] if self.found else 1
        following = f.let(pick(tile.inners < self.inner, tile.inners, self.length * self.inner))
        with f.loop(0, tile.outers) as outer:
            first = f.let(outer * tile.inners)
            # The last vector of the slab before this one has spilt into these results.
            for field, found in self.found.items():
                found.store(first, zeros(field.dtype, lanes))
            with f.loop(0, tile.rows, together) as top:
                bottom, origin = (
                    f.let(least(top + together, tile.rows)),
                    f.let((outer * self.length + top) * self.inner),
                )
                span = f.let(pick(bottom < tile.rows, together * self.inner, following - top * self.inner))
                span = span if self.next_tile is None else following
                is_long, alone = tile.inners >= _STREAMED_ROW, () if self.found else self.stores
                streams = {name: tirx.And(is_long, self._may_stream(name, origin)) for name in alone}
                with f.loop(0, tile.inners, lanes) as column:
                    known, runs = self._known(lambda memory: memory.load(first + column, lanes)), self._runs(lanes)
                    left = f.let(tile.inners - column)
                    with f.loop(top, bottom) as row:
                        at = f.let((outer * self.length + row) * self.inner + column)
                        for array in self.arrays.values() if f.program.knobs["reduce_prefetch"] else ():
                            array.prefetch(at + span, level=2)
                        values = self._values(lanes, lambda m: m.load(at, lanes, self.readable - at), known, row)
                        self._add(runs, values)
                        streamed = {name: tirx.And(one, left >= lanes) for name, one in streams.items()}
                        f.store_results(self.stores, values, tile.first_element + at, left, streamed or None)
                    for field, run in runs.items():
                        found, combine = self.found[field], COMBINE[kind_of(field)]
                        total = combine(found.load(first + column, lanes), convert(run.value, field.dtype))
                        found.store(first + column, total)
