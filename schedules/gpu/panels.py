"""What both matrix products share: a block's place, and the loop that brings its factors through shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from tvmops.lang.field import reachable
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Cell, Expr, greatest, index, least, pick, quotient, remainder
from tvmops.schedules.fields import kind_of, name_of, the_one
from tvmops.schedules.gpu.builder import new_words, small, wide
from tvmops.schedules.gpu.program import Kernel

#: Blocks run down this many rows of tiles before they go across, so that those which run together share L2.
_BAND = 8


class Vector(NamedTuple):
    """16 bytes of a panel, as they are stored, and the place of their first element."""

    line: Expr
    term: Expr
    words: list[Cell]


class Panel:
    """`lines` rows of the left factor, or columns of the right one, by `terms` steps of the depth."""

    def __init__(self, f: Kernel, step: Matmul, side: int, first_line: Expr, lines: int, terms: int) -> None:
        field = step.product.inputs[side]
        self._f, self._field, self._stored = f, field, the_one("array", field)
        self.line_count, self.term_count = (f.counted(field.axes[n], step.limits) for n in (side, 1 - side))
        self.memory, self.lines, self.terms = f.array(name_of(self._stored), self._stored.dtype), lines, terms
        self._first_line, self._extent, self._depth = (
            first_line,
            *(f.slot(field.axes[n].name) for n in (side, 1 - side)),
        )
        #: Whether the terms of one line are adjacent in memory.
        self.by_line = f.let(tirx.EQ(f.slot(f"{name_of(self._stored)}_transposed"), index(side)))
        lanes = self.memory.lanes
        self._count, self._vectors = lines * terms // lanes, []
        for first in range(0, self._count, f.threads):
            number = f.let(f.thread + first)
            line = pick(self.by_line, tirx.Div(number, small(terms // lanes)), (number & (lines // lanes - 1)) * lanes)
            term = pick(self.by_line, (number & (terms // lanes - 1)) * lanes, tirx.Div(number, small(lines // lanes)))
            self._vectors.append(Vector(f.let(line), f.let(term), new_words(f)))

    def vectors(self) -> Iterator[Vector]:
        """This thread's vectors. A small panel has none for the last threads."""
        for vector in self._vectors:
            with self._f.when(tirx.const(True) if self._count >= self._f.threads else self._f.thread < self._count):
                yield vector

    def fetch(self, first_term: Expr) -> None:
        """Start to load this thread's vectors. What lies outside the matrix is 0."""
        f = self._f
        for vector in self.vectors():
            line, term = f.let(self._first_line + wide(vector.line)), f.let(first_term + wide(vector.term))
            at = pick(self.by_line, line * self._depth + term, term * self._extent + line)
            left = pick(self.by_line, self.term_count - term, self.line_count - line)
            count = pick(tirx.all(line < self.line_count, term < self.term_count), least(left, self.memory.lanes), 0)
            self.memory.fetch(vector.words, f.let(at), f.let(small(count)))

    def decoded(self, vector: Vector) -> list[Expr]:
        """The vector's elements, in the type of the arithmetic."""
        stored = self.memory.unpack([word.value for word in vector.words])
        return [self._f.values({self._stored: value}.get)[self._field] for value in stored]


class Block:
    """One tile of the result, `height` by `width`."""

    def __init__(self, f: Kernel, step: Matmul, height: int, width: int, terms: int) -> None:
        self._f, self._step, self.product = f, step, step.product
        f.resident_threads = f.threads
        self._rows, self._columns = (f.slot(axis.name) for axis in self.product.axes)
        down, across = quotient(self._rows + (height - 1), height), f.let(quotient(self._columns + (width - 1), width))
        top, number = f.let(quotient(f.task, across * _BAND) * _BAND), f.let(remainder(f.task, across * _BAND))
        band = f.let(least(down - top, _BAND))
        self._row, self._column = f.let((top + remainder(number, band)) * height), f.let(quotient(number, band) * width)
        self.left = Panel(f, step, 0, self._row, height, terms)
        self.right = Panel(f, step, 1, self._column, width, terms)

    def accumulate(self, put: Callable[[Panel, Vector], None], multiply: Callable[[], None]) -> None:
        """For each step of the depth, `put` both panels in shared memory and `multiply`."""
        f, terms = self._f, self.left.terms
        overlap, panels = f.program.knobs["matmul_overlap"], (self.left, self.right)
        end = pick(self._row < self.left.line_count, self.left.term_count, -terms)
        # With overlap, the first round only loads.
        with f.loop(-terms * overlap, end, terms) as first:
            for panel in () if overlap else panels:
                panel.fetch(first)
            with f.when(first >= 0):
                for panel in panels:
                    for vector in panel.vectors():
                        put(panel, vector)
            f.barrier()
            for panel in panels if overlap else ():
                panel.fetch(first + terms)
            with f.when(first >= 0):
                multiply()
            f.barrier()

    def store(self, row: Expr, column: Expr, sums: list[Expr]) -> None:
        """Write adjacent results, from a place in the tile."""
        f, store = self._f, self._step.store
        row, column = f.let(self._row + wide(row)), f.let(self._column + wide(column))
        with f.when(row < self.left.line_count):
            count = f.let(small(greatest(least(self._columns - column, len(sums)), 0)))
            memory, at = f.array(self._step.name, store.dtype), f.let(row * self._columns + column)
            known = {self.product: sums}
            for field in reachable([store], stop=lambda field: field is self.product):
                if kind_of(field) == "array":
                    given = f.array(name_of(field), field.dtype)
                    known[field] = given.begin_read(at if field.axes[1:] else column, count, len(sums))()
            lanes = ({field: values[lane] for field, values in known.items()} for lane in range(len(sums)))
            memory.write(at, [f.values(lane.get)[store] for lane in lanes], count)
