"""How a benchmark is set up and timed on each target."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

from tvmops import dtypes
from tvmops.errors import SetupError
from tvmops.evaluation import contenders, limits, memory
from tvmops.evaluation.contenders import Contender, Problem
from tvmops.evaluation.suite import CUDA_ROWS, Benchmark, Values
from tvmops.runtime import host, places


class Rig:
    """The CPU. The rigs of devices change what differs there."""

    #: The factor on a workload's rows.
    rows = 1

    def __init__(self, with_torch: bool) -> None:
        self.with_torch, self.threads = with_torch, host.requested_threads() or host.usable_cpus()
        if with_torch:
            import torch

            torch.set_num_threads(self.threads)
        threadpoolctl.threadpool_limits(self.threads)

    def contenders(self, problem: Problem) -> dict[str, Contender]:
        return contenders.on_torch(problem) if self.with_torch else contenders.on_arrays(problem)

    def finish(self) -> None:
        """Wait for the work that a call has queued."""

    def burst(self, call: Callable[[], Any], seconds: float) -> float:
        """The median time of some calls in a row, after one that wakes the threads."""
        times: list[float] = []
        while len(times) < 2 or sum(times[1:]) < seconds:
            start = time.perf_counter()
            call()
            self.finish()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def memory(self, call: Callable[[], Any]) -> int | None:
        """The extra bytes that a call needs at its peak, where that can be told."""
        return memory.peak_extra(call)

    def bytes_per_second(self) -> float:
        return limits.bytes_per_second(self.threads)

    def flops_per_second(self) -> float | None:
        return limits.flops_per_second(self.threads)

    def aims(self, workload: Benchmark, is_product: bool) -> tuple[float, float] | None:
        """The speed-up that is required and the one that is aimed at, where the peers are those that they refer to."""
        return (workload.first, workload.goal) if self.with_torch else None


class _DeviceRig(Rig):
    def _copy(self) -> tuple[Callable[[], Any], int]:
        """A copy within the device, and its size."""
        raise NotImplementedError

    def bytes_per_second(self) -> float:
        copy, size = self._copy()
        return 2 * size / min(self.burst(copy, 0.05) for _ in range(3))

    def flops_per_second(self) -> None:
        return None


class _CudaRig(_DeviceRig):
    """Tensors on the GPU, timed by CUDA events."""

    rows, device = CUDA_ROWS, "cuda"

    def __init__(self, with_torch: bool) -> None:
        super().__init__(with_torch)
        if with_torch:
            import torch
        if not with_torch or not torch.cuda.is_available():
            raise SetupError("the peers on cuda are PyTorch's: install a build of PyTorch that can use this GPU")
        torch.set_float32_matmul_precision("highest")  # no TF32
        self._torch = torch

    def contenders(self, problem: Problem) -> dict[str, Contender]:
        return contenders.on_torch(problem, self.device)

    def _timed(self, call: Callable[[], Any], count: int) -> float:
        start, end = (self._torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / count

    def burst(self, call: Callable[[], Any], seconds: float) -> float:
        return self._timed(call, max(int(seconds / self._timed(call, 2)), 1))

    def memory(self, call: Callable[[], Any]) -> int:
        cuda = self._torch.cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        call()
        return int(cuda.max_memory_allocated() - before)

    def _copy(self) -> tuple[Callable[[], Any], int]:
        source, copy = (self._torch.ones(limits.COPIED_BYTES // 2, device=self.device) for _ in range(2))
        return lambda: copy.copy_(source), source.nbytes

    def aims(self, workload: Benchmark, is_product: bool) -> tuple[float, float]:
        return (1, 1.4) if not is_product else (0.35, 0.9) if workload.dtype in dtypes.HALVES else (0.6, 1)


class _OpenClRig(_DeviceRig):
    """PyOpenCL arrays that stay on the device, against NumPy on the host."""

    def __init__(self, with_torch: bool) -> None:
        from tvmops.runtime import opencl

        super().__init__(False)
        self._queue = opencl.default_stream().queue

    def _uploaded(self, values: Values) -> Any:
        import pyopencl.array

        # PyOpenCL cannot copy from NumPy's bfloat16.
        return pyopencl.array.to_device(self._queue, values.view(f"u{values.itemsize}")).view(values.dtype)

    def contenders(self, problem: Problem) -> dict[str, Contender]:
        return contenders.on_arrays(problem, self._uploaded)

    def finish(self) -> None:
        self._queue.finish()

    def memory(self, call: Callable[[], Any]) -> None:
        return None

    def _copy(self) -> tuple[Callable[[], Any], int]:
        import pyopencl

        source, copy = (self._uploaded(np.ones(limits.COPIED_BYTES, np.uint8)) for _ in range(2))
        return lambda: pyopencl.enqueue_copy(self._queue, copy.data, source.data), source.nbytes


def rig(target: str, with_torch: bool) -> Rig:
    """The rig of a target that this machine can use."""
    places.for_host_arrays(target)
    return {"llvm": Rig, "cuda": _CudaRig, "opencl": _OpenClRig}[target](with_torch)
