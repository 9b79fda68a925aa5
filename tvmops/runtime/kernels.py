"""The kernels that this process has loaded."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from tvmops.runtime import host, llvm
from tvmops.runtime.spec import Entry, KernelSpec

#: Takes the slots of an entry's parameters. Returns 0, or 1 where the input broke a requirement of the compute.
Kernel = Callable[..., int]


class Backend(NamedTuple):
    """How one target names this machine's device and loads a kernel for it."""

    arch: Callable[[], str]
    load: Callable[[KernelSpec], Kernel]


TARGETS = ("llvm", "cuda", "opencl")
BACKENDS = {"llvm": Backend(lambda: host.architectures()[-1], llvm.load)}

loaded: dict[tuple[Entry, str, str, str, str], Kernel] = {}
_loading = threading.RLock()


def _replace_lock() -> None:
    global _loading
    _loading = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)


def kernel(entry: Entry, target: str, dtype: str, precision: str, variant: str = "general") -> Kernel:
    """One of an entry's kernels: from memory, else from disk, else newly compiled."""
    key = (entry, target, dtype, precision, variant)
    if (found := loaded.get(key)) is None:
        with _loading:
            if (found := loaded.get(key)) is None:
                backend = BACKENDS[target]
                found = loaded[key] = backend.load(KernelSpec(entry, dtype, precision, variant, target, backend.arch()))
    return found
