"""`Value`: what a user's formula computes with. Each operation on one adds a node to the formula's graph."""

from __future__ import annotations

import enum
import hashlib
import numbers
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tvmops.errors import FormulaError, also
from tvmops.lang.walk import walk

#: In a formula, and again in its manual gradient.
MOST_OPERATIONS = 500
CONDITIONS = ("<", "<=", "==", "and", "or", "not")
#: The operations that give one value for each row.
REDUCTIONS = ("sum", "mean", "max", "logsumexp", "take", "pick", "peak")
#: The names that other libraries have for the functions of `tvmops.lang`.
_SYNONYMS = {
    **{"abs": "abs(x)", "absolute": "abs(x)", "fabs": "abs(x)", "pow": "x ** y", "power": "x ** y", "square": "x * x"},
    **dict.fromkeys(("relu", "clamp", "clip", "clamp_min", "clamp_max"), "lang.maximum and lang.minimum"),
    **{"min": "-lang.max(-x)", "amin": "-lang.max(-x)", "amax": "lang.max", "arctan": "lang.atan"},
    **{"detach": "lang.stop_gradient", "gather": "lang.take", "expit": "lang.sigmoid", "silu": "x * lang.sigmoid(x)"},
    **{"softmax": "lang.exp(x - lang.logsumexp(x))", "log_softmax": "x - lang.logsumexp(x)"},
    **dict.fromkeys(("shape", "size", "len"), "lang.sum(1) for the length of a row"),
}
_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sigmoid", "softplus", "tanh", "erf", "atan", "sign"),
    *("minimum", "maximum", "where", "stop_gradient", "sum", "mean", "max", "logsumexp", "take", "column"),
    *("columns", "per_row"),
)


class Extent(enum.IntEnum):
    """How many numbers a value stands for."""

    SINGLE = 0
    PER_ROW = 1
    ELEMENT = 2


@dataclass
class Tracing:
    """A formula that is being run."""

    is_rowwise: bool
    operations: int = 0
    #: By position: the arrays that it has declared to have one value for each row, or a fixed number of columns.
    per_row: set[int] = field(default_factory=set)
    widths: dict[int, int] = field(default_factory=dict)


tracing: ContextVar[Tracing | None] = ContextVar("tracing", default=None)


def instead_of(name: str) -> str:
    """What to write for another library's function."""
    return f"lang.{name}" if name in _FUNCTIONS else _SYNONYMS.get(name, f"it with lang's {', '.join(_FUNCTIONS)}")


def _refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise FormulaError(message)

    return refuse


def _binary(operation: str, swap: bool = False) -> Callable[[Value, Like], Value]:
    return lambda self, other: arithmetic(operation, *((other, self) if swap else (self, other)))


def _logical(operation: str) -> Callable[[Value, Like], Value]:
    return lambda self, other: Value(operation, (condition(self), condition(other)))


