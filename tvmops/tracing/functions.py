"""The operators and public functions of this process, with the role of each parameter."""

from __future__ import annotations

import enum
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tvmops import nested
from tvmops.formats.spec import Entry, entry_makers
from tvmops.tracing.routines import Routine

#: The arguments of a call, in the order of the function's parameters. ``target`` and ``out`` come last.
Arguments: TypeAlias = Sequence[Any]


class Role(enum.Enum):
    """What a parameter takes."""

    #: An array, or where the operator allows it a plain number or None.
    ARRAY = enum.auto()
    LIST = enum.auto()
    #: A real number that kernels take at run time.
    NUMBER = enum.auto()
    OPTION = enum.auto()


@dataclass(eq=False)
class Function:
    """An operator's function, or one of its companions."""

    name: str
    signature: inspect.Signature
    #: Without ``target`` and ``out``.
    roles: dict[str, Role]
    #: Makes the call on arrays that have values.
    run: Callable[[Arguments], Any]
    is_companion: bool = False
    #: Whether it writes to its list of arrays.
    is_in_place: bool = False
    #: For a user's operator: what identifies the formula that a call has traced.
    formula: Callable[[Arguments], str] | None = None
    #: Those of its `Call`.
    named_by: str = ""
    without_gradient: frozenset[str] = frozenset()
    sharding: str = ""
    #: `run`, or else the tracer that the call is under.
    enter: Callable[[Arguments], Any] = field(init=False)
    #: Its place in `FUNCTIONS`.
    number: int = field(init=False)

    def __post_init__(self) -> None:
        self.number = len(FUNCTIONS)
        FUNCTIONS.append(self)

    def named(self, arguments: Arguments) -> dict[str, Any]:
        return dict(zip(self.signature.parameters, arguments, strict=True))

    def ordered(self, given: Mapping[str, Any]) -> Arguments:
        """Undo `named`. What is left out takes its default."""
        return [given.get(name, parameter.default) for name, parameter in self.signature.parameters.items()]


#: A user's function stays here when another takes its name, since a compiled program may still call it.
FUNCTIONS: list[Function] = []


def of(public: Any) -> Function:
    """The `Function` behind what users call."""
    function: Function = public._function
    return function


def plain(value: Any) -> Any:
    """An option that a function has accepted, in Python's own types."""

    def convert(item: Any) -> Any:
        item = item.item() if hasattr(item, "item") else item
        # JSON has no place for a fraction, or for NumPy's long double.
        return float(item) if isinstance(item, numbers.Real) and not isinstance(item, int) else item

    return nested.each(convert, tuple(value) if isinstance(value, list) else value)


class Operator(NamedTuple):
    """What commands know of an operator."""

    name: str
    #: The function of that name, then its companions.
    functions: tuple[Callable[..., Any], ...]
    #: Gives all that its calls launch, which may include those of another operator.
    find_entries: Callable[[], Sequence[Entry]]
    #: The parameters whose arrays can have a gradient.
    differentiable: tuple[str, ...]
    #: For an operator that is a formula: its `tvmops.ops.families.definition.Definition`.
    definition: Any = None
    #: For one whose entries are pieces of a larger plan.
    routine: Routine | None = None

    @property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(self.find_entries())

    @property
    def own_entries(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if self.definition or entry.operator == self.name)

    @property
    def is_users(self) -> bool:
        return of(self.functions[0]).formula is not None


#: By name. A user's operator takes the place of an earlier one of its name.
OPERATORS: dict[str, Operator] = {}


def _make_entries(name: str) -> None:
    if name in OPERATORS and not OPERATORS[name].is_users:
        OPERATORS[name].find_entries()


entry_makers.append(_make_entries)
