"""`Array`: what an operator needs to know of a user's array, whichever framework it came from."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tvmops import dtypes

Shape: TypeAlias = tuple[int, ...]
Slots: TypeAlias = tuple[float, ...]


class Framework(Protocol):
    """A module that adapts one kind of array."""

    def view(self, array: Array) -> NDArray[Any]:
        """The array's values, in its own memory where NumPy can describe that."""

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        """A new contiguous array of the same kind as `like`."""

    def result(self, array: Array) -> Any:
        """What the user receives for an array from `empty`."""

    def mark_written(self, array: Array) -> None:
        """Note that a kernel has written to the user's array."""


class Array:
    """An array on the host. It keeps alive any copy that it makes for a kernel."""

    __slots__ = ("_copies", "address", "dtype", "framework", "owner", "shape", "tracked")

    def __init__(
        self, framework: Framework, owner: Any, shape: Shape, dtype: str, address: int | None, tracked: bool = False
    ) -> None:
        self.framework, self.owner, self.shape, self.dtype = framework, owner, shape, dtype
        #: None unless the elements are contiguous, aligned and in the machine's byte order.
        self.address = address
        #: Whether autograd expects a gradient for it.
        self.tracked = tracked
        self._copies: tuple[NDArray[Any], ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self) -> NDArray[Any]:
        """The values, as a NumPy array."""
        return self.framework.view(self)

    def hold(self, values: NDArray[Any], dtype: str | None = None) -> int:
        """The address of `values` in the form that kernels read, which is a copy if need be."""
        values = np.require(values, dtypes.NUMPY[dtype or self.dtype], ("C", "A"))
        self._copies += (values,)
        return values.ctypes.data

    def contiguous(self, dtype: str | None = None) -> int:
        """The address of the elements in row-major order, optionally as another type."""
        if self.address is not None and (dtype is None or dtype == self.dtype):
            return self.address
        return self.hold(self.view(), dtype)

    def operand(self, shape: Shape, read_as: Shape | None = None) -> Slots:
        """The slots of an `Operand` that broadcasts to `shape`. `read_as` is our shape with other axes of length 1."""
        own, address = self.shape if read_as is None else read_as, self.address
        if address is not None:
            needed, layout = _layout(own, shape)
            if needed == own:
                return (address, dtypes.CODE[self.dtype], 0.0, *layout)
        values = self.view().reshape(own)
        values = values[(*(slice(None) if stride else slice(1) for stride in values.strides), ...)]
        needed, layout = _layout(values.shape, shape)
        return (self.hold(np.broadcast_to(values, needed)), dtypes.CODE[self.dtype], 0.0, *layout)


def constant(value: float) -> Slots:
    """The slots of an `Operand` that is `value` everywhere."""
    return (0, 0, value, 1, 1, 1, 1)


@functools.lru_cache(maxsize=1024)
def _layout(own: Shape, shape: Shape) -> tuple[Shape, Shape]:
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
