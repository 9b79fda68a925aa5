"""Arrays of any other library that speaks DLPack."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tvmops import dtypes
from tvmops.errors import BadTypeError, BadValueError
from tvmops.frameworks import ndarray
from tvmops.frameworks.array import Array, Framework, Shape

_SELF = cast(Framework, sys.modules[__name__])
_CPU, _UINT, _BFLOAT = 1, 1, 4  # DLDeviceType and DLDataTypeCode, from dlpack.h
#: Where the type's code lies in each kind of capsule.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Retyped:
    """Passes on an array's capsule with one type code in place of another, since NumPy's DLPack lacks bfloat16."""

    def __init__(self, source: Any, old: int, new: int) -> None:
        self._source, self._old, self._new, self.changed = source, old, new, False

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value == self._old:
            code.value, self.changed = self._new, True
        return capsule


class _Foreign(NamedTuple):
    original: Any
    values: NDArray[Any]


def wrap(original: Any) -> Array:
    """`original` as an `Array`, without a copy."""
    device = original.__dlpack_device__()[0] if hasattr(original, "__dlpack_device__") else _CPU
    if device != _CPU:
        raise BadValueError(f"is on a device of DLPack type {int(device)}; expected host memory, for the llvm target")
    exporter = _Retyped(original, _BFLOAT, _UINT)
    try:
        values = np.from_dlpack(cast(Any, exporter))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BadTypeError(f"cannot be read through DLPack ({error}); expected an array of real numbers") from error
    values = values.view(dtypes.NUMPY["bfloat16"]) if exporter.changed else values
    return ndarray.wrap(values, _SELF, _Foreign(original, values))


def view(array: Array) -> NDArray[Any]:
    values: NDArray[Any] = array.owner.values
    return values


def empty(shape: Shape, dtype: str, like: Array) -> Array:
    values = ndarray.allocate(shape, dtype)
    return ndarray.wrap(values, _SELF, _Foreign(like.owner.original, values))


def result(array: Array) -> Any:
    """An array of the original's library, or of NumPy where that library has no ``from_dlpack``."""
    original, values = array.owner
    if hasattr(original, "__array_namespace__"):
        library = original.__array_namespace__()
    else:
        library = sys.modules.get(type(original).__module__.partition(".")[0])
    if not hasattr(library, "from_dlpack") or library is np:
        return values
    return library.from_dlpack(
        _Retyped(values.view(np.uint16), _UINT, _BFLOAT) if array.dtype == "bfloat16" else values
    )


def mark_written(array: Array) -> None:
    """DLPack has no way to tell the owner."""
