"""Write an operator's routine as the body of a C function, which calls the functions of its pieces."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvmops import dtypes, ops
from tvmops.aot.interface import Function, Use
from tvmops.formats.spec import Entry, Kind
from tvmops.lang.storage import stored_as
from tvmops.tracing.routines import ALIGNMENT, Counter, Given, Routine, Runner


def _operator(symbol: str, swap: bool = False) -> Callable[[_Text, Given], _Text]:
    return lambda self, other: _Text(f"({other} {symbol} {self})" if swap else f"({self} {symbol} {other})")


class _Text:
    """An expression in C. An address is an integer there, like a size."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        raise TypeError("a routine cannot branch on what only C will know: use the runner's pick, or a launch's when")

    __add__, __sub__, __mul__, __lt__, __gt__ = map(_operator, "+-*<>")
    __radd__, __rsub__, __rmul__, __rfloordiv__ = (_operator(symbol, swap=True) for symbol in "+-*/")
    __floordiv__ = __truediv__ = _operator("/")


class _Writer(Runner):
    """With ``is_trial``, the code only checks each launch, and counts the workspace in ``used``."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self._names = {(function.entry, function.dtype): function.name for function in functions}
        self.lines: list[str] = []
        #: Whether the library has every piece that any call would launch.
        self.is_whole = True

    def _variable(self, value: Given) -> _Text:
        self.lines.append(f"__auto_type v{len(self.lines)} = {value};")
        return _Text(f"v{len(self.lines) - 1}")

    def launch(self, entry: Entry, dtype: str, when: Given = 1, **arguments: Given) -> None:
        if not (isinstance(when, _Text) or when):
            return
        if (name := self._names.get((entry, dtype))) is None:
            self.is_whole &= isinstance(when, _Text)
            self.lines.append(f"if ({when}) return TVMOPS_NOT_BUILT;")
            return
        given = ", ".join(
            f"(void *)(intptr_t){arguments.get(key, 0)}" if kind is Kind.ARRAY else str(arguments[key])
            for key, kind, _ in entry.params
        )
        outcome = f"is_trial ? least({name}_workspace({given}), 0) : {name}({given}, NULL)"
        self.lines.append(f"if ({when} && (status = {outcome})) return status;")

    def scratch(self, count: Given, *types: str) -> list[Given]:
        found = []
        for dtype in types:
            found.append(self._variable("(intptr_t)workspace + used"))
            self.lines.append(f"used += ({count} * {dtypes.ITEMSIZE[dtype]} / {ALIGNMENT} + 1) * {ALIGNMENT};")
        return list(found)

    def moved(self, address: Given, count: Given, dtype: str) -> Given:
        return self.pick(address, address + count * dtypes.ITEMSIZE[dtype], 0)

    def constant(self, value: float) -> Given:
        return _Text(f"tvmops_constant({value})")

    def counter(self, most: Given) -> Counter:
        (address,) = self.scratch(1, "int64")
        operand = _Text(f"tvmops_array((void *){address}, TVMOPS_INT64, 1)")
        return Counter(address, operand, lambda: self._variable(f"is_trial ? {most} : *(int64_t *){address}"))

    def range(self, stop: Given, step: Given) -> Iterator[Given]:
        name = f"v{len(self.lines)}"
        self.lines.append(f"for (int64_t {name} = 0; {name} < {stop}; {name} += {step}) {{")
        yield _Text(name)
        self.lines.append("}")

    def pick(self, condition: Given, yes: Given, no: Given) -> Given:
        if not isinstance(condition, _Text):
            return yes if condition else no
        return self._variable(f"{condition} ? {yes} : {no}")


class Offered(NamedTuple):
    """A routine in one type."""

    name: str
    routine: Routine
    uses: dict[str, Use]
    body: str


def _offer(operator: str, routine: Routine, dtype: str, functions: Sequence[Function]) -> Iterator[Offered]:
    writer, named = _Writer(functions), {"given": stored_as(dtype), "real": dtypes.PRECISION[dtype]}
    given = {name: _Text(f"(intptr_t){name}" if kind is Kind.ARRAY else name) for name, kind, _ in routine.params}
    routine.run(writer, dtype, types.SimpleNamespace(**given))
    uses = {
        name: Use(named.get(one.dtype, one.dtype), tuple(one.axes.split()), one.is_written, one.is_required)
        for name, one in routine.holds.items()
    }
    if writer.is_whole:
        yield Offered(f"tvmops_{operator}_{dtype}", routine, uses, "\n".join(f"  {line}" for line in writer.lines))


def offered(functions: Sequence[Function]) -> Iterator[Offered]:
    """The routines whose pieces are among the functions of a library."""
    for name, operator in ops.catalogue().items():
        for dtype in dtypes.FLOATS if operator.routine else ():
            assert operator.routine
            yield from _offer(name, operator.routine, dtype, functions)
