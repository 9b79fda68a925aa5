"""The functions that a formula may call. `tvmops.lang` exports them.

Each bound is on the relative error: in float32, which the half types are computed in too, and in float64. NaN gives
NaN, and a result below four times the smallest normal number may be 0.
"""

from __future__ import annotations

from typing import Annotated, TypeAlias

from tvmops.errors import FormulaError
from tvmops.lang import values
from tvmops.lang.values import Extent, Like, Value, along_row, arithmetic

#: The annotation of a row formula's argument that has one value for each row, such as class labels.
PerRow: TypeAlias = Annotated[Value, "PerRow"]


def exp(x: Like) -> Value:
    """``eˣ``, within 4e-7 and 4e-16."""
    return arithmetic("exp", x)


def expm1(x: Like) -> Value:
    """``eˣ - 1``, within 1e-6 and 1e-15."""
    return arithmetic("expm1", x)


def log(x: Like) -> Value:
    """The natural logarithm, within 5e-7 and 7e-16."""
    return arithmetic("log", x)


def log1p(x: Like) -> Value:
    """``log(1 + x)``, within 6e-7 and 8e-16."""
    return arithmetic("log1p", x)


def sqrt(x: Like) -> Value:
    """The square root, within 6e-8 and 1.2e-16."""
    return arithmetic("sqrt", x)


def rsqrt(x: Like) -> Value:
    """``1 / sqrt(x)``, within 1.2e-7 and 2.3e-16."""
    return arithmetic("rsqrt", x)


def sigmoid(x: Like) -> Value:
    """``σ(x) = 1 / (1 + e⁻ˣ)``, within 6e-7 and 7e-16. Its slope is ``σ(x)·σ(-x)``."""
    return arithmetic("sigmoid", x)


def softplus(x: Like) -> Value:
    """``log(1 + eˣ)``, within 8e-7 and 9e-16."""
    return arithmetic("softplus", x)


def tanh(x: Like) -> Value:
    """The hyperbolic tangent, within 1e-6 and 1e-15. Its slope keeps that bound where it is small."""
    return arithmetic("tanh", x)


def erf(x: Like) -> Value:
    """The error function, within 5e-7 and 6e-16."""
    return arithmetic("erf", x)


def atan(x: Like) -> Value:
    """The inverse tangent, within 5e-7 and 6e-16."""
    return arithmetic("atan", x)


def sign(x: Like) -> Value:
    """-1, 0 or 1, exactly. Its slope is 0."""
    return arithmetic("sign", x)


def minimum(a: Like, b: Like) -> Value:
    """The smaller one, exactly. Where they are equal, each gets half of the gradient."""
    return arithmetic("minimum", a, b)


def maximum(a: Like, b: Like) -> Value:
    """The larger one, exactly. Where they are equal, each gets half of the gradient."""
    return arithmetic("maximum", a, b)


def where(condition: Like, a: Like, b: Like) -> Value:
    """`a` where `condition` holds or is not 0, and else `b`, exactly. The other adds 0 to a gradient, even if NaN."""
    return values.where(condition, a, b)


def stop_gradient(x: Like) -> Value:
    """`x` exactly, with a slope of 0."""
    return arithmetic("stop_gradient", x)


def sum(x: Like) -> Value:
    """The sum of a row, within 2e-6 and 1e-13 of the sum of its magnitudes. ``sum(1)`` is the row's length."""
    return along_row("sum", "lang.sum", x)


def mean(x: Like) -> Value:
    """The mean of a row, within 2e-6 and 1e-13 of the mean of its magnitudes."""
    return along_row("mean", "lang.mean", x)


def max(x: Like) -> Value:
    """The largest element of a row, exactly. Ties share the gradient."""
    return along_row("max", "lang.max", x)


def logsumexp(x: Like) -> Value:
    """``m + log(sum(exp(x - m)))`` with m the row's maximum, within the bounds of those steps. It cannot overflow."""
    return along_row("logsumexp", "lang.logsumexp", x)


def take(x: Like, label: Like) -> Value:
    """The element of a row in the column `label`, exactly. It is NaN where the row has no such column."""
    if (index := values.number(label)).extent is Extent.ELEMENT:
        values.require_rows("lang.take")
        raise FormulaError("lang.take needs one label for each row; annotate that argument as labels: lang.PerRow")
    return along_row("take", "lang.take", x, index)


def column() -> Value:
    """The index along the row, exactly."""
    values.require_rows("lang.column")
    return Value("column", extent=Extent.ELEMENT)


def _declaring(name: str, x: Like) -> tuple[values.Tracing, int]:
    """The formula that is being run, and the position of its argument `x`."""
    values.require_rows(name)
    if not (isinstance(x, Value) and x.operation == "array" and (traced := values.tracing.get())):
        raise FormulaError(f"{name} takes one of the formula's arrays as it came; call it before any arithmetic")
    return traced, x.constant


def columns(x: Value, count: int) -> tuple[Value, ...]:
    """Each column of the argument `x`, exactly. A call must give it `count` of them."""
    traced, position = _declaring("lang.columns", x)
    if type(count) is not int or count < 1 or traced.widths.setdefault(position, count) != count:
        raise FormulaError(f"lang.columns is asked for {count!r:.40} columns; give an array one positive integer")
    return tuple(x[column] for column in range(count))


def per_row(x: Value) -> Value:
    """The argument `x` exactly, as if it were annotated `PerRow`. Unlike that, it may depend on the other arguments."""
    traced, position = _declaring("lang.per_row", x)
    traced.per_row.add(position)
    return Value("array", constant=position, extent=Extent.PER_ROW)
