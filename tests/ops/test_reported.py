"""Inputs on which other libraries are reported to fail. Each is named after its public report."""

import math

import numpy as np
import pytest

import tvmops
from tvmops.checks import accuracy
from tvmops.checks.suite import Exact, stored

FOCAL, ENTROPY, LN2 = "sigmoid_focal_loss", "sigmoid_cross_entropy_with_logits", math.log(2)
SOFTMAX = "softmax_cross_entropy"

# Operator, type, arguments, options, value, gradient of its sum. The values are from mpmath.
CASES = {
    "mmcv-1488-float16-gives-nan": (
        FOCAL,
        "float16",
        ([[10, 10]], [0]),
        {},
        [[2.3391402409624733e-14, 7.499353093509675]],
        [[-7.017155242531831e-14, 0.7505787687267086]],
    ),
    "mmcv-3061-bfloat16-is-refused": (
        FOCAL,
        "bfloat16",
        ([[2, -6]], [0]),
        {},
        [[0.00045089070881009386, 1.1352004046045044e-08]],
        [[-0.0012177350488481917, 3.3985833277058674e-08]],
    ),
    "kornia-918-gamma-below-1": (
        FOCAL,
        "float32",
        ([[20, -20]], [0]),
        {"gamma": 0.5},
        [[2.339405737388169e-14, 7.018217212164508e-14]],
        [[-3.509108601260379e-14, 1.0527325803781137e-13]],
    ),
    "mmdetection3d-575-negative-label": (FOCAL, "float32", ([[1, 1]], [-1]), {"ignore_index": -1}, [[0, 0]], [[0, 0]]),
    "mmdetection-3688-empty": (FOCAL, "float32", (np.zeros((0, 3)), []), {"reduction": "mean"}, 0, np.zeros((0, 3))),
    "pytorch-2298-gradient-at-0": (ENTROPY, "float32", ([0, 0], np.float32([0, 1])), {}, [LN2, LN2], [0.5, -0.5]),
    "pytorch-49844-masked": (ENTROPY, "float32", ([-math.inf, math.inf], np.float32([0, 1])), {}, [0, 0], [0, 0]),
    "pytorch-193006-overflow": ("p_norm", "float32", ([3e20, 4e20],), {}, 5.000000100204387e20, [0.6, 0.8]),
    "pytorch-65815-long-sum": (
        "p_norm",
        "float32",
        (np.broadcast_to(0.1, 2**24),),
        {},
        409.6000061035156,
        np.broadcast_to(2.0**-12, 2**24),
    ),
    "pytorch-2421-zero-vector": ("p_norm", "float32", ([0, 0],), {}, 0, [0, 0]),
    "pytorch-32137-eps-in-float16": ("normalize", "float16", ([[0, 0]],), {}, [[0, 0]], [[math.inf, math.inf]]),
    "pytorch-70348-all-ignored": (SOFTMAX, "float32", ([[1, 2, 3]], [-100]), {"reduction": "mean"}, 0, [[0, 0, 0]]),
    "pytorch-73205-smoothing-and-ignoring": (
        SOFTMAX,
        "float32",
        ([[1, 2, 3], [0, 0, 5]], [2, -100]),
        {"label_smoothing": 0.1, "reduction": "mean"},
        0.5076059644443803,
        [[0.05669723983704712, 0.21139513772146432, -0.26809237755851145], [0, 0, 0]],
    ),
    "pytorch-44452-p-below-1": ("p_norm", "float32", ([0, 1, 4],), {"p": 0.5}, 9, [0, 3, 1.5]),
}


@pytest.mark.parametrize("name", CASES)
def test_reported_case(name, default_target):
    operator, dtype, (first, *rest), options, value, gradient = CASES[name]
    arguments = (stored(first, dtype), *rest)
    results = (
        getattr(tvmops, operator)(*arguments, **options),
        getattr(tvmops, f"{operator}_grad")(1.0, *arguments, **options),
    )
    for got, expected in zip(results, (value, gradient), strict=True):
        expected = np.asarray(expected, float)
        assert got.dtype.name == dtype
        assert accuracy.deviation(got, Exact(expected, abs(expected), bound=2e-6), dtype).share <= 1
        assert not got[expected == 0].any()


def test_pytorch_12670_a_label_out_of_range_is_refused(default_target):
    with pytest.raises(ValueError, match=r"labels\[0\] is -4"):
        tvmops.softmax_cross_entropy(np.float32([[1, 2, 3]]), [-4])
