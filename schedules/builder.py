"""Write a TIR function statement by statement, with 64-bit indices."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tvm import tirx

Expr: TypeAlias = Any


def index(value: Expr) -> Expr:
    """`value`, where a Python integer becomes an int64 constant."""
    return tirx.const(value, "int64") if isinstance(value, int) else value


def least(a: Expr, b: Expr) -> Expr:
    """The smaller index."""
    return tirx.Min(index(a), index(b))


def greatest(a: Expr, b: Expr) -> Expr:
    """The larger index."""
    return tirx.Max(index(a), index(b))


def quotient(a: Expr, b: Expr) -> Expr:
    """The quotient of indices that are not negative, without the corrections of a floor division."""
    return tirx.Div(index(a), index(b))


def remainder(a: Expr, b: Expr) -> Expr:
    """The remainder that goes with `quotient`."""
    return tirx.Mod(index(a), index(b))


def pick(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """`yes` or `no`, without a branch."""
    return tirx.Select(condition, index(yes), index(no))


def type_of(value: Expr) -> tuple[str, int]:
    """The element type and the lanes of `value`."""
    dtype, _, lanes = str(value.ty).partition("x")
    return dtype, int(lanes or 1)


class Cell:
    """A variable. It stays in a register, and unlike a chain of TIR bindings it costs TVM no analysis."""

    def __init__(self, function: Body, dtype: str) -> None:
        self._function = function
        self._buffer = tirx.decl_buffer((1,), dtype, "cell", scope=function.cell_scope, layout=None)
        function.allocations.append(tirx.AllocBuffer(self._buffer))
        self.value: Expr = tirx.BufferLoad(self._buffer, [0])

    def set(self, value: Expr) -> None:
        self._function.emit(tirx.BufferStore(self._buffer, index(value), [0]))


class Body:
    """The statements of a function."""

    #: TVM's name for the memory of variables.
    cell_scope = "global"

    def __init__(self) -> None:
        self.allocations: list[Any] = []
        self._prologue: list[Any] = []
        self._blocks: list[list[Any]] = [[]]

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def cell(self, initial: Expr) -> Cell:
        """A new variable."""
        initial = index(initial)
        cell = Cell(self, str(initial.ty))
        cell.set(initial)
        return cell

    def let(self, value: Expr) -> Expr:
        """`value`, computed here and once."""
        return self.cell(value).value

    @contextlib.contextmanager
    def _block(self, close: Callable[[Any], Any]) -> Iterator[None]:
        self._blocks.append([])
        yield
        statement = close(_sequence(self._blocks.pop()))
        self.emit(statement)

    @contextlib.contextmanager
    def on_entry(self) -> Iterator[None]:
        """Statements that run once, ahead of all others."""
        self._blocks.append(self._prologue)
        yield
        self._blocks.pop()

    def when(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        return self._block(lambda body: tirx.IfThenElse(condition, body, None))

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """The other branch of the `when` just before."""
        branch = self._blocks[-1].pop()
        return self._block(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body))

    def repeat_while(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        return self._block(functools.partial(tirx.While, condition))

    @contextlib.contextmanager
    def loop(self, start: Expr, stop: Expr, step: Expr = 1) -> Iterator[Expr]:
        """Like ``for i in range(start, stop, step)``."""
        counter, stop = self.cell(start), self.let(stop)
        with self.repeat_while(counter.value < stop):
            yield counter.value
            counter.set(counter.value + step)

    def statements(self) -> Any:
        """All that has been written."""
        return _sequence([*self.allocations, *self._prologue, *self._blocks[0]])


def _sequence(statements: list[Any]) -> Any:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0] if statements else tirx.Evaluate(0)
