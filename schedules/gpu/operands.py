"""Read an operand, whose type and broadcast are only known at run time. Every branch on them is uniform."""

from __future__ import annotations

import contextlib

from tvm import ir, tirx

from tvmops import dtypes
from tvmops.formats.spec import Operand
from tvmops.lang.field import Field, Source
from tvmops.lang.graph import placeholder
from tvmops.lang.storage import decode, stored_as
from tvmops.schedules.builder import Cell, Expr, pick, quotient, remainder
from tvmops.schedules.fields import name_of
from tvmops.schedules.gpu.builder import POINTER, Function, Memory, set_all
from tvmops.schedules.gpu.program import Kernel, Program

#: The names of the functions that are not kernels start with this.
HELPER = "tvmops_read_"


def decoded(f: Function, value: Expr, given: str, dtype: str) -> Expr:
    """A stored element of the type `given`, as a `dtype`."""
    stored = placeholder((), stored_as(given), Source("array"))
    return f.arithmetic.values(f, {stored: value}.get)[decode(stored, given, dtype)]


def _any_type(program: Program, dtype: str) -> str:
    """The name of a function that reads one element of any type as `dtype`."""
    name = HELPER + dtype
    if name not in program.helpers:
        f, pointer = Function(name, program.arithmetic), tirx.Var("pointer", POINTER)
        offset, code, at = (tirx.Var(parameter, "int64") for parameter in ("offset", "code", "at"))
        value = f.zero(dtype)
        for given in dtypes.INTEGERS if dtype == "int64" else dtypes.ALL:
            with f.when(code == dtypes.CODE[given]):
                value.set(decoded(f, Memory(f, pointer, offset, stored_as(given)).load(at), given, dtype))
        f.emit(tirx.Return(value.value))
        result = ir.PrimType(program.arithmetic.carrier(dtype))
        program.helpers[name] = tirx.PrimFunc([pointer, offset, code, at], f.statements(), result)
    return name


class Reader:
    """An operand in one kernel."""

    def __init__(self, f: Kernel, field: Field) -> None:
        self.f, self.dtype, name = f, field.dtype, name_of(field)
        self._pointer, self._offset = f.address(f"{name}.address")
        code, constant = f.slot(f"{name}.code"), f.slot(f"{name}.constant", "float64")
        self.operand = Operand(0, code, constant, *(f.slot(f"{name}.{part}") for part in Operand._fields[3:]))

    def element(self, at: Expr) -> Expr:
        """The constant, or the element at an index of the array as it is stored."""
        f, code, value = self.f, self.operand.code, self.f.zero(self.dtype)
        with f.when(code == dtypes.CODE[self.dtype]):
            value.set(Memory(f, self._pointer, self._offset, self.dtype).load(at))
        with f.otherwise():
            with f.when(code > 0):
                carrier, name = f.arithmetic.carrier(self.dtype), _any_type(f.program, self.dtype)
                value.set(tirx.call_extern(carrier, name, self._pointer, self._offset, code, f.let(at)))
            if self.dtype in dtypes.FLOATS:
                with f.otherwise():
                    value.set(f.arithmetic.convert(self.operand.constant, "float64", self.dtype))
        return f.let(value.value)

    @property
    def is_single(self) -> Expr:
        """Whether every position has the same element."""
        return self.operand.outer * self.operand.inner == 1

    def at(self, position: Expr) -> Expr:
        """The element of a position. It may divide, but unlike a `Cursor` it holds no registers between reads."""
        return self.element(Cursor(self, pick(self.is_single, 0, position)).index())


class Cursor:
    """Walks over consecutive positions of an operand. Past the last, it starts again, so it never leaves the array."""

    def __init__(self, reader: Reader, position: Expr) -> None:
        self._reader, f, operand = reader, reader.f, reader.operand
        self.skip, self.column, self._turn, self._row = f.cell(0), f.cell(position), f.cell(0), f.cell(0)
        # A division is slow, and most layouts need one at most.
        with f.when(operand.inner_repeat > 1):
            self.column.set(quotient(position, operand.inner_repeat))
            self.skip.set(position - self.column.value * operand.inner_repeat)
        with f.when(self.column.value >= operand.inner):
            period = f.let(quotient(self.column.value, operand.inner))
            self.column.set(self.column.value - period * operand.inner)
            with f.when(operand.outer > 1):
                self._turn.set(remainder(period, operand.outer_repeat))
                self._row.set(remainder(quotient(period, operand.outer_repeat), operand.outer))

    def index(self) -> Expr:
        """Where the element of this position is stored."""
        return self._reader.f.let(self._row.value * self._reader.operand.inner + self.column.value)

    def advance(self, value: Cell) -> None:
        """Go to the next position. If that has another element, read it into `value`."""
        f, operand = self._reader.f, self._reader.operand
        self.skip.set(self.skip.value + 1)
        with f.when(self.skip.value == operand.inner_repeat):
            self.skip.set(0)
            self.column.set(self.column.value + 1)
            with f.when(self.column.value == operand.inner):
                self.column.set(0)
                self._turn.set(self._turn.value + 1)
                with f.when(self._turn.value >= operand.outer_repeat):
                    self._turn.set(0)
                    self._row.set(pick(self._row.value + 1 == operand.outer, 0, self._row.value + 1))
            value.set(self._reader.element(self.index()))


class VectorReader(Reader):
    """Reads the `lanes` consecutive positions that one thread takes."""

    def __init__(self, f: Kernel, field: Field, lanes: int) -> None:
        super().__init__(f, field)
        self._lanes, self._value = lanes, f.zero(self.dtype)
        with f.when(self.is_single):
            self._value.set(self.element(0))

    def read(self, position: Expr) -> list[Expr]:
        f, lanes, operand = self.f, self._lanes, self.operand
        values = [f.cell(self._value.value) for _ in range(lanes)]
        with f.when(tirx.Not(self.is_single)), contextlib.ExitStack() as otherwise:
            cursor = Cursor(self, position)
            at = cursor.index()
            adjacent = tirx.all(operand.inner_repeat == 1, cursor.column.value + lanes <= operand.inner)
            for given in dict.fromkeys((self.dtype, f.program.dtype) if self.dtype in dtypes.FLOATS else (self.dtype,)):
                memory = Memory(f, self._pointer, self._offset, stored_as(given))
                with f.when(tirx.all(adjacent, operand.code == dtypes.CODE[given], memory.aligned(at))):
                    vectors = [memory.load_words(at + first) for first in range(0, lanes, memory.lanes)]
                    stored = [value for words in vectors for value in memory.unpack(words)]
                    set_all(values, [decoded(f, value, given, self.dtype) for value in stored])
                otherwise.enter_context(f.otherwise())
            current = f.cell(self.element(at))
            set_all(values, [current.value] * lanes)
            with f.when(cursor.skip.value + lanes > operand.inner_repeat):
                for value in values[1:]:
                    cursor.advance(current)
                    value.set(current.value)
        return [value.value for value in values]


def single_value(field: Field, f: Kernel) -> Expr:
    """The value of an operand without axes."""
    return Reader(f, field).element(0)
