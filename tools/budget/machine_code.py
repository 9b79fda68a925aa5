"""Read a kernel's machine code: its main loops, and what a multiprocessor has room for.

A trip through a loop is its longest path that enters no inner loop and calls no subroutine. Those hold the rare cases:
a doubt about a shortcut, or a division at the ends of the range.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import networkx

#: A loop that loads this many bytes on a trip is a main one. The others take the few elements that are left.
IN_FLIGHT = 32
_SHARED_BYTES = {"sm_80": 164 << 10, "sm_90": 228 << 10}
_WIDTHS = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


class Instruction(NamedTuple):
    is_guarded: bool
    name: str
    modifiers: list[str]
    operands: str

    @property
    def width(self) -> int:
        """The bytes of a load or a store."""
        return next((_WIDTHS[one] for one in self.modifiers if one in _WIDTHS), 4)

    @property
    def is_looked_up(self) -> bool:
        """Whether it loads a value that many elements share, such as a row's label."""
        return self.name == "LDG" and "CONSTANT" in self.modifiers


class Trip(NamedTuple):
    """One pass of a thread through a loop."""

    instructions: int
    #: The same where no array is aligned to 16 bytes.
    unaligned: int
    #: In bytes.
    loaded: int
    stored: int
    looked_up: int
    in_flight: int


class Code:
    """One kernel of a disassembled module."""

    def __init__(self, text: str, kernel: str) -> None:
        body = text[text.index(f"\n.text.{kernel}:") :].partition("\n//---")[0]
        self.instructions: list[Instruction] = []
        labels = {}
        for label, guard, word, operands in re.findall(
            r"^(\S+):$|/\*\w+\*/\s+(@\S+ )?(\S+) ?(.*);", body, re.MULTILINE
        ):
            labels[label] = len(self.instructions)
            if word:
                name, *modifiers = word.split(".")
                self.instructions.append(Instruction(bool(guard), name, modifiers, operands))
        self._flow = networkx.DiGraph()
        for at, one in enumerate(self.instructions[:-1]):
            if one.name == "BRA":
                self._flow.add_edge(at, labels[one.operands.rpartition("(")[2].strip(") ")])
            if one.is_guarded or one.name not in ("BRA", "EXIT", "RET") or "," in one.operands:
                self._flow.add_edge(at, at + 1)

    def has(self, name: str) -> bool:
        return any(one.name == name for one in self.instructions)

    def _loops(self) -> dict[int, list[int]]:
        """The first instruction of each loop, with those that lead back to it."""
        above, found = networkx.immediate_dominators(self._flow, 0), dict[int, list[int]]()
        for end, start in self._flow.edges:
            at = end
            while at in above and at not in (start, 0):
                at = above[at]
            if at == start and start != end:
                found.setdefault(start, []).append(end)
        return found

    def _longest(
        self, flow: networkx.DiGraph, start: int, ends: list[int], worth: Callable[[Instruction], int]
    ) -> list[Instruction]:
        best: dict[int, tuple[int, int | None]] = {}
        for at in networkx.topological_sort(flow):
            total, before = max(((best[one][0], one) for one in flow.predecessors(at)), default=(0, None))
            best[at] = total + worth(self.instructions[at]), before
        path, at = [], max((end for end in ends if end in best), key=lambda end: best[end][0], default=None)
        while at is not None:
            path.append(self.instructions[at])
            at = best[at][1]
        return path[::-1]

    def paths(self) -> Iterator[tuple[list[Instruction], list[Instruction]]]:
        """For each loop: its trip with the most 16-byte accesses, and its longest."""
        loops = self._loops()
        calls = [at for at, one in enumerate(self.instructions) if one.name == "CALL" and not one.is_guarded]
        for start, ends in loops.items():
            flow = self._flow.copy()
            flow.remove_nodes_from([*calls, *(other for other in loops if other != start)])
            flow.remove_edges_from([*flow.in_edges(start)])
            flow = flow.subgraph({start, *networkx.descendants(flow, start)})
            if wide := self._longest(
                flow, start, ends, lambda one: 1 + 10**6 * (one.name in ("LDG", "STG") and one.width == 16)
            ):
                yield wide, self._longest(flow, start, ends, lambda _: 1)

    @functools.cached_property
    def trips(self) -> list[Trip]:
        """Those of the main loops. Where it has none, that of the loop which loads the most."""
        found = [_trip(*pair) for pair in self.paths()]
        return [one for one in found if one.loaded >= IN_FLIGHT] or sorted(found, key=lambda one: one.loaded)[-1:]


def _accesses(path: list[Instruction], name: str) -> list[Instruction]:
    """Narrow accesses beside wide ones may be those for unaligned arrays, which a predicate turns off."""
    found = [one for one in path if one.name == name and not one.is_looked_up]
    return [one for one in found if one.width == 16] or found


def _in_flight(path: list[Instruction], loads: list[Instruction]) -> int:
    """The most bytes that have been asked for before any of them is used."""
    most, pending, awaited = 0, 0, set[int]()
    for one in path:
        first, *others = [*map(int, re.findall(r"\bR(\d+)", one.operands))] or [-1]
        is_written = one.operands.startswith("R")
        if one.name != "LDG" and awaited.intersection(others if is_written else [first, *others]):
            pending, awaited = 0, set()
        if any(one is load for load in loads):
            pending += one.width
            awaited.update(range(first, first + max(one.width // 4, 1)))
            most = max(most, pending)
    return most


def _trip(path: list[Instruction], longest: list[Instruction]) -> Trip:
    loads, stores, looked_up = _accesses(path, "LDG"), _accesses(path, "STG"), [one for one in path if one.is_looked_up]
    sizes = (sum(one.width for one in group) for group in (loads, stores, looked_up))
    return Trip(len(path), len(longest), *sizes, _in_flight(path, loads))


class Resources(NamedTuple):
    """What the assembler says of a kernel. The last two are in bytes."""

    registers: int
    spills: int
    shared: int

    @staticmethod
    def of(report: str, kernel: str) -> Resources:
        found = re.search(
            rf"properties for {kernel}\n.*, (\d+) bytes spill stores.*\n.*Used (\d+) registers(.*)", report
        )
        assert found, f"the assembler's report lacks {kernel}"
        return Resources(int(found[2]), int(found[1]), sum(map(int, re.findall(r"(\d+) bytes smem", found[3]))))

    def occupancy(self, arch: str, threads: int, extra_bytes: int) -> float:
        """The share of a multiprocessor's 2,048 threads that can be resident."""
        warps = -(-threads // 32)
        # Each quarter of a multiprocessor has 512 registers for a lane, which it hands out by eights.
        by_registers = 4 * (512 // (-(-self.registers // 8) * 8)) // warps
        by_memory = _SHARED_BYTES[arch] // (self.shared + extra_bytes + 1024)
        return min(32, 64 // warps, by_registers, by_memory) * warps / 64
