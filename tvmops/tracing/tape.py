"""Watch a call, and write its allocations and launches as a function that makes them again.

So no operator describes its own. A call gets no such function if it does anything that one cannot repeat: if Python
looks at values, or a kernel gets an address that lies in no argument and no new array. The function is straight-line
Python, because in a small call the interpreter takes more time than the kernels.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvmops import nested
from tvmops.arrays import adapters, context
from tvmops.arrays.array import Array
from tvmops.formats.plan import HEADER
from tvmops.formats.spec import Form
from tvmops.runtime import kernels, llvm, pool
from tvmops.runtime.places import HOST, Allocation, Pointer
from tvmops.tracing import cuda_tape, watching

#: Up to these bytes, ctypes makes a temporary sooner than NumPy, although it clears it.
_SMALL = 1 << 14
#: A longer call on CUDA would hold too many workspaces at once.
_MOST_CUDA_LAUNCHES = 32
_compiled = functools.lru_cache(maxsize=256)(lambda source: compile(source, "<prepared call>", "exec"))


class NotRepeatable(Exception):
    """The call cannot be prepared."""


def _offset(array: Array) -> int:
    """The address of the first element."""
    if array.start is None:
        raise NotRepeatable
    return array.start.offset if isinstance(array.start, Pointer) else array.start


class Tape:
    """What a call has done while it was `running`. In the source, array n is ``a<n>`` and its address ``p<n>``."""

    def __init__(self, given: Sequence[Any], kept: Sequence[Array] = ()) -> None:
        """The function will take arrays like the `given` ones, which it checks, and then the addresses of `kept`."""
        self._given, self._kept, self._footprint = given, kept, context.Footprint()
        self._launched: list[tuple[Form, tuple[Any, ...]]] = []
        self._names: dict[str, Any] = {}
        #: The ids of the arrays that are handed on, and so cannot be plain memory.
        self._delivered: set[int] = set()
        #: Those of all that outlive the call.
        self._lasting: set[int] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = context.footprint.set(self._footprint)
        try:
            with watching.launches(lambda form, slots: self._launched.append((form, slots))):
                yield
        finally:
            context.footprint.reset(token)

    def constant(self, value: Any) -> str:
        """A name for `value` in the source."""
        self._names[name := f"c{len(self._names)}"] = value
        return name

    def number(self, owner: Any) -> int:
        """That of an argument or of a new array, which is to outlive the call."""
        owner = owner.owner if isinstance(owner, Allocation) else owner
        self._lasting.add(id(owner))
        for number, one in enumerate([*self._given, *(array.owner for array in (*self._kept, *self._footprint.made))]):
            if one is owner:
                return number
        raise NotRepeatable

    def source_of(self, arrays: Any) -> str:
        """An expression for arrays, which may be None or nested in tuples."""
        if isinstance(arrays, tuple | list):
            return f"({''.join(f'{self.source_of(one)}, ' for one in arrays)})"
        self._delivered.update(map(id, nested.present(arrays)))
        return "None" if arrays is None else f"a{self.number(arrays)}"

    def _allocation(self, number: int, array: Array) -> str:
        _, low, high = array.span()
        if array.place is HOST and id(array.owner) not in self._delivered and high - low <= _SMALL:
            make, address = ctypes.c_char * (high - low), ctypes.addressof
        elif (own := context.libraries.get(type(array.owner))) is None:
            raise NotRepeatable
        else:
            make, address = own.maker(array.owner), own.address  # type: ignore[assignment]
        return f"a{number} = {self.constant(make)}(); p{number} = {self.constant(address)}(a{number})"

    def _address(self, arrays: Sequence[Array], value: int) -> str:
        # An address in two arguments at once could belong to either of them in a later call.
        numbers = [number for number, one in enumerate(arrays) if one.span()[1] <= value < one.span()[2]]
        if len(numbers) != 1:
            raise NotRepeatable
        distance = value - _offset(arrays[numbers[0]])
        return f"p{numbers[0]}" + f" + {self.constant(distance)}" * bool(distance)

    def _launch(self, form: Form, slots: tuple[Any, ...], arrays: Sequence[Array]) -> str:
        if not isinstance(slots[0], int):
            raise NotRepeatable
        kernel: Any = kernels.usual(form, llvm.CPU)
        kernel = kernel.chosen(slots) if hasattr(kernel, "chosen") else kernel
        varying = {HEADER.index("threads"): f"{self.constant(kernel.threads)}()"}
        for slot, (letter, value) in enumerate(zip(form.entry.slots().values(), slots, strict=True), len(HEADER)):
            if letter == "Q" and value:
                varying[slot] = self._address(arrays, value)
        frame, layout, parts, done = kernel.frame(*slots), "=", list[str](), 0
        for slot, text in varying.items():
            layout, parts = f"{layout}{8 * slot - done}sQ", [*parts, self.constant(frame[done : 8 * slot]), text]
            done = 8 * slot + 8
        pack = self.constant(struct.Struct(f"{layout}{len(frame) - done}s").pack)
        return f"if {self.constant(kernel.run)}({pack}({', '.join(parts)}, {self.constant(frame[done:])})): return None"

    def _on_host(self, arrays: Sequence[Array]) -> tuple[list[str], list[str]]:
        """The lines that come before the allocations, and the launches."""
        if any(one.place is not HOST for one in arrays):
            raise NotRepeatable
        # The function would hold all its temporaries until it returns.
        temporaries = (one for one in self._footprint.made if id(one.owner) not in self._lasting)
        if any(one.span()[2] - one.span()[1] >= pool.SMALLEST for one in temporaries):
            raise NotRepeatable
        return [], [self._launch(form, slots, arrays) for form, slots in self._launched]

    def _on_cuda(self, arrays: Sequence[Array]) -> tuple[list[str], list[str]]:
        """The same. There the host's time counts at any size, since it does not wait for the kernels."""
        launches, address = self._footprint.launches, functools.partial(self._address, arrays)
        stream = launches[0][0]
        if len(launches) > _MOST_CUDA_LAUNCHES or any(one.place.device is not stream.device for one in arrays):
            raise NotRepeatable
        # A plan may pick its kernels by alignment.
        tests = (f"p{number} & 15 != {_offset(one) & 15:d}" for number, one in enumerate(arrays[: len(self._given)]))
        first = [f"if {' or '.join(tests)}: return None", *cuda_tape.beginning(stream, self.constant)]
        return first, [
            line
            for _, function, blocks, given in launches
            for line in cuda_tape.launch(function, blocks, given, self.constant, address)
        ]

    def function(self, result: str) -> Callable[..., Any]:
        """It gives the expression `result`, or None where the call must go the long way after all."""
        library, *others = {context.libraries.get(type(one)) for one in self._given} or (None,)
        arrays = [*(adapters.wrap("", "", one) for one in self._given), *self._kept, *self._footprint.made]
        if library is None or others or self._footprint.has_read_values or not all(one.size for one in arrays):
            raise NotRepeatable
        if any(one.start is None for one in arrays):
            raise NotRepeatable
        first, launches = (self._on_cuda if self._footprint.launches else self._on_host)(arrays)
        count, first_new = len(self._given), len(self._given) + len(self._kept)
        given, address, is_missing = (
            [f"a{n}" for n in range(count)],
            *map(self.constant, (library.address, library.is_missing)),
        )
        lines = [f"if not {self.constant(library.guard(self._given))}({', '.join(given)}): return None"]
        for number, one in enumerate(self._given):
            is_odd = (
                f"p{number} % {one.dtype.itemsize} or p{number} < {context.LOW_ADDRESS} and {is_missing}(a{number})"
            )
            lines += [f"p{number} = {address}(a{number})", f"if {is_odd}: return None"]
        lines += [*first, *(self._allocation(number, arrays[number]) for number in range(first_new, len(arrays)))]
        lines += launches
        parameters = ", ".join([*given, *(f"p{number}" for number in range(count, first_new))])
        exec(_compiled("\n    ".join([f"def replay({parameters}):", *lines, f"return {result}"])), self._names)
        return self._names.pop("replay")  # type: ignore[no-any-return]
