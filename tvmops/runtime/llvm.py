"""Load and launch CPU kernels.

A kernel library exports ``tvmops_run(frame)`` and ``tvmops_workspace_size(frame)``, where the frame is the plan's
header followed by the entry's parameters. One packed argument keeps a call through ctypes below a microsecond.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from pathlib import Path

from tvmops import system
from tvmops.formats.spec import Entry, Kernel, KernelSpec
from tvmops.runtime import host, jit
from tvmops.runtime.bundles import Code

LAUNCHER_SOURCE = Path(__file__).with_name("launcher.c")
_OMP_PAUSE_SOFT = 1


def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _build_launcher() -> bytes:
    from tvmops.compiler import toolchain

    return toolchain.link({"launcher.c": LAUNCHER_SOURCE.read_text()})


@functools.cache
def _openmp() -> ctypes._NamedFuncPointer | None:
    """The function that runs work on the OpenMP team of PyTorch, which is loaded. Only Linux's is GNU's."""
    if system.OWN != system.LINUX:
        return None
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        parallel, pause = library.GOMP_parallel, library.omp_pause_resource_all
    except (OSError, AttributeError):
        return None
    if system.is_forked():
        return None
    # A child would wait for ever for the team's threads, and it may be a call of ours that has started them. Paused,
    # they end, and either process starts new ones when it next needs them.
    system.around_forks(before=functools.partial(pause, _OMP_PAUSE_SOFT), after_in_child=_openmp.cache_clear)
    return parallel


class Launcher:
    """The library that spreads a kernel's tasks over threads."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.address = ctypes.cast(self._library.tvmops_launch, ctypes.c_void_p).value
        self._is_on_team = False
        # The first count may import a library. That must happen while a kernel is loaded, which a fork waits for.
        host.thread_count()

    def threads(self) -> int:
        """How many threads the next launch may use.

        Where that is PyTorch's number, they are its own, which would otherwise spin on the cores that we need. Asked
        for any other number, OpenMP would end threads and start new ones at every step.
        """
        team = host.torch_threads()
        count = host.requested_threads() or team or host.usable_cpus()
        if (count == team) is not self._is_on_team:
            self._is_on_team = count == team
            self._library.tvmops_use_openmp(_openmp() if count == team else None)
        return count


_launcher_in = functools.cache(Launcher)


@functools.cache
def launcher() -> Launcher:
    """The launcher of the kernels in the cache. A bundle has its own."""
    return Launcher(jit.fetch("launcher", LAUNCHER_SOURCE.read_bytes(), _build_launcher, _open))


class HostKernel:
    """A `Kernel` on the CPU. `run` takes a `frame`, whose second slot is the number of `threads`."""

    def __init__(self, entry: Entry, run: Callable[[bytes], int], launcher: Launcher) -> None:
        self._name, self.run, self.threads = entry.name, run, launcher.threads
        self._pack, self._launcher = struct.Struct("=QqQ" + "".join(entry.slots().values())).pack, launcher.address

    def frame(self, *slots: float) -> bytes:
        return self._pack(self._launcher, self.threads(), 0, *slots)

    def __call__(self, *slots: float) -> int:
        if (status := self.run(self._pack(self._launcher, self.threads(), 0, *slots))) < 0:
            raise MemoryError(f"{self._name} could not allocate its scratch memory")
        return status


class Cpu:
    """This machine's CPU, as a `Device`."""

    target, name, has_float64 = "llvm", "the host", True

    @property
    def model(self) -> str:
        return host.cpu_name()

    @property
    def arch(self) -> str:
        return host.architectures()[-1]

    @property
    def archs(self) -> list[str]:
        return host.architectures()[::-1]

    def load(self, spec: KernelSpec) -> Kernel:
        def build() -> bytes:
            from tvmops.compiler import llvm

            return llvm.build(spec)

        threads = launcher()
        return HostKernel(spec.entry, jit.fetch(spec.name, spec, build, _open).tvmops_run, threads)

    def adopt(self, entry: Entry, code: Code) -> Kernel:
        run, library = code.function()
        return HostKernel(entry, run, _launcher_in(library))


CPU = Cpu()
