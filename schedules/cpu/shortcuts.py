"""How a map adds up the terms of its shortcut, and notices that it has to be given up."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tvm import tirx

from tvmops.lang.field import Field
from tvmops.lang.graph import Shortcut
from tvmops.schedules.builder import Cell, Expr, type_of
from tvmops.schedules.cpu.builder import Function, spread, zeros
from tvmops.schedules.cpu.vectorise import Vectors, to_memory


def _alternatives(doubts: Sequence[Field]) -> Iterator[Field]:
    for doubt in doubts:
        yield from _alternatives(doubt.inputs) if doubt.operation == "|" else [doubt]


def _tested(doubt: Field) -> Field | None:
    """The value, if the doubt is whether that is NaN."""
    inner = doubt.inputs[0] if doubt.operation == "not" else doubt
    is_test = inner is not doubt and inner.operation == "==" and inner.arguments[0] is inner.arguments[1]
    return inner.inputs[0] if is_test else None


def _watched(shortcut: Shortcut) -> list[Field]:
    """The conditions, and the values that must not be NaN. A term's NaN shows in its sum."""
    found = (doubt if (value := _tested(doubt)) is None else value for doubt in _alternatives(shortcut.doubts))
    return [field for field in found if not any(field is term for term in shortcut.terms)]


def wanted(shortcut: Shortcut) -> list[Field]:
    """The fields that its loop computes besides the stores."""
    return [*shortcut.terms, *_watched(shortcut)]


def added(values: Vectors, term: Field, run: Expr) -> Expr:
    """`run` plus a term, in one instruction where that is a product."""
    if term.operation == "*" and len(term.inputs) == 2:
        return tirx.op.fma(*(values[factor] for factor in term.inputs), run)
    return run + values[term]


class Doubts:
    """Those of one run. A value is watched by adding it up, which takes one instruction and no multiplier."""

    def __init__(self, f: Function, shortcut: Shortcut, lanes: int) -> None:
        self._f, self._watched, self._mask = f, _watched(shortcut), f.cell(zeros("int32", lanes))
        self._sums = {field: f.cell(zeros(field.dtype, lanes)) for field in self._watched if field.dtype != "bool"}

    def note(self, values: Vectors) -> None:
        for field in self._watched:
            if field in self._sums:
                self._sums[field].set(self._sums[field].value + values[field])
            else:
                lanes = type_of(self._mask.value)[1]
                self._mask.set(tirx.Select(values[field], spread(tirx.const(-1, "int32"), lanes), self._mask.value))

    def any(self, runs: Sequence[Cell]) -> Expr:
        """Whether there was one, or a sum is not finite. That takes in the `runs`, which may have overflowed."""
        # A number less itself is NaN unless it is finite.
        gaps = (self._f.let(tirx.Sub(cell.value, cell.value)) for cell in (*runs, *self._sums.values()))
        masks = (to_memory(tirx.Not(tirx.EQ(gap, gap))) for gap in gaps)
        return self._f.fold(functools.reduce(tirx.bitwise_or, masks, self._mask.value), tirx.bitwise_or) < 0
