"""Measure the memory that a call needs at its peak."""

from __future__ import annotations

import contextlib
import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

from tvmops import system
from tvmops.runtime import pool


def _status(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(name)).split()[1])


def peak_extra(call: Callable[[], object]) -> int | None:
    """How far `call` raises the process's resident memory, in bytes, or None where the system does not tell.

    Whatever tvmops and ``malloc`` keep for reuse is given back first, so that results count in full.
    """
    if system.OWN != system.LINUX:
        return None
    gc.collect()
    pool.clear()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark, see proc_pid_clear_refs(5)
        before = _status("VmRSS")
    except OSError:
        return None
    result = call()
    peak = _status("VmHWM")
    del result
    return max(peak - before, 0)
