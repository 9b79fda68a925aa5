"""Run one kernel on many arrays: a table of their addresses takes the place of a launch for each."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tvmops import dtypes
from tvmops.arrays import device
from tvmops.arrays.array import Array, Slots, address_of
from tvmops.arrays.strides import one_stride
from tvmops.formats.spec import TARGETS, Entry, Form, Kernel, Kind, Param, params, sizes, usual
from tvmops.lang.graph import MOST_ARGUMENT_ARRAYS, MOST_PACKED_ARRAYS, PIECE, Graph, Step
from tvmops.runtime import older_bundles
from tvmops.runtime.places import HOST, Place, Pointer, Stream

#: From this size on, an array has enough pieces for 64 cores by itself. On the host it keeps a launch of its own, with
#: the knobs that were tuned for it.
_LARGE = 64 * PIECE
_IN_ARGUMENTS = [
    param
    for n in range(MOST_ARGUMENT_ARRAYS)
    for param in (Param(f"x{n}", Kind.ARRAY), Param(f"size{n}", Kind.INTEGER))
]
_PACKED = [Param(f"{part}{n}", Kind.INTEGER) for n in range(MOST_PACKED_ARRAYS) for part in ("start", "end")]


def entries(
    operator: str, own: Sequence[Param], compute: Callable[[Graph], list[Step]], **further: Any
) -> dict[str, Entry]:
    """The entries of a compute of `Pieces` whose array is ``x``, by their target."""

    def entry(step: str, table: Sequence[Param], *targets: str) -> Entry:
        every = (*sizes("size"), *params(Kind.INTEGER, "pieces"), *table, *own)
        return Entry(operator, step, every, compute, targets=targets, optional_on=targets, usages=usual(), **further)

    in_memory = (*params(Kind.INTEGER, "arrays"), *params(Kind.ARRAY, "table"))
    kinds = {"llvm": ("table", in_memory), "cuda": ("packed", _PACKED), "opencl": ("listed", _IN_ARGUMENTS)}
    return {target: entry(*kind, target) for target, kind in kinds.items()}


class Table(NamedTuple):
    """Arrays of one type."""

    dtype: str
    pieces: int
    #: What the slots of its entries begin with.
    slots: Slots
    #: On the host: the memory that the last slot points to.
    rows: Any = None


def _on_host(dtype: str, arrays: Sequence[Array], strides: Sequence[int]) -> list[Table]:
    """A row has an array's address, size and stride, and the number of its first piece."""
    cells: list[Any] = []
    total = pieces = 0
    for one, stride in zip(arrays, strides, strict=True):
        cells += (one.start, size := math.prod(one.shape), stride, pieces)
        total, pieces = total + size, pieces + (size + PIECE - 1) // PIECE
    rows = np.array(cells, np.int64)
    return [Table(dtype, pieces, (total, pieces, len(arrays), address_of(rows)), rows)]


def _moved_on_host(own: Sequence[Table], starts: Any) -> Iterator[Table]:
    (table,) = own
    rows = table.rows.copy()
    rows[::4] = starts
    yield Table(table.dtype, table.pieces, (*table.slots[:-1], address_of(rows)), rows)


def _moved_on_cuda(own: Sequence[Table], starts: Any) -> Iterator[Table]:
    for number, table in enumerate(own):
        slots, some = [*table.slots], starts[number * MOST_PACKED_ARRAYS :][:MOST_PACKED_ARRAYS].tolist()
        slots[2 : 2 + 2 * len(some) : 2] = some
        yield table._replace(slots=(*slots,))


