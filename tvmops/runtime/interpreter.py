"""Run a plan on a stream."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tvmops.formats.plan import MISALIGNMENT, Launch, Plan, Size
from tvmops.formats.spec import Entry, Kind
from tvmops.runtime.places import Stream

_FORMS = {
    **{symbol: f"({{}} {symbol} {{}})" for symbol in ("+", "-", "*", "<", ">", "==", "<<")},
    **{"/": "({} // {})", "min": "min({}, {})", "max": "max({}, {})", "bits": "({}).bit_length()"},
    "?": "({1} if {0} else {2})",
}
_JOINED = {"&&": " and ", "||": " or "}


def _misalignment(address: Any) -> int:
    return address.offset & 15 if address else 0


class Grid(NamedTuple):
    """A launch that a call makes, or a part of one that is too large for the device."""

    launch: Launch
    first_task: int
    blocks: int


class Sizer:
    """Works out a plan's sizes for a call. It remembers the latest, since most calls have the same."""

    def __init__(self, entry: Entry, plan: Plan, most_blocks: Callable[[int], int]) -> None:
        self._plan, self._most_blocks, self._kinds = plan, most_blocks, entry.slots()
        self._positions = {name: position for position, name in enumerate(self._kinds)}
        #: The variable of each name, and how to get those that are parameters from the slots.
        self._variables: dict[str, str] = {}
        self._inputs: dict[str, tuple[int, Callable[[Any], Any]]] = {}
        lines = []
        for name, size in plan.derived:
            text = self._text(size)
            self._variables[name] = f"v{len(self._variables)}"
            lines.append(f"{self._variables[name]} = {text}")
        derived = ", ".join(self._variables[name] for name, _ in plan.derived)
        tasks = ", ".join(self._text(launch.tasks) for launch in plan.launches)
        lines.append(f"return [{derived}], {self._text(plan.workspace)}, [{tasks}]")
        # Nothing of the plan but its integers and the shapes of `_FORMS` gets into the source.
        scope: dict[str, Any] = {}
        exec("\n    ".join([f"def sizes({', '.join(self._inputs)}):", *lines]), scope)
        self._sizes, self._known = scope.pop("sizes"), functools.lru_cache(maxsize=256)(self._derive)

    def _text(self, size: Size) -> str:
        if isinstance(size, tuple):
            operation, operands = str(size[0]), [*map(self._text, size[1:])]
            if operation in _JOINED:
                return f"(1 if {_JOINED[operation].join(operands)} else 0)"
            return _FORMS[operation].format(*operands)
        if not isinstance(size, str):
            return str(int(size))
        if size not in self._variables:
            variable = self._variables[size] = f"v{len(self._variables)}"
            slot = size.removesuffix(MISALIGNMENT)
            form = {Kind.ARRAY.value: bool, Kind.NUMBER.value: float}.get(self._kinds[slot], int)
            self._inputs[variable] = self._positions[slot], form if slot == size else _misalignment
        return self._variables[size]

    def _derive(self, *inputs: float) -> tuple[list[int], int, list[Grid]]:
        derived, workspace, counts = self._sizes(*inputs)
        grids = []
        for launch, tasks in zip(self._plan.launches, counts, strict=True):
            most = self._most_blocks(launch.threads)
            grids += [Grid(launch, first, min(most, tasks - first)) for first in range(0, tasks, most)]
        return derived, workspace, grids

    def __call__(self, slots: tuple[Any, ...]) -> tuple[list[int], int, list[Grid]]:
        """The derived sizes, the bytes of workspace, and the launches."""
        return self._known(*[form(slots[position]) for position, form in self._inputs.values()])


class Interpreter:
    """An entry's `Kernel` on one device. `most_blocks` gives the largest grid for a size of block.

    `prepare` makes what `Stream.launch` takes of a launch, given the letter that `struct` has for each argument.
    """

    def __init__(
        self, entry: Entry, plan: Plan, prepare: Callable[[Launch, str], Any], most_blocks: Callable[[int], int]
    ) -> None:
        self._sizer, kinds = Sizer(entry, plan, most_blocks), entry.slots()
        names = [*kinds, *(name for name, _ in plan.derived), "workspace"]
        positions, kinds["workspace"] = {name: at for at, name in enumerate(names)}, Kind.ARRAY.value
        read = dict.fromkeys(name for launch in plan.launches for name in launch.arguments)
        addresses = [name for name in read if kinds.get(name) == Kind.ARRAY.value]
        self._addresses = [positions[name] for name in addresses]
        # After the slots, a frame has the two arguments for each address, and last a launch's first task.
        places = {name: [at] for name, at in positions.items()}
        places |= {name: [len(names) + 2 * n, len(names) + 2 * n + 1] for n, name in enumerate(addresses)}
        self._launches: dict[str, tuple[Any, Callable[[list[Any]], Any]]] = {}
        for launch in plan.launches:
            letters = ("Qq" if name in addresses else kinds.get(name, "q") for name in launch.arguments)
            getter = operator.itemgetter(-1, *(at for name in launch.arguments for at in places[name]))
            self._launches[launch.kernel] = prepare(launch, "".join(("q", *letters))), getter

    def __call__(self, stream: Stream, *slots: Any) -> int:
        derived, size, grids = self._sizer(slots)
        workspace = stream.allocate(size) if size else None
        frame = [*slots, *derived, workspace.pointer if workspace else 0]
        for position in self._addresses:
            frame += stream.as_arguments(frame[position])
        frame.append(0)
        for launch, frame[-1], blocks in grids:
            function, arguments_in = self._launches[launch.kernel]
            stream.launch(function, blocks, arguments_in(frame))
        stream.after_entry()
        return 0
