"""Derive a formula's gradients, from its result back to its arrays.

A gradient travels with the conditions under which it counts, and they are applied as late as they can be. So the branch
that ``where`` leaves adds exactly 0, even where a slope further on is NaN.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from tvmops.lang.primitives import PRIMITIVES, Share
from tvmops.lang.values import Extent, Value, number, ordered, where

LENGTH = Value("length")


class Gradient(NamedTuple):
    """It is `value` where all of `conditions` hold, and 0 elsewhere."""

    value: Value
    conditions: tuple[Value, ...] = ()

    @property
    def test(self) -> Value:
        return functools.reduce(operator.and_, self.conditions)

    def applied(self) -> Value:
        return where(self.test, self.value, 0) if self.conditions else self.value


def _sum(value: Value) -> Value:
    return Value("sum", (number(value),))


def _added(one: Gradient, other: Gradient) -> Gradient:
    keys = {test.key for test in one.conditions} & {test.key for test in other.conditions}
    common = tuple(test for test in one.conditions if test.key in keys)
    a, b = (Gradient(g.value, tuple(test for test in g.conditions if test.key not in keys)) for g in (one, other))
    if not (a.conditions and b.conditions):
        return Gradient(a.applied() + b.applied(), common)
    for first, second in ((a, b), (b, a)):
        if (~first.test).key == second.test.key:
            return Gradient(where(first.test, first.value, second.value), common)
    return Gradient(a.applied() + b.applied(), (*common, a.test | b.test))


def _over_row(gradient: Gradient) -> Gradient:
    """The gradient of a row's one value, given what each element adds to it."""
    outside = tuple(test for test in gradient.conditions if test.extent is not Extent.ELEMENT)
    inside = Gradient(gradient.value, tuple(test for test in gradient.conditions if test.extent is Extent.ELEMENT))
    return Gradient(_sum(inside.applied()), (*outside, _sum(inside.test) > 0) if inside.conditions else outside)


def _shares(value: Value, g: Value) -> tuple[Share, ...]:
    if value.operation in PRIMITIVES:
        return PRIMITIVES[value.operation].shares(g, value, *value.arguments)
    if value.operation == "max":
        is_tie = value.arguments[0] == value
        return (g / _sum(is_tie) * is_tie,)
    return ({"sum": g, "mean": g / LENGTH}.get(value.operation),)


def derive(result: Value, upstream: Gradient) -> dict[bytes, Gradient]:
    """The gradient of each value that `result` has a slope in, by its key."""
    found = {result.key: upstream}
    for value in reversed(ordered([result])):
        if not (value.arguments and (own := found.get(value.key))):
            continue
        for argument, share in zip(value.arguments, _shares(value, own.value), strict=True):
            if share is None or argument.extent is Extent.SINGLE:
                continue
            term, *tests = share if isinstance(share, tuple) else (share,)
            known = {test.key for test in own.conditions}
            gradient = Gradient(term, (*own.conditions, *(test for test in tests if test.key not in known)))
            if argument.extent < value.extent:
                gradient = _over_row(gradient)
            found[argument.key] = _added(found[argument.key], gradient) if argument.key in found else gradient
    return found


def is_linear(gradient: Value, upstream: Value) -> bool:
    """Whether a factor on `upstream` is sure to be the same factor on a manual `gradient`."""
    #: For each value: 0 if it does not depend on `upstream`, 1 if it is linear in it, and else 2.
    degrees: dict[bytes, int] = {}

    def is_zero(value: Value) -> bool:
        return value.operation == "constant" and value.constant == 0

    for value in ordered([gradient]):
        own = [degrees[argument.key] for argument in value.arguments]
        terms = {degrees[one.key] for one in value.arguments[value.operation == "where" :] if not is_zero(one)}
        is_sum = value.operation in ("+", "-", "negative", "sum", "mean") or (value.operation == "where" and not own[0])
        is_product = value.operation == "*" or (value.operation == "/" and not own[1])
        degree = min(sum(own), 2) if is_product else 1 if is_sum and terms == {1} else 2 * any(own)
        degrees[value.key] = 1 if value.key == upstream.key else degree
    return degrees[gradient.key] == 1 or is_zero(gradient)