def _on_cuda(dtype: str, arrays: Sequence[Array], _: Sequence[int]) -> Iterator[Table]:
    for first in range(0, len(arrays), MOST_PACKED_ARRAYS):
        cells: list[Any] = []
        total = pieces = 0
        for one in arrays[first : first + MOST_PACKED_ARRAYS]:
            size = one.size
            cells += (cast(Pointer, one.start).offset, pieces * PIECE + size)
            total, pieces = total + size, pieces + (size + PIECE - 1) // PIECE
        yield Table(dtype, pieces, (total, pieces, *cells, *cells[-2:] * ((len(_PACKED) - len(cells)) // 2)))


def _on_opencl(dtype: str, arrays: Sequence[Array], _: Sequence[int]) -> Iterator[Table]:
    for first in range(0, len(arrays), MOST_ARGUMENT_ARRAYS):
        some = arrays[first : first + MOST_ARGUMENT_ARRAYS]
        listed = [slot for one in some for slot in (one.in_any_order(), one.size)]
        pieces, padding = sum(math.ceil(one.size / PIECE) for one in some), [0] * (len(_IN_ARGUMENTS) - len(listed))
        yield Table(dtype, pieces, (sum(one.size for one in some), pieces, *listed, *padding))


def _target(place: Place) -> str:
    """Whose tables it takes. A tracer's rehearsal is on no target, and any device's will do for it."""
    return place.device.target if place.device.target in TARGETS else "opencl"


def _stride(one: Array) -> int:
    """The elements from each of its elements to the next, in some order. 0 if a table cannot hold it."""
    if one.start is None or one.order():
        return int(one.start is not None)
    stride, rest = divmod(one_stride(one.shape, one.strides), dtypes.ITEMSIZE[one.dtype])
    return stride if one.place is HOST and not rest else 0


class Tabled:
    """The arrays of a list that have elements and are in `place`: in tables, or else for a launch of their own."""

    def __init__(self, place: Place, arrays: Sequence[Array]) -> None:
        held, self.place, is_alone = list(arrays), place, len(arrays) == 1
        #: Those whose layout or memory a table cannot hold, each with the copy that it holds instead.
        self.copies: list[tuple[Array, Array]] = []
        #: Positions in the list: of those that are in no table, and of the others by their type.
        self._apart: list[int] = []
        self._by_type: dict[str, list[int]] = collections.defaultdict(list)
        strides = {}
        for at, one in enumerate(arrays):
            size, strides[at] = math.prod(one.shape), 1 if one.address is not None else _stride(one)
            if is_alone or not size or (size >= _LARGE and (place is HOST or not strides[at])):
                self._apart += [at] * bool(size)
                continue
            if not strides[at]:
                held[at], strides[at] = device.copy(one), 1
                self.copies.append((one, held[at]))
            self._by_type[one.dtype].append(at)
        make = {"llvm": _on_host, "cuda": _on_cuda, "opencl": _on_opencl}[_target(place)]
        self._array = held.__getitem__
        self._tables = {
            dtype: list(make(dtype, [held[at] for at in alike], [strides[at] for at in alike]))
            for dtype, alike in self._by_type.items()
        }

    def without_arrays(self) -> Tabled:
        """One that keeps no array alive, and is of no use until it is `moved`."""
        other = copy.copy(self)
        del other._array
        return other

    def moved(self, starts: Any, array: Callable[[int], Array]) -> Tabled:
        """On the host or on CUDA: the same for such arrays at other addresses. `array` gives one by its position."""
        other = copy.copy(self)
        other._array, other._tables = array, {}  # type: ignore[assignment]
        other.place = self.place.renewed() if isinstance(self.place, Stream) else HOST
        for dtype, own in self._tables.items():
            alike = starts if len(self._by_type[dtype]) == len(starts) else starts[self._by_type[dtype]]
            other._tables[dtype] = [*(_moved_on_host if self.place is HOST else _moved_on_cuda)(own, alike)]
        return other

    def launches(
        self, by_target: dict[str, Entry], kind_of: Callable[[str], tuple[str, str]]
    ) -> tuple[list[tuple[Kernel, Table]], list[Array]]:
        """Each table with its kernel, and the other arrays. `kind_of` gives a type's precision and variant."""
        found, apart = [], list(self._apart)
        for dtype, alike in self._by_type.items():
            if kernel := older_bundles.optional(
                self.place, Form(by_target[_target(self.place)], dtype, *kind_of(dtype))
            ):
                found += [(kernel, table) for table in self._tables[dtype]]
            else:
                apart += alike
        return found, [*map(self._array, sorted(apart))]
