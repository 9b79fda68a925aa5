"""`Field`: a TVM tensor with named axes and arithmetic operators, so that a compute reads like its formula.

Every operation is one elementwise ``te.compute``. Its node is built directly, because the operators of TVM's own
expressions fold constants as if floats were real numbers (``x * 0`` becomes 0).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm import te, tirx

Value: TypeAlias = "Field | float"


@dataclass(frozen=True, eq=False)
class Axis:
    """A dimension whose extent is the entry's integer parameter `name`."""

    name: str
    extent: Any


@dataclass(frozen=True, eq=False)
class Source:
    """Where the elements of a field come from, when they are not an elementwise function of its inputs."""

    #: "scalar", "wanted", "array", "operand", "index", "table", "column", or a reduction: "sum", "max" or "product".
    kind: str
    name: str = ""
    #: For a reduction: the results that are needed. A schedule may leave the others undefined.
    needed: Field | None = None
    #: For a table or a column: the parameter that gives its length, and the value where it has none.
    length: str = ""
    default: float = 0


def _binary(node: Callable[..., Any], swap: bool = False) -> Callable[[Field, Value], Field]:
    return lambda self, other: apply(node, other, self) if swap else apply(node, self, other)


def _bitwise(logical: Callable[..., Any], bitwise: Callable[..., Any]) -> Callable[[Field, Value], Field]:
    return lambda self, other: apply(logical if self.dtype == "bool" else bitwise, self, other)


@dataclass(frozen=True, eq=False)
class Field:
    """A tensor over `axes`. In an operation, a field is repeated along the axes that it lacks."""

    tensor: Any
    axes: tuple[Axis, ...]
    inputs: tuple[Field, ...] = ()
    source: Source | None = None

    @property
    def dtype(self) -> str:
        return str(self.tensor.dtype)

    def at(self, indices: dict[Axis, Any]) -> Any:
        """The element at `indices`, which may hold further axes."""
        return self.tensor(*(indices[axis] for axis in self.axes))

    __add__, __radd__ = _binary(tirx.Add), _binary(tirx.Add, swap=True)
    __sub__, __rsub__ = _binary(tirx.Sub), _binary(tirx.Sub, swap=True)
    __mul__, __rmul__ = _binary(tirx.Mul), _binary(tirx.Mul, swap=True)
    __truediv__, __rtruediv__ = _binary(tirx.Div), _binary(tirx.Div, swap=True)
    __lt__, __le__, __gt__, __ge__ = _binary(tirx.LT), _binary(tirx.LE), _binary(tirx.GT), _binary(tirx.GE)
    __and__, __or__ = _bitwise(tirx.And, tirx.bitwise_and), _bitwise(tirx.Or, tirx.bitwise_or)
    __xor__ = _binary(tirx.bitwise_xor)
    __lshift__, __rshift__ = _binary(tirx.shift_left), _binary(tirx.shift_right)
    equals = _binary(tirx.EQ)

    # Left to Python, these two would compare the objects, and give a plain bool.
    def __eq__(self, other: Value) -> Field:  # type: ignore[override]
        return self.equals(other)

    def __ne__(self, other: Value) -> Field:  # type: ignore[override]
        return ~self.equals(other)

    __hash__ = object.__hash__

    def __invert__(self) -> Field:
        return apply(tirx.Not, self)

    def __neg__(self) -> Field:
        return self * -1

    def __abs__(self) -> Field:
        return apply(tirx.abs, self)

    def __bool__(self) -> bool:
        raise TypeError("a field has no truth value while it is traced: use where(), & or |")

    def astype(self, dtype: str) -> Field:
        """The same values in another type."""
        return self if dtype == self.dtype else apply(lambda value: tirx.Cast(dtype, value), self)

    def view(self, dtype: str) -> Field:
        """The same bits as another type."""
        return apply(lambda value: tirx.reinterpret(dtype, value), self)


def compute(axes: tuple[Axis, ...], element: Callable[[dict[Axis, Any]], Any]) -> Any:
    """The tensor over `axes` whose elements `element` gives."""
    shape = tuple(axis.extent for axis in axes)
    return te.compute(shape, lambda *indices: element(dict(zip(axes, indices, strict=True))))


def constant(value: float, dtype: str) -> Field:
    """A field without axes."""
    return Field(compute((), lambda _: tirx.const(value, dtype)), ())


def apply(function: Callable[..., Any], *values: Value) -> Field:
    """`function` of each element. Plain numbers take the type of the last field among `values`."""
    fields = tuple(value for value in values if isinstance(value, Field))
    longest = max((field.axes for field in fields), key=len)
    axes = tuple(dict.fromkeys([*longest, *(axis for field in fields for axis in field.axes)]))
    dtype = fields[-1].dtype

    def element(indices: dict[Axis, Any]) -> Any:
        return function(*(v.at(indices) if isinstance(v, Field) else tirx.const(v, dtype) for v in values))

    return Field(compute(axes, element), axes, fields)


def where(condition: Field, yes: Value, no: Value) -> Field:
    """`yes` where `condition` holds, else `no`. One of the two must be a field."""
    return apply(tirx.Select, condition, yes, no)


def fma(a: Value, b: Value, c: Value) -> Field:
    """``a·b + c``, rounded once where the target has the instruction."""
    return apply(tirx.op.fma, a, b, c)


def sqrt(x: Field) -> Field:
    """The correctly rounded square root."""
    return apply(tirx.sqrt, x)


def is_nan(x: Field) -> Field:
    """Whether `x` is not a number."""
    return ~x.equals(x)


def at_most(x: Field, limit: Value) -> Field:
    """The minimum. It keeps a NaN in `x`, which TVM's ``min`` drops."""
    return where(x > limit, limit, x)


def at_least(x: Field, limit: Value) -> Field:
    """The maximum. It keeps a NaN in `x`, which TVM's ``max`` drops."""
    return where(x < limit, limit, x)
