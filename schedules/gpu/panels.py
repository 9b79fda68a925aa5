"""What the matrix products share: a block's place, its results, and the simple loop through shared memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from tvmops import dtypes
from tvmops.lang.field import reachable
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Cell, Expr, greatest, index, least, pick, quotient, remainder
from tvmops.schedules.fields import kind_of, name_of, the_one
from tvmops.schedules.gpu.builder import new_words, small, wide
from tvmops.schedules.gpu.machine import VECTOR_BYTES
from tvmops.schedules.gpu.program import Kernel
from tvmops.schedules.sizes import Count

#: Blocks run down this many rows of tiles before they go across, so that those which run together share L2.
_BAND = 8


class Split(NamedTuple):
    """A long sum in `number` parts of `depth` terms. If there are several, they leave their results at `offset`."""

    number: Count
    depth: Count
    offset: Count


#: None where no call's sum is split.
Parts = Split | None


class Factor:
    """A block's `lines` rows of the left factor, or columns of the right one."""

    def __init__(self, f: Kernel, step: Matmul, side: int, first_line: Expr, lines: int) -> None:
        self.side, self.first_line, self.lines, self.field = side, first_line, lines, step.product.inputs[side]
        self.stored, axes = the_one("array", self.field), (self.field.axes[side], self.field.axes[1 - side])
        self.memory, self.has_limited_depth = f.array(name_of(self.stored), self.stored.dtype), axes[1] in step.limits
        #: How many lines and terms count, and how many it has.
        self.line_count, self.term_count = (f.counted(axis, step.limits) for axis in axes)
        self.extent, self.depth = (f.slot(axis.name) for axis in axes)
        #: Whether the terms of one line are adjacent in memory.
        self.by_line = f.let(tirx.EQ(f.slot(f"{name_of(self.stored)}_transposed"), index(side)))


class Vector(NamedTuple):
    """16 bytes of a panel, as they are stored, and the place of their first element."""

    line: Expr
    term: Expr
    words: list[Cell]


class Panel:
    """`terms` steps of a factor's depth, on their way through the threads' registers."""

    def __init__(self, f: Kernel, factor: Factor, terms: int) -> None:
        self._f, self.factor, self.lines, self.terms, self.by_line = f, factor, factor.lines, terms, factor.by_line
        lanes, lines = factor.memory.lanes, factor.lines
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
        f, own = self._f, self.factor
        for vector in self.vectors():
            line, term = f.let(own.first_line + wide(vector.line)), f.let(first_term + wide(vector.term))
            at = pick(self.by_line, line * own.depth + term, term * own.extent + line)
            left = pick(self.by_line, own.term_count - term, own.line_count - line)
            count = pick(tirx.all(line < own.line_count, term < own.term_count), least(left, own.memory.lanes), 0)
            own.memory.fetch(vector.words, f.let(at), f.let(small(count)))

    def decoded(self, vector: Vector) -> list[Expr]:
        """The vector's elements, in the type of the arithmetic."""
        stored = self.factor.memory.unpack([word.value for word in vector.words])
        return [self._f.values({self.factor.stored: value}.get)[self.factor.field] for value in stored]


#: Given some adjacent sums, it writes their results.
Finish = Callable[[Sequence[Expr]], None]


def delivering(f: Kernel, step: Matmul, at: Expr, column: Expr, lanes: int, count: Expr) -> Finish:
    """Start to load what the results of `lanes` whole sums need. Only the first `count` are read and written."""
    fields = reachable([step.store], stop=lambda field: field is step.product)
    reads = {
        field: f.array(name_of(field), field.dtype).begin_read(at if field.axes[1:] else column, count, lanes)
        for field in fields
        if kind_of(field) == "array"
    }

    def finish(sums: Sequence[Expr]) -> None:
        known = {step.product: sums, **{field: read() for field, read in reads.items()}}
        each = ({field: values[lane] for field, values in known.items()} for lane in range(lanes))
        f.array(step.name, step.store.dtype).write(at, [f.values(lane.get)[step.store] for lane in each], count)

    return finish


