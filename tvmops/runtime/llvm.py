"""Load and launch CPU kernels.

A kernel library exports ``tvmops_run(frame)`` and ``tvmops_workspace_size(frame)``, where the frame is the plan's
header followed by the entry's parameters. One packed argument keeps a call through ctypes below a microsecond.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from pathlib import Path

from tvmops.runtime import host, jit
from tvmops.runtime.bundles import Code
from tvmops.runtime.spec import Entry, Kernel, KernelSpec

LAUNCHER_SOURCE = Path(__file__).with_name("launcher.c")


def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _build_launcher() -> bytes:
    from tvmops.compiler import toolchain

    return toolchain.link({"launcher.c": LAUNCHER_SOURCE.read_text()})


class Launcher:
    """The library that spreads a kernel's tasks over threads."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.address = ctypes.cast(self._library.tvmops_launch, ctypes.c_void_p).value
        self.seen_torch = False

    def join_torch(self) -> None:
        """Run on PyTorch's OpenMP team, whose idle threads would otherwise spin on the cores that we need."""
        extension = getattr(sys.modules.get("torch._C"), "__file__", None)
        self.seen_torch = extension is not None
        if extension is None or host.is_forked():
            return
        with contextlib.suppress(OSError, AttributeError):
            self._library.tvmops_use_openmp(ctypes.CDLL(extension).GOMP_parallel)


_launcher_in = functools.cache(Launcher)


@functools.cache
def launcher() -> Launcher:
    """The launcher of the kernels in the cache. A bundle has its own."""
    return Launcher(jit.fetch("launcher", LAUNCHER_SOURCE.read_bytes(), _build_launcher, _open))


def _kernel(entry: Entry, run: Callable[[bytes], int], threads: Launcher) -> Kernel:
    pack = struct.Struct("=QqQ" + "".join(entry.slots().values())).pack
    address, thread_count, modules = threads.address, host.thread_count, sys.modules

    def call(*slots: float) -> int:
        if not threads.seen_torch and "torch" in modules:
            threads.join_torch()
        status: int = run(pack(address, thread_count(), 0, *slots))
        if status < 0:
            raise MemoryError(f"{entry.name} could not allocate its scratch memory")
        return status

    return call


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
        return _kernel(spec.entry, jit.fetch(spec.name, spec, build, _open).tvmops_run, threads)

    def adopt(self, entry: Entry, code: Code) -> Kernel:
        run, library = code.function()
        return _kernel(entry, run, _launcher_in(library))


CPU = Cpu()
