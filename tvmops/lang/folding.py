"""Simplify a formula's graph once some of its leaves are known numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable

from tvmops.lang.values import Value, number, rewritten

_ARITHMETIC: dict[str, Callable[..., float]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul},
    "negative": operator.neg,
}
_TESTS: dict[str, Callable[..., bool]] = {"<": operator.lt, "<=": operator.le, "==": operator.eq}


def _constants(value: Value) -> list[float] | None:
    is_known = all(one.operation == "constant" for one in value.arguments)
    return [one.constant for one in value.arguments] if is_known else None


def with_known(root: Value, known: Callable[[Value], float | None]) -> Value:
    """`root`, with a constant for each leaf that `known` gives a number for, and for the arithmetic on those."""

    def change(value: Value) -> Value:
        if value.operation in _ARITHMETIC and (given := _constants(value)):
            return number(_ARITHMETIC[value.operation](*given))
        found = None if value.arguments else known(value)
        return value if found is None else number(found)

    return rewritten(root, change)


def without_known_branches(root: Value) -> Value:
    """`root`, with each ``where`` that compares two constants replaced by the branch that it takes."""

    def change(value: Value) -> Value:
        if (
            value.operation == "where"
            and (test := value.arguments[0]).operation in _TESTS
            and (given := _constants(test))
        ):
            return value.arguments[1 if _TESTS[test.operation](*given) else 2]
        return value

    return rewritten(root, change)
