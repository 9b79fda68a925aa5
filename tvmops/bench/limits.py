"""What the machine can do at best: its speed of copying, of multiplying, and of autograd.

Each is measured afresh for every case, because on a shared machine the speed of memory can halve within minutes.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tvmops import system
from tvmops.runtime import cache, host

COPIED_BYTES = 256 << 20
_CHAINS, _ROUNDS = 12, 5_000_000
#: The lanes of each instruction set, and the compiler's name for its features.
_VECTORS = {"x86-64-v3": (8, "avx2,fma"), "x86-64-v4": (16, "avx512f")}

_MULTIPLY = """\
typedef float Vector __attribute__((vector_size({lanes} * 4)));
{target} void multiply(volatile float *seed) {{
  Vector zero = {{0}}, scale = zero + *seed, step = zero + *seed, {declarations};
  for (int round = 0; round < {rounds}; round++) {{ {steps} }}
  Vector sum = {sum};
  for (int lane = 0; lane < {lanes}; lane++) *seed += sum[lane];
}}
"""


def has_cpu_flag(flag: str) -> bool:
    """Whether the CPU has the feature that Linux calls `flag`."""
    return flag in system.cpu().flags.split()


def _best_time(task: Callable[[int], object], threads: int) -> float:
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(7):
            start = time.perf_counter()
            list(pool.map(task, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)


def bytes_per_second(threads: int) -> float:
    """Bytes read plus bytes written, in a copy between two large arrays that are already in memory."""
    source = np.ones((threads, COPIED_BYTES // threads), np.uint8)
    copy = np.ones_like(source)
    return 2 * source.size / _best_time(lambda thread: np.copyto(copy[thread], source[thread]), threads)


def flops_per_second(threads: int) -> float:
    """float32 operations in independent chains of multiply-adds that never leave the registers."""
    from tvmops.compiler import toolchain

    lanes, features = _VECTORS.get(host.base(host.architectures()[-1]), (4, ""))
    chains = [f"chain{number}" for number in range(_CHAINS)]
    source = _MULTIPLY.format(
        lanes=lanes,
        rounds=_ROUNDS,
        target=f'__attribute__((target("{features}")))' if features else "",
        declarations=", ".join(f"{chain} = zero + *seed" for chain in chains),
        steps=" ".join(f"{chain} = {chain} * scale + step;" for chain in chains),
        sum=" + ".join(chains),
    )
    library = cache.fetch(
        "peak", source, lambda: toolchain.link({"peak.c": source}), lambda path: ctypes.CDLL(str(path))
    )
    seconds = _best_time(lambda _: library.multiply(ctypes.byref(ctypes.c_float(0.5))), threads)
    return 2 * lanes * _CHAINS * _ROUNDS * threads / seconds


def empty_step(count: int) -> Callable[[], Any]:
    """Forward and backward through an ``autograd.Function`` of `count` tensors that does nothing."""
    import torch

    leaves = [torch.zeros((), requires_grad=True) for _ in range(count)]
    result, upstream, gradients = torch.zeros(()), torch.ones(()), tuple(torch.zeros(()) for _ in leaves)

    class Nothing(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, *tensors: Any) -> Any:
            return result.detach()

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return gradients

    return lambda: torch.autograd.grad(Nothing.apply(*leaves), leaves, upstream)
