"""The kernels that this process has loaded."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Protocol

from tvmops.runtime.spec import Entry, KernelSpec

#: Takes the slots of an entry's parameters, after a `Stream` on a device that has them.
#: Returns 0, or 1 where the input broke a requirement of the compute.
Kernel = Callable[..., int]


class Device(Protocol):
    """Something that runs kernels. There is one object for each, so identity tells whether two share their memory."""

    target: str
    #: For messages.
    name: str
    has_float64: bool

    @property
    def model(self) -> str:
        """What the maker calls it."""

    @property
    def arch(self) -> str:
        """The architecture to build for."""

    def load(self, spec: KernelSpec) -> Kernel:
        """The kernel for `spec`, from the cache or newly compiled."""


loaded: dict[tuple[Entry, Device, str, str, str], Kernel] = {}
_loading = threading.RLock()


def _replace_lock() -> None:
    global _loading
    _loading = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)


def specify(entry: Entry, device: Device, dtype: str, precision: str, variant: str) -> KernelSpec:
    """The spec of the kernel that serves a call."""
    return KernelSpec(entry, dtype, precision, variant, device.target, device.arch)


def kernel(entry: Entry, device: Device, dtype: str, precision: str, variant: str = "general") -> Kernel:
    """One of an entry's kernels: from memory, else from disk, else newly compiled."""
    key = (entry, device, dtype, precision, variant)
    if (found := loaded.get(key)) is None:
        with _loading:
            if (found := loaded.get(key)) is None:
                found = loaded[key] = device.load(specify(*key))
    return found
