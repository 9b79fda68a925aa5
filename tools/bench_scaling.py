"""Measure how time and memory grow with ten times the rows. It fails if either grows more than twelvefold.

It takes the first benchmark of each operator, and needs about 12 GB.
"""

import statistics
import sys

from tvmops import ops
from tvmops.evaluation import benchmark, contenders, rigs, suite

LIMIT, TURNS = 12, 5


def measured(rig, operator, workload, share):
    """The seconds of a step and its extra bytes, with that share of the benchmark's rows."""
    problem = benchmark.problem_of(operator, workload, quick=False, rows=share)
    step = rig.contenders(problem)[contenders.OURS].step
    return statistics.median(rig.burst(step, 0.1) for _ in range(TURNS)), rig.memory(step)


if __name__ == "__main__":
    rig, worst = rigs.Rig(with_torch=True), 0
    for operator in sys.argv[1:] or ops.catalogue():
        workload = suite.load(operator).benchmarks[0]
        # Ten copies of a model's gradients would not fit, so there the benchmark is the larger of the two.
        shares = (0.1, 1) if len(workload.shape) == 1 else (1, 10)
        (time, memory), (more_time, more_memory) = (measured(rig, operator, workload, share) for share in shares)
        # Below a megabyte, the resident size tells nothing.
        growth = more_time / time, max(more_memory, 1e6) / max(memory, 1e6)
        worst = max(worst, *growth)
        print(f"{operator:34} time {growth[0]:5.1f}×  memory {growth[1]:5.1f}×", flush=True)
    sys.exit(worst > LIMIT)
