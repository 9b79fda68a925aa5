"""Sums over all blocks of a launch, and the single values that follow from them.

Each block leaves its share in the workspace. A later kernel that needs the sum adds the shares itself, in a fixed
order, so a sum costs no launch of its own.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence

from tvm import tirx

from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Scalars
from tvmops.schedules.builder import Expr, index
from tvmops.schedules.gpu import collective
from tvmops.schedules.gpu.builder import wide
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.sizes import Count, combine

#: The most threads of the one block that ends a call.
_LAST_THREADS = 512


def most_blocks(program: Program, sums: Sequence[Field], threads: int) -> int:
    """For a launch with these sums. If every block of a later one adds up the shares, they must be few."""
    return 2 * threads if program.widely_read.intersection(sums) else sys.maxsize


class Partials:
    """The shares that `tasks` blocks have of `sums`."""

    def __init__(self, program: Program, sums: Sequence[Field], tasks: Count) -> None:
        self._tasks, self._offsets = tasks, [program.reserve(tasks * 8) for _ in sums]
        for field, offset in zip(sums, self._offsets, strict=True):
            program.scalars[field] = functools.partial(self._read, offset)

    def leave(self, f: Kernel, totals: Sequence[Expr], factor: float = 1) -> None:
        """Store the block's shares, given each thread's and a `factor` on them. All threads must come."""
        for total, offset in zip(totals, self._offsets, strict=True):
            share = collective.across(f, collective.whole_block(f), tirx.Add, "float64", total)
            with f.when(f.thread == 0):
                share = f.arithmetic.binary(tirx.Mul, "float64", share, f.arithmetic.constant(factor, "float64"))
                f.workspace(offset, "float64").store(f.task, share)

    def _read(self, offset: Count, f: Kernel) -> Expr:
        total, tasks = f.zero("float64"), f.slot(self._tasks)
        # Some OpenCL compilers get a barrier under a condition wrong.
        with f.when(tasks > 0) if f.program.machine.has_shuffles else contextlib.nullcontext():
            with f.loop(wide(f.thread), tasks, f.threads) as task:
                share = f.workspace(offset, "float64").load(task)
                total.set(f.arithmetic.binary(tirx.Add, "float64", total.value, share))
            total.set(collective.across(f, collective.whole_block(f), tirx.Add, "float64", total.value))
        return total.value


def schedule_scalars(program: Program, step: Scalars) -> None:
    """Add the one block of `step`, where one of its results is wanted."""
    assert step.require is None, "a device cannot refuse"
    adds = any(field in program.scalars for field in reachable(step.stores.values()))
    threads = min(_LAST_THREADS, program.machine.threads) if adds else 1
    f = program.launch("scalars", combine("||", *map(Count, step.stores)), threads)
    with f.when(f.thread == 0):
        f.store_results(step.stores, [f.values(lambda _: None)], 0, index(1))
