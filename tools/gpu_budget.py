"""Hold the CUDA kernels of each benchmark case to their budgets, from their machine code. It needs no GPU.

python tools/gpu_budget.py [OPERATOR]... [--arch sm_90]

The status is 1 if a case is beyond a budget. The time on the host is only printed.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import timeit

import torch
from rich.console import Console
from rich.table import Table

from budget import cases, counting, idle_gpu
from tvmops.tracing.prepared import SIGHTINGS

#: A call is timed with at most these rows, since this machine's allocator takes longer for more and a GPU's does not.
_TIMED_ROWS = 8
_COLUMNS = ("Case", "Launches", "Host µs", "Kernel", "Instr./byte", "unaligned", "In flight", "Registers", "Spills")


def host_microseconds(case: cases.Case) -> list[float]:
    """Of a forward call that keeps coming: alone, and recorded by autograd."""
    is_list = case.operator.rstrip("_").endswith("global_norm")
    call, found = case.forward(case.arguments(case.benchmark.shape if is_list else (_TIMED_ROWS, *case.shape[1:]))), []
    with idle_gpu.driver(), idle_gpu.claimed_tensors(0, 0):
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                timeit.timeit(call, number=2 * SIGHTINGS)
                found.append(1e6 * statistics.median(timeit.repeat(call, number=20, repeat=15)) / 20)
    return found


def rows_of(kernels: list[counting.Kernel]) -> list[list[str]]:
    return [
        [
            one.name + " (tensor cores)" * one.has_tensor_cores,
            *([*(f"{figure:.1f}" for figure in one.per_byte), f"{one.in_flight} B"] if one.per_byte else [""] * 3),
            *map(str, one.resources[:2]),
            f"{one.occupancy:.0%}",
            f"{one.blocks:,}",
        ]
        for one in kernels
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR")
    parser.add_argument("--arch", action="append", choices=("sm_80", "sm_90"), help="by default both")
    given, every = parser.parse_args(), cases.every()
    if unknown := sorted(set(given.operators) - {case.operator for case in every}):
        parser.error(
            f"no case is of {unknown[0]!r}; expected one of {', '.join(dict.fromkeys(c.operator for c in every))}"
        )
    chosen = [
        (case, counting.calls_of(case)) for case in every if case.operator in (given.operators or [case.operator])
    ]
    faults, times = [], [" / ".join(f"{one:.0f}" for one in host_microseconds(case)) for case, _ in chosen]
    for arch in given.arch or ("sm_80", "sm_90"):
        counting.prepare((call for _, calls in chosen for call in calls), arch)
        table = Table(*_COLUMNS, "Occupancy", "Blocks", title=arch, box=None, pad_edge=False)
        for (case, calls), time in zip(chosen, times, strict=True):
            launches, kernels = counting.count(calls, arch)
            for number, row in enumerate(rows_of(kernels)):
                table.add_row(*([""] * 3 if number else [case.name, str(launches), time]), *row)
            faults += [f"{arch}, {case.name}: {fault}" for fault in counting.faults(case, launches, kernels)]
        Console(width=200).print(table)
    print("\nHost times are for a forward call without and with autograd, on a driver that does nothing.")
    print("\n".join(["Beyond a budget:", *faults]) if faults else "Every counted budget holds.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
