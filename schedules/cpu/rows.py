"""Values that belong to a row, or to a column, in a flat loop over rows of any width."""

from __future__ import annotations

from tvm import tirx

from tvmops import dtypes
from tvmops.lang.field import Field, reachable
from tvmops.schedules.builder import Expr, index, pick, quotient, remainder
from tvmops.schedules.cpu.builder import Memory, convert, counting, first_lanes, spread, zeros
from tvmops.schedules.cpu.machine import CACHE_LINE
from tvmops.schedules.cpu.operands import Block, Reader, repeat_items
from tvmops.schedules.cpu.program import Kernel
from tvmops.schedules.cpu.vectorise import Vectors, memory_type, to_memory
from tvmops.schedules.fields import kind_of, name_of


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

    So the loop over elements never looks at the width, and is as fast at 3 or 91 columns as at 80. Stores are dear: a
    field with one value in all rows of a block is not repeated, and the columns are numbered once for all blocks.
    """

    def __init__(self, f: Kernel, fields: list[Field], width: Expr, capacity: int) -> None:
        self._f, self._width, self._capacity, self._lanes = f, width, capacity, f.program.machine.lanes("float32")
        self._columns = {field: f.scratch(2 * capacity, "int32") for field in fields if kind_of(field) == "index"}
        fields = [field for field in fields if field not in self._columns]
        self._repeated, self._by_row = (
            {field: f.scratch(capacity, memory_type(field)) for field in fields} for _ in range(2)
        )
        self._readers = {
            field: Reader(f, field, capacity, self._lanes)
            for field in reachable(self._by_row, stop=lambda field: not field.axes)
            if field.axes and kind_of(field) == "operand"
        }
        with f.when(width <= capacity):
            self._number_columns(index(0), capacity + width)

    def _compute(self, first: Expr, count: Expr) -> None:
        f, lanes = self._f, self._lanes
        blocks = {field: reader.block(first, count) for field, reader in self._readers.items()}
        with f.loop(0, count, lanes) as at:
            # What the next block will need.
            for block in blocks.values():
                for line in range(0, lanes * dtypes.ITEMSIZE[block.memory.dtype], CACHE_LINE):
                    f.memory(block.origin, "uint8").prefetch((count + at) * block.step + line)

            def supply(field: Field) -> Expr | None:
                if kind_of(field) == "table":
                    return look_up(f, field, values, lanes)
                if kind_of(field) == "array":
                    return f.array(name_of(field), field.dtype).load(first + at, lanes, count - at)
                return blocks[field].load(at, lanes, count - at) if field in blocks else None

            values = f.vectors(lanes, supply)
            for field, memory in self._by_row.items():
                memory.store(at, to_memory(values[field]))

    def _number_columns(self, first: Expr, count: Expr) -> None:
        """From the column `first` on. A lane's number goes up by less than the width, so one subtraction wraps it."""
        f, lanes = self._f, self._lanes
        width, step = (spread(convert(size, "int32"), lanes) for size in (self._width, remainder(lanes, self._width)))
        for memory in self._columns.values():
            numbers = f.cell(tirx.Mod(counting(first, lanes), width))
            with f.loop(0, count, lanes) as at:
                memory.store(at, numbers.value)
                further = f.let(numbers.value + step)
                numbers.set(tirx.Select(further >= width, further - width, further))

    def _varies(self, memory: Memory, rows: Expr) -> Expr:
        """Whether the rows' values differ in any bit."""
        f, lanes, dtype = self._f, self._lanes, f"int{8 * dtypes.ITEMSIZE[memory.dtype]}"
        bits, nothing = f.memory(memory.address, dtype), zeros(dtype, lanes)
        first, differences = spread(bits.load(0), lanes), f.cell(nothing)
        with f.loop(0, rows, lanes) as at:
            own = tirx.Select(first_lanes(rows - at, lanes), bits.load(at, lanes) ^ first, nothing)
            differences.set(differences.value | own)
        return f.let(pick(tirx.NE(f.fold(differences.value, tirx.bitwise_or), tirx.const(0, dtype)), 1, 0)) > 0

    def _repeat(self, field: Field, rows: Expr, skip: Expr, count: Expr) -> Block:
        f, lanes, width = self._f, self._lanes, self._width
        by_row, repeated = self._by_row[field], self._repeated[field]

        address, mask = f.cell(by_row.address), f.cell(-1)
        with f.when(width > 1):
            address.set(repeated.address)
            with f.when(self._varies(by_row, rows)):
                repeat_items(f.program, f, by_row, repeated, width, skip, count)
            with f.otherwise():
                repeated.store(0, spread(by_row.load(0), lanes * f.program.knobs["map_vectors"]))
                mask.set(0)
        return Block(f.memory(address.value, by_row.dtype), mask.value)

    def block(self, start: Expr, count: Expr) -> dict[Field, Block]:
        """Each field at the `count` elements from the flat position `start`."""
        f, width = self._f, self._width
        skip = f.let(remainder(start, width))
        rows = f.let(quotient(skip + count + width - 1, width))
        self._compute(f.let(quotient(start, width)), rows)
        with f.when(width > self._capacity):
            self._number_columns(skip, count)
        first = f.let(pick(width > self._capacity, 0, skip))
        columns = {field: Block(memory.from_element(first), f.let(-1)) for field, memory in self._columns.items()}
        return columns | {field: self._repeat(field, rows, skip, count) for field in self._by_row}
