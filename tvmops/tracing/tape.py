"""A tape: the allocations and launches that a call has made on the host, ready to be made again on other arrays.

It is found by watching the call, so no operator describes its own. A call gets none if it does anything that a tape
cannot repeat: if Python looks at values, or a kernel gets an address that lies in no argument and no new array.
"""

from __future__ import annotations

import array
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tvmops.arrays import context
from tvmops.arrays.array import Array
from tvmops.formats.plan import HEADER
from tvmops.formats.spec import Form
from tvmops.runtime import kernels, llvm, pool
from tvmops.tracing import watching


class NotRepeatable(Exception):
    """The call can have no tape."""


class _Launch(NamedTuple):
    run: Callable[[bytes], int]
    threads: Callable[[], int]
    frame: array.array[int]
    #: For each address in the frame: its slot, the number of its array, and how far into that it points.
    addresses: list[tuple[int, int, int]]


class Tape(NamedTuple):
    """Arrays are numbered: first the arguments, then the new ones."""

    makers: list[Callable[[], tuple[Any, int]]]
    launches: list[_Launch]

    def play(self, addresses: list[int]) -> list[Any] | None:
        """The owners of the new arrays, whose addresses are added to those of the arguments. None if a kernel fails."""
        owners = []
        for make in self.makers:
            owner, address = make()
            owners.append(owner)
            addresses.append(address)
        for run, threads, frame, places in self.launches:
            frame = frame[:]
            frame[1] = threads()
            for slot, number, distance in places:
                frame[slot] = addresses[number] + distance
            if run(frame.tobytes()):
                return None
        return owners


class Watch:
    """What a call does while it is `running`."""

    def __init__(self) -> None:
        self._footprint = context.Footprint()
        self._launched: list[tuple[Form, tuple[Any, ...]]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = context.footprint.set(self._footprint)
        try:
            with watching.launches(lambda form, slots: self._launched.append((form, slots))):
                yield
        finally:
            context.footprint.reset(token)

    def position(self, owner: Any) -> int:
        """That of a new array among the owners that a tape gives."""
        for position, made in enumerate(self._footprint.made):
            if made.owner is owner:
                return position
        raise NotRepeatable

    def tape(self, arguments: Sequence[Array]) -> Tape:
        """The tape of the call, whose array arguments these were."""
        made = self._footprint.made
        if self._footprint.has_read_values or not all(one.size for one in (*arguments, *made)):
            raise NotRepeatable
        spans = [one.span()[1:] for one in (*arguments, *made)]
        # A large call gains nothing, and must take its results from the pool and free its temporaries early.
        if max(high - low for low, high in spans) >= pool.SMALLEST:
            raise NotRepeatable
        starts = [one.start for one in (*arguments, *made)]
        makers = [one.framework.maker(one) for one in made]  # type: ignore[attr-defined]
        return Tape(makers, [_launch(form, slots, starts, spans) for form, slots in self._launched])


def _launch(form: Form, slots: tuple[Any, ...], starts: list[Any], spans: list[tuple[int, int]]) -> _Launch:
    if not isinstance(slots[0], int):
        raise NotRepeatable
    kernel = kernels.usual(form, llvm.CPU)
    kernel = kernel.chosen(slots) if hasattr(kernel, "chosen") else kernel
    assert isinstance(kernel, llvm.HostKernel)
    addresses = []
    for slot, (letter, value) in enumerate(zip(form.entry.slots().values(), slots, strict=True), len(HEADER)):
        if letter == "Q" and value:
            # An address in two arguments at once could belong to either of them in a later call.
            numbers = [number for number, (low, high) in enumerate(spans) if low <= value < high]
            if len(numbers) != 1:
                raise NotRepeatable
            addresses.append((slot, numbers[0], value - starts[numbers[0]]))
    return _Launch(kernel.run, kernel.threads, array.array("Q", kernel.frame(*slots)), addresses)
