"""Measure how time and memory grow with ten times the rows. It fails if either grows more than twelvefold.

It takes the first benchmark of each operator that has any, and needs about 12 GB.
"""

import statistics
import sys

from tvmops import ops
from tvmops.bench import benchmark, contenders, timers
from tvmops.checks import suites

LIMIT, TURNS = 12, 7


def growth(timer, operator):
    """How many times longer the larger step takes, in turns that alternate, and how many times the extra bytes."""
    workload = suites.load(operator).benchmarks[0]
    # Ten copies of a model's gradients would not fit, so there the benchmark is the larger of the two.
    shares = (0.1, 1) if len(workload.shape) == 1 else (1, 10)
    problems = (benchmark.problem_of(operator, workload, quick=False, rows=share) for share in shares)
    small, large = (timer.contenders(problem)[contenders.OURS].step for problem in problems)
    time = statistics.median(timer.burst(large, 0.1) / timer.burst(small, 0.1) for _ in range(TURNS))
    # Below a megabyte, the resident size tells nothing.
    return time, max(timer.memory(large), 1e6) / max(timer.memory(small), 1e6)


if __name__ == "__main__":
    timer, worst = timers.Timer(with_torch=True), 0
    for operator in sys.argv[1:] or [name for name in ops.catalogue() if suites.load(name).benchmarks]:
        time, memory = growth(timer, operator)
        worst = max(worst, time, memory)
        print(f"{operator:34} time {time:5.1f}×  memory {memory:5.1f}×", flush=True)
    sys.exit(worst > LIMIT)
