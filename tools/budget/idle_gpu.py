"""A GPU that does nothing, and tensors that claim to be on it. What is left of a call is its work on the host."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from tvmops.compiler import toolchain
from tvmops.runtime import cache, cuda, cuda_driver, kernels

_ANSWERS = """
int cuCtxGetCurrent(long *context) { return *context = 1, 0; }
int cuDevicePrimaryCtxRetain(long *context) { return *context = 1, 0; }
int cuDeviceGetAttribute(int *value, int which) { return *value = which == %d ? 9 : which == %d ? 0 : 2147483647, 0; }
"""


@contextlib.contextmanager
def claimed_tensors(device: int, stream: int, note: Callable[[Any], Any] = lambda tensor: tensor) -> Iterator[None]:
    """Within the block every tensor says that it is on a GPU. `note` is given each that tvmops allocates."""
    empty, allocators = torch.empty, torch._C._dynamo.guards
    claims = {"is_cpu": False, "is_cuda": True, "device": torch.device("cuda", device)}
    strided = allocators._empty_strided_cpu
    with contextlib.ExitStack() as stack:
        for patch in (
            *(mock.patch.object(torch.Tensor, name, value) for name, value in claims.items()),
            mock.patch("torch.empty", lambda shape, dtype, device: note(empty(shape, dtype=dtype))),
            mock.patch("torch._C._cuda_getCurrentRawStream", lambda _: stream, create=True),
            mock.patch.object(allocators, "_empty_strided_cuda", lambda *layout: note(strided(*layout))),
            mock.patch.dict(kernels.prepared, clear=True),
        ):
            stack.enter_context(patch)
        yield


@contextlib.contextmanager
def driver() -> Iterator[None]:
    """Within the block, CUDA is an sm_90 GPU whose driver returns at once."""
    source = _ANSWERS % (cuda_driver.COMPUTE_CAPABILITY_MAJOR, cuda_driver.COMPUTE_CAPABILITY_MINOR)
    source += "".join(
        f"int {name}(void) {{ return 0; }}\n" for name in cuda_driver.SIGNATURES if f"{name}(" not in source
    )
    library = cache.fetch(
        "idle-driver", source, lambda: toolchain.link({"idle.c": source}), lambda at: ctypes.CDLL(str(at))
    )
    with mock.patch.object(cuda_driver, "open_library", lambda: library):
        idle = cuda_driver.Driver()
    with (
        mock.patch.object(cuda_driver, "driver", lambda: idle),
        mock.patch.object(cuda, "gpu", functools.cache(cuda.Gpu)),
    ):
        yield
