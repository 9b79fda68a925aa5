"""Time `mul` at 30 random shapes in float32 and in bfloat16, and then tune the five worst for a minute each.

python tools/bench_mul.py [--seed N] [--no-tuning]

It reads no tuning log. It fails if a type's geometric mean is under 1, or a step of over 100 µs is under 0.8.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from tvmops.bench import benchmark, timers
from tvmops.bench.contenders import OURS
from tvmops.checks import mul
from tvmops.cli import bench
from tvmops.runtime import kernels, tuned

FOLDER = Path("build/mul")
SHAPES, LONGEST, TYPES = 30, 8192, ("float32", "bfloat16")
FLOOR, SHORTEST_STEP, WORST, TUNING_SECONDS = 0.8, 100e-6, 5, 60


def draw(seed):
    """Rows, depth and columns, each log-uniform."""
    sides = np.exp(np.random.default_rng(seed).uniform(0, math.log(LONGEST), (SHAPES, 3)))
    return [tuple(shape) for shape in sides.round().astype(int).tolist()]


def measure(shape, dtype, logs=()):
    with mock.patch.object(tuned, "shipped_logs", list), mock.patch.object(tuned, "user_logs", lambda: list(logs)):
        kernels.forget()
        problem = benchmark.problem_of("mul", mul.workload(shape[:2], shape[2], FLOOR, 1, dtype=dtype), quick=False)
        result = benchmark.compare(problem, timers.for_target("llvm", with_torch=True), quick=False)
    print(f"{dtype} {'×'.join(map(str, shape))}: {result.ratio():.2f}× against {result.peer()}", file=sys.stderr)
    return result


def tune(shape, dtype):
    """The log of a job on one step."""
    calls, log = (FOLDER / f"{dtype}-{'x'.join(map(str, shape))}.{kind}.jsonl" for kind in ("calls", "log"))
    calls.write_text(json.dumps({"call": "mul", "x": f"{dtype}{[*shape[:2]]}", "y": f"{dtype}{[*shape[1:]]}"}))
    log.unlink(missing_ok=True)
    options = ["--workloads", calls, "--log", log, "--time-limit", str(TUNING_SECONDS)]
    subprocess.run([sys.executable, "-m", "tvmops", "tune", *options], check=True, stdout=sys.stderr)
    return log


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-tuning", action="store_true")
    options = parser.parse_args()
    results = {(shape, dtype): measure(shape, dtype) for dtype in TYPES for shape in draw(options.seed)}
    bench.show(list(results.values()))
    has_failed = False
    for dtype in TYPES:
        own = [result for result in results.values() if result.dtype == dtype]
        mean = statistics.geometric_mean(result.ratio() for result in own)
        least = min(result.ratio() for result in own if result.timings[OURS].step > SHORTEST_STEP)
        print(f"{dtype}: the geometric mean is {mean:.2f}×, and the least of the steps over 100 µs {least:.2f}×")
        has_failed |= mean < 1 or least < FLOOR
    FOLDER.mkdir(parents=True, exist_ok=True)
    for shape, dtype in [] if options.no_tuning else sorted(results, key=lambda key: results[key].ratio())[:WORST]:
        before, after = results[shape, dtype].ratio(), measure(shape, dtype, [tune(shape, dtype)]).ratio()
        print(f"{dtype} {'×'.join(map(str, shape))}: {before:.2f}× untuned, {after:.2f}× after tuning")
    return has_failed


if __name__ == "__main__":
    wanted = {name: value for name, value in (os.environ | benchmark.ENVIRONMENT).items() if value is not None}
    if wanted != dict(os.environ):
        # OpenBLAS has read its settings by now.
        os.execve(sys.executable, sys.orig_argv, wanted)
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
