"""`verify` notices a fault in any operator: in its functions, its autograd and each result of each kernel."""

import copy
import ctypes
import dataclasses
import functools
import math
from unittest import mock

import numpy as np
import pytest

from calls import CHECKED_IN_CI, FORMULAS, HEADS
from helpers import replace_function
from tvmops import dtypes, nested, ops
from tvmops.aot import interface
from tvmops.arrays.array import Array
from tvmops.arrays.context import under_tracer
from tvmops.checks import accuracy, suite, suites
from tvmops.checks.suite import Exact
from tvmops.runtime import kernels
from tvmops.tracing import replay, watching
from tvmops.tracing.call import Call
from tvmops.tracing.stand_in import StandIn

pytestmark = pytest.mark.slow

OPERATORS = {name: ops.catalogue()[name] for name in CHECKED_IN_CI}
DIFFERENTIABLE = [name for name in OPERATORS if not name.endswith("_")]
FUNCTIONS = [(name, function) for name, operator in OPERATORS.items() for function in operator.functions]
FACTOR = 1.01
ROUNDING = [
    *(f"{name}.slopes.general.float32" for name in HEADS[:2]),
    *(f"linear_divergence.both.{variant}.float32" for variant in ("forward", "reverse", "mixture")),
    "linear_cross_entropy.steepen.general.float32",
]
#: No operator reads these results of these kernels, so no fault in them can reach a user of Python.
UNREAD = {
    "p_norm.forward.0.float32": {"carried"},
    "p_norm.forward.1.float32": {"carried"},
    "softmax_cross_entropy.both.dense.float32": {"divisor"},
    "softmax_focal_loss.both.class.float32-wide": {"divisor", "peak", "peak_slope", "label_slope"},
    # Only calls in bfloat16 read these, and `test_a_fault_in_the_rounded_gradient` has those.
    **{name: {"rounded"} for name in ROUNDING},
    # Only an array of another type gets its gradient from these.
    **{f"{name}.sum.general.float32": {"as_float16", "as_bfloat16", "as_float64"} for name in FORMULAS},
}


@functools.cache
def without_a_fault(operator):
    """Each case that `verify` runs in float32, the smaller first, with the kernels that it launches."""
    runs, trial = [], accuracy._Trial

    def noting(operator, case, *rest):
        runs.append((copy.deepcopy(case), set()))
        return trial(operator, case, *rest)

    with mock.patch.object(accuracy, "_Trial", noting), watching.launches(lambda form, _: runs[-1][1].add(form)):
        assert accuracy.verify(operator, "float32").passed
    return sorted(runs, key=lambda run: sum(values.size for values in nested.present(run[0].arguments)))


def cases(operator, form=None):
    """Those that launch `form`, or all. Some operators change their arguments, so these are copies."""
    return (copy.deepcopy(case) for case, forms in without_a_fault(operator) if form is None or form in forms)


def failures(operator, candidates):
    """The functions that `verify` finds wrong, on the first of these cases where it finds any."""
    tests = suites.load(operator)
    for case in candidates:
        alone = dataclasses.replace(tests, cases=lambda *_, case=case: [case])
        with (
            mock.patch.object(suites, "load", return_value=alone),
            mock.patch.object(accuracy, "_other_reductions", return_value=[]),
        ):
            report = accuracy.verify(operator, "float32")
        if wrong := {name for name, found in report.worst.items() if found.share > 1}:
            assert not report._replace(required=[]).passed
            return wrong
    return set()


def spoil(result):
    values = result.view() if isinstance(result, Array) else result
    values[...] = values * FACTOR if values.dtype.kind == "f" else values + 1


def spoiling(function, position, when=lambda *_: True):
    """`function`, with one of its results a little wrong."""

    @functools.wraps(function)
    def planted(*arguments, **options):
        result = function(*arguments, **options)
        if when(*arguments) and (chosen := nested.listed(result)[position:][:1]) and chosen[0] is not None:
            spoil(chosen[0])
        return result

    return planted


@pytest.mark.parametrize(("operator", "function"), FUNCTIONS, ids=[function.__name__ for _, function in FUNCTIONS])
def test_a_fault_in_any_result_of_a_function(operator, function, monkeypatch):
    gradients = {"mul": 2, "linear": 3, **dict.fromkeys(HEADS, 3)}.get(operator, 1)
    gradients = len(OPERATORS[operator].differentiable) if operator in FORMULAS else gradients
    results = {"linear_token_stats": 6, "linear_divergence": 2}.get(operator, 1)
    count = {"": results, "_grad": gradients, "_and_grad": results + gradients}[
        function.__name__.removeprefix(operator)
    ]
    for position in range(count):
        planted = spoiling(
            function, position, lambda *given: given and not isinstance(nested.listed(given[0])[0], Array)
        )
        candidates = cases(operator)
        replace_function(monkeypatch, operator, planted)
        assert failures(operator, candidates) == {function.__name__}, position