class Block:
    """One tile of the result, `height` by `width`, and one part of its sums."""

    def __init__(self, f: Kernel, step: Matmul, height: int, width: int, parts: Parts) -> None:
        self._f, self._step, self._parts = f, step, parts
        f.resident_threads = f.threads
        #: The results in a vector.
        self.lanes = VECTOR_BYTES // dtypes.ITEMSIZE[step.store.dtype]
        self._rows, self._columns = (f.slot(axis.name) for axis in step.product.axes)
        down, across = quotient(self._rows + (height - 1), height), f.let(quotient(self._columns + (width - 1), width))
        self._part = f.let(quotient(f.task, down * across)) if parts else index(0)
        tile = f.let(f.task - self._part * down * across)
        top, number = f.let(quotient(tile, across * _BAND) * _BAND), f.let(remainder(tile, across * _BAND))
        band = f.let(least(down - top, _BAND))
        self._row, self._column = f.let((top + remainder(number, band)) * height), f.let(quotient(number, band) * width)
        self.left, self.right = Factor(f, step, 0, self._row, height), Factor(f, step, 1, self._column, width)
        self.first_term, end = index(0), self.left.term_count
        if parts:
            self.first_term = f.let(self._part * f.slot(parts.depth))
            end = least(end, self.first_term + f.slot(parts.depth))
        #: A tile beyond the rows that count has no terms.
        self.end_term = f.let(pick(self._row < self.left.line_count, end, self.first_term))

    def has_orders(self, orders: Sequence[bool]) -> Expr:
        """Whether each factor's `by_line` is as given."""
        pairs = zip((self.left, self.right), orders, strict=True)
        return tirx.all(*(factor.by_line if order else tirx.Not(factor.by_line) for factor, order in pairs))

    def in_each_order(self, write: Callable[[tuple[bool, ...]], None]) -> None:
        """A branch for each pair of `has_orders`, which `write` fills."""
        with contextlib.ExitStack() as otherwise:
            *others, last = itertools.product((True, False), repeat=2)
            for orders in others:
                with self._f.when(self.has_orders(orders)):
                    write(orders)
                otherwise.enter_context(self._f.otherwise())
            write(last)

    def accumulate(
        self, panels: Sequence[Panel], put: Callable[[Panel, Vector], None], multiply: Callable[[], None]
    ) -> None:
        """For each step of the depth, `put` both panels in shared memory and `multiply`."""
        f, terms, overlap = self._f, panels[0].terms, self._f.program.knobs["matmul_overlap"]
        # With overlap, the first round only loads.
        start = pick(self.first_term < self.end_term, self.first_term - terms * overlap, self.end_term)
        with f.loop(start, self.end_term, terms) as first:
            for panel in () if overlap else panels:
                panel.fetch(first)
            with f.when(first >= self.first_term):
                for panel in panels:
                    for vector in panel.vectors():
                        put(panel, vector)
            f.barrier()
            for panel in panels if overlap else ():
                panel.fetch(first + terms)
            with f.when(first >= self.first_term):
                multiply()
            f.barrier()

    def storing(self, row: Expr, column: Expr, lanes: int) -> Finish:
        """`delivering` for a place in the tile. The sums of a part go to the workspace."""
        f, parts = self._f, self._parts
        row, column = f.let(self._row + wide(row)), f.let(self._column + wide(column))
        inside = small(greatest(least(self._columns - column, lanes), 0))
        count, at = f.let(pick(row < self.left.line_count, inside, small(0))), f.let(row * self._columns + column)
        if not parts:
            return delivering(f, self._step, at, column, lanes, count)
        is_whole = f.let(tirx.EQ(f.slot(parts.number), index(1)))
        deliver = delivering(f, self._step, at, column, lanes, f.let(pick(is_whole, count, small(0))))

        def finish(sums: Sequence[Expr]) -> None:
            with f.when(is_whole):
                deliver(sums)
            with f.otherwise():
                memory = f.workspace(parts.offset, self._step.product.dtype)
                memory.write(self._part * self._rows * self._columns + at, [*sums], count)

        return finish

    def store(self, row: Expr, column: Expr, sums: list[Expr]) -> None:
        """Write adjacent results, from a place in the tile."""
        self.storing(row, column, len(sums))(sums)
