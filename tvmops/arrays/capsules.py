"""Look inside a DLPack capsule. The layouts and codes are those of dlpack.h."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
UINT, BFLOAT = 1, 4
_KINDS = {0: "int", UINT: "uint", 2: "float", BFLOAT: "bfloat", 5: "complex"}
_BOOL = 6
#: The flags of memory that must not be written, and of a copy, whose owner would not see a write.
READ_ONLY, IS_COPIED = 1, 2
#: Where the flags and the tensor lie in a versioned capsule.
_FLAGS, _TENSOR = 24, 32

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """``DLTensor``."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def dtype_name(self) -> str:
        """NumPy's name for the type, where it has one."""
        name = "bool" if self.code == _BOOL else f"{_KINDS.get(self.code, f'type {self.code} of ')}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


def contents(capsule: Any) -> tuple[Tensor, int]:
    """The capsule's tensor, in place, and its flags."""
    name = _name(capsule)
    address = _pointer(capsule, name)
    if name == b"dltensor":
        return Tensor.from_address(address), 0
    return Tensor.from_address(address + _TENSOR), ctypes.c_uint64.from_address(address + _FLAGS).value


def library_of(original: Any) -> Any:
    """The module that makes arrays like `original`, or None."""
    top = sys.modules.get(type(original).__module__.partition(".")[0])
    is_cupy = top is sys.modules.get("cupy", False)
    return original.__array_namespace__() if hasattr(original, "__array_namespace__") and not is_cupy else top
