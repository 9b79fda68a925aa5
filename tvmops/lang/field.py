"""`Field`: a typed array with named axes and arithmetic operators, so that a compute reads like its formula.

A field is plain data, and needs no TVM. On a cache miss each becomes one ``te.compute``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tvmops.lang import dialect
from tvmops.lang.walk import walk

Value: TypeAlias = "Field | float"
_TESTS = ("<", "<=", ">", ">=", "==")


@dataclass(frozen=True, eq=False)
class Axis:
    """A dimension whose extent is the entry's integer parameter `name`."""

    name: str


class Rise(NamedTuple):
    """Whether a running peak has just risen. In float64: how far, and e to the minus that."""

    is_higher: Field
    height: Field
    decay: Field


class Online(NamedTuple):
    """How a reduction whose terms depend on a running `peak` is taken in the same pass as that."""

    peak: Field
    #: From the result so far to what it would be if its terms had been computed with the new peak.
    moved: Callable[[Field, Rise], Field]


@dataclass(frozen=True, eq=False)
class Source:
    """Where the elements of a field come from, when they are not an elementwise function of its inputs."""

    #: "scalar", "wanted", "array", "operand", "index", "table", "column", "cell", "cells", or a reduction:
    #: "sum", "max", "peak" or "product".
    kind: str
    name: str = ""
    #: For a reduction: the results that are needed. A schedule may leave the others undefined.
    needed: Field | None = None
    #: For a table or a column: the parameter that gives its length, and the value where it has none.
    length: str = ""
    default: float = 0
    #: For an array of numbers: their float type, which tells the two half types apart.
    holds: str = ""
    #: For a cell: its column, and the number of columns.
    cell: tuple[int, int] = (0, 0)
    online: Online | None = None


def _binary(operation: str, swap: bool = False) -> Callable[[Field, Value], Field]:
    return lambda self, other: apply(operation, other, self) if swap else apply(operation, self, other)


@dataclass(eq=False, repr=False)
class Field:
    """An array over `axes`. In an operation, a field is repeated along the axes that it lacks."""

    dtype: str
    axes: tuple[Axis, ...]
    #: For an elementwise function: its name in `tvmops.schedules.tensors`.
    operation: str = ""
    arguments: tuple[Value, ...] = ()
    source: Source | None = None
    #: Its TVM tensor, once a schedule has asked for that.
    tensor: Any = None

    def __post_init__(self) -> None:
        self.inputs = tuple(value for value in self.arguments if isinstance(value, Field))

    __add__, __radd__ = _binary("+"), _binary("+", swap=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", swap=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", swap=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swap=True)
    __lt__, __le__, __gt__, __ge__, equals = _binary("<"), _binary("<="), _binary(">"), _binary(">="), _binary("==")
    __and__, __or__, __xor__ = _binary("&"), _binary("|"), _binary("^")
    __lshift__, __rshift__ = _binary("<<"), _binary(">>")

    # Left to Python, these two would compare the objects, and give a plain bool.
    def __eq__(self, other: Value) -> Field:  # type: ignore[override]
        return self.equals(other)

    def __ne__(self, other: Value) -> Field:  # type: ignore[override]
        return ~self.equals(other)

    __hash__ = object.__hash__

    def __invert__(self) -> Field:
        return apply("not", self)

    def __neg__(self) -> Field:
        return self * -1

    def __abs__(self) -> Field:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a field has no truth value while it is traced: use where(), & or |")

    def astype(self, dtype: str) -> Field:
        """The same values in another type."""
        return self if dtype == self.dtype else Field(dtype, self.axes, "cast", (self,))

    def view(self, dtype: str) -> Field:
        """The same bits as another type."""
        return Field(dtype, self.axes, "view", (self,))

    def over(self, axes: tuple[Axis, ...]) -> Field:
        """The same values with just these axes, repeated along those that it lacks."""
        return self if axes == self.axes else Field(self.dtype, axes, "same", (self,))


def constant(value: float, dtype: str) -> Field:
    """A field without axes."""
    return Field(dtype, (), "same", (value,))


def apply(operation: str, *values: Value) -> Field:
    """An operation on each element. Plain numbers take the type of the last field among `values`."""
    fields = tuple(value for value in values if isinstance(value, Field))
    longest = max((field.axes for field in fields), key=len)
    axes = tuple(dict.fromkeys([*longest, *(axis for field in fields for axis in field.axes)]))
    return Field("bool" if operation in _TESTS else fields[-1].dtype, axes, operation, values)


def call(function: str, *values: Value, dtype: str = "") -> Field:
    """A function that the `dialect` has, on each element."""
    made = apply(f"{function}()", *values)
    made.dtype = dtype or made.dtype
    return made


def reachable(roots: Iterable[Field], stop: Callable[[Field], bool] = lambda _: False) -> list[Field]:
    """The fields that `roots` depend on, inputs first, without looking behind those for which `stop` holds."""

    def inputs(field: Field) -> tuple[Field, ...]:
        needed = field.source.needed if field.source else None
        return () if stop(field) else field.inputs if needed is None else (needed, *field.inputs)

    return list(walk(roots, inputs, id))


def where(condition: Field, yes: Value, no: Value) -> Field:
    """`yes` where `condition` holds, else `no`. One of the two must be a field."""
    return apply("where", condition, yes, no)


def fma(a: Value, b: Value, c: Value) -> Field:
    """``a·b + c``, rounded once where the target has the instruction."""
    return apply("fma", a, b, c)


def sqrt(x: Field) -> Field:
    """The correctly rounded square root."""
    return apply("sqrt", x)


def is_nan(x: Field) -> Field:
    """Whether `x` is not a number."""
    return ~x.equals(x)


def _clamps_at_once(x: Field, limit: Value) -> bool:
    """A GPU's own instruction would also keep a NaN in the limit."""
    return dialect.is_lean() and x.dtype == "float32" and not isinstance(limit, Field)


def at_most(x: Field, limit: Value) -> Field:
    """The minimum. It keeps a NaN in `x`, which TVM's ``min`` drops."""
    return call("at_most", x, limit) if _clamps_at_once(x, limit) else where(x > limit, limit, x)


def at_least(x: Field, limit: Value) -> Field:
    """The maximum. It keeps a NaN in `x`, which TVM's ``max`` drops."""
    return call("at_least", x, limit) if _clamps_at_once(x, limit) else where(x < limit, limit, x)
