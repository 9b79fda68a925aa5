"""CuPy's arrays, and those of any other library on CUDA that speaks DLPack."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from tvmops import dtypes
from tvmops.arrays import capsules
from tvmops.arrays.array import Array, Framework, Shape
from tvmops.arrays.device import DeviceArray
from tvmops.errors import BadTypeError
from tvmops.runtime import cuda
from tvmops.runtime.places import Allocation, Place, Pointer

_SELF = cast(Framework, sys.modules[__name__])


class _Foreign(NamedTuple):
    original: Any
    #: It keeps the memory alive.
    capsule: Any


class _LibraryStream(cuda.CudaStream):
    """The current stream of CuPy. DLPack does not tell that of other libraries, so there each entry is waited for."""

    def __init__(self, original: Any, ordinal: int) -> None:
        self._library = capsules.library_of(original)
        self._device: Any = getattr(original, "device", None)
        self._is_cupy = self._library is sys.modules.get("cupy", False)
        handle = self._library.cuda.get_current_stream(ordinal).ptr if self._is_cupy else 0
        super().__init__(cuda.gpu(ordinal), handle or cuda.LEGACY_STREAM)
        self.waits = not self._is_cupy

    def empty(self, shape: Shape, dtype: str) -> DeviceArray:
        """A new array of the library."""
        if not hasattr(self._library, "empty"):
            raise BadTypeError("tvmops cannot make a result for a CUDA array whose library has no function empty")
        options = {} if self._is_cupy or self._device is None else {"device": self._device}
        with self._device if self._is_cupy else contextlib.nullcontext():
            values = self._library.empty(shape, dtype=getattr(self._library, dtype, dtypes.NUMPY[dtype]), **options)
        if not (array := _imported(values, self)).writable:
            raise BadTypeError("tvmops cannot make a result for a CUDA array whose library lets DLPack write to none")
        return array

    def allocate(self, size: int) -> Allocation:
        array = self.empty((size,), "uint8")
        return Allocation(array.start, array.owner)


def _imported(original: Any, stream: _LibraryStream) -> DeviceArray:
    """The array, once its library has made `stream` wait for it."""
    try:
        capsule = original.__dlpack__(stream=stream.handle, max_version=(1, 0))
    except TypeError:
        capsule = original.__dlpack__(stream=stream.handle)
    tensor, flags = capsules.contents(capsule)
    dtype, shape = tensor.dtype_name(), tuple(tensor.shape[: tensor.ndim])
    if dtype not in dtypes.CODE:
        raise BadTypeError(f"holds {dtype}; expected real numbers")
    # Some releases of CuPy divide a negative stride as if it were unsigned. Wrapping around undoes that.
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    strides = None if steps is None else tuple(ctypes.c_int64(step * dtypes.ITEMSIZE[dtype]).value for step in steps)
    start = Pointer(None, (tensor.data or 0) + tensor.byte_offset)
    writable = not flags & (capsules.READ_ONLY | capsules.IS_COPIED)
    return DeviceArray(_SELF, _Foreign(original, capsule), shape, dtype, stream, start, strides, writable)


def wrap(original: Any, ordinal: int) -> Array:
    """`original` as an `Array`, without a copy."""
    return _imported(original, _LibraryStream(original, ordinal))


def empty(shape: Shape, dtype: str, like: Array) -> Array:
    assert isinstance(like.place, _LibraryStream)
    return like.place.empty(shape, dtype)


def result(array: Array) -> Any:
    return array.owner.original


def mark_written(owners: Sequence[Any], place: Place) -> None:
    """DLPack has no way to tell the owner."""
