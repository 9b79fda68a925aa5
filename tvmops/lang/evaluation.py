"""Evaluate a formula in NumPy: its exact values in float64, and how far a kernel's rounding may take each."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmops.lang.primitives import PRIMITIVES, ROUNDING, SUM_BOUNDS
from tvmops.lang.values import Extent, Value, ordered

_TESTS: dict[str, Callable[..., Any]] = {"<": np.less, "<=": np.less_equal, "==": np.equal}
_LOGIC: dict[str, Callable[..., Any]] = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}


def evaluated(roots: Sequence[Value], step: Callable[..., Any]) -> list[Any]:
    """The results of ``step(value, *results of its arguments)``. Each is dropped after its last use."""
    values = ordered(roots)
    uses = collections.Counter(one.key for one in (*roots, *(a for value in values for a in value.arguments)))
    found: dict[bytes, Any] = {}
    for value in values:
        found[value.key] = step(value, *(found[one.key] for one in value.arguments))
        for one in value.arguments:
            uses[one.key] -= 1
            if not uses[one.key]:
                del found[one.key]
    return [found[root.key] for root in roots]


def in_numpy(value: Value, given: Sequence[Any], length: int) -> Any:
    """The result of an operation. A value for each row has a last axis of 1, and rows have `length` elements."""
    operation = value.operation
    if operation in PRIMITIVES:
        return PRIMITIVES[operation].in_numpy(*given)
    if operation in _TESTS or operation in _LOGIC:
        return (_TESTS | _LOGIC)[operation](*given)
    row = np.broadcast_to(given[0], (*np.shape(given[0])[:-1], length))
    if operation in ("sum", "mean"):
        return row.sum(-1, keepdims=True) / (length if operation == "mean" else 1)
    peak = row.max(-1, keepdims=True, initial=-np.inf)
    return peak if operation == "max" else np.where(np.isfinite(peak), peak, 0)


class Bounded(NamedTuple):
    """An exact value, and the most that a kernel's may differ from it. For a condition that is whether it may."""

    value: Any
    error: Any = 0.0


def _product(a: Any, b: Any) -> Any:
    """Where an exact infinity meets no error, there is none."""
    return np.nan_to_num(a * b, nan=0.0, posinf=np.inf)


class Bounds:
    """The `Bounded` of values, for kernels whose arithmetic is `precision`. `leaf` gives the leaves in float64."""

    def __init__(self, precision: str, length: int, leaf: Callable[[Value], Any]) -> None:
        self._precision, self._length, self._leaf = precision, length, leaf

    def __call__(self, roots: Sequence[Value]) -> list[Bounded]:
        with np.errstate(all="ignore"):
            return [self._narrowed(*pair) for pair in zip(roots, evaluated(roots, self._step), strict=True)]

    def _narrowed(self, value: Value, given: Bounded) -> Bounded:
        """With the error of rounding a leaf, or what was computed in float64, to the arithmetic."""
        if (value.arguments and value.extent is not Extent.SINGLE) or np.result_type(given.value) == np.bool_:
            return given
        lost = np.abs(np.asarray(given.value).astype(self._precision) - given.value)
        return Bounded(given.value, given.error + np.where(lost > 0, lost, 0)) if np.any(lost > 0) else given

    def _step(self, value: Value, *given: Bounded) -> Bounded:
        if not value.arguments:
            return Bounded(np.float64(value.constant) if value.operation == "constant" else self._leaf(value))
        precision = "float64" if value.extent is Extent.SINGLE else self._precision
        if value.extent is not Extent.SINGLE:
            given = tuple(map(self._narrowed, value.arguments, given))
        operation, result = value.operation, in_numpy(value, [one.value for one in given], self._length)
        if operation in _TESTS:
            return Bounded(result, self._is_doubtful(value, *given))
        if operation in _LOGIC:
            return Bounded(result, sum(np.asarray(one.error, bool).astype(int) for one in given) > 0)
        wide, limits = precision == "float64", np.finfo(precision)
        if operation not in PRIMITIVES:
            return Bounded(result, self._of_row(value, given[0], wide))
        bound = PRIMITIVES[operation].bounds[wide] * (2 + np.abs(given[1].value) if operation == "**" else 1)
        error, size = self._carried(value, result, given), np.abs(result)
        if np.any(bound):
            # The reference has its own roundings, which count in float64.
            error = error + _product(np.where(size < np.inf, size, 0) + error, bound + ROUNDING[1]) + 4 * limits.tiny
            error = np.where((size > limits.max / 2) & (size < np.inf), np.inf, error)
        return Bounded(result, error)

    def _is_doubtful(self, test: Value, a: Bounded, b: Bounded) -> Any:
        margin = a.error + b.error
        is_close = (margin > 0) & ~(np.abs(a.value - b.value) > margin) & ~np.isnan(a.value + b.value)
        pairs = (test.arguments, test.arguments[::-1])
        if any(peak.operation == "max" and peak.arguments[0].key == row.key for peak, row in pairs):
            # Some element equals the row's own maximum. If only one comes close, it is that one.
            return is_close & (in_numpy(Value("sum", test.arguments), [is_close], self._length) > 1)
        return is_close

    def _of_row(self, value: Value, row: Bounded, is_wide: bool) -> Any:
        if value.operation == "peak":
            # Whichever peak a kernel takes, it adds the same one back.
            return 0.0
        if value.operation == "max":
            return in_numpy(value, [row.error], self._length)
        sizes = np.where(np.isfinite(row.value), np.abs(row.value), 0)
        # A row of zeros, ones or one other term has an exact sum.
        is_exact = in_numpy(Value("sum", value.arguments), [sizes > 0], self._length) <= (value.operation == "sum")
        return in_numpy(value, [row.error + sizes * np.where(is_exact, 0, SUM_BOUNDS[is_wide])], self._length)

    def _carried(self, value: Value, result: Any, given: Sequence[Bounded]) -> Any:
        """What the errors of the arguments make of the result."""
        errors = [one.error for one in given]
        if value.operation == "where":
            (test, is_doubtful), a, b = given
            jump = np.nan_to_num(np.abs(a.value - b.value), nan=np.inf, posinf=np.inf) + a.error + b.error
            return np.where(is_doubtful, jump, np.where(test, a.error, b.error))
        if value.operation in ("+", "-", "negative", "abs", "stop_gradient"):
            return sum(errors)
        if value.operation == "*":
            return _product(np.abs(given[0].value) + errors[0], errors[1]) + _product(np.abs(given[1].value), errors[0])
        error: Any = 0.0
        for changes in self._changes(value, result, given):
            error = error + np.nan_to_num(np.fmax(*changes), nan=0.0, posinf=np.inf)
        if value.operation == "/":
            error = np.where((errors[1] > 0) & (errors[1] >= np.abs(given[1].value)), np.inf, error)
        return error

    def _changes(self, value: Value, result: Any, given: Sequence[Bounded]) -> Iterator[list[Any]]:
        """For each argument that has an error: how far the result moves at either end of that."""
        for position, (exact, error) in enumerate(given):
            if np.any(error):
                ends = (
                    [exact + way * error if at == position else one.value for at, one in enumerate(given)]
                    for way in (-1, 1)
                )
                yield [np.abs(in_numpy(value, end, self._length) - result) for end in ends]
