"""Rows that a CPU takes many at once, and results across rows that bypass the caches."""

import numpy as np
import pytest

import tvmops
from helpers import assert_accurate, assert_close, assert_same, normal
from tvmops.checks.suite import Case, stored

#: On both sides of a vector's width, of a run, and of the longest rows that are turned.
LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 20, 21, 33, 81, 127, 128, 129)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_length_with_any_rows_left_over(random, dtype):
    for length in LENGTHS:
        for rows in (1, 32, 75):
            x = stored(normal(random, rows, length), dtype)
            assert_accurate("softmax_cross_entropy", Case((x, random.integers(0, length, rows)), {}), dtype)


def test_a_row_s_result_does_not_depend_on_the_others(random):
    for length in LENGTHS:
        x = normal(random, 75, length)
        alone = tvmops.normalize(x[70:71])
        x[:70], x[71:] = np.nan, np.inf
        assert_same(tvmops.normalize(x)[70:71], alone)


@pytest.mark.parametrize("shape", [(430_001, 10), (2, 7, 300_016), (2, 7, 300_001)], ids=str)
def test_a_result_that_bypasses_the_caches(random, shape):
    x = normal(random, *shape)
    expected = x / np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    assert_close(tvmops.normalize(x, axis=1), expected)
    assert_close(tvmops.normalize(x, axis=1, out=x), expected)
