"""`Array`: what an operator needs to know of a user's array, whichever framework it came from."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tvmops import dtypes
from tvmops.runtime.places import HOST, Address, Place

Shape: TypeAlias = tuple[int, ...]
Slots: TypeAlias = tuple[Any, ...]


class Framework(Protocol):
    """A module that adapts one kind of array.

    One with autograd also has ``record(call, inputs)``, and one with autocast ``autocast`` and ``is_autocasting``.
    """

    def view(self, array: Array) -> NDArray[Any]:
        """For a host array: its values, in its own memory where NumPy can describe that."""

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        """A new contiguous array of the same kind as `like`."""

    def result(self, array: Array) -> Any:
        """What the user receives for an array from `empty`."""

    def mark_written(self, array: Array) -> None:
        """Note that a kernel has written to the user's array."""


class Array:
    """An array on the host; see `tvmops.frameworks.device` for the others. It keeps alive any copy that it makes."""

    __slots__ = ("_copies", "address", "dtype", "framework", "owner", "shape", "tracked")
    place: Place = HOST

    def __init__(
        self, framework: Framework, owner: Any, shape: Shape, dtype: str, address: Address | None, tracked: bool = False
    ) -> None:
        self.framework, self.owner, self.shape, self.dtype = framework, owner, shape, dtype
        #: None unless the elements are contiguous, aligned and in the machine's byte order.
        self.address = address
        #: Whether autograd expects a gradient for it.
        self.tracked = tracked
        self._copies: list[Any] = []

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        """In bytes."""
        return self.view().strides

    @property
    def writable(self) -> bool:
        return self.view().flags.writeable

    def view(self) -> NDArray[Any]:
        """The values of a host array, as a NumPy array."""
        assert self.place is HOST
        return self.framework.view(self)

    def _hold(self, values: NDArray[Any], dtype: str | None = None) -> int:
        """The address of `values` in the form that kernels read, which is a copy if need be."""
        values = np.require(values, dtypes.NUMPY[dtype or self.dtype], ("C", "A"))
        self._copies.append(values)
        return values.ctypes.data

    def contiguous(self, dtype: str | None = None) -> Address:
        """The address of the elements in row-major order, optionally as another type."""
        if self.address is not None and (dtype is None or dtype == self.dtype):
            return self.address
        return self._hold(self.view(), dtype)

    def column_major(self, split: int) -> Address | None:
        """The address of the elements, if they lie as a column-major matrix whose rows are the first `split` axes."""
        turned = self.view().transpose(*range(split, len(self.shape)), *range(split))
        return self._hold(turned) if turned.flags.c_contiguous else None

    def broadcast_to(self, shape: Shape) -> Array:
        """A view in which axes of length 1 are repeated."""
        from tvmops.frameworks import ndarray

        return ndarray.wrap(np.broadcast_to(self.view(), shape))

    def operand(self, shape: Shape, read_as: Shape | None = None) -> Slots:
        """The slots of an `Operand` that broadcasts to `shape`. `read_as` is our shape with other axes of length 1."""
        own, address = self.shape if read_as is None else read_as, self.address
        if address is not None:
            needed, layout = fold(own, shape)
            if needed == own:
                return (address, dtypes.CODE[self.dtype], 0.0, *layout)
        return self._gathered(own, shape)

    def _gathered(self, own: Shape, shape: Shape) -> Slots:
        """`operand` for any layout. An axis with a stride of 0 is not copied out."""
        values = self.view().reshape(own)
        values = values[(*(slice(None) if stride else slice(1) for stride in values.strides), ...)]
        needed, layout = fold(values.shape, shape)
        return (self._hold(np.broadcast_to(values, needed)), dtypes.CODE[self.dtype], 0.0, *layout)

    def drop_copies(self) -> None:
        """Let go of the copies behind the addresses that it has given, once the kernels that read them are launched."""
        self._copies.clear()

    def span(self) -> tuple[int, int, int]:
        """For an array with elements: a number for its address space, and where in that it begins and ends."""
        if isinstance(self.address, int):
            return 0, self.address, self.address + self.size * dtypes.ITEMSIZE[self.dtype]
        return 0, *reach(self.view().ctypes.data, self)

    def overlaps(self, other: Array) -> bool:
        """Whether the two may share memory."""
        return other.place is HOST and np.may_share_memory(self.view(), other.view())

    def assign(self, source: Array) -> None:
        """Copy the elements of an array of the same shape, type and place."""
        np.copyto(self.view(), source.view())


def reach(first: int, array: Array) -> tuple[int, int]:
    """The lowest byte of an array whose first element is at `first`, and the one after its highest."""
    reaches = [stride * (length - 1) for length, stride in zip(array.shape, array.strides, strict=True)]
    low, high = (first + sum(limit(each, 0) for each in reaches) for limit in (min, max))
    return low, high + dtypes.ITEMSIZE[array.dtype]


def row_major(shape: Shape, itemsize: int) -> Shape:
    """The strides of a contiguous array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def constant(value: float) -> Slots:
    """The slots of an `Operand` that is `value` everywhere."""
    return (0, 0, value, 1, 1, 1, 1)


@functools.lru_cache(maxsize=1024)
def fold(own: Shape, shape: Shape) -> tuple[Shape, Shape]:
    """The shape in which an array of shape `own` must be stored, and its ``(outer, repeat, inner, repeat)``.

    Two runs of kept axes are read in place. An array with more is repeated until it has two.
    """
    if 0 in shape or math.prod(own) == 1:
        return own, (1, 1, 1, max(math.prod(shape), 1))
    padded = [1] * (len(shape) - len(own)) + list(own)
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda axis: padded[axis] > 1)]
    runs = [[], *runs] if padded[axes[0]] > 1 else runs
    kept = [axis for run in runs[3::2] for axis in run]
    merged = range(min(kept), max(kept) + 1) if kept else range(0)
    inner_repeat, inner, outer_repeat = (math.prod(shape[axis] for axis in run) for run in [*runs, [], []][:3])
    stored = tuple(shape[axis] if axis in merged else length for axis, length in enumerate(padded))
    return stored[len(shape) - len(own) :], (math.prod(shape[a] for a in merged), outer_repeat, inner, inner_repeat)
