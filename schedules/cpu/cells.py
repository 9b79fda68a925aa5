"""Arrays of a few columns, in a loop over their rows. Shuffles take the columns apart and put them together."""

from __future__ import annotations

from tvmops.lang.field import Field
from tvmops.schedules.builder import Expr, type_of
from tvmops.schedules.cpu.builder import shuffle
from tvmops.schedules.cpu.operands import Block, Reader
from tvmops.schedules.cpu.program import Kernel
from tvmops.schedules.fields import cell_of


class Cells:
    """Reads `fields`, which are columns of one operand, in blocks of at most `capacity` rows."""

    def __init__(self, f: Kernel, fields: list[Field], capacity: int) -> None:
        self._f, self._lanes, self._width = f, f.program.lanes, cell_of(fields[0])[1]
        self._reader = Reader(f, fields[0].inputs[0], capacity * self._width, self._lanes * self._width)
        self._apart = {field: f.scratch(capacity, field.dtype) for field in fields}

    def block(self, start: Expr, count: Expr) -> dict[Field, Block]:
        """Each column in the `count` rows from `start`."""
        f, lanes, width = self._f, self._lanes, self._width
        whole = self._reader.block(start * width, count * width)
        with f.loop(0, count, lanes) as at:
            rows = [whole.load(at * width, lanes * width, (count - at) * width)]
            for field, memory in self._apart.items():
                memory.store(at, shuffle(rows, [cell_of(field)[0] + width * lane for lane in range(lanes)]))
        return {field: Block(memory, f.let(-1)) for field, memory in self._apart.items()}


def joined(columns: list[Expr]) -> Expr:
    """One vector of whole rows, from a vector for each column."""
    lanes = type_of(columns[0])[1]
    return shuffle(columns, [column * lanes + lane for lane in range(lanes) for column in range(len(columns))])
