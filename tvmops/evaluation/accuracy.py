"""Compare results with a reference, by the bounds that the operators promise."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tvmops import dtypes, ops
from tvmops.evaluation import replay, suite
from tvmops.evaluation.suite import Case, Exact, Random, Values, real, stored
from tvmops.runtime import kernels, places
from tvmops.runtime.workloads import Shaped, Workload

_FLOAT64_BOUND, _FLOAT64_FLOOR = 1e-12, 1e-290


class Deviation(NamedTuple):
    """The worst error of some results."""

    #: As a share of the bound, so that anything above 1 is a failure.
    share: float
    relative: float


def _floor(exact: Exact, dtype: str) -> float:
    return _FLOAT64_FLOOR if dtype == "float64" else exact.floor


def _allowed(exact: Exact, dtype: str, result_dtype: str) -> Values:
    """The error that each result may have, for inputs of `dtype`."""
    bound, floor = _FLOAT64_BOUND if dtype == "float64" else exact.bound, _floor(exact, dtype)
    allowed = np.where(
        np.isfinite(exact.magnitude) & (exact.magnitude > floor), bound * exact.slack * exact.magnitude, floor
    )
    if result_dtype in dtypes.HALVES:
        limits = ml_dtypes.finfo(dtypes.NUMPY[result_dtype])
        within = np.fmin(np.fmax(np.abs(exact.value), float(limits.tiny)), float(limits.max))
        allowed = allowed + np.exp2(np.floor(np.log2(within))) * float(limits.eps)
    return allowed


class Band:
    """The values that a result may take. A test costs two comparisons, which suits a search that makes many."""

    def __init__(self, exact: Exact, dtype: str, result_dtype: str) -> None:
        with np.errstate(all="ignore"):
            allowed, rounded = _allowed(exact, dtype, result_dtype), real(stored(exact.value, result_dtype))
            # A result that overflows its type must be that infinity.
            value = np.where(np.isinf(rounded), rounded, exact.value)
            self._low, self._high = value - allowed, value + allowed

    def misses(self, got: Values) -> int:
        """How many values lie outside."""
        if got.shape != self._low.shape:
            return max(got.size, 1)
        got = got.astype(np.float32) if got.dtype.name in dtypes.HALVES else got
        inside = (got >= self._low) & (got <= self._high)
        return 0 if inside.all() else int(np.count_nonzero(~inside & ~(np.isnan(got) & np.isnan(self._low))))


def deviation(got: Values, exact: Exact, dtype: str) -> Deviation:
    """How far `got` is from `exact`, for inputs of `dtype`. A NaN, an infinity or a shape must match."""
    if got.shape != np.shape(exact.value):
        return Deviation(math.inf, math.inf)
    floor, limits, value = _floor(exact, dtype), ml_dtypes.finfo(got.dtype), real(got)
    with np.errstate(all="ignore"):
        same = (value == real(stored(exact.value, got.dtype.name))) | (np.isnan(value) & np.isnan(exact.value))
        error = np.where(same & ~np.isfinite(value), 0, np.abs(value - exact.value))
        magnitude = np.where(np.isfinite(exact.magnitude), exact.magnitude, 0)
        allowed = _allowed(exact, dtype, got.dtype.name)
        error = np.where(np.isnan(error), np.inf, error)
        relative = np.where(magnitude > max(floor, float(limits.tiny)), error / magnitude, 0)
        return Deviation(float(np.max(error / allowed, initial=0)), float(np.max(relative, initial=0)))


def _upstream(random: Random, shape: tuple[int, ...], dtype: str) -> Values:
    return stored(random.uniform(0.5, 2, shape) * random.choice([-1, 1], shape), dtype)


def check(
    operator: str, case: Case, dtype: str, random: Random, target: str = "llvm"
) -> Iterator[tuple[str, Deviation]]:
    """The error of each function of `operator` on `case`, with a random upstream gradient."""
    tests, (arguments, options) = suite.load(operator), case
    function, *companions = ops.catalogue()[operator].functions

    def compared(name: str, got: Any, exact: Sequence[Exact | None]) -> Iterator[tuple[str, Deviation]]:
        for values, wanted in zip(suite.listed(got), exact, strict=True):
            if values is None or wanted is None:
                yield name, Deviation(*[0 if values is wanted else math.inf] * 2)
            else:
                yield name, deviation(values, wanted, dtype)

    with np.errstate(all="ignore"):
        exact = tests.reference(*arguments, **options)
        updates = tests.reference_updates(*arguments, **options) if tests.reference_updates else ()
    result = function(*arguments, **options, target=target)
    yield from compared(function.__name__, [result, *(arguments[0] if updates else ())], [exact, *updates])

    upstream = _upstream(random, result.shape, result.dtype.name)
    for gradient in companions[:1]:
        got = gradient(upstream, *(arguments if tests.gradient_reads_inputs else ()), **options, target=target)
        with np.errstate(all="ignore"):
            wanted = tests.reference_gradients(upstream, *arguments, **options)
        yield from compared(gradient.__name__, got, wanted)

    for fused in companions[1:]:
        scale = float(random.uniform(2, 8))
        got = fused(*arguments, grad_scale=scale, **options, target=target)
        with np.errstate(all="ignore"):
            wanted = tests.reference_gradients(np.float64(scale), *arguments, **options)
        yield from compared(fused.__name__, got, [exact, *wanted])


def through_autograd(
    operator: str, case: Case, dtype: str, random: Random, target: str
) -> Iterator[tuple[str, Deviation]]:
    """A loss's forward pass may leave its gradients or a part of their work to backward, which has its own kernels."""
    function, gradient, *_ = ops.catalogue()[operator].functions
    given = dict(zip(inspect.signature(function).parameters, case.arguments, strict=False)) | dict(case.options)
    arrays = {name: np.array(value, order="C") for name, value in given.items() if isinstance(value, np.ndarray)}
    workload = Workload(operator, given | {name: Shaped(one.dtype.name, one.shape) for name, one in arrays.items()})

    def make(name: str, shaped: Shaped) -> Values:
        return arrays[name] if name in arrays else _upstream(random, shaped.shape, shaped.dtype)

    step = replay.Replay(workload, places.for_host_arrays(target), make)
    (_, *gradients), upstream = step.run(), step.values["grad_output"]
    with np.errstate(all="ignore"):
        exact = suite.load(operator).reference_gradients(upstream, *case.arguments, **case.options)
    for got, wanted in zip(gradients, exact, strict=True):
        if got is not None and wanted is not None:
            yield gradient.__name__, deviation(replay.get(got), wanted, dtype)


