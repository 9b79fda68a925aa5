"""Steal time: what the host of a virtual machine has given to its other guests."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

#: With a larger share stolen, a timing is not to be trusted.
TOLERATED = 0.03
_STAT = Path("/proc/stat")


class Ticks(NamedTuple):
    """Clock ticks since the system started, over the CPUs that this process may use."""

    stolen: int
    busy: int


def ticks() -> Ticks:
    """The ticks so far, which are 0 where the system does not tell."""
    try:
        lines = [line.split() for line in _STAT.read_text().splitlines()]
    except OSError:
        return Ticks(0, 0)
    names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    # The columns are user, nice, system, idle, iowait, irq, softirq and steal; see proc_stat(5).
    rows = [[*map(int, line[1:9])] for line in lines if len(line) > 8 and line[0] in names]
    return Ticks(sum(row[7] for row in rows), sum(sum(row[:3] + row[5:7]) for row in rows))


def share_since(start: Ticks) -> float | None:
    """The stolen share of the time in which the CPUs had work, or None if they show none."""
    stolen, busy = (now - then for now, then in zip(ticks(), start, strict=True))
    return stolen / (stolen + busy) if stolen + busy else None
