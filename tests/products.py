"""What the tests of the matrix product share: a shape for each regime, and the kernel called by itself."""

import itertools
import re

import numpy as np

import tvmops
from helpers import assert_accurate, assert_same, loading, normal
from tvmops.checks.suite import Case, real, stored

#: Rows, depth and columns, with the kernels that have work when both factors are row-major.
REGIMES = {
    (131, 277, 263): {"packed"},
    (601, 3, 1100): {"packed"},
    (100, 300, 21): {"packed"},
    (1, 700, 4201): {"few_rows"},
    (7, 1100, 91): {"few_rows", "join"},
    (23, 41, 301): {"few_rows"},
    (61, 63, 59): {"few_rows"},
    (301, 4301, 1): {"few_columns", "join"},
    (203, 77, 11): {"few_columns"},
    (67, 5003, 70): {"packed", "join"},
}


def whole_numbers(random, dtype, *shape):
    """Every float type holds these, and float32 adds their products exactly in any order."""
    return stored(random.integers(-4, 5, shape), dtype)


def in_every_order(x, y):
    return itertools.product(*((one, np.asfortranarray(one)) for one in (x, y)))


def slots(x, y):
    """Those that every product's entry begins with."""
    return (*x.shape, y.shape[1], *(not one.flags.c_contiguous for one in (x, y)))


def assert_exact(random, dtype, rows, depth, columns):
    """On CUDA, with the factors in every order."""
    x, y = whole_numbers(random, dtype, rows, depth), whole_numbers(random, dtype, depth, columns)
    for left, right in in_every_order(x, y):
        assert_same(tvmops.mul(left, right, target="cuda"), stored(real(x) @ real(y), dtype))


def assert_a_head_skips_rows(random, knobs):
    """On CUDA, with `knobs` for its products. The skipped rows hold NaN."""
    x, w = (stored(0.3 * normal(random, count, 72), "bfloat16") for count in (300, 136))
    labels = np.where(random.random(300) < 0.5, random.integers(0, 136, 300), -100)
    x[labels < 0] = np.nan
    with loading(lambda spec: {"knobs": knobs if "depth" in spec.entry.sizes else ()}):
        assert_accurate("linear_cross_entropy", Case((x, w, labels), {"reduction": "mean"}), "bfloat16", "cuda")


def plant(monkeypatch, emulator, old, new):
    """Make the emulator run sources in which the pattern `old` has become `new`."""

    def edit(source):
        assert re.search(old, source)
        return re.sub(old, new, source)

    monkeypatch.setattr(emulator, "edit", edit)
