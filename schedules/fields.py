"""Look through the fields of a compute, and evaluate them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tvm import ir, tirx

from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Map
from tvmops.lang.walk import walk
from tvmops.schedules import tensors
from tvmops.schedules.builder import Body, Expr

#: Terms that a lane or a thread adds in the type of the arithmetic, before the sum goes on in float64.
RUN = 16
#: How each kind of reduction combines two values. 0 is neutral for the first two, and only a lean kernel has the last.
COMBINE = {"sum": tirx.Add, "max": tirx.Max, "peak": tirx.Max}
#: Gives the value of a tensor's element in a compute's body.
Read: TypeAlias = Callable[[Expr], Expr]


def is_read(node: Expr) -> bool:
    """Whether `node` is for a `Read`."""
    return isinstance(node, ir.Call) and node.op.name == "te.tensor_load"


def _read(inputs: dict[object, Expr], node: Expr) -> Expr:
    """A field reads its inputs only at the position of the element that it computes, so no index is evaluated."""
    return inputs[node.args[0].op]


class Values:
    """The values of fields at one place in a function, each computed once.

    `translate` rewrites a compute's body, given a function from a load in it to its value. `supply` gives the value of
    a field that is not to be computed from its inputs, and None for the others.
    """

    def __init__(
        self, body: Body, translate: Callable[[Expr, Read], Expr], supply: Callable[[Field], Expr | None]
    ) -> None:
        self._body, self._translate, self._supply = body, translate, supply
        self._values: dict[Field, Expr] = {}

    def _missing_inputs(self, field: Field) -> tuple[Field, ...]:
        if field not in self._values and (value := self._supply(field)) is not None:
            self._values[field] = value
        assert field in self._values or not field.source, f"the schedule does not supply the {field.source}"
        return () if field in self._values else field.inputs

    def __getitem__(self, field: Field) -> Expr:
        for one in walk([field], self._missing_inputs, id):
            if one not in self._values:
                body, inputs = (
                    tensors.of(one).op.body[0],
                    {given.tensor.op: self._values[given] for given in one.inputs},
                )
                self._values[one] = self._body.let(self._translate(body, functools.partial(_read, inputs)))
        return self._values[field]


def kind_of(field: Field) -> str:
    """The kind of the field's source, or "" for an elementwise function."""
    return field.source.kind if field.source else ""


def name_of(field: Field) -> str:
    """The parameter that the field comes from."""
    assert field.source is not None
    return field.source.name


def cell_of(field: Field) -> tuple[int, int]:
    """The column of a cell, and the number of columns."""
    assert field.source is not None
    return field.source.cell


def columns_of(store: Field) -> tuple[Field, ...]:
    """What a `Map` writes for `store` at each position: several fields for an array of cells, and else itself."""
    return store.inputs if kind_of(store) == "cells" else (store,)


def computed(stores: Iterable[Field]) -> list[Field]:
    """The `columns_of` all `stores`."""
    return [column for store in stores for column in columns_of(store)]


def is_read_by(step: Map, field: Field) -> bool:
    """Whether the template of `step` has to supply `field`, and cannot compute it at an element."""
    return field.axes != step.axes or kind_of(field) == "cell"


def supply_uniform(kernel: Any, field: Field) -> Expr | None:
    """For a kernel of any target: the value of a field without axes that is a parameter or an earlier step's sum."""
    if kind_of(field) == "scalar":
        return kernel.slot(name_of(field), field.dtype)
    if kind_of(field) == "wanted":
        return kernel.wanted(name_of(field))
    if kind_of(field) == "operand":
        return kernel.program.read_operand(field, kernel)
    return kernel.program.scalars[field](kernel) if field in kernel.program.scalars else None


def the_one(kind: str, root: Field) -> Field:
    """The only field of a kind that `root` depends on."""
    (found,) = (field for field in reachable([root]) if kind_of(field) == kind)
    return found
