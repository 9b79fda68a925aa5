"""Look through the fields of a compute, and evaluate them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tvm import ir, tirx

from tvmops.computes.field import Field
from tvmops.errors import BadValueError
from tvmops.schedules.builder import Body, Expr

#: Terms that a lane or a thread adds in the type of the arithmetic, before the sum goes on in float64.
RUN = 16
#: How each kind of reduction combines two values. 0 is neutral for both.
COMBINE = {"sum": tirx.Add, "max": tirx.Max}
#: Gives the value of a tensor's element, or of a variable, in a compute's body.
Read: TypeAlias = Callable[[Expr], Expr]


def is_read(node: Expr) -> bool:
    """Whether `node` is for a `Read`."""
    return isinstance(node, tirx.Var) or (isinstance(node, ir.Call) and node.op.name == "te.tensor_load")


def _read(field: Field, inputs: dict[object, tuple[Field, Expr]], node: Expr) -> Expr:
    """A template never evaluates an index, so a body may read only at the position of the element that it computes."""
    if isinstance(node, tirx.Var):
        raise BadValueError(f"a compute uses the variable {node} as a value; expected position() or Graph.integer()")
    (tensor, *indices), own = node.args, dict(zip(field.axes, field.tensor.op.axis, strict=True))
    given, value = inputs[tensor.op]
    for axis, at in zip(given.axes, indices, strict=True):
        if axis not in own or not at.same_as(own[axis].var):
            raise BadValueError(f"a compute reads its axis {axis.name} at {at}; expected the element's own position")
    return value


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

    def __getitem__(self, field: Field) -> Expr:
        if field not in self._values:
            value = self._supply(field)
            if value is None:
                assert field.source is None, f"the schedule does not supply the {field.source.kind} {field.source.name}"
                inputs = {given.tensor.op: (given, self[given]) for given in field.inputs}
                value = self._body.let(
                    self._translate(field.tensor.op.body[0], functools.partial(_read, field, inputs))
                )
            self._values[field] = value
        return self._values[field]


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
