"""How a benchmark is set up and timed on each target."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

from tvmops import dtypes
from tvmops.bench import contenders, data, limits, memory
from tvmops.bench.contenders import OURS, Contender, Problem
from tvmops.checks.suite import CUDA_ROWS, Values, stored
from tvmops.errors import SetupError
from tvmops.runtime import cuda, host, places

#: From this many float32 elements on, a streaming operator's goal on a CPU is 1.3 times its limit.
_LARGE, _LARGE_GOAL = 4_000_000, 1 / 1.3


class Timer:
    """The CPU. The timers of devices change what differs there."""

    #: The factor on a workload's rows.
    rows = 1
    #: The length of a contender's turn, in a run that is not quick.
    burst_seconds = 0.1

    def __init__(self, with_torch: bool) -> None:
        self.with_torch, self.threads = with_torch, host.requested_threads() or host.usable_cpus()
        if with_torch:
            import torch

            torch.set_num_threads(self.threads)
        threadpoolctl.threadpool_limits(self.threads)

    def source(self) -> data.OnHost:
        """What makes the arrays of one workload."""
        return data.OnHost()

    def contenders(self, problem: Problem) -> dict[str, Contender]:
        field = contenders.on_torch if self.with_torch else contenders.on_arrays
        if not problem.workload.against_float32:
            return field(problem)
        upstream, *arguments = (stored(values, "float32") for values in (problem.upstream, *problem.arguments))
        wide = problem._replace(arguments=tuple(arguments), upstream=upstream)
        return {OURS: field(problem)[OURS], "float32": field(wide)[OURS]}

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

    def autograd_seconds(self, count: int) -> float:
        """The time of a step that does nothing, with `count` gradients."""
        return min(self.burst(limits.empty_step(count), 0.01) for _ in range(3)) if self.with_torch and count else 0

    def aims(self, problem: Problem) -> tuple[float, float] | None:
        """The floor and the goal of the speed-up, where the peers are those that they refer to."""
        return (problem.workload.floor, problem.workload.goal) if self.with_torch else None

    def limit_aims(self, problem: Problem) -> tuple[float, float] | None:
        """The floor and the goal of the limit over our time, where there are any."""
        workload, tests = problem.workload, problem.suite
        streams = not (tests.flops or tests.reference_updates)
        is_large = workload.dtype == "float32" and math.prod(workload.shape) >= _LARGE
        return (0, _LARGE_GOAL) if self.with_torch and streams and is_large else None


class _DeviceTimer(Timer):
    def _copy(self) -> tuple[Callable[[], Any], int]:
        """A copy within the device, and its size."""
        raise NotImplementedError

    def bytes_per_second(self) -> float:
        copy, size = self._copy()
        return 2 * size / min(self.burst(copy, 0.05) for _ in range(3))

    def flops_per_second(self) -> None:
        return None

    def autograd_seconds(self, count: int) -> float:
        return 0


class CudaTimer(_DeviceTimer):
    """Tensors that are made and compared on the GPU, and timed by CUDA events."""

    rows, burst_seconds, device = CUDA_ROWS, 0.02, "cuda"

    def __init__(self, with_torch: bool) -> None:
        super().__init__(with_torch)
        if with_torch:
            import torch
        if not with_torch or not torch.get_device_module(self.device).is_available():
            raise SetupError("the peers on cuda are PyTorch's: install a build of PyTorch that can use this GPU")
        torch.set_float32_matmul_precision("highest")  # no TF32
        # PyTorch works on the default stream too.
        self._torch, self._stream = torch, cuda.TimedStream(cuda.default_stream())

    def source(self) -> data.OnHost:
        return data.OnDevice(self.device)

    def contenders(self, problem: Problem) -> dict[str, Contender]:
        return contenders.on_torch(problem, self.device)

    def burst(self, call: Callable[[], Any], seconds: float) -> float:
        return self._stream.seconds(call, max(int(seconds / self._stream.seconds(call, 1)), 1))

    def memory(self, call: Callable[[], Any]) -> int:
        allocator = self._torch.cuda
        allocator.reset_peak_memory_stats()
        before = allocator.memory_allocated()
        call()
        return int(allocator.max_memory_allocated() - before)

    def _copy(self) -> tuple[Callable[[], Any], int]:
        source, copy = (self._torch.ones(limits.COPIED_BYTES // 2, device=self.device) for _ in range(2))
        return lambda: copy.copy_(source), source.nbytes

    def aims(self, problem: Problem) -> tuple[float, float]:
        if problem.operator.name == "mul":
            return (0.55, 0.9) if problem.workload.dtype in dtypes.HALVES else (0.7, 1)
        return (0.6, 1) if problem.suite.flops else (1, 1.4)

    def limit_aims(self, problem: Problem) -> tuple[float, float] | None:
        return None if problem.suite.flops else (0.75, 0.92)


class _OpenClTimer(_DeviceTimer):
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


def for_target(target: str, with_torch: bool) -> Timer:
    """The timer of a target that this machine can use."""
    places.for_host_arrays(target)
    return {"llvm": Timer, "cuda": CudaTimer, "opencl": _OpenClTimer}[target](with_torch)
