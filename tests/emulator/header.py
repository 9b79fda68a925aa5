"""The symbols, signatures and constants of the driver, read from NVIDIA's ``cuda.h``."""

import ctypes
import functools
import re
from pathlib import Path

_SCALARS = {"int": ctypes.c_int, "unsigned int": ctypes.c_uint, "size_t": ctypes.c_size_t}
_SCALARS |= {"CUdeviceptr": ctypes.c_uint64} | dict.fromkeys(
    ("CUresult", "CUdevice", "CUdevice_attribute", "CUfunction_attribute"), ctypes.c_int
)
_SCALARS |= dict.fromkeys(("CUcontext", "CUmodule", "CUfunction", "CUstream", "CUevent"), ctypes.c_void_p)


@functools.cache
def _text():
    from cuda import pathfinder

    return (Path(pathfinder.find_nvidia_header_directory("cudart")) / "cuda.h").read_text()


@functools.cache
def constant(name):
    return int(re.search(rf"(?:#define {name} +\(*(?:\w+\))?|\b{name} += )(0x[0-9a-f]+|\d+)", _text())[1], 0)


def symbol(name):
    """The symbol that a C program links to when it calls `name`."""
    renamed = re.search(rf"#define {name} +(?:__CUDA_API_PT\w+\()?(\w+)", _text())
    return renamed[1] if renamed else name


def parameters(name):
    """The C type of each parameter."""
    declared = re.search(rf"^CUresult CUDAAPI {name}\(([^)]*)\);", _text(), re.MULTILINE)[1].split(",")
    return tuple(ctypes.c_void_p if "*" in one else _SCALARS[" ".join(one.split()[:-1])] for one in declared)
