"""Time one workload beside its peers."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import numpy as np

from tvmops import ops
from tvmops.bench import data, drop_ins, limits, steal, timers
from tvmops.bench.contenders import OURS, Contender, Problem, as_numpy
from tvmops.checks import suites
from tvmops.checks.suite import Benchmark
from tvmops.errors import Error
from tvmops.nested import each, listed

#: Set for the measuring process before it starts. They give the peers their best; None unsets a variable.
ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "OPENBLAS_CORETYPE": None, "OPENBLAS_L2_SIZE": None}

_QUICK_ELEMENTS = 2_000_000
#: As mixed-precision training does, which keeps the float16 gradient of a mean from underflowing.
_LOSS_SCALE = 65536
#: OpenBLAS pays for no autograd, so beside PyTorch it is a peer only where its step takes more seconds than this.
_SHORTEST_BLAS_STEP = 1e-3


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
    #: The least seconds of a step on this machine, and what sets them: "memory", "arithmetic" or "autograd".
    limit: float | None
    limited_by: str | None
    #: The floor and the goal of the speed-up, where this run can be held to them.
    aims: tuple[float, float] | None
    #: The same for the limit over our time. A floor of 0 is none.
    limit_aims: tuple[float, float] | None
    #: The share of the CPUs' time that was stolen during the turns.
    steal: float | None

    def peer(self, measure: str = "step") -> str:
        """The fastest peer."""
        return min((name for name in self.timings if name != OURS), key=lambda n: getattr(self.timings[n], measure))

    def ratio(self, measure: str = "step") -> float:
        """The fastest peer's time over ours."""
        return float(getattr(self.timings[self.peer(measure)], measure) / getattr(self.timings[OURS], measure))


def workloads(operator: str) -> tuple[Benchmark, ...]:
    """The benchmarks of an operator, and then those of its drop-ins."""
    return *suites.load(operator).benchmarks, *drop_ins.BENCHMARKS.get(operator, ())


def applies(workload: Benchmark, target: str, with_torch: bool) -> bool:
    """Whether a workload is one for this target, this CPU and these peers."""
    lacks_flag = target == "llvm" and workload.cpu_flag and not limits.has_cpu_flag(workload.cpu_flag)
    return target in workload.targets and not lacks_flag and (with_torch or not workload.drop_in)


def problem_of(
    operator: str,
    workload: Benchmark,
    quick: bool,
    rows: float = 1,
    target: str = "llvm",
    source: data.OnHost | None = None,
) -> Problem:
    """A workload's arguments, with `rows` times its rows."""
    source, shape = source or data.OnHost(), (round(rows * workload.shape[0]), *workload.shape[1:])
    if quick:
        shape = (max(min(shape[0], workload.quick_rows or _QUICK_ELEMENTS // math.prod(shape[1:])), 1), *shape[1:])

    def typed(values: Any) -> Any:
        return source.stored(values, workload.dtype) if data.type_of(values) == "float32" else values

    arguments = tuple(each(typed, one) for one in workload.make(source.random, shape))
    described = ops.catalogue()[operator]
    scale = _LOSS_SCALE if workload.dtype == "float16" and workload.options.get("reduction") == "mean" else 1

    def drawn(shape: Any, dtype: str) -> Any:
        return source.stored(source.random.uniform(0.5, 1.5, shape) * scale, dtype)

    if workload.drop_in:
        upstream = drawn((), workload.dtype)
    else:
        results = described.functions[0](*arguments, **workload.options, target=target)
        upstream = each(lambda result: drawn(result.shape, data.type_of(result)), results)
    return Problem(described, suites.load(operator), workload, arguments, upstream)


def _gap(mine: Any, theirs: Any) -> float:
    """The relative distance of two results. Tensors are compared where they are."""
    if hasattr(mine, "detach") and hasattr(theirs, "detach"):
        mine, theirs = mine.detach().float(), theirs.detach().float()
        return float((mine - theirs).abs_().sum() / mine.abs().sum())
    mine, theirs = as_numpy(mine), as_numpy(theirs)
    return float(np.abs(mine - theirs).sum(dtype=np.float64) / np.abs(mine).sum(dtype=np.float64))


def _check_agreement(workload: Benchmark, field: dict[str, Contender]) -> None:
    """This guards against timing different work. The peers' own rounding sets the threshold; see `verify` for ours."""
    ours = field[OURS].step()
    for name in [name for name in field if name != OURS]:
        for mine, theirs in zip(listed(ours), listed(field[name].step()), strict=True):
            if not (gap := _gap(mine, theirs)) < (5e-3 if workload.dtype == "float32" else 2e-2):
                raise Error(f"{workload.name}: tvmops and {name} differ by {gap:.1e}, so they were not timed")


def settle() -> None:
    """Wait until the last contender's threads have stopped spinning."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def _limit(problem: Problem, timer: timers.Timer) -> tuple[float, str] | None:
    """The longest of the times that a step cannot do without, and its name."""
    arguments, tests, times = problem.arguments, problem.suite, {}
    if tests.flops:
        if not (rate := timer.flops_per_second()):
            return None
        times["arithmetic"] = tests.flops(*arguments) * (1 + tests.differentiable) / rate
    passes = 3 if tests.reference_updates else 2 if tests.differentiable and tests.gradient_reads_inputs else 1
    inputs = sum(values.nbytes for values in listed(arguments)) * passes
    gradients = sum(values.nbytes for values in arguments[: tests.differentiable])
    times["memory"] = (
        inputs + gradients + 2 * sum(one.nbytes for one in listed(problem.upstream))
    ) / timer.bytes_per_second()
    times["autograd"] = timer.autograd_seconds(tests.differentiable)
    return max((seconds, name) for name, seconds in times.items())


def measure(operator: str, number: int, target: str, with_torch: bool, quick: bool) -> Result:
    """Time the operator's workload of that number."""
    workload, timer = workloads(operator)[number], timers.for_target(target, with_torch)
    return compare(problem_of(operator, workload, quick, timer.rows, target, timer.source()), timer, quick)


@np.errstate(over="ignore")  # NumPy's usual sigmoid overflows at saturated logits, on its way to the right value.
def compare(problem: Problem, timer: timers.Timer, quick: bool) -> Result:
    """Contenders take turns, and each figure is the median turn."""
    operator, workload = problem.operator.name, problem.workload
    field = timer.contenders(problem)
    _check_agreement(workload, field)

    turns: dict[str, list[list[float]]] = {name: [] for name in field}
    start = steal.ticks()
    for _ in range(3 if quick else 7):
        for name, contender in field.items():
            settle()
            turns[name].append([timer.burst(call, 0.02 if quick else timer.burst_seconds) for call in contender])
    stolen, timings = steal.share_since(start), {}
    for name, contender in field.items():
        forward, step = np.median(turns[name], axis=0).tolist()
        if not (name == "numpy" and timer.with_torch and step <= _SHORTEST_BLAS_STEP):
            timings[name] = Timing(forward, step, timer.memory(contender.step))
    aims, limit_aims = (None, None) if quick else (timer.aims(problem), timer.limit_aims(problem))
    settle()
    first, (limit, limited_by) = problem.arguments[0], _limit(problem, timer) or (None, None)
    shape = (sum(math.prod(values.shape) for values in first),) if isinstance(first, list) else tuple(first.shape)
    return Result(operator, workload.name, shape, workload.dtype, timings, limit, limited_by, aims, limit_aims, stolen)
