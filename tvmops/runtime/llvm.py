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

from tvmops.runtime import cache, host
from tvmops.runtime.spec import KernelSpec

LAUNCHER_SOURCE = Path(__file__).with_name("launcher.c")


def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _build_launcher() -> bytes:
    from tvmops.compiler import toolchain

    return toolchain.link(LAUNCHER_SOURCE.read_text())


class Launcher:
    """The library that spreads a kernel's tasks over threads."""

    def __init__(self) -> None:
        self._library = cache.fetch("launcher", None, _build_launcher, _open)
        self.address = ctypes.cast(self._library.tvmops_launch, ctypes.c_void_p).value
        self.seen_torch = False
        self.shares_openmp = False

    def join_torch(self) -> None:
        """Run on PyTorch's OpenMP team, whose idle threads would otherwise spin on the cores that we need."""
        extension = getattr(sys.modules.get("torch._C"), "__file__", None)
        self.seen_torch = extension is not None
        if extension is None or host.is_forked():
            return
        with contextlib.suppress(OSError, AttributeError):
            self._library.tvmops_use_openmp(ctypes.CDLL(extension).GOMP_parallel)
            self.shares_openmp = True


launcher = functools.cache(Launcher)


def _load(spec: KernelSpec) -> Callable[..., int]:
    """The kernel for `spec`, as a function from the entry's slots to a status."""

    def build() -> bytes:
        from tvmops.compiler import llvm

        return llvm.build(spec)

    threads = launcher()
    run = cache.fetch(spec.name, spec, build, _open).tvmops_run
    pack = struct.Struct("=QqQ" + "".join(spec.entry.slots().values())).pack
    address, thread_count, modules = threads.address, host.thread_count, sys.modules

    def call(*slots: float) -> int:
        if not threads.seen_torch and "torch" in modules:
            threads.join_torch()
        status: int = run(pack(address, thread_count(), 0, *slots))
        if status < 0:
            raise MemoryError(f"{spec.entry.name} could not allocate its scratch memory")
        return status

    return call


class Cpu:
    """This machine's CPU, as a `Device`."""

    target, name, has_float64 = "llvm", "the host", True
    load = staticmethod(_load)

    @property
    def model(self) -> str:
        return host.cpu_name()

    @property
    def arch(self) -> str:
        return host.architectures()[-1]


CPU = Cpu()
