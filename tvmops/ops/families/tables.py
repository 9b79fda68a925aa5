"""Run one kernel on many arrays: a table of their addresses takes the place of a launch for each."""

from __future__ import annotations

import array
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tvmops import dtypes
from tvmops.arrays import device
from tvmops.arrays.array import Array, Slots
from tvmops.arrays.strides import one_stride
from tvmops.formats.spec import Entry, Form, Kernel, Kind, Param, params, sizes
from tvmops.lang.graph import MOST_ARGUMENT_ARRAYS, PIECE, Graph, Step
from tvmops.runtime import older_bundles
from tvmops.runtime.places import HOST, Place

#: From this size on, an array has enough pieces for 64 cores by itself. On the host it keeps a launch of its own, with
#: the knobs that were tuned for it.
_LARGE = 64 * PIECE
_IN_ARGUMENTS = [
    param
    for n in range(MOST_ARGUMENT_ARRAYS)
    for param in (Param(f"x{n}", Kind.ARRAY), Param(f"size{n}", Kind.INTEGER))
]


def entries(
    operator: str, own: Sequence[Param], compute: Callable[[Graph], list[Step]], **further: Any
) -> tuple[Entry, Entry]:
    """The entries of a compute of `Pieces` whose array is ``x``: for the host, and for devices."""

    def entry(step: str, table: Sequence[Param], *targets: str) -> Entry:
        every = (*sizes("size"), *params(Kind.INTEGER, "pieces"), *table, *own)
        return Entry(operator, step, every, compute, targets=targets, optional_on=targets, **further)

    in_memory = (*params(Kind.INTEGER, "arrays"), *params(Kind.ARRAY, "table"))
    return entry("table", in_memory, "llvm"), entry("listed", _IN_ARGUMENTS, "cuda", "opencl")


class Table(NamedTuple):
    """Arrays of one type."""

    dtype: str
    pieces: int
    #: What the slots of its entries begin with.
    slots: Slots
    #: It holds the memory that they point to.
    owner: Any = None


def _on_host(dtype: str, arrays: Sequence[Array], strides: Sequence[int]) -> Iterator[Table]:
    rows, pieces, total = array.array("q"), 0, 0
    for one, stride in zip(arrays, strides, strict=True):
        size = math.prod(one.shape)
        rows.extend((one.start, size, stride, pieces))  # type: ignore[arg-type]
        pieces, total = pieces + (size + PIECE - 1) // PIECE, total + size
    yield Table(dtype, pieces, (total, pieces, len(arrays), rows.buffer_info()[0]), rows)


def _on_device(dtype: str, arrays: Sequence[Array], _: Sequence[int]) -> Iterator[Table]:
    for first in range(0, len(arrays), MOST_ARGUMENT_ARRAYS):
        some = arrays[first : first + MOST_ARGUMENT_ARRAYS]
        listed = [slot for one in some for slot in (one.in_any_order(), one.size)]
        pieces, padding = sum(math.ceil(one.size / PIECE) for one in some), [0] * (len(_IN_ARGUMENTS) - len(listed))
        yield Table(dtype, pieces, (sum(listed[1::2]), pieces, *listed, *padding))  # type: ignore[arg-type]


class Tabled:
    """The arrays of a list that have elements and are in `place`: in tables, or else for a launch of their own."""

    def __init__(self, place: Place, arrays: Sequence[Array]) -> None:
        self._place, self._apart = place, list[Array]()
        self._by_type: dict[str, tuple[list[Array], list[int]]] = {}
        #: Those whose layout or memory a table cannot hold, each with the copy that it holds instead.
        self.copies: list[tuple[Array, Array]] = []
        is_alone = len(arrays) == 1
        for one in arrays:
            if not (size := math.prod(one.shape)):
                continue
            stride = 1 if one.address is not None else self._stride(one)
            if is_alone or (size >= _LARGE and (place is HOST or not stride)):
                self._apart.append(one)
            else:
                if not stride:
                    self.copies.append((one, device.copy(one)))
                    one, stride = self.copies[-1][1], 1
                alike, strides = self._by_type.get(one.dtype) or self._by_type.setdefault(one.dtype, ([], []))
                alike.append(one)
                strides.append(stride)
        make = _on_host if place is HOST else _on_device
        self._tables = {dtype: list(make(dtype, *alike)) for dtype, alike in self._by_type.items()}

    def _stride(self, one: Array) -> int:
        """The elements from each of its elements to the next, in some order. 0 if a table cannot hold it."""
        if one.start is None:
            return 0
        if one.order():
            return 1
        stride, rest = divmod(one_stride(one.shape, one.strides), dtypes.ITEMSIZE[one.dtype])
        return stride if self._place is HOST and not rest else 0

    def launches(
        self, pair: tuple[Entry, Entry], kind_of: Callable[[str], tuple[str, str]]
    ) -> tuple[list[tuple[Kernel, Table]], list[Array]]:
        """Each table with its kernel, and the other arrays. `kind_of` gives a type's precision and variant."""
        found, apart = [], list(self._apart)
        for dtype, (alike, _) in self._by_type.items():
            form = Form(pair[self._place is not HOST], dtype, *kind_of(dtype))
            if kernel := older_bundles.optional(self._place, form):
                found += [(kernel, table) for table in self._tables[dtype]]
            else:
                apart += alike
        return found, apart
