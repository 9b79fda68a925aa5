"""The few functions of NVIDIA's driver that tvmops calls."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from tvmops import system
from tvmops.errors import SetupError

#: The parameters of each function, by its symbol. Handles and pointers to results are plain pointers.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, c_void_p),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxGetDevice": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuModuleLoadData": (c_void_p, c_void_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_void_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime_v2": (c_void_p, c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
}

# From cuda.h: attributes of a device and of a function, and the keys of cuLaunchKernel's last argument.
MAX_GRID_DIM_X, COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 5, 75, 76
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
LAUNCH_PARAM_END, LAUNCH_PARAM_BUFFER_POINTER, LAUNCH_PARAM_BUFFER_SIZE = 0, 1, 2

_NEWER_DRIVER = "install an NVIDIA driver of release 580 or later"
_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "install an NVIDIA GPU, or check CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not work after a fork, so start workers with the spawn method",
    "CUDA_ERROR_STUB_LIBRARY": _NEWER_DRIVER,
    "CUDA_ERROR_INVALID_IMAGE": _NEWER_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _NEWER_DRIVER,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": _NEWER_DRIVER,
}


def open_library() -> Any:
    """The driver's library, which gives a function for each symbol."""
    name = "nvcuda.dll" if system.OWN == system.WINDOWS else "libcuda.so.1"
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise SetupError(f"the cuda target found no driver ({name}): {_NEWER_DRIVER}") from error


class Driver:
    """Calls the driver, and raises where it fails."""

    def __init__(self) -> None:
        library = open_library()
        self._functions: dict[str, Callable[..., int]] = {
            symbol.removesuffix("_v2"): ctypes.cast(library[symbol], ctypes.CFUNCTYPE(c_int, *parameters))
            for symbol, parameters in SIGNATURES.items()
        }
        self._library = library
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            text = ctypes.c_char_p()
            self._functions["cuGetErrorName"](status, ctypes.byref(text))
            error = (text.value or b"error %d" % status).decode()
            message = f"the cuda target failed in {name} with {error}"
            if error == "CUDA_ERROR_OUT_OF_MEMORY":
                raise MemoryError(message)
            raise SetupError(f"{message}: {_ADVICE[error]}" if error in _ADVICE else message)

    def unchecked(self, name: str) -> Callable[..., int]:
        """A function that gives its status, and converts no argument: a Python integer goes as a C int."""
        return ctypes.cast(self._library[name], ctypes.CFUNCTYPE(c_int))

    def deferred(self, name: str, *arguments: Any) -> Callable[[], int]:
        """A call to make later, which runs no Python and does not raise."""
        return functools.partial(self._functions[name], *arguments)

    def get(self, name: str, kind: Any, *arguments: Any) -> int:
        """The result of a function that writes one of `kind` through its first parameter."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value or 0


driver = functools.cache(Driver)
