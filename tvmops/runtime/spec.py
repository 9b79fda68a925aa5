"""Entries, which fix the signature of one pass of an operator, and the specs that name their kernels."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tvmops import dtypes

TARGETS = ("llvm", "cuda", "opencl")


class Kind(enum.Enum):
    """What a parameter is. The value gives its 8-byte slots in the notation of `struct`."""

    INTEGER = "q"
    NUMBER = "d"
    #: The address of contiguous elements. An output's may be 0, for a result that is not wanted.
    ARRAY = "Q"
    #: A broadcast array of any type, or a constant: see `Operand`.
    OPERAND = "Qqdqqqq"


class Operand(NamedTuple):
    """A contiguous array of any element type, broadcast to the shape that a kernel loops over.

    That shape is folded to ``(*, outer, outer_repeat, inner, inner_repeat)`` and the array is ``(outer, inner)``.
    With `code` 0 there is no array, and every element is `constant`.
    """

    address: int
    code: int
    constant: float
    outer: int
    outer_repeat: int
    inner: int
    inner_repeat: int


class Param(NamedTuple):
    """One parameter of an entry."""

    name: str
    kind: Kind


def params(kind: Kind, names: str) -> tuple[Param, ...]:
    """Parameters of one kind, from their names separated by spaces."""
    return tuple(Param(name, kind) for name in names.split())


@dataclass(frozen=True, eq=False)
class Entry:
    """One pass of an operator. Its compute is the function `step` in ``tvmops.computes.<operator>``.

    Every kernel of an entry takes the same parameters, at any shape. `variants` lists the specialisations, and
    `wide_variants` those that also exist with float64 arithmetic on narrower types.
    """

    operator: str
    step: str
    params: tuple[Param, ...]
    variants: tuple[str, ...] = ("general",)
    wide_variants: tuple[str, ...] = ()
    types: tuple[str, ...] = dtypes.FLOATS
    targets: tuple[str, ...] = TARGETS

    @property
    def name(self) -> str:
        return f"{self.operator}.{self.step}"

    def slots(self) -> dict[str, str]:
        """The name of each 8-byte slot of the parameters, and its letter in `Kind`."""
        found: dict[str, str] = {}
        for name, kind in self.params:
            names = [f"{name}.{part}" for part in Operand._fields] if kind is Kind.OPERAND else [name]
            found.update(zip(names, kind.value, strict=True))
        return found

    def forms(self, target: str) -> Iterator[tuple[str, str, str]]:
        """The ``(dtype, precision, variant)`` of every kernel that a call on `target` can ask for."""
        for dtype in self.types if target in self.targets else ():
            precision = dtypes.PRECISION[dtype]
            yield from ((dtype, precision, variant) for variant in self.variants)
            if precision != "float64":
                yield from ((dtype, "float64", variant) for variant in self.wide_variants)


@dataclass(frozen=True)
class KernelSpec:
    """Everything that a caller chooses about one compiled kernel."""

    entry: Entry
    dtype: str
    #: The type of the arithmetic.
    precision: str
    variant: str
    target: str
    arch: str
    #: Values for the schedule's knobs. Those left out take the template's defaults.
    knobs: tuple[tuple[str, int], ...] = ()

    @property
    def name(self) -> str:
        wide = "" if self.precision == dtypes.PRECISION[self.dtype] else "-wide"
        return f"{self.entry.name}.{self.variant}.{self.dtype}{wide}.{self.target}.{self.arch}"
