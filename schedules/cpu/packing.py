"""Copy a block of a matrix, in either order, into the panels that the product's inner loop reads."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvmops.lang.field import Field
from tvmops.schedules.builder import Expr, least, pick
from tvmops.schedules.cpu.builder import Function, first_lanes, shuffle, zeros
from tvmops.schedules.cpu.program import Kernel
from tvmops.schedules.fields import name_of, the_one


def transpose(f: Function, vectors: list[Expr]) -> list[Expr]:
    """The columns of a square of `vectors`: each round exchanges one bit of the row with that bit of the lane."""
    lanes, bit = len(vectors), 1
    while bit < lanes:
        low = [lane if not lane & bit else lanes + lane - bit for lane in range(lanes)]
        high = [lane + bit if not lane & bit else lanes + lane for lane in range(lanes)]
        vectors = [
            f.let(shuffle([vectors[row & ~bit], vectors[row | bit]], high if row & bit else low))
            for row in range(lanes)
        ]
        bit *= 2
    return vectors


class Matrix:
    """One factor of a product: an elementwise function of an array."""

    def __init__(self, f: Kernel, field: Field) -> None:
        self._f, self._field, self._lanes = f, field, f.program.lanes
        self._stored = the_one("array", field)
        #: Whether the array holds the factor's values as they are.
        self.is_plain, name = self._stored is field, name_of(self._stored)
        rows, columns = (f.slot(axis.name) for axis in field.axes)
        self._memory, self._size = f.array(name, self._stored.dtype), f.let(rows * columns)
        self.transposed = f.slot(f"{name}_transposed") > 0
        self._stride = f.let(pick(self.transposed, rows, columns))

    def address_of(self, row: Expr, column: Expr) -> Expr:
        """Of an element of a row-major array."""
        return self._memory.address_of(row * self._stride + column)

    def _load(self, at: Expr, count: Expr | None = None) -> Expr:
        vector = self._memory.load(at, self._lanes, count)
        return self._f.vectors(self._lanes, {self._stored: vector}.get)[self._field]

    def pack(self, row: Expr, rows: Expr, column: Expr, columns: Expr, put: Callable[[Expr, Expr, Expr], None]) -> None:
        """Call ``put(row, column, vector)`` for a block, counting from its corner.

        Whole vectors and whole squares are put, so positions just past the block receive values of no meaning.
        """
        f, lanes, stride = self._f, self._lanes, self._stride
        with f.when(tirx.Not(self.transposed)), f.loop(0, rows) as i:
            origin = f.let((row + i) * stride + column)
            with f.loop(0, columns, lanes) as j:
                self._memory.prefetch(origin + f.program.knobs["matmul_prefetch"] * stride + j)
                put(i, j, self._load(origin + j, self._size - origin - j))
        with f.otherwise(), f.loop(0, columns, lanes) as j, f.loop(0, rows, lanes) as i:
            origin = f.let((column + j) * stride + row + i)
            square = [f.cell(zeros(self._field.dtype, lanes)) for _ in range(lanes)]
            with f.when(origin + (lanes - 1) * stride + lanes <= self._size):
                for number, vector in enumerate(square):
                    self._memory.prefetch(origin + (number + lanes) * stride, level=2)
                    vector.set(self._load(origin + number * stride))
            with f.otherwise():
                edge = f.scratch(lanes * lanes, self._field.dtype)
                with f.loop(0, lanes) as number:
                    at = f.let(least(origin + number * stride, self._size - 1))
                    value = self._load(at, self._size - at)
                    inside = first_lanes(self._size - at, lanes)
                    edge.store(number * lanes, tirx.Select(inside, value, zeros(self._field.dtype, lanes)))
                for number, vector in enumerate(square):
                    vector.set(edge.load(number * lanes, lanes))
            for number, vector in enumerate(transpose(f, [cell.value for cell in square])):
                put(i + number, j, vector)
