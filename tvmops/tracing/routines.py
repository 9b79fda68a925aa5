"""Routines: plans whose launches are whole entries, with loops and scratch memory around them.

A routine is one Python function, written against a `Runner`. `Launcher` runs it, and `tvmops.aot.c_routines` writes it
as a C function. So it may do no more with its sizes, numbers and addresses than arithmetic and the runner's methods.
Each piece keeps its own kernel and its own tuned knobs, and is compiled only if a call reaches it.
"""

from __future__ import annotations

import abc
import builtins
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tvmops import dtypes
from tvmops.arrays import device
from tvmops.arrays.array import Array, constant
from tvmops.formats.spec import Domain, Entry, Kind, Param
from tvmops.lang.storage import stored_as
from tvmops.runtime.places import HOST, Place, moved

#: A size, a number, an address or an operand: the thing itself, or its expression in C.
Given: TypeAlias = Any
ALIGNMENT = 64


class Runner(abc.ABC):
    """What a routine works with. As a condition, anything but 0 is true."""

    is_on_device = False

    @abc.abstractmethod
    def launch(self, entry: Entry, dtype: str, when: Given = 1, **arguments: Given) -> None:
        """Run the first variant whose domain holds the arguments. An array that is left out has the address 0."""

    @abc.abstractmethod
    def scratch(self, count: Given, *types: str) -> list[Given]:
        """For each type, the address of `count` new elements. They last until the routine ends."""

    @abc.abstractmethod
    def moved(self, address: Given, count: Given, dtype: str) -> Given:
        """The address so many elements further on. No memory stays no memory."""

    @abc.abstractmethod
    def constant(self, value: float) -> Given:
        """An operand."""

    @abc.abstractmethod
    def counter(self, most: Given) -> Counter:
        """A new int64 for a kernel to write, which will be at most `most`."""

    @abc.abstractmethod
    def range(self, stop: Given, step: Given) -> Iterable[Given]:
        """From 0."""

    @abc.abstractmethod
    def pick(self, condition: Given, yes: Given, no: Given) -> Given:
        """`yes` or `no`."""

    def least(self, a: Given, b: Given) -> Given:
        return self.pick(a < b, a, b)

    def greatest(self, a: Given, b: Given) -> Given:
        return self.pick(a < b, b, a)

    def any(self, first: Given, *others: Given) -> Given:
        return self.pick(first, 1, self.any(*others) if others else 0)


class Counter(NamedTuple):
    """A number that a kernel finds."""

    address: Given
    operand: Given
    #: Gives the number. Where that would wait for a device, or no kernel has run, it gives the most that it can be.
    read: Callable[[], Given]


class Holds(NamedTuple):
    """An array or an operand among a routine's parameters, for the C header."""

    axes: str
    #: "given" for the type of the function, "real" for that of its arithmetic, or the name of a type.
    dtype: str = "real"
    is_written: bool = False
    is_required: bool = False


class Routine(NamedTuple):
    """An operator's whole work."""

    params: tuple[Param, ...]
    holds: Mapping[str, Holds]
    domain: Domain
    #: Takes a `Runner`, the type of the arrays, and an object with the `params` as attributes.
    run: Callable[..., None]


class Refused(Exception):
    """A kernel has found its input to be bad."""


def _variant(entry: Entry, precision: str, arguments: Mapping[str, Any]) -> str:
    for variant in entry.variants[:-1]:
        domain = entry.domain(precision, variant).items()
        if all(any(low <= arguments[name] <= high for low, high in intervals) for name, intervals in domain):
            return variant
    return entry.variants[-1]


class Launcher(Runner):
    """Runs a routine in `place`. It holds the scratch memory."""

    def __init__(self, place: Place) -> None:
        self._place, self.is_on_device = place, place is not HOST
        self._held: list[Array] = []

    def launch(self, entry: Entry, dtype: str, when: Given = 1, **arguments: Given) -> None:
        if not when:
            return
        slots, precision = list[Any](), dtypes.PRECISION[dtype]
        kernel = self._place.kernel(entry, dtype, precision, _variant(entry, precision, arguments))
        for name, kind, _ in entry.params:
            if kind is Kind.OPERAND:
                slots += arguments.pop(name)
            else:
                slots.append(arguments.pop(name, 0) if kind is Kind.ARRAY else arguments.pop(name))
        assert not arguments, f"{entry.name} has no {', '.join(arguments)}"
        if kernel(*slots):
            raise Refused

    def scratch(self, count: Given, *types: str) -> list[Given]:
        starts = [0]
        for dtype in types[:-1]:
            starts.append(starts[-1] + -(-count * dtypes.ITEMSIZE[dtype] // ALIGNMENT) * ALIGNMENT)
        size = starts[-1] // dtypes.ITEMSIZE[types[-1]] + count
        self._held.append(block := device.scratch(self._place, (size,), stored_as(types[-1])))
        return [moved(block.contiguous(), start) for start in starts]

    def moved(self, address: Given, count: Given, dtype: str) -> Given:
        return moved(address, count * dtypes.ITEMSIZE[dtype])

    def constant(self, value: float) -> Given:
        return constant(value)

    def counter(self, most: Given) -> Counter:
        self._held.append(array := device.scratch(self._place, (), "int64"))
        if self._place is not HOST:
            return Counter(array.address, array.operand(()), lambda: most)
        array.view()[...] = most
        return Counter(array.address, array.operand(()), lambda: int(array.view()))

    def range(self, stop: Given, step: Given) -> Iterable[Given]:
        return builtins.range(0, stop, step)

    def pick(self, condition: Given, yes: Given, no: Given) -> Given:
        return yes if condition else no
