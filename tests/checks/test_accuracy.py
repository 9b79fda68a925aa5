"""Every kernel against the float64 references, and those against arbitrary precision."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest

from calls import CHECKED_IN_CI, FORMULAS
from helpers import TARGETS, assert_accurate, assert_close, marks_of, normal
from tvmops import dtypes, ops
from tvmops.checks import accuracy, suites
from tvmops.checks.suite import Case, Exact, stored

#: CI checks float32 on CUDA for nearly every operator, and these for OpenCL, the other types and each loop pattern.
ON_DEVICES_IN_CI = {
    ("opencl", "label_smooth", "float16"),
    ("opencl", "sigmoid_cross_entropy_with_logits", "float32"),
    ("opencl", "softmax_cross_entropy", "float32"),
    ("opencl", "label_smooth", "float64"),
    ("opencl", "mul", "float16"),
    ("cuda-emulated", "label_smooth", "float16"),
}


def every_kernel():
    for target, operator, dtype in itertools.product(TARGETS, ops.catalogue(), dtypes.FLOATS):
        is_long = target == "llvm" and dtype not in ("float32", "bfloat16")
        is_chosen = (target, operator, dtype) in ON_DEVICES_IN_CI
        marks = [pytest.mark.slow] if is_long or is_chosen else marks_of(target, dtype)
        # The sigmoid losses have the most kernels by far.
        marks = [pytest.mark.exhaustive] if is_long and operator.startswith("sigmoid") else marks
        is_usual = (target, dtype) == ("llvm", "float32") or (operator in CHECKED_IN_CI and not is_long)
        marks = [pytest.mark.exhaustive] if operator in FORMULAS and not is_usual else marks
        yield pytest.param(operator, dtype, target, marks=marks)


@pytest.mark.parametrize(("operator", "dtype", "target"), [*every_kernel()], indirect=["target"])
def test_every_kernel_is_within_its_bound(operator, dtype, target):
    report = accuracy.verify(operator, dtype, target=target)
    assert report.cases
    assert report.passed, report


@pytest.mark.parametrize(
    ("got", "exact", "dtype"),
    [
        (0, 1e-20, "float32"),
        (1.00002, 1, "float32"),
        (1 + 1e-11, 1, "float64"),
        (1.002, 1, "float16"),
        (math.nan, 1, "float32"),
        (1, math.nan, "float32"),
        (3e38, math.inf, "float32"),
        (-math.inf, math.inf, "float32"),
        ([1, 1], 1, "float32"),
    ],
)
def test_the_comparison_rejects_wrong_values(got, exact, dtype):
    exact = np.array(exact, float)
    assert accuracy.deviation(stored(got, dtype), Exact(exact, abs(exact)), dtype).share > 1


@pytest.mark.parametrize("x", [-60, -3.5, 0, 0.25, 25])
@pytest.mark.parametrize("z", [0, 0.3, 1])
def test_the_loss_references_match_arbitrary_precision(x, z):
    def softplus(t):
        return mp.log1p(mp.exp(t))

    def focal(t):
        error = z * mp.sigmoid(-t) + (1 - z) * mp.sigmoid(t)
        return (0.25 * z + 0.75 * (1 - z)) * error**1.5 * (z * softplus(-t) + (1 - z) * softplus(t))

    def entropy(t):
        return 3 * z * softplus(-t) + (1 - z) * softplus(t)

    for operator, formula, options in (
        ("sigmoid_focal_loss", focal, {"gamma": 1.5}),
        ("sigmoid_cross_entropy_with_logits", entropy, {"pos_weight": 3}),
    ):
        tests, arguments = suites.load(operator), (np.array([x], float), np.array([z], float))
        with mp.workdps(100):
            value, slope = float(formula(mp.mpf(x))), float(mp.diff(formula, x))
        assert_close(tests.reference(*arguments, **options).value, [value], 1e-13)
        assert_close(tests.reference_gradients(1.0, *arguments, **options)[0].value, [slope], 1e-13)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_large_enough_to_bypass_the_caches(random, dtype):
    x = stored(normal(random, 8300, 1021), dtype)
    assert_accurate("label_smooth", Case((x,), {}), dtype)
