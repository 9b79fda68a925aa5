"""The three inner loops of a reduction: along long rows, over many short rows at once, and across rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvmops import dtypes
from tvmops.computes.field import Field
from tvmops.computes.graph import Axes
from tvmops.schedules.builder import Cell, Expr, least, pick, remainder
from tvmops.schedules.cpu.builder import Memory, convert, counting, first_lanes, shuffle, spread, zeros
from tvmops.schedules.cpu.machine import CACHE_LINE
from tvmops.schedules.cpu.program import Kernel
from tvmops.schedules.cpu.vectorise import from_memory
from tvmops.schedules.fields import COMBINE, kind_of, name_of, reachable

#: Terms that a lane adds before the sum goes on in float64, and the longest row that counts as short.
_RUN, _SHORT = 16, 20


class Tile(NamedTuple):
    """The box of the input that one task reduces."""

    outers: Expr
    rows: Expr
    inners: Expr
    first_element: Expr
    first_result: Expr
    chunk: Expr


class Sweep:
    """Reduces `tile` into `found`. `given` holds, for each result, the values that its terms depend on."""

    def __init__(
        self, f: Kernel, axes: Axes, reduction: Field, tile: Tile, given: dict[Field, Memory], found: Memory
    ) -> None:
        self.f, self.tile, self.given, self.found = f, tile, given, found
        self.term, self.combine, self.lanes = reduction.inputs[0], COMBINE[kind_of(reduction)], f.program.lanes
        outer, self.length, self.inner = (f.slot(axis.name) for axis in axes)
        #: Elements from the tile's start to the array's end. A vector may read past its row, but not past this.
        self.readable = f.let(outer * self.length * self.inner - tile.first_element)
        self.arrays = {
            field: f.array(name_of(field), field.dtype).from_element(tile.first_element)
            for field in reachable([self.term], stop=lambda field: field.axes != axes)
            if kind_of(field) == "array"
        }

    def write(self) -> None:
        """Emit the loops, and the choice between them."""
        f = self.f
        with f.when(self.inner > 1):
            self._across()
        with f.otherwise():
            with f.when(self.length > _SHORT):
                self._along()
            with f.otherwise():
                self._short_rows()

    def _terms(self, lanes: int, element: Callable[[Memory], Expr], known: dict[Field, Expr]) -> Expr:
        def supply(field: Field) -> Expr | None:
            return element(self.arrays[field]) if field in self.arrays else known.get(field)

        return self.f.vectors(lanes, supply)[self.term]

    def _known(self, read: Callable[[Memory], Expr]) -> dict[Field, Expr]:
        return {field: from_memory(read(memory), field) for field, memory in self.given.items()}

    def _add(self, total: Cell, value: Expr) -> None:
        total.set(self.combine(total.value, value))

    def _prefetch(self, at: Expr, lanes: int) -> None:
        distance = self.f.program.knobs["reduce_prefetch"]
        for memory in self.arrays.values() if distance else ():
            size = dtypes.ITEMSIZE[memory.dtype]
            for ahead in range(distance, distance + lanes * size, CACHE_LINE):
                memory.prefetch(at + ahead // size)

    def _along(self) -> None:
        f, lanes, rows = self.f, self.lanes, self.tile.rows
        wide, dtype = lanes * f.program.knobs["reduce_vectors"], self.term.dtype
        whole = f.let(rows - remainder(rows, wide))
        with f.loop(0, self.tile.outers) as result:
            origin, total = f.let(result * self.length), f.cell(zeros(self.found.dtype, lanes))
            known = self._known(lambda memory: spread(memory.load(result), wide))
            with f.loop(origin, origin + whole, _RUN * wide) as start:
                run = f.cell(zeros(dtype, wide))
                with f.loop(start, least(start + _RUN * wide, origin + whole), wide) as at:
                    self._prefetch(at, wide)
                    self._add(run, self._terms(wide, lambda memory: memory.load(at, wide), known))
                self._add(total, convert(f.fold(run.value, self.combine, lanes), self.found.dtype))
            known = self._known(lambda memory: spread(memory.load(result), lanes))
            with f.loop(origin + whole, origin + rows, lanes) as at:
                self._prefetch(at, lanes)
                terms = self._terms(lanes, lambda memory: memory.load(at, lanes, self.readable - at), known)
                terms = tirx.Select(first_lanes(origin + rows - at, lanes), terms, zeros(dtype, lanes))
                self._add(total, convert(terms, self.found.dtype))
            self.found.store(result, f.fold(total.value, self.combine))

    def _column(self, origin: Expr, width: int, column: int, memory: Memory) -> Expr:
        rows = memory.load(origin, self.lanes * width)
        return self.f.let(shuffle([rows], [column + width * lane for lane in range(self.lanes)]))

    def _short_rows(self) -> None:
        f, lanes = self.f, self.lanes
        last, length = (spread(convert(size, "int32"), lanes) for size in (self.tile.outers - 1, self.length))
        width = f.program.knobs["reduce_width"]
        shuffled = f.let(pick(self.length == width, self.tile.outers - remainder(self.tile.outers, lanes), 0))
        with f.loop(0, shuffled, lanes) as result:
            known, run = self._known(lambda memory: memory.load(result, lanes)), f.cell(zeros(self.term.dtype, lanes))
            self._prefetch(result * width, lanes * width)
            for at in range(width):
                self._add(run, self._terms(lanes, functools.partial(self._column, result * width, width, at), known))
            self.found.store(result, convert(run.value, self.found.dtype))
        with f.loop(shuffled, self.tile.outers, lanes) as result:
            origins = f.let(convert(tirx.Min(counting(result, lanes), last) * length, "int64"))
            known, run = self._known(lambda memory: memory.load(result, lanes)), f.cell(zeros(self.term.dtype, lanes))
            with f.loop(0, self.length) as at:
                self._add(run, self._terms(lanes, lambda memory: memory.from_element(at).gather(origins), known))
            self.found.store(result, convert(run.value, self.found.dtype))

    def _across(self) -> None:
        f, lanes, tile, together = self.f, self.lanes, self.tile, self.f.program.knobs["reduce_rows"]
        with f.loop(0, tile.outers) as outer:
            first = f.let(outer * tile.inners)
            # The last vector of the slab before this one has spilt into these results.
            self.found.store(first, zeros(self.found.dtype, lanes))
            with f.loop(0, tile.rows, together) as row:
                origin = f.let((outer * self.length + row) * self.inner)
                span = f.let(least(together, tile.rows - row) * self.inner)
                with f.loop(0, tile.inners, lanes) as column:
                    known = self._known(lambda memory: memory.load(first + column, lanes))
                    run = f.cell(zeros(self.term.dtype, lanes))
                    with f.loop(origin + column, origin + column + span, self.inner) as at:
                        if f.program.knobs["reduce_prefetch"]:
                            for array in self.arrays.values():
                                array.prefetch(at + span, level=2)
                        terms = self._terms(lanes, lambda memory: memory.load(at, lanes, self.readable - at), known)
                        self._add(run, terms)
                    total = self.found.load(first + column, lanes)
                    self.found.store(first + column, self.combine(total, convert(run.value, self.found.dtype)))
