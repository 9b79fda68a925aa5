"""`Array`: what an operator needs to know of a user's array, whichever framework it came from."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tvmops import dtypes
from tvmops.arrays import copying
from tvmops.arrays.context import footprint
from tvmops.arrays.strides import Shape as Shape
from tvmops.arrays.strides import is_row_major, memory_order, permuted
from tvmops.arrays.strides import row_major as row_major
from tvmops.runtime import older_bundles, pool
from tvmops.runtime.places import HOST, Address, Place

Slots: TypeAlias = tuple[Any, ...]
#: The array arguments of a call. An optional one may be a plain number, or absent.
Inputs: TypeAlias = Sequence[Any]
#: NumPy copies fewer elements than this sooner than a kernel is launched.
_FEWEST_FOR_A_KERNEL = 1 << 15


class Framework(Protocol):
    """A module that adapts one kind of array.

    One with autocast also has ``autocast`` and ``is_autocasting``. One whose gradients should have the layout of their
    inputs has ``empty_in_order(shape, dtype, like, order)``.
    """

    def view(self, array: Array) -> NDArray[Any]:
        """For a host array: its values, in its own memory where NumPy can describe that."""

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        """A new contiguous array of the same kind as `like`."""

    def result(self, array: Array) -> Any:
        """What the user receives for an array from `empty`."""

    def mark_written(self, owners: Sequence[Any], place: Place) -> None:
        """Note that a kernel in `place` has written to the owners of these arrays."""


class Array:
    """An array on the host; see `tvmops.arrays.device` for the others. It keeps alive any copy that it makes."""

    __slots__ = ("_copies", "_strides", "address", "dtype", "framework", "owner", "shape", "start", "tracked")
    place: Place = HOST

    def __init__(
        self,
        framework: Framework,
        owner: Any,
        shape: Shape,
        dtype: str,
        start: Address | None,
        tracked: bool = False,
        strides: Shape | None = None,
    ) -> None:
        """Without `strides`, an array that has a `start` is contiguous."""
        self.framework, self.owner, self.shape, self.dtype = framework, owner, shape, dtype
        #: Of the first element. None unless the elements are aligned and in the machine's byte order.
        self.start, self._strides = start, strides
        #: The same, and None unless they are contiguous too.
        self.address = start if strides is None or is_row_major(shape, strides, dtypes.ITEMSIZE[dtype]) else None
        #: Whether autograd expects a gradient for it.
        self.tracked = tracked
        self._copies: list[Any] = []

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        """In bytes."""
        if self._strides is not None:
            return self._strides
        return self.view().strides if self.start is None else row_major(self.shape, dtypes.ITEMSIZE[self.dtype])

    @property
    def writable(self) -> bool:
        return self.view().flags.writeable

    def view(self) -> NDArray[Any]:
        """The values of a host array, as a NumPy array."""
        assert self.place is HOST
        if noted := footprint.get():
            noted.has_read_values = True
        return self.framework.view(self)

    def order(self) -> Shape | None:
        """For an array that is contiguous only with its axes in another order, such as a transposed one: that order."""
        if self.address is not None or self.start is None:
            return None
        return memory_order(self.shape, self.strides, dtypes.ITEMSIZE[self.dtype])

    def in_any_order(self) -> Address | None:
        """The address of the elements, if they lie without gaps."""
        return self.start if self.address is None and self.order() else self.address

    def permuted(self, order: Shape | None) -> Array:
        """A view with the axes in `order`, after leading ones of length 1 for any that it lacks. It has no gradient."""
        if order is None or self.size == 1:
            return self
        missing = len(order) - len(self.shape)
        return self.viewed(permuted((1,) * missing + self.shape, order), permuted((0,) * missing + self.strides, order))

    def viewed(self, shape: Shape, strides: Shape) -> Array:
        """Another view from the same first element, whose copies live as long as this array."""
        view = Array(_VIEWS, self, shape, self.dtype, self.start, strides=strides)
        view._copies = self._copies
        return view

    def contiguous(self, dtype: str | None = None) -> Address:
        """Where a kernel can read the elements in row-major order, optionally as another type."""
        if self.address is not None and (dtype is None or dtype == self.dtype):
            return self.address
        if self.start is None and dtype in (None, self.dtype):
            # Kernels read at any alignment, and the weights in a mapped checkpoint often have none.
            values = self.view()
            if values.flags.c_contiguous and values.dtype.isnative:
                self._copies.append(values)
                return values.ctypes.data
        copy = on_host(self.shape, dtype or self.dtype)
        copy.assign(self)
        self._copies.append(copy)
        return copy.contiguous()

    def column_major(self, split: int) -> Address | None:
        """The address of the elements, if they lie as a column-major matrix whose rows are the first `split` axes."""
        return self.permuted((*range(split, len(self.shape)), *range(split))).address

    def broadcast_to(self, shape: Shape) -> Array:
        """A view in which axes of length 1 are repeated."""
        own = tuple(0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self.viewed(shape, (0,) * (len(shape) - len(own)) + own)

    def operand(self, shape: Shape, read_as: Shape | None = None) -> Slots:
        """The slots of an `Operand` that broadcasts to `shape`. `read_as` is our shape with other axes of length 1."""
        if 0 in self.shape:
            # A kernel may read an operand's first element before it finds that its rows are empty.
            return constant(0.0)
        own, address = self.shape if read_as is None else read_as, self.address
        if address is not None:
            needed, layout = fold(own, shape)
            if needed == own:
                return (address, dtypes.CODE[self.dtype], 0.0, *layout)
        return self._gathered(own, shape)

    def _gathered(self, own: Shape, shape: Shape) -> Slots:
        """`operand` for any layout. An axis with a stride of 0 is not copied out."""
        given = iter([stride for length, stride in zip(self.shape, self.strides, strict=True) if length != 1])
        strides = tuple(0 if length == 1 else next(given) for length in own)
        distinct = tuple(length if stride else 1 for length, stride in zip(own, strides, strict=True))
        needed, layout = fold(distinct, shape)
        return (self.viewed(needed, strides).contiguous(), dtypes.CODE[self.dtype], 0.0, *layout)

    def drop_copies(self) -> None:
        """Let go of the copies behind the addresses that it has given, once the kernels that read them are launched."""
        self._copies.clear()

    def span(self) -> tuple[int, int, int]:
        """For an array with elements: a number for its address space, and where in that it begins and ends."""
        if isinstance(self.address, int):
            return 0, self.address, self.address + self.size * dtypes.ITEMSIZE[self.dtype]
        return 0, *reach(self.start if isinstance(self.start, int) else self.view().ctypes.data, self)

    def overlaps(self, other: Array) -> bool:
        """Whether the two may share memory."""
        return other.place is HOST and np.may_share_memory(self.view(), other.view())

    def assign(self, source: Array) -> None:
        """Copy the elements of an array of the same shape and place. On the host it may have another type."""
        is_plain = self.dtype == source.dtype and self.start is not None and source.start is not None
        kernel = (
            is_plain and self.size >= _FEWEST_FOR_A_KERNEL and older_bundles.optional(HOST, copying.form(self.dtype))
        )
        if kernel:
            copying.run(kernel, source, self)
        else:
            np.copyto(self.view(), source.view(), "unsafe")


class _Views:
    """The framework of a host array from `Array.viewed`, whose owner is the array that it looks at."""

    def view(self, array: Array) -> NDArray[Any]:
        values: NDArray[Any] = array.owner.view()
        # As plain bytes, since as_strided does not know bfloat16.
        return as_strided(values.view(f"V{values.itemsize}"), array.shape, array.strides).view(values.dtype)


_VIEWS = cast(Framework, _Views())
_pointer_at, _OBJECT_HEAD = ctypes.c_size_t.from_address, object.__basicsize__


def address_of(values: NDArray[Any]) -> int:
    """That of the first element, from where NumPy's C interface keeps it. Its attributes take ten times as long."""
    return _pointer_at(id(values) + _OBJECT_HEAD).value


