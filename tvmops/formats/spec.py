"""Entries, which fix the signature of one pass of an operator, and the specs that name their kernels."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvmops import dtypes

TARGETS = ("llvm", "cuda", "opencl")

#: Takes the slots of an entry's parameters, after a `Stream` on a device that has them.
#: Returns 0, or 1 where the input broke a requirement of the compute.
Kernel = Callable[..., int]
#: Values for a schedule's knobs, by name. Those left out take the template's defaults.
Knobs = tuple[tuple[str, int], ...]
#: For some parameters: the closed intervals of the values that a kernel is right for. An array's can only be 0.
#: An operand's parts are named as its slots are.
Domain = Mapping[str, tuple[tuple[float, float], ...]]


class Knob(NamedTuple):
    """One choice that a template leaves open. Every value gives right results, with any values of the other knobs."""

    name: str
    default: int
    choices: tuple[int, ...]
    #: Whether it adds code for rows of one width, which is the entry's second size. Others take the general code.
    is_width: bool = False


#: With 1, a GPU's kernel has only the simple templates: no lean streaming, and no pipeline or split of a product.
SIMPLE = Knob("simple", 0, (0, 1))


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
    #: Whether it is the extent of an axis.
    is_size: bool = False


def sizes(names: str) -> tuple[Param, ...]:
    """The extents that an entry's parameters begin with."""
    return tuple(Param(name, Kind.INTEGER, True) for name in names.split())


def params(kind: Kind, names: str) -> tuple[Param, ...]:
    """Parameters of one kind, from their names separated by spaces."""
    return tuple(Param(name, kind) for name in names.split())


class Usage(NamedTuple):
    """A common way to call an entry, for which a GPU has lean kernels. Other calls take the simple ones.

    An operand that is not named has the kernel's type, and is not broadcast over the elements. An array of elements
    that is not named is wanted.
    """

    #: Operands that have one value.
    single: tuple[str, ...] = ()
    #: Arrays whose address is 0.
    absent: tuple[str, ...] = ()
    #: Operands that have the type of the arithmetic, and those that are int64.
    wide: tuple[str, ...] = ()
    integers: tuple[str, ...] = ()
    #: Operands that may be broadcast along the first axes and along the last.
    repeated: tuple[str, ...] = ()
    #: Numbers that are 2.
    squares: tuple[str, ...] = ()


def usual(*usages: Usage) -> Callable[[str], Sequence[Usage]]:
    """`Entry.usages` that are the same for every variant. By default there is one, which names nothing."""
    return lambda _: usages or (Usage(),)