class Value:
    """A number or a condition, for each element or for each row. It has no values until a kernel runs.

    A leaf has no arguments, and its `constant` says which array or number it is.
    """

    __slots__ = ("arguments", "constant", "extent", "key", "operation")

    def __init__(
        self, operation: str, arguments: tuple[Value, ...] = (), constant: Any = None, extent: Extent = Extent.SINGLE
    ) -> None:
        if arguments and (traced := tracing.get()):
            traced.operations += 1
            if traced.operations > MOST_OPERATIONS:
                raise FormulaError(f"the formula has over {MOST_OPERATIONS} operations; split it into two operators")
        self.operation, self.arguments, self.constant = operation, arguments, constant
        self.extent: Extent = (
            Extent.PER_ROW if operation in REDUCTIONS else max([extent, *(a.extent for a in arguments)])
        )
        # Bundles store a hash of these keys, so this text must stay as it is.
        text = f"{operation} {constant.hex() if isinstance(constant, float) else constant} {int(self.extent)} "
        #: The same for two values that are computed alike.
        self.key: bytes = hashlib.sha256(text.encode() + b"".join(given.key for given in arguments)).digest()

    __add__, __radd__ = _binary("+"), _binary("+", swap=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", swap=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", swap=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swap=True)
    __pow__, __rpow__ = _binary("**"), _binary("**", swap=True)
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary("<", swap=True), _binary("<=", swap=True)
    __and__ = __rand__ = _logical("and")
    __or__ = __ror__ = _logical("or")
    __hash__ = object.__hash__

    def __eq__(self, other: Like) -> Value:  # type: ignore[override]
        return arithmetic("==", self, other)

    def __ne__(self, other: Like) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> Value:
        return Value("not", (condition(self),))

    def __neg__(self) -> Value:
        return arithmetic("negative", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return arithmetic("abs", self)

    def __getitem__(self, column: int) -> Value:
        if isinstance(column, tuple) and len(column) == 2 and column[0] is ...:
            column = column[1]
        if isinstance(column, Value):
            raise FormulaError("an index that is only known at run time; write lang.take(x, index)")
        if isinstance(column, bool) or not isinstance(column, numbers.Integral):
            raise FormulaError(
                f"the index is {column!r:.40}; write x[k] for one column, or lang.where(lang.column() < k, x, 0)"
            )
        return along_row("pick", "x[k]", self, constant=int(column))

    __bool__ = _refusing(
        "a value has no truth until the kernel runs, even an option's number; write lang.where(condition, a, b) for "
        "if, & and | for and and or, and lang.maximum or lang.minimum for Python's max and min"
    )
    __float__ = __complex__ = _refusing(
        "a value is no Python number; write lang.exp(x) for math.exp(x), and so on, and x ** y for math.pow"
    )
    __int__ = __index__ = _refusing(
        "a value is no Python integer, and a number among the options is only known at run time; "
        "use a constant, or an option that is a str or a bool"
    )
    __iter__ = _refusing(
        "a row cannot be unpacked or looped over; write x[0], or a, b = lang.columns(x, 2), or lang.sum(x)"
    )
    __len__ = _refusing("a row has no len() until the kernel runs; write lang.sum(1)")
    __setitem__ = _refusing("a row cannot be assigned to; write lang.where(lang.column() == k, new, x)")
    __matmul__ = __rmatmul__ = _refusing("there is no @ in a formula; write lang.sum(x * y)")
    __xor__ = __rxor__ = _refusing("there is no ^ in a formula; write x ** y for a power, or != for conditions")
    __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = __round__ = __floor__ = __ceil__ = __trunc__ = _refusing(
        "there is no %, // or rounding in a formula; compute it before the call, and pass it as an array"
    )
    __array__ = _refusing("a value is no array; write it with lang's functions, and share code in plain Python helpers")

    def __getattr__(self, name: str) -> NoReturn:
        raise also(FormulaError(f"a value has no attribute {name}; write {instead_of(name)}"), AttributeError)

    def __array_ufunc__(self, function: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        # This is also how NumPy's own numbers reach the operators above.
        if method == "__call__" and not options and (name := _REFLECTED.get(function.__name__)) and given[-1] is self:
            return getattr(self, name)(given[0])
        raise FormulaError(f"NumPy's {function.__name__} cannot run in a kernel; write {instead_of(function.__name__)}")

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise FormulaError(f"NumPy's {function.__name__} cannot run in a kernel; write {instead_of(function.__name__)}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        name = getattr(function, "__name__", "function")
        raise FormulaError(f"PyTorch's {name} cannot run in a kernel; write {instead_of(name)}")

    def __repr__(self) -> str:
        return f"<a formula's {self.operation}, with no values yet>"

    def __reduce__(self) -> tuple[Any, ...]:
        """As a list, since pickle would recurse through a long formula."""
        return _from_list, (
            [(v.operation, [a.key for a in v.arguments], v.constant, v.extent) for v in ordered([self])],
        )


Like: TypeAlias = "Value | float"
_REFLECTED = {
    **{
        "add": "__radd__",
        "subtract": "__rsub__",
        "multiply": "__rmul__",
        "divide": "__rtruediv__",
        "power": "__rpow__",
    },
    **{"less": "__gt__", "less_equal": "__ge__", "greater": "__lt__", "greater_equal": "__le__"},
    **{"equal": "__eq__", "not_equal": "__ne__", "bitwise_and": "__and__", "bitwise_or": "__or__"},
}


def _from_list(nodes: list[tuple[str, list[bytes], Any, Extent]]) -> Value:
    made: dict[bytes, Value] = {}
    for operation, keys, constant, extent in nodes:
        value = Value(operation, tuple(made[key] for key in keys), constant, extent)
        made[value.key] = value
    return value


def ordered(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """`roots` and what they depend on, arguments first, without looking behind the values for which `stop` holds."""
    return list(walk(roots, lambda value: () if stop(value) else value.arguments, lambda value: value.key))


def rewritten(root: Value, change: Callable[[Value], Value], stop: Callable[[Value], bool] = lambda _: False) -> Value:
    """`root` with `change` applied to each value that it depends on, arguments first."""
    new: dict[bytes, Value] = {}
    for value in ordered([root], stop):
        if value.arguments and not stop(value):
            new[value.key] = change(Value(value.operation, tuple(new[a.key] for a in value.arguments), value.constant))
        else:
            new[value.key] = change(value)
    return new[root.key]


def number(value: Any) -> Value:
    """A value that is a number: a condition counts as 1 or 0, and a Python number is a constant."""
    if isinstance(value, Value):
        return Value("where", (value, number(1), number(0))) if value.operation in CONDITIONS else value
    if getattr(value, "shape", None) == () and not getattr(value, "requires_grad", False):
        value = value.item()
    if isinstance(value, numbers.Real):
        return Value("constant", constant=float(value))
    if hasattr(value, "shape"):
        raise FormulaError("an array from outside is used in a formula; pass it to the operator as an argument")
    raise FormulaError(f"{value!r:.40} is used as a number; expected a value of the formula, or a Python number")


def condition(value: Any) -> Value:
    """A value that is a condition: a number holds where it is not 0."""
    if type(value) is int and value in (~True, ~False):
        raise FormulaError(f"a condition is {value}, which is what ~ makes of a Python bool; write not")
    return value if isinstance(value, Value) and value.operation in CONDITIONS else number(value) != 0


def arithmetic(operation: str, *arguments: Any) -> Value:
    """An operation on the numbers of each element."""
    return Value(operation, tuple(map(number, arguments)))


def where(test: Any, yes: Any, no: Any) -> Value:
    return Value("where", (condition(test), number(yes), number(no)))


def require_rows(name: str) -> None:
    """Raise if the formula is an elementwise one."""
    if (traced := tracing.get()) and not traced.is_rowwise:
        raise FormulaError(f"{name} needs a row, and this formula sees one element; declare it with tvmops.rowwise")


def along_row(operation: str, name: str, row: Any, *further: Value, constant: Any = None) -> Value:
    """One of the `REDUCTIONS`, which the user knows as `name`."""
    require_rows(name)
    if (row := number(row)).extent is Extent.PER_ROW:
        raise FormulaError(f"{name} needs a row, and this is one value for each row; use the value as it is")
    return Value(operation, (row, *further), constant)
