"""Evaluate tensor expressions on vectors.

TVM's own vectoriser falls back to scalar code without a word when an extent is symbolic or it meets a call that it
does not know. This one widens every node of a compute's body, or fails.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import ir, tirx

from tvmops.lang.field import Field
from tvmops.schedules.builder import Expr, type_of
from tvmops.schedules.cpu.builder import Function, spread, vector_type
from tvmops.schedules.fields import Read, Values, is_read


class Vectors(Values):
    """The values of fields at `lanes` positions."""

    def __init__(self, function: Function, lanes: int, supply: Callable[[Field], Expr | None]) -> None:
        super().__init__(function, self._widen, supply)
        self._function, self._lanes = function, lanes

    def _widen(self, node: Expr, read: Read) -> Expr:
        def widen(*children: Expr) -> list[Expr]:
            return [self._widen(child, read) for child in children]

        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return spread(node, self._lanes)
        if is_read(node):
            return read(node)
        dtype = vector_type(type_of(node)[0], self._lanes)
        if isinstance(node, tirx.Cast):
            return tirx.Cast(dtype, *widen(node.value))
        if isinstance(node, tirx.Select):
            return tirx.Select(*widen(node.condition, node.true_value, node.false_value))
        if isinstance(node, tirx.Not):
            return tirx.Not(*widen(node.a))
        if isinstance(node, ir.Call) and node.op.name == "tirx.call_pure_extern":
            assert node.args[0].value == "float32_to_bfloat16"
            return self._function.to_bfloat16(*widen(node.args[1]))
        if isinstance(node, ir.Call):
            return tirx.call_intrin(dtype, node.op.name, *widen(*node.args))
        return type(node)(*widen(node.a, node.b))


def to_memory(value: Expr) -> Expr:
    """`value` in the type of `memory_type`."""
    dtype, lanes = type_of(value)
    if dtype != "bool":
        return value
    return tirx.Select(value, spread(tirx.const(-1, "int32"), lanes), spread(tirx.const(0, "int32"), lanes))


def from_memory(value: Expr, field: Field) -> Expr:
    """Undo `to_memory`."""
    return tirx.LT(value, spread(tirx.const(0, "int32"), type_of(value)[1])) if field.dtype == "bool" else value


def memory_type(field: Field) -> str:
    """The type in which scratch memory holds a field. A mask takes whole lanes, as vector comparisons give it."""
    return "int32" if field.dtype == "bool" else field.dtype
