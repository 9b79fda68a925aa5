"""Compare results with a reference, by the bounds that the operators promise."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from tvmops import dtypes, nested, ops
from tvmops.arrays.context import under_tracer
from tvmops.checks import suites
from tvmops.checks.suite import Case, Exact, Random, Values, exacts, real, stored
from tvmops.formats.spec import Form
from tvmops.formats.workloads import Several, Shaped, Workload
from tvmops.runtime import kernels, older_bundles, places
from tvmops.tracing import functions, replay, watching
from tvmops.tracing.call import with_gradient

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
    bound = bound * exact.slack + exact.rounding
    allowed = np.where(np.isfinite(exact.magnitude) & (exact.magnitude > floor), bound * exact.magnitude, floor)
    allowed = allowed if exact.allowed is None else np.minimum(exact.allowed, np.finfo(np.float64).max)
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
    got = real(got) if got.dtype.name in dtypes.INTEGERS else got
    floor, limits, value = _floor(exact, dtype), ml_dtypes.finfo(got.dtype), real(got)
    with np.errstate(all="ignore"):
        same = (value == real(stored(exact.value, got.dtype.name))) | (np.isnan(value) & np.isnan(exact.value))
        error = np.where(same & ~np.isfinite(value), 0, np.abs(value - exact.value))
        magnitude = np.where(np.isfinite(exact.magnitude), exact.magnitude, 0)
        allowed = _allowed(exact, dtype, got.dtype.name)
        error = np.where(np.isnan(error), np.inf, error)
        relative = np.where(magnitude > max(floor, float(limits.tiny)), error / magnitude, 0)
        share = float(np.max(error / allowed, initial=0))
        # A NaN would lose against any other error when the worst is taken.
        return Deviation(math.inf if math.isnan(share) else share, float(np.max(relative, initial=0)))


#: The name of a function, and its error in one result.
Finding: TypeAlias = tuple[str, Deviation]
_WRONG = Deviation(math.inf, math.inf)


class _Trial:
    """One case. Each method runs it in one way, and compares every result with the references."""

    def __init__(self, operator: str, case: Case, dtype: str, random: Random, target: str) -> None:
        self._suite, self._dtype, self._random, self._target = suites.load(operator), dtype, random, target
        self._arguments, self._options = case.arguments, {k: v for k, v in case.options.items() if k != "needs"}
        #: Only the companions take it.
        self._needs = {k: v for k, v in case.options.items() if k == "needs"}
        self._function, *self._companions = ops.catalogue()[operator].functions
        self._named = inspect.signature(self._function).bind(*case.arguments, **self._options).arguments
        self._arrays = [one for one in nested.listed([*self._named.values()]) if isinstance(one, np.ndarray)]
        #: Every result so far. Memory is recycled, so a kernel that wrote nothing could pass on one that was dropped.
        self._seen: list[tuple[Exact, Values, Deviation]] = []
        self._result: Any = None

    @functools.cached_property
    def _exact(self) -> list[Exact]:
        with np.errstate(all="ignore"):
            return exacts(self._suite.reference(*self._arguments, **self._options))

    @functools.cached_property
    def _upstream(self) -> Any:
        """A random upstream gradient. Kernels that do nothing show its shape and type, if no call has yet."""
        if (like := self._result) is None:
            with kernels.intercepted(lambda *_: lambda *_: 0):
                like = self._function(*self._arguments, **self._options, target=self._target)

        def drawn(result: Values) -> Values:
            signs = self._random.choice([-1, 1], result.shape)
            return stored(self._random.uniform(0.5, 2, result.shape) * signs, result.dtype.name)

        return nested.each(drawn, with_gradient(like, functions.of(self._function).without_gradient))

    def _gradients_for(self, upstream: Any) -> Sequence[Exact | None]:
        with np.errstate(all="ignore"):
            return self._suite.reference_gradients(upstream, *self._arguments, **self._options, **self._needs)

    @functools.cached_property
    def _gradients(self) -> Sequence[Exact | None]:
        return self._gradients_for(self._upstream)

    def _deviation(self, got: Values | None, exact: Exact | None) -> Deviation:
        if got is None or exact is None:
            return Deviation(0, 0) if got is None and exact is None else _WRONG
        # A half type has a wider bound, which a result must not earn by having the wrong type.
        if got.dtype.name in dtypes.HALVES and got.dtype not in [one.dtype for one in self._arrays]:
            return _WRONG
        same = (found for wanted, other, found in self._seen if wanted is exact and _bits(other) == _bits(got))
        self._seen.append((exact, got, next(same, None) or deviation(got, exact, self._dtype)))
        return self._seen[-1][2]

    def _compared(self, name: str, got: Any, exact: Sequence[Exact | None]) -> list[Finding]:
        return [(name, self._deviation(*pair)) for pair in zip(nested.listed(got), exact, strict=True)]

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, list[Finding]]:
        """The result, and a finding if the call has changed its inputs. The references would follow such a change."""
        before = [*map(_bits, self._arrays)]
        result = function(*arguments, **options, **self._options, target=self._target)
        return result, [(function.__name__, _WRONG)] * (before != [*map(_bits, self._arrays)])

    def forward(self) -> list[Finding]:
        result, changed = self._call(self._function, *self._arguments)
        self._result = result
        return changed + self._compared(self._function.__name__, result, self._exact)

    def in_place(self) -> list[Finding]:
        assert self._suite.reference_updates
        with np.errstate(all="ignore"):
            exact = [*self._exact, *self._suite.reference_updates(*self._arguments, **self._options)]
        result = self._function(*self._arguments, **self._options, target=self._target)
        return self._compared(self._function.__name__, [result, *self._arguments[0]], exact)

    def gradient(self) -> list[Finding]:
        inputs = self._arguments if self._suite.gradient_reads_inputs else ()
        got, changed = self._call(self._companions[0], self._upstream, *inputs, **self._needs)
        return changed + self._compared(self._companions[0].__name__, got, self._gradients)

    def fused(self) -> list[Finding]:
        scale = float(self._random.uniform(2, 8))
        got, changed = self._call(self._companions[1], *self._arguments, grad_scale=scale, **self._needs)
        exact = [*self._exact, *self._gradients_for(np.float64(scale))]
        return changed + self._compared(self._companions[1].__name__, got, exact)

    def autograd(self, backward_passes: int = 1) -> list[Finding]:
        """A forward pass that is followed by a backward pass may leave it some work, and take other kernels."""
        left, upstreams, count = iter(self._arrays), iter(nested.listed(self._upstream)), len(self._exact)

        def shaped(value: Any) -> Any:
            if isinstance(value, list):
                return Several(map(shaped, value))
            return Shaped(value.dtype.name, value.shape) if isinstance(value, np.ndarray) else value

        def make(name: str, _: Shaped) -> Values:
            return next(upstreams) if name == "grad_output" else np.array(next(left), order="K")

        workload = Workload(
            self._function.__name__, {name: shaped(value) for name, value in self._named.items()} | self._needs
        )
        results = replay.Replay(workload, places.for_host_arrays(self._target), make).run(backward_passes)
        got = [None if result is None else replay.get(result) for result in results]
        # A tracer gets zeros where a formula has no gradient, and a call without any has no backward pass.
        pairs = itertools.zip_longest(got[count:], self._gradients)
        got[count:] = [None if exact is None and one is not None and not one.any() else one for one, exact in pairs]
        return self._compared(f"{self._function.__name__} with autograd", got, [*self._exact, *self._gradients])

    def traced(self) -> list[Finding]:
        token = under_tracer.set(True)
        try:
            return self.autograd()
        finally:
            under_tracer.reset(token)

    def calls(self) -> list[Callable[[], list[Finding]]]:
        """One for each function of the operator."""
        if self._suite.reference_updates:
            return [self.in_place]
        return [self.forward, *[self.gradient, self.fused][: len(self._companions)]]

    def backward_passes(self, every_way: bool) -> list[Callable[[], list[Finding]]]:
        """The usual one, and with `every_way` a second one on the same graph and that of a traced program."""
        ways: list[Callable[[], list[Finding]]] = [self.autograd, functools.partial(self.autograd, 2), self.traced]
        return [] if self._suite.reference_updates else ways if every_way else ways[:1]


def _bits(values: Values) -> tuple[object, ...]:
    return values.dtype, values.shape, values.tobytes()


def check(operator: str, case: Case, dtype: str, random: Random, target: str = "llvm") -> list[Finding]:
    """The error of each function of `operator` on `case`, with a random upstream gradient."""
    return [finding for call in _Trial(operator, case, dtype, random, target).calls() for finding in call()]


def through_autograd(operator: str, case: Case, dtype: str, random: Random, target: str) -> list[Finding]:
    """The error of the result and of the gradients that autograd gets, with a random upstream gradient."""
    return _Trial(operator, case, dtype, random, target).autograd()


class LeftOut(Exception):
    """An interceptor raises this for a kernel that is not to be checked. A call that needs it is then passed over."""


class Report(NamedTuple):
    """The verdict on one operator in one type."""

    operator: str
    dtype: str
    cases: int
    #: The kernels that had to be checked, and those that had work in a call whose results were compared.
    required: list[str]
    reached: set[str]
    worst: dict[str, Deviation]

    @property
    def unchecked(self) -> list[str]:
        return [name for name in self.required if name not in self.reached]

    @property
    def passed(self) -> bool:
        return bool(self.worst) and not self.unchecked and all(found.share <= 1 for found in self.worst.values())


def worst_of(findings: Iterable[Finding]) -> dict[str, Deviation]:
    """The worst error of each function."""
    worst: dict[str, Deviation] = {}
    for name, found in findings:
        worst[name] = Deviation(*map(max, found, worst.get(name, found)))
    return worst


def _watched(call: Callable[[], list[Finding]]) -> tuple[list[Finding], set[str]]:
    """The findings of a call, and the kernels that it has given some work."""
    reached = set()

    def note(form: Form, slots: tuple[Any, ...]) -> None:
        if all(replay.Launched.of(form, slots).sizes.values()):
            reached.add(form.name)

    try:
        with watching.launches(note):
            return call(), reached
    except LeftOut:
        return [], set()


def _other_reductions(alike: Sequence[Case]) -> Iterator[Case]:
    """The first of these cases of a loss again, with each reduction that they lack: each has a result of its own."""
    losses = [case for case in alike if "reduction" in case.options and np.size(case.arguments[0])]
    present = {options["reduction"] for _, options in losses if options.get("normalizer") is None}
    for (first, *rest), options in losses[:1]:
        # A sum that is NaN would be right whatever its other terms are.
        finite = first if first is None else np.where(np.isfinite(first), first, np.zeros_like(first))
        for reduction in sorted({"none", "mean"} - present):
            yield Case((finite, *rest), {**options, "reduction": reduction, "normalizer": None})


def verify(
    operator: str, dtype: str, seed: int = 0, target: str = "llvm", needs: Sequence[tuple[bool, ...]] = ()
) -> Report:
    """Run all cases of `operator` in `dtype`: through each of its functions, and through autograd.

    `needs` are further choices of a formula's gradients.
    """
    random = np.random.default_rng(seed)
    cases = list(suites.load(operator).cases(random, dtype))
    choosing = [case for case in cases if "needs" in case.options]
    cases += [Case(arguments, {**options, "needs": one}) for one in needs for arguments, options in choosing]
    findings: list[list[Finding]] = []
    reached: set[str] = set()

    def run(case: Case, every_way: bool) -> frozenset[str]:
        """Gives the kernels of the case's functions."""
        trial = _Trial(operator, case, dtype, random, target)
        with older_bundles.forcing(False):
            direct, backward = [*map(_watched, trial.calls())], [*map(_watched, trial.backward_passes(every_way))]
        with older_bundles.forcing(True):
            backward += map(_watched, trial.calls() if suites.load(operator).has_older_way else ())
        findings.append([finding for found, _ in direct + backward for finding in found])
        reached.update(name for _, names in direct + backward for name in names)
        return frozenset(name for _, names in direct for name in names if not name.startswith("layout."))

    by_kernels: dict[frozenset[str], list[Case]] = {}
    for number, case in enumerate(cases):
        # An odd step meets every layout and reduction of the cases, which repeat with an even period.
        by_kernels.setdefault(run(case, len(cases) < 30 or number % 5 == 0), []).append(case)
    for alike in by_kernels.values():
        for case in _other_reductions(alike):
            run(case, every_way=False)
    entries = ops.catalogue()[operator].own_entries
    required = [form.name for entry in entries for form in entry.forms(target) if form.dtype == dtype]
    return Report(operator, dtype, sum(map(bool, findings)), required, reached, worst_of(itertools.chain(*findings)))
