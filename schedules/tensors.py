"""Fields as TVM tensor expressions: one ``te.compute`` or placeholder each.

Nodes are built directly, because the operators of TVM's own expressions fold constants as if floats were real numbers
(``x * 0`` becomes 0).
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from tvmops.lang.field import Axis, Field, reachable

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"+": tirx.Add, "-": tirx.Sub, "*": tirx.Mul, "/": tirx.Div},
    **{"<": tirx.LT, "<=": tirx.LE, ">": tirx.GT, ">=": tirx.GE, "==": tirx.EQ},
    **{
        "&": tirx.bitwise_and,
        "|": tirx.bitwise_or,
        "^": tirx.bitwise_xor,
        "<<": tirx.shift_left,
        ">>": tirx.shift_right,
    },
    **{"where": tirx.Select, "fma": tirx.op.fma, "abs": tirx.abs, "sqrt": tirx.sqrt, "same": lambda value: value},
}
_LOGICAL = {"&": tirx.And, "|": tirx.Or, "not": tirx.Not}
_CONVERSIONS = {"cast": tirx.Cast, "view": tirx.reinterpret}
_extents: weakref.WeakKeyDictionary[Axis, Any] = weakref.WeakKeyDictionary()


def extent(axis: Axis) -> Any:
    """The variable for an axis's length."""
    if axis not in _extents:
        _extents[axis] = tirx.Var(axis.name, "int64")
    return _extents[axis]


def _at(field: Field, indices: dict[Axis, Any]) -> Any:
    return field.tensor(*(indices[axis] for axis in field.axes))


def _elementwise(field: Field, indices: dict[Axis, Any]) -> Any:
    dtype = (field.inputs or (field,))[-1].dtype
    values = [_at(v, indices) if isinstance(v, Field) else tirx.const(v, dtype) for v in field.arguments]
    if field.operation.endswith("()"):
        return tirx.call_pure_extern(field.dtype, field.operation.removesuffix("()"), *values)
    if field.operation in _CONVERSIONS:
        return _CONVERSIONS[field.operation](field.dtype, *values)
    return (_OPERATIONS | _LOGICAL if dtype == "bool" else _OPERATIONS)[field.operation](*values)


def _reduction(field: Field, indices: dict[Axis, Any]) -> Any:
    assert field.source
    over = dict.fromkeys(axis for given in field.inputs for axis in given.axes if axis not in field.axes)
    ranges = {axis: te.reduce_axis((tirx.const(0, "int64"), extent(axis)), axis.name) for axis in over}
    terms = [_at(given, indices | ranges) for given in field.inputs]
    term = terms[0] * terms[1] if field.source.kind == "product" else terms[0].astype(field.dtype)
    return (te.max if field.source.kind in ("max", "peak") else te.sum)(term, axis=list(ranges.values()))


def _entry(field: Field, entries: Any, indices: dict[Axis, Any]) -> Any:
    assert field.source
    index, inside, _ = field.inputs
    default = tirx.const(field.source.default, field.dtype)
    return tirx.if_then_else(_at(inside, indices), entries(_at(index, indices)), default)


def _cell(field: Field, indices: dict[Axis, Any]) -> Any:
    assert field.source
    (operand,) = field.inputs
    return _at(operand, indices | {operand.axes[1]: tirx.const(field.source.cell[0], "int64")})


def _cells(field: Field, indices: dict[Axis, Any]) -> Any:
    *others, value = (_at(column, indices) for column in field.inputs)
    for number, other in enumerate(others):
        value = tirx.Select(tirx.EQ(indices[field.axes[1]], tirx.const(number, "int64")), other, value)
    return value


def _name(field: Field) -> str:
    assert field.source
    return f"{'wants_' * (field.source.kind == 'wanted')}{field.source.name or 'input'}".replace(" ", "_")


def _tensor(field: Field) -> Any:
    shape, source = tuple(map(extent, field.axes)), field.source
    element: Callable[[dict[Axis, Any]], Any]
    if source is None:
        element = functools.partial(_elementwise, field)
    elif source.kind == "index":
        return te.compute(shape, lambda *indices: tirx.Cast("int32", *indices), "position")
    elif source.kind == "table":
        entries = te.placeholder((tirx.Var(source.length, "int64"),), field.dtype, _name(field))
        element = functools.partial(_entry, field, entries)
    elif field.inputs:
        element = functools.partial({"cell": _cell, "cells": _cells}.get(source.kind, _reduction), field)
    else:
        return te.placeholder(shape, field.dtype, _name(field))
    return te.compute(shape, lambda *indices: element(dict(zip(field.axes, indices, strict=True))))


def given(field: Field) -> Any:
    """The placeholder behind a field that a kernel is given. For a table, that holds its entries."""
    tensor = of(field)
    return next(one for one in (tensor, *getattr(tensor.op, "input_tensors", ())) if one.op.name == _name(field))


def of(field: Field) -> Any:
    """The tensor of `field`."""
    for one in reachable([field], stop=lambda one: one.tensor is not None) if field.tensor is None else ():
        if one.tensor is None:
            one.tensor = _tensor(one)
    return field.tensor