class Report(NamedTuple):
    """The verdict on one operator in one type."""

    operator: str
    dtype: str
    cases: int
    kernels: int
    #: Kernels that no case reached.
    unchecked: list[str]
    worst: dict[str, Deviation]

    @property
    def passed(self) -> bool:
        return not self.unchecked and all(found.share <= 1 for found in self.worst.values())


def verify(operator: str, dtype: str, seed: int = 0, target: str = "llvm") -> Report:
    """Run all cases of `operator` in `dtype`."""
    random = np.random.default_rng(seed)
    kernels.loaded.clear()
    tests, entries = suite.load(operator), ops.catalogue()[operator].own_entries
    entries, device = tuple(e for e in entries if target in e.targets), places.for_host_arrays(target).device
    cases = list(tests.cases(random, dtype))
    findings: list[tuple[str, Deviation]] = [
        finding for case in cases for finding in check(operator, case, dtype, random, target)
    ]
    # An odd step meets every layout and reduction of the cases, which repeat with an even period.
    for case in [case for case in cases if "reduction" in case.options][:: 1 if len(cases) < 30 else 5]:
        findings += through_autograd(operator, case, dtype, random, target)
    worst: dict[str, Deviation] = {}
    for name, found in findings:
        worst[name] = Deviation(*map(max, found, worst.get(name, found)))
    forms = [form for entry in entries for form in entry.forms(target) if form.dtype == dtype]
    unchecked = [form.name for form in forms if (form.entry, device, *form[1:]) not in kernels.loaded]
    return Report(operator, dtype, len(cases), len(forms), unchecked, worst)
