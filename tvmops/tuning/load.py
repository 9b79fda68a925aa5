"""How much of a timing's CPU time other programs have taken."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from tvmops import system
from tvmops.bench import steal

#: Beyond this share, kernels that use fewer threads look better than they are.
TOLERATED = 0.2
#: Begins the detail of a verdict that a later job has to reach again.
BUSY = "the machine was busy"


def _waited() -> float:
    """The seconds for which this process's threads were ready to run and had no CPU, where Linux tells."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def watch(threads: int) -> Callable[[], float]:
    """Gives the share of time that so many threads have lost since now, to other processes or to other guests.

    Only Linux tells. Elsewhere it is 0.
    """
    if system.OWN != system.LINUX:
        return lambda: 0
    start, own, waited, ticks = time.perf_counter(), time.process_time(), _waited(), steal.ticks()

    def share() -> float:
        # Our threads may also wait for each other, and other processes may run on CPUs that we do not need.
        others = (steal.ticks().busy - ticks.busy) / os.sysconf("SC_CLK_TCK") - (time.process_time() - own)
        lost = max(min(_waited() - waited, others), 0) / (time.perf_counter() - start) / threads
        return min(lost + (steal.share_since(ticks) or 0), 1)

    return share


def text(share: float) -> str:
    return f"{BUSY}: other programs took {share:.0%} of the CPUs' time"