def allocate(shape: Shape, dtype: str) -> NDArray[Any]:
    """A new NumPy array, from the pool if it is large."""
    size = math.prod(shape) * dtypes.ITEMSIZE[dtype]
    if size < pool.SMALLEST:
        return np.empty(shape, dtypes.NUMPY[dtype])
    return pool.empty(size).view(dtypes.NUMPY[dtype]).reshape(shape)


def made(array: Array) -> Array:
    """Pass on a new array, which a call that is being prepared must know of."""
    if noted := footprint.get():
        noted.made.append(array)
    return array


def on_host(shape: Shape, dtype: str) -> Array:
    """A new contiguous array of NumPy's."""
    values = allocate(shape, dtype)
    return made(Array(NUMPY, values, values.shape, dtype, address_of(values)))


class _NumPy:
    """The framework of NumPy's arrays, and of those that no user sees."""

    def view(self, array: Array) -> NDArray[Any]:
        values: NDArray[Any] = array.owner
        return values

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return on_host(shape, dtype)

    def result(self, array: Array) -> Any:
        return array.owner

    def mark_written(self, owners: Sequence[Any], place: Place) -> None:
        """NumPy keeps no record of writes."""


NUMPY = _NumPy()


def reach(first: int, array: Array) -> tuple[int, int]:
    """The lowest byte of an array whose first element is at `first`, and the one after its highest."""
    reaches = [stride * (length - 1) for length, stride in zip(array.shape, array.strides, strict=True)]
    low, high = (first + sum(limit(each, 0) for each in reaches) for limit in (min, max))
    return low, high + dtypes.ITEMSIZE[array.dtype]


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
    if own == shape:
        return own, (1, 1, math.prod(own), 1)
    padded = [1] * (len(shape) - len(own)) + list(own)
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda axis: padded[axis] > 1)]
    runs = [[], *runs] if padded[axes[0]] > 1 else runs
    kept = [axis for run in runs[3::2] for axis in run]
    merged = range(min(kept), max(kept) + 1) if kept else range(0)
    inner_repeat, inner, outer_repeat = (math.prod(shape[axis] for axis in run) for run in [*runs, [], []][:3])
    stored = tuple(shape[axis] if axis in merged else length for axis, length in enumerate(padded))
    return stored[len(shape) - len(own) :], (math.prod(shape[a] for a in merged), outer_repeat, inner, inner_repeat)
