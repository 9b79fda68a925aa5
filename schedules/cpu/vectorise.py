"""Evaluate tensor expressions on vectors.

TVM's own vectoriser falls back to scalar code without a word when an extent is symbolic or it meets a call that it
does not know. This one widens every node of a compute's body, or fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tvm import ir, tirx

from tvmops.computes.field import Field
from tvmops.schedules.cpu.builder import Expr, Function, spread, type_of, vector_type


class Vectors:
    """The values of fields at `lanes` positions, each computed once.

    `supply` gives the value of a field that is not to be computed from its inputs, and None for the others.
    """

    def __init__(self, function: Function, lanes: int, supply: Callable[[Field], Expr | None]) -> None:
        self._function, self._lanes, self._supply = function, lanes, supply
        self._values: dict[Field, Expr] = {}

    def __getitem__(self, field: Field) -> Expr:
        if field not in self._values:
            value = self._supply(field)
            if value is None:
                assert field.source is None, f"the schedule does not supply the {field.source.kind} {field.source.name}"
                inputs = {given.tensor.op: self[given] for given in field.inputs}
                value = self._function.let(self._widen(field.tensor.op.body[0], inputs))
            self._values[field] = value
        return self._values[field]

    def _widen(self, node: Expr, inputs: dict[object, Expr]) -> Expr:
        def widen(*children: Expr) -> list[Expr]:
            return [self._widen(child, inputs) for child in children]

        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return spread(node, self._lanes)
        dtype = vector_type(type_of(node)[0], self._lanes)
        if isinstance(node, tirx.Cast):
            return tirx.Cast(dtype, *widen(node.value))
        if isinstance(node, tirx.Select):
            return tirx.Select(*widen(node.condition, node.true_value, node.false_value))
        if isinstance(node, tirx.Not):
            return tirx.Not(*widen(node.a))
        if isinstance(node, ir.Call):
            if node.op.name == "te.tensor_load":
                return inputs[node.args[0].op]
            return tirx.call_intrin(dtype, node.op.name, *widen(*node.args))
        return type(node)(*widen(node.a, node.b))


def reachable(roots: Iterable[Field], stop: Callable[[Field], bool] = lambda _: False) -> list[Field]:
    """The fields that `roots` depend on, inputs first, without looking behind those for which `stop` holds."""
    found: dict[Field, None] = {}

    def visit(field: Field) -> None:
        if field not in found:
            if not stop(field):
                needed = field.source.needed if field.source else None
                for given in field.inputs if needed is None else (needed, *field.inputs):
                    visit(given)
            found[field] = None

    for root in roots:
        visit(root)
    return list(found)


def kind_of(field: Field) -> str:
    """The kind of the field's source, or "" for an elementwise function."""
    return field.source.kind if field.source else ""


def name_of(field: Field) -> str:
    """The parameter that the field comes from."""
    assert field.source is not None
    return field.source.name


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