def planted_in_autograd(method, plant):
    """A patch of that method of every `Call`, which only autograd sees."""
    record = StandIn.record

    def planted(self, call, inputs):
        setattr(call, method, plant(getattr(call, method)))
        return record(self, call, inputs)

    assert hasattr(Call, method)
    return mock.patch.object(StandIn, "record", planted)


def second_time(backward):
    calls = []
    return spoiling(backward, 0, lambda *_: calls.append(1) or len(calls) == 2)


def ignoring_upstream(backward):
    def planted(upstream, *rest):
        return backward(nested.each(lambda one: replay.put(one.place, np.ones(one.shape, one.dtype)), upstream), *rest)

    return planted


AUTOGRAD_FAULTS = {
    "forward": ("forward", lambda forward: spoiling(forward, 0)),
    "backward": ("backward", lambda backward: spoiling(backward, 0)),
    "last gradient": ("backward", lambda backward: spoiling(backward, -1)),
    "no gradient": ("backward", lambda backward: lambda *given: (None,) * len(backward(*given))),
    "upstream of ones": ("backward", ignoring_upstream),
    "second backward": ("backward", second_time),
    "traced backward": ("backward", lambda backward: spoiling(backward, 0, lambda *_: under_tracer.get())),
}


@pytest.mark.parametrize("fault", AUTOGRAD_FAULTS)
@pytest.mark.parametrize("operator", DIFFERENTIABLE)
def test_a_fault_that_only_autograd_meets(operator, fault):
    candidates = cases(operator)
    with planted_in_autograd(*AUTOGRAD_FAULTS[fault]):
        assert failures(operator, candidates) == {f"{operator} with autograd"}


def with_a_wrong_array(faulty, name):
    """An interceptor whose kernel `faulty` leaves its array `name` a little wrong."""
    use = interface.uses(faulty)[name]

    def run(kernel, *slots):
        status, named = kernel(*slots), dict(zip(faulty.entry.slots(), slots, strict=True))
        size = math.prod(named[axis] for axis in use.axes) * dtypes.ITEMSIZE[use.dtype]
        if named[name] and size:
            values = np.frombuffer((ctypes.c_char * size).from_address(named[name]), use.dtype)
            with np.errstate(all="ignore"):
                values[...] = values // 2 if use.dtype in dtypes.INTEGERS else values * FACTOR if values.any() else 1
        return status

    def supply(form, device):
        kernel = kernels.usual(form, device)
        return functools.partial(run, kernel) if form == faulty else kernel

    return supply


@pytest.mark.parametrize("entry", [e for each in OPERATORS.values() for e in each.own_entries], ids=lambda e: e.name)
def test_a_fault_in_each_result_of_each_kernel(entry):
    missed = []
    for form in (form for form in entry.forms("llvm") if form.dtype == "float32"):
        for name in {name for name, use in interface.uses(form).items() if use.written} - UNREAD.get(form.name, set()):
            candidates = cases(entry.operator, form)
            with kernels.intercepted(with_a_wrong_array(form, name)):
                if not failures(entry.operator, candidates):
                    missed.append(f"{name} of {form.name}")
    assert missed == []


@pytest.mark.parametrize("name", ROUNDING)
def test_a_fault_in_the_rounded_gradient(name):
    operator = name.partition(".")[0]
    (form,) = (form for entry in OPERATORS[operator].entries for form in entry.forms("llvm") if form.name == name)
    with kernels.intercepted(with_a_wrong_array(form, "rounded")):
        assert not accuracy.verify(operator, "bfloat16").passed


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("operator", OPERATORS)
def test_kernels_that_write_nothing(operator):
    candidates = cases(operator)
    with kernels.intercepted(lambda *_: lambda *_: 0):
        assert failures(operator, candidates)


def test_a_function_that_changes_its_input_or_narrows_its_result(monkeypatch):
    right = OPERATORS["mul"].functions[0]

    def changing(x, y, **options):
        if isinstance(x, np.ndarray):
            x[...] = 0
        return right(x, y, **options)

    def narrowing(x, y, **options):
        result = right(x, y, **options)
        return result.astype(np.float16) if isinstance(result, np.ndarray) else result

    for planted in (changing, narrowing):
        replace_function(monkeypatch, "mul", functools.wraps(right)(planted))
        case = suite.Case((np.ones((7, 3), np.float32), np.ones((3, 5), np.float32)), {})
        (name, found), *_ = accuracy._Trial("mul", case, "float32", np.random.default_rng(0), "llvm").forward()
        assert (name, found.share) == ("mul", math.inf)


def test_a_kernel_that_has_no_work_is_not_reached():
    empty = suite.Case((np.ones((0, 3), np.float32),), {})
    with mock.patch.object(
        suites, "load", return_value=dataclasses.replace(suites.load("label_smooth"), cases=lambda *_: [empty])
    ):
        report = accuracy.verify("label_smooth", "float32")
    assert report.unchecked == ["label_smooth.forward.general.float32", "label_smooth.gradient.general.float32"]
    assert not report.passed


def test_an_error_that_is_nan_fails():
    exact = Exact(np.ones(1), np.ones(1), slack=math.inf)
    assert accuracy.deviation(np.float32([np.nan]), exact, "float32").share == math.inf
