"""Operands that are read one value at a time. Each adds what it needs of a call to the program's requirements."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tvm import tirx

from tvmops import dtypes
from tvmops.lang.field import Field
from tvmops.lang.storage import stored_as
from tvmops.schedules.builder import Expr
from tvmops.schedules.fields import name_of
from tvmops.schedules.gpu.builder import Memory, small
from tvmops.schedules.gpu.operands import decoded
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.sizes import Count, combine


def part(field: Field, name: str) -> Count:
    """One of the slots of an operand."""
    return Count(f"{name_of(field)}.{name}")


def is_single(name: str) -> Count:
    """Whether an operand has one value."""
    return (Count(f"{name}.outer") * Count(f"{name}.inner")).equals(1)


def is_in_order(field: Field) -> Count:
    """Whether an operand's elements follow each other, and at their end begin again."""
    return part(field, "outer").equals(1) & part(field, "inner_repeat").equals(1)


def held_type(program: Program, field: Field) -> str:
    """The type that the usage gives an operand."""
    if field.dtype == "int64" or name_of(field) in program.usage.integers:
        return "int64"
    return program.precision if name_of(field) in program.usage.wide else program.dtype


class Divider:
    """Divides numbers below 2³¹ by one that the plan knows, with a multiplication and a shift."""

    def __init__(self, f: Kernel, divisor: Count) -> None:
        divisor = divisor.at_least(1).at_most(2**31)
        shift = f.program.derive("shift", divisor.logarithm())
        factor = f.program.derive("factor", (Count(1) << shift + 31) // divisor + 1)
        self._f, self._shift = f, tirx.Cast("uint32", f.slot(shift))
        self._factor, self.divisor = tirx.Cast("uint32", f.slot(factor)), f.small_slot(f.program.derive("by", divisor))

    def __call__(self, number: Expr) -> tuple[Expr, Expr]:
        """The quotient and the remainder, as int32."""
        high = tirx.call_pure_extern("uint32", "mul_hi", tirx.Cast("uint32", number) << 1, self._factor)
        whole = self._f.let(small(high >> self._shift))
        return whole, self._f.let(number - whole * self.divisor)


class Lookup:
    """An operand that has one of `types`. One of numbers may also be a constant."""

    def __init__(self, f: Kernel, field: Field, types: Sequence[str]) -> None:
        self._f, self._field, self._types = f, field, list(dict.fromkeys(types))
        self._may_be_constant = self._types[0] in dtypes.FLOATS
        codes = [*(dtypes.CODE[dtype] for dtype in self._types), *[0] * self._may_be_constant]
        f.program.requirements.append(combine("||", *map(part(field, "code").equals, codes)))
        address = f.address(f"{name_of(field)}.address")
        self._bases = {dtype: f.base(Memory(f, *address, stored_as(dtype)), 0) for dtype in self._types}

    def _read(self, dtype: str, at: Expr) -> Expr:
        f, stored, base = self._f, stored_as(dtype), self._bases[dtype]
        return decoded(f, f.let(tirx.call_pure_extern(stored, "load_constant", base, at)), dtype, self._field.dtype)

    def at(self, index: Expr) -> Expr:
        """The element at an index of the array as it is stored."""
        f, field = self._f, self._field
        if len(self._types) == 1 and not self._may_be_constant:
            return self._read(self._types[0], index)
        value = f.zero(field.dtype)
        if self._may_be_constant:
            value.set(f.arithmetic.convert(f.slot(part(field, "constant"), "float64"), "float64", field.dtype))
        with contextlib.ExitStack() as otherwise:
            for dtype in self._types:
                with f.when(f.small_slot(part(field, "code")) == dtypes.CODE[dtype]):
                    value.set(self._read(dtype, index))
                otherwise.enter_context(f.otherwise())
        return f.let(value.value)


class PerRow(Lookup):
    """It has a value for each of `rows`. One of numbers may also have one for all."""

    def __init__(self, f: Kernel, field: Field, types: Sequence[str], rows: Count) -> None:
        super().__init__(f, field, types)
        is_whole, self._step = is_in_order(field) & part(field, "inner").equals(rows), small(1)
        if self._may_be_constant:
            self._step = f.small_slot(f.program.derive("step", is_whole))
            is_whole |= is_single(name_of(field))
        f.program.requirements.append(is_whole | rows.equals(1))

    def at(self, index: Expr) -> Expr:
        return super().at(index * self._step)


class Repeated(Lookup):
    """Each of its values holds for a run of positions, and all of them may come several times."""

    def __init__(self, f: Kernel, field: Field) -> None:
        super().__init__(f, field, [held_type(f.program, field)])
        f.program.requirements.append(part(field, "outer").equals(1))
        self._by_run, self._by_count = (Divider(f, part(field, name)) for name in ("inner_repeat", "inner"))

    def at(self, index: Expr) -> Expr:
        return super().at(self._by_count(self._by_run(index)[0])[1])
