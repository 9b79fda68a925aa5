"""Arithmetic on the sizes of a plan, which are only known at run time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvmops.formats.plan import Size


def _operator(symbol: str) -> Callable[[Count, Count | int], Count]:
    return lambda self, other: combine(symbol, self, other)


@dataclass(frozen=True)
class Count:
    """A `Size` with Python's operators."""

    size: Size

    __add__, __sub__, __mul__, __floordiv__ = _operator("+"), _operator("-"), _operator("*"), _operator("/")
    __lt__, __gt__, __and__ = _operator("<"), _operator(">"), _operator("&&")
    __or__, __lshift__, equals = _operator("||"), _operator("<<"), _operator("==")
    at_most, at_least = _operator("min"), _operator("max")

    def pieces(self, length: Count | int) -> Count:
        """How many pieces of `length` cover this."""
        return (self + length - 1) // length

    def rounded_up(self, multiple: int) -> Count:
        return self.pieces(multiple) * multiple

    def logarithm(self) -> Count:
        """The exponent of the smallest power of two that is no less than this."""
        return combine("bits", self.at_least(1) - 1)

    def pick(self, yes: Count | int, no: Count | int) -> Count:
        """`yes` where this is not 0, else `no`."""
        return combine("?", self, yes, no)


def combine(operation: str, *operands: Count | int) -> Count:
    """One of the operations of `Size`."""
    return Count((operation, *(operand.size if isinstance(operand, Count) else operand for operand in operands)))
