"""Values that belong to a row, or to a column, in a flat loop over rows of any width."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tvm import tirx

from tvmops.computes.field import Field
from tvmops.schedules.builder import Expr, pick, quotient, remainder
from tvmops.schedules.cpu.builder import Memory, counting, spread, zeros
from tvmops.schedules.cpu.operands import Reader, repeat_fixed, repeat_items
from tvmops.schedules.cpu.program import Kernel
from tvmops.schedules.cpu.vectorise import Vectors, memory_type, to_memory
from tvmops.schedules.fields import kind_of, name_of, reachable


def look_up(f: Kernel, field: Field, values: Vectors, lanes: int) -> Expr:
    """The entries of a table."""
    assert field.source
    index, inside, size = field.inputs
    position, found = values[index], values[inside]
    default = spread(tirx.const(field.source.default, field.dtype), lanes)
    value = f.cell(default)
    with f.when(f.uniform(size) > 0):
        entries = f.array(name_of(field), field.dtype).gather(tirx.Select(found, position, zeros("int64", lanes)))
        value.set(tirx.Select(found, entries, default))
    return value.value


class Rows:
    """Computes `fields` once a row, and repeats them along it in scratch memory.

    So the loop over elements never looks at the width, and is as fast at 3 or 91 columns as at 80.
    """

    def __init__(self, f: Kernel, fields: list[Field], width: Expr, capacity: int) -> None:
        self._f, self._width, self._lanes = f, width, f.program.machine.lanes("float32")
        self._columns = [field for field in fields if kind_of(field) == "index"]
        self._repeated = {field: f.scratch(capacity, memory_type(field)) for field in fields}
        self._by_row = {
            field: f.scratch(capacity, memory_type(field)) for field in fields if field not in self._columns
        }
        self._readers = {
            field: Reader(f, field, capacity, self._lanes)
            for field in reachable(self._by_row, stop=lambda field: not field.axes)
            if field.axes and kind_of(field) == "operand"
        }

    def _compute(self, first: Expr, count: Expr) -> None:
        f, lanes = self._f, self._lanes
        blocks = {field: reader.block(first, count) for field, reader in self._readers.items()}
        with f.loop(0, count, lanes) as at:

            def supply(field: Field) -> Expr | None:
                if kind_of(field) == "table":
                    return look_up(f, field, values, lanes)
                return blocks[field].load(at, lanes, count - at) if field in blocks else None

            values = f.vectors(lanes, supply)
            for field, memory in self._by_row.items():
                memory.store(at, to_memory(values[field]))

    def _number_columns(self, width: int, skip: Expr, count: Expr) -> None:
        f, lanes = self._f, self._lanes
        with f.loop(0 - skip, count, width * lanes) as at:
            for field, start in itertools.product(self._columns, range(0, width * lanes, lanes)):
                numbers = tirx.Mod(counting(start, lanes), spread(tirx.const(width, "int32"), lanes))
                self._repeated[field].store(at + start, numbers)

    def block(self, start: Expr, count: Expr) -> dict[Field, Memory]:
        """Each field at the `count` elements from the flat position `start`."""
        f, lanes, width = self._f, self._lanes, self._width
        skip = f.let(remainder(start, width))
        self._compute(f.let(quotient(start, width)), f.let(quotient(skip + count + width - 1, width)))

        def begin(row: Expr) -> Callable[..., None]:
            values = {field: spread(memory.load(row), lanes) for field, memory in self._by_row.items()}

            def write(at: Expr, column: Expr) -> None:
                for field, memory in self._repeated.items():
                    memory.store(at, values[field] if field in values else counting(column, lanes))

            return write

        fixed = f.program.knobs["map_width"]
        with f.when(width == fixed):
            for field, memory in self._by_row.items():
                repeat_fixed(f, lanes, fixed, skip, count, memory, self._repeated[field])
            self._number_columns(fixed, skip, count)
        with f.otherwise():
            with f.when(width > 1):
                repeat_items(f, lanes, width, skip, count, begin)
            with f.otherwise():
                self._number_columns(1, skip, count)
        return {
            field: f.memory(pick(width > 1, memory.address, self._by_row.get(field, memory).address), memory.dtype)
            for field, memory in self._repeated.items()
        }
