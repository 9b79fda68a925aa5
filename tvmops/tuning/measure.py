"""Check and time built kernels. This runs in a worker process, and needs no compiler."""

from __future__ import annotations

import ctypes
import functools
import json
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvmops import system
from tvmops.errors import SetupError
from tvmops.formats import buckets
from tvmops.formats.records import Identity
from tvmops.formats.spec import Form, Kernel
from tvmops.formats.workloads import Workload
from tvmops.runtime import cuda, host, kernels, places
from tvmops.runtime.places import Stream
from tvmops.tracing.replay import Launched, Replay
from tvmops.tuning import load
from tvmops.tuning.problem import Problem

#: The least time of one sample, and the most samples of a kernel.
_SAMPLE_SECONDS, _MOST_ROUNDS = 0.001, 400
#: After a pause, the system takes about this long to spread the threads over the cores.
_WARM_SECONDS = 0.02


class Request(NamedTuple):
    """Run a workload with `kernel` replaced, for its launches in the bucket of `sizes`, by each of `contenders`."""

    workload: Workload
    target: str
    kernel: str
    sizes: dict[str, int]
    #: The default build of each kernel that the workload launches, by name.
    defaults: dict[str, bytes]
    contenders: Sequence[bytes] = ()
    #: The contenders take at least `rounds` turns, and go on for `seconds`.
    rounds: int = 0
    seconds: float = 0


def identity(target: str) -> Identity:
    """The device that this process measures."""
    device = places.for_host_arrays(target).device
    return Identity(target, device.model, device.arch, host.thread_count() if target == "llvm" else 0)


_libraries: list[ctypes.CDLL] = []


class _Built(NamedTuple):
    """A `Code` that came as bytes."""

    stored: bytes

    def artifact(self) -> bytes:
        return self.stored

    def function(self) -> tuple[Callable[[bytes], int], ctypes.CDLL]:
        with tempfile.TemporaryDirectory(prefix="tvmops-", ignore_cleanup_errors=True) as folder:
            (path := Path(folder, f"candidate{system.OWN.suffix}")).write_bytes(self.stored)
            _libraries.append(ctypes.CDLL(str(path)))
        # All run on the threads of the first. Threads of their own would spin on each other's cores.
        return _libraries[-1].tvmops_run, _libraries[0]


@functools.lru_cache(maxsize=32)
def _kernel(form: Form, device: kernels.Device, stored: bytes) -> Kernel:
    return device.adopt(form.entry, _Built(stored))


_problems: dict[str, Problem] = {}


def _problem(request: Request) -> Problem:
    """Only the latest is kept, as its reference may take gigabytes."""
    if (key := json.dumps([request.target, request.workload.fields()])) not in _problems:
        _problems.clear()
        _problems[key] = Problem(request.workload, places.for_host_arrays(request.target))
    return _problems[key]


def _run(
    request: Request, replay: Replay, instead: Callable[[Form, kernels.Device, tuple[Any, ...]], int] | None
) -> Any:
    """Run the workload on its default kernels, with `instead` for the launches that the request is about."""
    bucket = buckets.bucket_of(request.sizes)

    def supply(form: Form, device: kernels.Device) -> Kernel:
        def kernel(*slots: Any) -> int:
            if instead and form.name == request.kernel and buckets.holds(bucket, Launched.of(form, slots).sizes):
                return instead(form, device, slots)
            return _kernel(form, device, request.defaults[form.name])(*slots)

        return kernel

    with kernels.intercepted(supply):
        return replay.run()


def _fault(request: Request, stored: bytes) -> str:
    problem = _problem(request)
    _run(request, problem.timed, None)
    return problem.fault(
        _run(request, problem.checked, lambda form, device, slots: _kernel(form, device, stored)(*slots))
    )


def _sample(kernel: Kernel, slots: tuple[Any, ...], repeats: int) -> float:
    if isinstance(slots[0], cuda.TimedStream):
        return slots[0].seconds(lambda: kernel(*slots), repeats)
    finish = slots[0].finish if isinstance(slots[0], Stream) else lambda: None
    finish()
    start = time.perf_counter()
    for _ in range(repeats):
        kernel(*slots)
    finish()
    return (time.perf_counter() - start) / repeats


def _times(request: Request, contenders: Sequence[bytes]) -> list[list[float]]:
    """For each contender, the seconds of all its launches in each round. The order of turns changes every round."""
    launches: list[list[list[float]]] = []
    distinct, order = list(dict.fromkeys(contenders)), random.Random(0)

    def race(form: Form, device: kernels.Device, slots: tuple[Any, ...]) -> int:
        field = [_kernel(form, device, stored) for stored in distinct]
        if isinstance(slots[0], cuda.CudaStream):
            slots = cuda.TimedStream(slots[0]), *slots[1:]
        # The first launch may still compile or page in.
        for kernel in field:
            _sample(kernel, slots, 1)
        warm = time.perf_counter() + _WARM_SECONDS
        while (once := _sample(field[0], slots, 1)) and time.perf_counter() < warm:
            pass
        repeats = int(_SAMPLE_SECONDS / once) + 1
        fitting = min(int(request.seconds / (once * repeats * len(field))), _MOST_ROUNDS)
        samples: list[list[float]] = [[] for _ in field]
        for _ in range(len(launches[0][0]) if launches else max(request.rounds, fitting)):
            for number in order.sample(range(len(field)), len(field)):
                samples[number].append(_sample(field[number], slots, repeats))
        launches.append(samples)
        return 0

    _run(request, _problem(request).timed, race)
    if not launches:
        raise SetupError(f"{request.kernel} is not launched on this device")
    totals = [[sum(each) for each in zip(*own, strict=True)] for own in zip(*launches, strict=True)]
    return [totals[distinct.index(stored)] for stored in contenders]


def cost(request: Request) -> float:
    """Roughly the seconds that the default kernel takes."""
    return min(_times(request, [request.defaults[request.kernel]])[0])


def prepare(request: Request) -> None:
    """Compute the reference, and hold the default kernels to it."""
    if fault := _fault(request, request.defaults[request.kernel]):
        raise SetupError(f"the default kernels are wrong on this device: {fault}")


def compare(request: Request) -> tuple[str, list[list[float]], float]:
    """The first fault of a contender, or "" with the times of the default and of each contender, and the load."""
    for stored in request.contenders:
        if fault := _fault(request, stored):
            return fault, [], 0
    lost = load.watch(host.thread_count() if request.target == "llvm" else 1)
    return "", _times(request, [request.defaults[request.kernel], *request.contenders]), lost()
