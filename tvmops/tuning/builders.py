"""Build candidates in parallel, in worker processes that keep the compiler loaded."""

from __future__ import annotations

import functools
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tvmops.errors import Error
from tvmops.runtime import artifact, host, llvm, tuned
from tvmops.runtime.spec import KernelSpec, Knob
from tvmops.tuning.processes import Worker

_PATIENCE, _MOST_WORKERS = 300, 16


@functools.cache
def _launcher(family: str, portable: bool) -> bytes:
    from tvmops.compiler import toolchain

    return toolchain.link({"launcher.c": llvm.LAUNCHER_SOURCE.read_text()}, family, portable, flags=["-c"])


def build(spec: KernelSpec, portable: bool) -> bytes:
    """The kernel for `spec`, with all that it needs to run. Candidates stay out of the cache."""
    if spec.target != "llvm":
        return artifact.Artifact.from_bytes(artifact.build(spec)).shipped().to_bytes()
    from tvmops.compiler import entry, toolchain
    from tvmops.compiler import llvm as compiler

    (source, kernels), family = compiler.parts(spec), host.family(spec.arch)
    files = {
        "main.c": (entry.PREAMBLE + source).encode(),
        "kernels.o": kernels,
        "launcher.o": _launcher(family, portable),
    }
    return toolchain.link(files, family, portable)


class Builders:
    """With `portable`, what they build is for another machine."""

    def __init__(self, portable: bool) -> None:
        self.count, self._portable = min(host.usable_cpus(), _MOST_WORKERS), portable
        self._workers = [Worker() for _ in range(self.count)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            worker.start()
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.count)

    def _one(self, spec: KernelSpec) -> bytes | Error:
        worker = self._idle.get()
        try:
            return worker.call(_PATIENCE, build, spec, self._portable)
        except Error as error:
            return error
        finally:
            self._idle.put(worker)

    def build(self, specs: Sequence[KernelSpec]) -> list[bytes | Error]:
        """Each kernel, or what kept it from being built."""
        return list(self._threads.map(self._one, specs))

    def knobs(self, spec: KernelSpec) -> tuple[Knob, ...]:
        """The knobs of a kernel."""
        return self._workers[0].call(None, tuned.declared_now, spec)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()
