"""Factors of half types on their way into a ring of stages in shared memory, by ``cp.async``."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tvmops.formats.plan import MISALIGNMENT
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Cell, Expr, greatest, least, pick
from tvmops.schedules.fields import name_of, the_one
from tvmops.schedules.gpu.builder import small, wide
from tvmops.schedules.gpu.machine import VECTOR_BYTES
from tvmops.schedules.gpu.panels import Block, Factor
from tvmops.schedules.gpu.program import Kernel
from tvmops.schedules.sizes import Count, combine

#: The elements in a vector, and the vectors that cover the banks of shared memory once.
LANES, _BANK_VECTORS = 8, 8


def fits(step: Matmul) -> Count:
    """Whether the factors of a call are aligned. One without elements has no address."""
    tests = []
    for field in step.product.inputs:
        name = name_of(the_one("array", field))
        pitch = Count(f"{name}_transposed").pick(*(Count(axis.name) for axis in field.axes))
        tests += [Count(name), Count(name + MISALIGNMENT).equals(0), pitch.rounded_up(LANES).equals(pitch)]
    return combine("&&", *tests)


class Share:
    """One factor's share of each stage, from `start` bytes into it. It has rows of vectors, as the factor does.

    Rows of over 128 bytes are cut into slabs of that width, which lie one after another. A vector's place in its row
    is swizzled, so that the same one of eight rows lies in eight different banks.
    """

    def __init__(self, f: Kernel, factor: Factor, by_line: bool, terms: int, start: int, first_term: Expr) -> None:
        self._f, self.factor, self.by_line, self.start = f, factor, by_line, start
        self._rows, length = (factor.lines, terms) if by_line else (terms, factor.lines)
        self._vectors = length // LANES
        self.row_bytes = min(self._vectors, _BANK_VECTORS) * VECTOR_BYTES
        self._row, vector = f.let(f.thread >> self._vectors.bit_length() - 1), f.let(f.thread & self._vectors - 1)
        self._to, self._column = f.let(self.offset(self._row, vector)), f.let(vector * LANES)
        self._pitch = factor.depth if by_line else factor.extent
        row, column = (factor.first_line, first_term) if by_line else (first_term, factor.first_line)
        self._at = f.cell((row + wide(self._row)) * self._pitch + column + wide(self._column))
        self._step = f.let(wide(small(terms)) if by_line else self._pitch * terms)
        self._lines_left = f.let(small(greatest(least(factor.line_count - factor.first_line, factor.lines), 0)))

    def offset(self, row: Expr, vector: Expr) -> Expr:
        """The bytes from the start of a stage to a vector."""
        # Rows of four vectors lie two to a line of the banks.
        swizzle = row & 7 if self._vectors > 4 else (row >> 1) & 3
        return ((vector >> 3) * self._rows + row) * self.row_bytes + (vector & 7 ^ swizzle) * VECTOR_BYTES + self.start

    def copy(self, stage: Expr, terms_left: Expr) -> None:
        """Start to fill a stage with the next terms, of which `terms_left` count. All else becomes 0."""
        f, factor, rows_at_once = self._f, self.factor, self._f.threads // self._vectors
        rows, columns = (self._lines_left, terms_left) if self.by_line else (terms_left, self._lines_left)
        size = pick(self._column < columns, small(VECTOR_BYTES), small(0))
        if self.by_line and factor.has_limited_depth:
            size = tirx.Max(tirx.Min(columns - self._column, small(LANES)), small(0)) * 2
        for first in range(0, self._rows, rows_at_once):
            source = factor.memory.pointer_to(self._at.value + self._pitch * first)
            to = stage + self._to + first * self.row_bytes
            f.call("copy_later", to, source, pick(self._row + first < rows, size, small(0)))
        self._at.set(self._at.value + self._step)


def stage_bytes(block: Block, terms: int) -> int:
    return 2 * (block.left.lines + block.right.lines) * terms


class Ring:
    """`count` stages of `terms` each, for factors whose `by_line` is as in `orders`."""

    def __init__(self, f: Kernel, block: Block, orders: Sequence[bool], terms: int, count: int) -> None:
        self._f, self._bytes, self._count = f, stage_bytes(block, terms), count
        self.shares = [
            Share(f, factor, order, terms, factor.side * 2 * block.left.lines * terms, block.first_term)
            for factor, order in zip((block.left, block.right), orders, strict=True)
        ]
        #: The offsets of the stage that is being read, and of the next to be filled.
        self.read, self._written = f.cell(small(0)), f.cell(small(0))
        self.depth = f.let(small(greatest(block.end_term - block.first_term, 0)))

    def advance(self, stage: Cell) -> None:
        stage.set(pick(stage.value == (self._count - 1) * self._bytes, small(0), stage.value + self._bytes))

    def fill(self, first: Expr) -> None:
        """Start to fill the next stage, as one group of copies. Its terms are those from `first` on."""
        for share in self.shares:
            share.copy(self._written.value, self._f.let(self.depth - first))
        self._f.call("commit_copies")
        self.advance(self._written)