@dataclass(frozen=True, eq=False)
class Entry:
    """One pass of an operator.

    Every kernel of an entry takes the same parameters, at any shape. `variants` lists the specialisations, the most
    special first, and `wide_variants` those that also exist with float64 arithmetic on narrower types.

    Bundles and C programs depend on the parameters. To change those of a released entry, add an entry of another name.
    """

    operator: str
    step: str
    params: tuple[Param, ...]
    #: From a `tvmops.lang.graph.Graph` to the steps of a kernel.
    compute: Callable[[Any], Sequence[Any]] = field(repr=False)
    variants: tuple[str, ...] = ("general",)
    wide_variants: tuple[str, ...] = ()
    types: tuple[str, ...] = dtypes.FLOATS
    targets: tuple[str, ...] = TARGETS
    #: Gives the domain of a precision and a variant, by which the C library picks a kernel.
    domain: Callable[[str, str], Domain] = field(default=lambda _precision, _variant: {}, repr=False)
    #: Types whose kernels a call on any other type may need as well.
    intermediate_types: tuple[str, ...] = ()
    #: Whether it serves every operator, and is not one itself.
    is_shared: bool = False
    #: Those of `variants` that only llvm has, where a GPU has `usages`. With each is the variant that serves its calls
    #: from a bundle that lacks it.
    shortcuts: Mapping[str, str] = field(default_factory=dict)
    #: Gives those of a variant, the most common first.
    usages: Callable[[str], Sequence[Usage]] = field(default=lambda _variant: (), repr=False)
    #: Whether calls may ask for further variants, which the last of `variants` serves where a bundle lacks them.
    has_more_variants: bool = False
    #: The targets on which calls can do without it: see `tvmops.runtime.older_bundles`. C has no function for it.
    optional_on: tuple[str, ...] = ()
    #: Whether only a routine launches it. C then has a function for the routine, and none for the entry.
    is_piece: bool = False
    #: The step of an earlier entry with the same sizes and knobs, whose tuning records serve this one too.
    tuned_as: str = ""
    #: For a user's operator: the version and the hash of its formula, and the options that it was traced with.
    formula: str = ""

    @property
    def name(self) -> str:
        return f"{self.operator}.{self.step}"

    @functools.cached_property
    def sizes(self) -> tuple[str, ...]:
        return tuple(param.name for param in self.params if param.is_size)

    def stand_in(self, variant: str) -> str:
        """The variant that serves the calls of this one from a bundle that lacks it."""
        return self.variants[-1] if self.has_more_variants else self.shortcuts.get(variant, variant)

    def slots(self) -> dict[str, str]:
        """The name of each 8-byte slot of the parameters, and its letter in `Kind`."""
        found: dict[str, str] = {}
        for name, kind, _ in self.params:
            names = [f"{name}.{part}" for part in Operand._fields] if kind is Kind.OPERAND else [name]
            found.update(zip(names, kind.value, strict=True))
        return found

    def forms(self, target: str) -> Iterator[Form]:
        """Every kernel that a call on `target` can ask for."""
        for dtype in self.types if target in self.targets else ():
            precision = dtypes.PRECISION[dtype]
            own = (variant for variant in self.variants if target == "llvm" or variant not in self.shortcuts)
            yield from (Form(self, dtype, precision, variant) for variant in own)
            if precision != "float64":
                yield from (Form(self, dtype, "float64", variant) for variant in self.wide_variants)

    def __reduce__(self) -> tuple[Callable[..., Entry], tuple[str, str]]:
        # Entries are compared by identity, so another process must find its own.
        return entry_named, (self.name, self.formula)

    def __post_init__(self) -> None:
        _entries[self.name, None] = _entries[self.name, self.formula] = self


_entries: dict[tuple[str, str | None], Entry] = {}
#: A formula makes its entries when they are first needed. These make those of the operator that they are given.
entry_makers: list[Callable[[str], object]] = []


def entry_named(name: str, formula: str | None = None) -> Entry:
    """The entry of that name and formula, or else the latest of that name."""
    for make in entry_makers if (name, formula) not in _entries else ():
        make(name.partition(".")[0])
    return _entries[name, formula]


class Form(NamedTuple):
    """What a call asks for. It has a kernel for each target, architecture and choice of knobs."""

    entry: Entry
    dtype: str
    #: The type of the arithmetic.
    precision: str
    variant: str

    @property
    def is_wide(self) -> bool:
        return self.precision != dtypes.PRECISION[self.dtype]

    @property
    def usages(self) -> list[Usage]:
        """Those that differ in this type. A kernel that computes in float64 has none."""
        found = self.entry.usages(self.variant) if self.precision == "float32" else ()
        return list(dict.fromkeys(one._replace(wide=()) if self.dtype == "float32" else one for one in found))

    @property
    def name(self) -> str:
        return f"{self.entry.name}.{self.variant}.{self.dtype}{'-wide' * self.is_wide}"


@dataclass(frozen=True)
class KernelSpec:
    """Everything that a caller chooses about one compiled kernel."""

    entry: Entry
    dtype: str
    precision: str
    variant: str
    target: str
    arch: str
    knobs: Knobs = ()

    @property
    def form(self) -> Form:
        return Form(self.entry, self.dtype, self.precision, self.variant)

    @property
    def name(self) -> str:
        return f"{self.form.name}.{self.target}.{self.arch}"
