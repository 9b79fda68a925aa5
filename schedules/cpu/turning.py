"""Short rows, turned in scratch memory so that each lane of a vector has a row of its own."""

from __future__ import annotations

import functools

from tvm import tirx

from tvmops import dtypes
from tvmops.schedules.builder import Expr, index, least, quotient
from tvmops.schedules.cpu.builder import Function, Memory, transpose
from tvmops.schedules.cpu.program import Kernel

#: No longer rows are turned.
LONGEST = 128
#: The vectors of rows that are turned together. With one, a long formula would wait for its own results.
_VECTORS = 2
#: A multiple of the rows that any CPU turns together.
MOST_ROWS = _VECTORS * 16


def _write_squares(lanes: int, dtype: str, f: Function) -> None:
    """Transpose `count` squares. On each side, `pitch` elements lie between rows, and `step` between squares."""
    source, source_pitch, source_step, to, to_pitch, to_step, count = f.parameters
    source, to = f.memory(source, dtype), f.memory(to, dtype)
    with f.loop(0, count) as square:
        rows = [source.load(square * source_step + source_pitch * row, lanes) for row in range(lanes)]
        for row, vector in enumerate(transpose(f, rows)):
            to.store(square * to_step + to_pitch * row, vector)


class Turner:
    """Turns groups of `rows` rows that have `length` elements. The columns of a turned group follow each other."""

    def __init__(self, f: Kernel, length: Expr) -> None:
        self._f, self._length, self._lanes = f, length, f.program.lanes
        self.rows, self._squares = _VECTORS * self._lanes, f.let(quotient(length + self._lanes - 1, self._lanes))
        self._spare = f.scratch(LONGEST * self.rows, "int64")

    def room(self, dtype: str) -> Memory:
        """For one turned group."""
        return self._f.scratch(LONGEST * self.rows, dtype)

    def _transpose(self, source: Memory, source_steps: tuple[Expr, Expr], to: Memory, steps: tuple[Expr, Expr]) -> None:
        dtype = f"uint{8 * dtypes.ITEMSIZE[source.dtype]}"
        names = "source source_pitch source_step to to_pitch to_step count"
        helper = self._f.program.helper(f"turn_{dtype}", names, functools.partial(_write_squares, self._lanes, dtype))
        self._f.call(helper, source.address, *source_steps, to.address, *steps, self._squares)

    def turned(self, group: Memory, readable: Expr) -> Memory:
        """The group that starts at an address, from which `readable` elements may be read."""
        f, lanes, length, to = self._f, self._lanes, self._length, self.room(group.dtype)
        address = f.cell(group.address)
        with f.when(readable < self.rows * length + lanes):
            size = least(readable, self.rows * length) * dtypes.ITEMSIZE[group.dtype]
            f.call("memcpy", self._spare.address, group.address, size)
            address.set(self._spare.address)
        for first in range(0, self.rows, lanes):
            source = f.memory(address.value, group.dtype).from_element(first * length)
            self._transpose(source, (length, lanes), to.from_element(first), (self.rows, lanes * self.rows))
        return to

    def turn_back(self, turned: Memory, to: Memory, rows: Expr, streams: Expr) -> None:
        """Write the first `rows` of a group, past the caches if it `streams`."""
        f, lanes, length, flat = self._f, self._lanes, self._length, self._f.memory(self._spare.address, to.dtype)
        # A row's last square runs into the next row, so it comes first.
        last = f.let((self._squares - 1) * lanes)
        for first in range(0, self.rows, lanes):
            source, start = turned.from_element(last * self.rows + first), flat.from_element(first * length + last)
            self._transpose(source, (self.rows, -lanes * self.rows), start, (length, -lanes))
        count, done = f.let(rows * length), f.cell(index(0))
        with f.when(tirx.all(streams, rows == self.rows)):
            with f.loop(0, count, self.rows) as at:
                to.stream(at, flat.load(at, self.rows))
            done.set(count)
        f.call("memcpy", to.address_of(done.value), flat.address, (count - done.value) * dtypes.ITEMSIZE[to.dtype])
