"""Bring a block of an operand, of any type and broadcast, into the contiguous form that a vector loop reads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import Operand
from tvmops.lang.field import Field, Source
from tvmops.lang.graph import placeholder
from tvmops.lang.storage import decode, stored_as
from tvmops.schedules.builder import Expr, greatest, index, least, pick, quotient, remainder
from tvmops.schedules.cpu.builder import Function, Memory, convert, shuffle, spread, zeros
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.cpu.vectorise import Vectors
from tvmops.schedules.fields import name_of

#: Bytes to read ahead in an operand that is converted.
_AHEAD = 2048
#: The repeat that has code of its own, unless a knob names another.
USUAL_WIDTH = 3


def repeat_items(
    program: Program, f: Function, items: Memory, to: Memory, repeat: Expr, skip: Expr, count: Expr
) -> None:
    """Cover `count` positions of `to` with `items` that fill `repeat` each, the first of them less `skip`.

    A vector may run into the next item, which then overwrites it.
    """
    lanes, fixed = program.machine.lanes(to.dtype), program.knobs.get("map_width", USUAL_WIDTH)
    wanted = f.let(quotient(skip + count + repeat - 1, repeat))
    with f.when(repeat == fixed), f.loop(0, wanted, lanes) as item:
        vector = [items.load(item, lanes)]
        for start in range(0, fixed * lanes, lanes):
            to.store(item * fixed - skip + start, shuffle(vector, [(start + lane) // fixed for lane in range(lanes)]))
    with f.otherwise():
        with f.when(repeat <= lanes), f.loop(0, wanted) as item:
            to.store(item * repeat - skip, spread(items.load(item), lanes))
        with f.otherwise(), f.loop(0, wanted) as item:
            value, origin = spread(items.load(item), lanes), f.let(item * repeat - skip)
            with f.loop(greatest(origin, 0), least(origin + repeat, count), lanes) as at:
                to.store(at, value)


def _by_type(
    f: Function, code: Expr, dtype: str, lanes: int, write: Callable[[str, Callable[[Expr], Expr]], None]
) -> None:
    """A branch for each type that converts to `dtype`. `write` gets its stored type and the conversion of a vector."""
    for given in dtypes.INTEGERS if dtype == "int64" else dtypes.ALL:
        stored = placeholder((), stored_as(given), Source("array"))
        with f.when(code == dtypes.CODE[given]):
            write(stored.dtype, functools.partial(_decoded, f, lanes, stored, decode(stored, given, dtype)))


def _decoded(f: Function, lanes: int, stored: Field, value: Field, vector: Expr) -> Expr:
    return Vectors(f, lanes, {stored: vector}.get)[value]


def _write_convert(lanes: int, dtype: str, f: Function) -> None:
    """Convert `count` elements in whole vectors. `step` is `lanes`: given at run time, it keeps LLVM from unrolling
    thirteen loops, which would double the time to compile."""
    address, code, count, to, step = f.parameters

    def write(stored: str, decoded: Callable[[Expr], Expr]) -> None:
        source, converted = f.memory(address, stored), f.memory(to, dtype)
        with f.loop(0, count, step) as at:
            source.prefetch(at + _AHEAD // dtypes.ITEMSIZE[stored])
            converted.store(at, decoded(source.load(at, lanes)))

    _by_type(f, code, dtype, lanes, write)


def _size_shift(code: Expr) -> Expr:
    """The binary logarithm of the size of the type with this code."""
    shifts = sum((dtypes.ITEMSIZE[given].bit_length() - 1) << 2 * own for given, own in dtypes.CODE.items())
    return (index(shifts) >> 2 * code) & 3


def _convert_run(program: Program, f: Function, operand: Operand, first: Expr, count: Expr, to: Memory) -> None:
    """Convert `count` elements of the operand, from the one at `first`, without reading past its end."""
    lanes = program.machine.lanes("float32")
    write = functools.partial(_write_convert, lanes, to.dtype)
    name = program.helper(f"convert_{to.dtype}", "address code count to step", write)
    shift = f.let(_size_shift(operand.code))
    left = f.let(operand.outer * operand.inner - first)
    whole = f.let(pick(count + lanes <= left, count, count - remainder(count, lanes)))
    f.call(name, operand.address + (first << shift), operand.code, whole, to.address, lanes)
    with f.when(whole < count):
        last = f.memory(f.stack_bytes(8 * lanes), "uint8")
        last.store(0, zeros("uint8", 8 * lanes))
        source = f.memory(operand.address + ((first + whole) << shift), "uint8")
        f.call("memcpy", last.address, source.address, (count - whole) << shift)
        f.call(name, last.address, operand.code, 1, to.address_of(whole), lanes)


def _write_stage(program: Program, dtype: str, f: Function) -> None:
    """Write the operand's values at positions `start` to ``start + count``. `spare` is as large as `to`."""
    slots, start, count, to, spare = f.parameters
    lanes, frame, staged = program.machine.lanes(dtype), f.memory(slots, "int64"), f.memory(to, dtype)
    operand = Operand(*(frame.load(slot) for slot in range(len(Operand._fields))))
    with f.when(operand.code == 0):
        value = spread(convert(f.memory(slots, "float64").load(Operand._fields.index("constant")), dtype), lanes)
        with f.loop(0, count, lanes) as at:
            staged.store(at, value)
        f.leave()

    inner, repeat = operand.inner, operand.inner_repeat
    first, skip = f.let(quotient(start, repeat)), f.let(remainder(start, repeat))
    wanted = f.let(quotient(skip + count + repeat - 1, repeat))
    items, done = f.memory(pick(repeat == 1, to, spare), dtype), f.cell(0)
    column, period = f.cell(remainder(first, inner)), f.let(quotient(first, inner))
    turn = f.cell(remainder(period, operand.outer_repeat))
    row = f.cell(remainder(quotient(period, operand.outer_repeat), operand.outer))
    with f.repeat_while(done.value < wanted):
        run, origin = f.let(least(inner - column.value, wanted - done.value)), f.let(done.value)
        _convert_run(program, f, operand, f.let(row.value * inner + column.value), run, items.from_element(origin))
        done.set(origin + run)
        column.set(0)
        turn.set(turn.value + 1)
        with f.repeat_while(tirx.all(run == inner, turn.value < operand.outer_repeat, done.value < wanted)):
            with f.loop(0, least(inner, wanted - done.value), lanes) as at:
                items.store(done.value + at, items.load(origin + at, lanes))
            done.set(done.value + inner)
            turn.set(turn.value + 1)
        with f.when(turn.value == operand.outer_repeat):
            turn.set(0)
            row.set(pick(row.value + 1 == operand.outer, 0, row.value + 1))

    with f.when(repeat > 1):
        repeat_items(program, f, items, staged, repeat, skip, count)


