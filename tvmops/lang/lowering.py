"""Turn a formula's values into fields."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from tvmops.lang import dialect, elementary, vector_math
from tvmops.lang.elementary import rounded
from tvmops.lang.field import Field, Online, at_least, at_most, constant, is_nan, sqrt, where
from tvmops.lang.graph import Axes, Graph, online, running_peak, total
from tvmops.lang.values import Extent, Value, ordered
from tvmops.lang.vector_math import choose

_PLAIN: dict[str, Callable[..., Field]] = {
    "+": lambda a, b: rounded(a) + rounded(b),
    "-": lambda a, b: rounded(a) - rounded(b),
    **{"*": operator.mul, "/": operator.truediv, "negative": operator.neg, "abs": operator.abs},
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq, "not": operator.invert, "where": where},
    **{"exp": elementary.exp, "expm1": elementary.expm1, "log1p": elementary.log1p, "sqrt": sqrt},
    **{"erf": elementary.erf, "atan": elementary.atan, "sign": elementary.sign},
    "rsqrt": lambda x: 1 / sqrt(x),
    "stop_gradient": lambda x: x,
}


def _is_plain_number(value: Value) -> bool:
    return value.operation == "constant" and not math.isnan(value.constant)


def _peak_of_exponentials(terms: Value) -> Value | None:
    """For the terms of a logsumexp, which are ``exp(x - peak(x))``: that peak."""
    if terms.operation == "exp" and terms.arguments[0].operation == "-":
        row, peak = terms.arguments[0].arguments
        if peak.operation == "peak" and peak.arguments[0].key == row.key:
            return peak
    return None


class Lowering:
    """The fields of one step. `leaf` gives those of the values that the kernel is given, and None for the others.

    What depends on options and constants alone is computed in float64, and all else in the kernel's arithmetic.
    """

    def __init__(self, graph: Graph, axes: Axes, leaf: Callable[[Value], Field | None]) -> None:
        self._graph, self._axes, self._leaf = graph, axes, leaf
        self._fields: dict[bytes, Field] = {}
        # Several functions of one argument share most of their work.
        self._logistic, self._tanh = functools.cache(vector_math.logistic), functools.cache(vector_math.tanh)
        self._log2 = functools.cache(lambda x, for_power: elementary.log2_parts(abs(x), for_power))
        self._converted: Callable[[Field, str], Field] = functools.cache(
            lambda field, dtype: field if field.dtype == "bool" else field.astype(dtype)
        )

    def _is_known(self, value: Value) -> bool:
        if value.key not in self._fields and (field := self._leaf(value)) is not None:
            self._fields[value.key] = field
        return value.key in self._fields

    def __call__(self, root: Value) -> Field:
        """A number in the kernel's arithmetic, or a condition."""
        for value in ordered([root], self._is_known):
            if value.key not in self._fields:
                self._fields[value.key] = self._made(value)
        return self._narrow(root)

    def _narrow(self, value: Value) -> Field:
        if value.operation == "constant":
            with np.errstate(over="ignore"):
                return constant(float(np.array(value.constant, self._graph.precision)), self._graph.precision)
        return self._converted(self._fields[value.key], self._graph.precision)

    def _wide(self, value: Value) -> Field:
        return self._converted(self._fields[value.key], "float64")

    def _made(self, value: Value) -> Field:
        if value.operation == "constant":
            return constant(value.constant, "float64")
        field_of = self._wide if value.extent is Extent.SINGLE else self._narrow
        given, operation = [*map(field_of, value.arguments)], value.operation
        if operation in _PLAIN:
            return _PLAIN[operation](*given)
        if operation in ("and", "or"):
            return self._combined(value, given[0] & given[1] if operation == "and" else given[0] | given[1])
        if operation in ("maximum", "minimum"):
            return self._extreme(value, *given)
        if operation in ("sigmoid", "softplus"):
            return self._of_logistic(value, given[0], field_of)
        if operation in ("tanh", "tanh_slope"):
            return self._tanh(given[0])[operation == "tanh_slope"]
        if operation == "log":
            return elementary.log(given[0], self._log2(given[0], False))
        if operation == "**":
            exponent = value.arguments[1]
            simple = elementary.simple_power(given[0], exponent.constant) if _is_plain_number(exponent) else None
            parts = self._log2(given[0], dialect.approximates(given[0].dtype))
            return elementary.power(given[0], parts, self._fields[exponent.key]) if simple is None else simple
        return self._reduced(value, given[0].over(self._axes))

    def _combined(self, value: Value, field: Field) -> Field:
        """A CPU kernel writes a condition out wherever it is used. Through an integer, a nested one is kept."""
        is_nested = any(one.operation in ("and", "or", "not") for one in value.arguments)
        return choose(field, -1, 0, "int32") < 0 if is_nested else field

    def _extreme(self, value: Value, a: Field, b: Field) -> Field:
        is_maximum = value.operation == "maximum"
        for limit, pair in zip(value.arguments[::-1], ((a, b), (b, a)), strict=True):
            if _is_plain_number(limit):
                return (at_least if is_maximum else at_most)(*pair)
        return (elementary.maximum if is_maximum else elementary.minimum)(a, b)

    def _of_logistic(self, value: Value, x: Field, field_of: Callable[[Value], Field]) -> Field:
        base, is_negated = value.arguments[0], False
        while base.operation == "negative" and base.arguments[0].key in self._fields:
            base, is_negated = base.arguments[0], not is_negated
        parts = self._logistic(field_of(base))
        if value.operation == "sigmoid":
            return where(field_of(base) > 0, *(parts.high, parts.low)[:: -1 if is_negated else 1])
        return at_least(x, 0) + rounded(parts.tail)

    def _reduced(self, value: Value, row: Field) -> Field:
        operation, along = value.operation, self._axes[1:]
        if operation == "max":
            return elementary.peak(where(is_nan(row), math.nan, row), along)
        if operation == "peak" and dialect.is_lean():
            return running_peak(vector_math.finite(row), along)
        if operation == "peak":
            peak = elementary.peak(row, along)
            return where(abs(peak) < math.inf, peak, 0)
        summed = total(row, along)
        if (below := _peak_of_exponentials(value.arguments[0])) is not None:
            summed = online(summed, Online(self._fields[below.key], lambda own, rise: own * rise.decay))
        return (
            summed / self._graph.integer(along[0].name).astype("float64") if operation == "mean" else summed
        ).astype(row.dtype)
