"""Time one workload beside its peers."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np

from tvmops import ops
from tvmops.errors import Error
from tvmops.evaluation import rigs, suite
from tvmops.evaluation.contenders import OURS, Contender, Problem, as_numpy
from tvmops.evaluation.suite import Benchmark, each, listed, stored

#: Set for the measuring process before it starts. They give the peers their best; None unsets a variable.
ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "OPENBLAS_CORETYPE": None, "OPENBLAS_L2_SIZE": None}

_QUICK_ELEMENTS = 2_000_000
#: As mixed-precision training does, which keeps the float16 gradient of a mean from underflowing.
_LOSS_SCALE = 65536


class Timing(NamedTuple):
    """One contender's figures: seconds, and bytes."""

    forward: float
    step: float
    memory: int | None


class Result(NamedTuple):
    """One workload's figures."""

    operator: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    timings: dict[str, Timing]
    #: Seconds that a step would take at the machine's speed of copying, or of multiplying.
    limit: float | None
    #: The speed-up that is required and the one that is aimed at, where this run can be held to them.
    aims: tuple[float, float] | None

    def peer(self, measure: str = "step") -> str:
        """The fastest peer."""
        return min((name for name in self.timings if name != OURS), key=lambda n: getattr(self.timings[n], measure))

    def ratio(self, measure: str = "step") -> float:
        """The fastest peer's time over ours."""
        return float(getattr(self.timings[self.peer(measure)], measure) / getattr(self.timings[OURS], measure))


def problem_of(operator: str, workload: Benchmark, quick: bool, rows: float = 1, target: str = "llvm") -> Problem:
    """A workload's arguments, with `rows` times its rows."""
    random, shape = np.random.default_rng(0), (round(rows * workload.shape[0]), *workload.shape[1:])
    if quick:
        shape = (max(min(shape[0], workload.quick_rows or _QUICK_ELEMENTS // math.prod(shape[1:])), 1), *shape[1:])
    made = workload.make(random, shape)
    arguments = tuple(each(lambda v: stored(v, workload.dtype) if v.dtype == np.float32 else v, one) for one in made)
    described = ops.catalogue()[operator]
    result = described.functions[0](*arguments, **workload.options, target=target)
    scale = _LOSS_SCALE if workload.dtype == "float16" and workload.options.get("reduction") == "mean" else 1
    upstream = stored(random.uniform(0.5, 1.5, result.shape) * scale, result.dtype.name)
    return Problem(described, suite.load(operator), arguments, workload.options, upstream)


def _check_agreement(workload: Benchmark, field: dict[str, Contender]) -> None:
    """This guards against timing different work. The peers' own rounding sets the threshold; see `verify` for ours."""
    ours = [as_numpy(value) for value in field[OURS].step()]
    for name in [name for name in field if name != OURS]:
        for mine, theirs in zip(ours, map(as_numpy, field[name].step()), strict=True):
            gap = np.abs(mine - theirs).sum(dtype=np.float64) / np.abs(mine).sum(dtype=np.float64)
            if not gap < (5e-3 if workload.dtype == "float32" else 2e-2):
                raise Error(f"{workload.name}: tvmops and {name} differ by {gap:.1e}, so they were not timed")


def settle() -> None:
    """Wait until the last contender's threads have stopped spinning."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def _limit(problem: Problem, rig: rigs.Rig) -> float | None:
    arguments, tests = problem.arguments, problem.suite
    if tests.flops:
        rate = rig.flops_per_second()
        return rate and tests.flops(*arguments) * (1 + tests.differentiable) / rate
    passes = 3 if tests.reference_updates else 2 if tests.differentiable and tests.gradient_reads_inputs else 1
    inputs = sum(values.nbytes for values in listed(arguments)) * passes
    gradients = sum(values.nbytes for values in arguments[: tests.differentiable])
    return (inputs + gradients + 2 * problem.upstream.nbytes) / rig.bytes_per_second()


@np.errstate(over="ignore")  # NumPy's usual sigmoid overflows at saturated logits, on its way to the right value.
def measure(operator: str, number: int, target: str, with_torch: bool, quick: bool) -> Result:
    """Time the operator's workload of that number. Contenders take turns, and each figure is the median turn."""
    workload, rig = suite.load(operator).benchmarks[number], rigs.rig(target, with_torch)
    problem = problem_of(operator, workload, quick, rig.rows, target)
    field = rig.contenders(problem)
    _check_agreement(workload, field)

    turns: dict[str, list[list[float]]] = {name: [] for name in field}
    for _ in range(3 if quick else 7):
        for name, contender in field.items():
            settle()
            turns[name].append([rig.burst(call, 0.02 if quick else 0.1) for call in contender])
    timings = {}
    for name, contender in field.items():
        forward, step = np.median(turns[name], axis=0).tolist()
        timings[name] = Timing(forward, step, rig.memory(contender.step))
    aims = None if quick else rig.aims(workload, problem.suite.flops is not None)
    first, limit = problem.arguments[0], _limit(problem, rig)
    shape = (sum(values.size for values in first),) if isinstance(first, list) else first.shape
    return Result(operator, workload.name, shape, workload.dtype, timings, limit, aims)