def stage(f: Kernel, field: Field, start: Expr, count: Expr, to: Memory, spare: Memory) -> None:
    """Write an operand's values at `count` positions from `start`. `spare` has room for as many."""
    write = functools.partial(_write_stage, f.program, field.dtype)
    helper = f.program.helper(f"stage_{field.dtype}", "slots start count to spare", write)
    f.call(helper, f.slot_address(f"{name_of(field)}.address"), start, count, to.address, spare.address)


class Block(NamedTuple):
    """An operand's values in one block."""

    memory: Memory
    #: All ones, or 0 for an operand with a single value, which is then read from one vector.
    index_mask: Expr
    #: Where the block's values come from, and the bytes from one position to the next there. 0 if they are repeated.
    origin: Expr = 0
    step: Expr = 0

    def load(self, at: Expr, lanes: int, count: Expr | None = None) -> Expr:
        return self.memory.load(tirx.bitwise_and(at, self.index_mask), lanes, count)


class Reader:
    """Reads an operand in blocks of at most `capacity` positions, and vectors of at most `lanes`."""

    def __init__(self, kernel: Kernel, field: Field, capacity: int, lanes: int) -> None:
        self._kernel, self._dtype, name = kernel, field.dtype, name_of(field)
        self._staged, self._spare = (kernel.scratch(max(capacity, lanes), field.dtype) for _ in range(2))
        self._field = field
        self._operand = Operand(*(kernel.slot(f"{name}.{part}") for part in Operand._fields))
        self._single = tirx.any(self._operand.code == 0, self._operand.outer * self._operand.inner == 1)
        with kernel.when(self._single):
            self._stage(0, lanes)

    def _stage(self, start: Expr, count: Expr) -> None:
        stage(self._kernel, self._field, start, count, self._staged, self._spare)

    def block(self, start: Expr, count: Expr) -> Block:
        """The values from position `start`: in the operand's own memory where they lie there as they are needed."""
        f, operand = self._kernel, self._operand
        address, origin, step = f.cell(self._staged.address), f.cell(self._staged.address), f.cell(0)
        with f.when(tirx.Not(self._single)):
            column = f.let(remainder(start, operand.inner))
            with f.when(tirx.all(operand.inner_repeat == 1, column + count <= operand.inner)):
                row = remainder(quotient(start, operand.inner * operand.outer_repeat), operand.outer)
                step.set(index(1) << _size_shift(operand.code))
                origin.set(operand.address + (row * operand.inner + column) * step.value)
            with f.when(tirx.all(step.value > 0, operand.code == dtypes.CODE[self._dtype])):
                address.set(origin.value)
            with f.otherwise():
                self._stage(start, count)
        mask = f.let(pick(self._single, 0, -1))
        return Block(f.memory(address.value, self._dtype), mask, origin.value, step.value)


def _write_single(dtype: str, f: Function) -> None:
    slots, to = f.parameters
    operand = Operand(*(f.memory(slots, "int64").load(slot) for slot in range(len(Operand._fields))))
    value = f.memory(to, dtype)
    value.store(0, convert(f.memory(slots, "float64").load(Operand._fields.index("constant")), dtype))

    def write(stored: str, decoded: Callable[[Expr], Expr]) -> None:
        value.store(0, decoded(f.memory(operand.address, stored).load(0)))

    _by_type(f, operand.code, dtype, 1, write)


def single_value(field: Field, f: Kernel) -> Expr:
    """The value of an operand without axes."""
    value = f.scratch(1, field.dtype)
    read = f.program.helper(f"single_{field.dtype}", "slots to", functools.partial(_write_single, field.dtype))
    f.call(read, f.slot_address(f"{name_of(field)}.address"), value.address)
    return value.load(0)
