"""Run a plan on a stream."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tvmops.formats.plan import Plan, Size
from tvmops.formats.spec import Entry, Kind
from tvmops.runtime.places import Stream

_OPERATIONS: dict[Any, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "<": operator.lt,
    ">": operator.gt,
    "min": min,
    "max": max,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
    "?": lambda condition, yes, no: yes if condition else no,
}
_FORMS: dict[str, Callable[[Any], Any]] = {
    Kind.INTEGER.value: int,
    Kind.NUMBER.value: float,
    Kind.ARRAY.value: lambda address: (address,),
}


def evaluate(size: Size, known: Mapping[str, int]) -> int:
    """The value of `size`."""
    if isinstance(size, tuple):
        return int(_OPERATIONS[size[0]](*(evaluate(operand, known) for operand in size[1:])))
    return known[size] if isinstance(size, str) else size


def _names(size: Size) -> Iterator[str]:
    if isinstance(size, tuple):
        for operand in size[1:]:
            yield from _names(operand)
    elif isinstance(size, str):
        yield size


class _Launch(NamedTuple):
    function: Any
    threads: int
    #: The position of each argument in the frame, and what turns it into the form that `Stream.launch` takes.
    arguments: list[tuple[int, Callable[[Any], Any]]]


class Interpreter:
    """An entry's `Kernel` on one device. `most_blocks` gives the largest grid for a size of block."""

    def __init__(
        self, entry: Entry, plan: Plan, functions: Mapping[str, Any], most_blocks: Callable[[int], int]
    ) -> None:
        self._plan, self._most_blocks, kinds = plan, most_blocks, entry.slots()
        sizes = [plan.workspace, *(size for _, size in plan.derived), *(launch.tasks for launch in plan.launches)]
        read = {name for size in sizes for name in _names(size)}
        # Of an address, a plan can only ask whether it is 0.
        self._inputs = {
            name: (position, bool if kind == Kind.ARRAY.value else int)
            for position, (name, kind) in enumerate(kinds.items())
            if name in read
        }
        frame = [*kinds, *(name for name, _ in plan.derived), "workspace"]
        kinds["workspace"] = Kind.ARRAY.value
        self._launches = [
            _Launch(
                functions[launch.kernel],
                launch.threads,
                [(frame.index(name), _FORMS[kinds.get(name, Kind.INTEGER.value)]) for name in launch.arguments],
            )
            for launch in plan.launches
        ]
        self._sizes = functools.lru_cache(maxsize=256)(self._derive)

    def _derive(self, *inputs: int) -> tuple[list[int], int, list[tuple[_Launch, int, int]]]:
        """The derived sizes, the bytes of workspace, and each launch with its first task and its blocks."""
        known = dict(zip(self._inputs, inputs, strict=True))
        for name, size in self._plan.derived:
            known[name] = evaluate(size, known)
        grids = []
        for launch, planned in zip(self._launches, self._plan.launches, strict=True):
            tasks, most = evaluate(planned.tasks, known), self._most_blocks(launch.threads)
            grids += [(launch, first, min(most, tasks - first)) for first in range(0, tasks, most)]
        return [known[name] for name, _ in self._plan.derived], evaluate(self._plan.workspace, known), grids

    def __call__(self, stream: Stream, *slots: Any) -> int:
        derived, size, grids = self._sizes(*[form(slots[position]) for position, form in self._inputs.values()])
        workspace = stream.allocate(size) if size else None
        frame = [*slots, *derived, workspace.pointer if workspace else 0]
        for (function, threads, arguments), first, blocks in grids:
            stream.launch(function, blocks, threads, [first, *[form(frame[position]) for position, form in arguments]])
        stream.after_entry()
        return 0
