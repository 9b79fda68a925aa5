"""What the tests of the matrix product share: a shape for each regime, and the kernel called by itself."""

import itertools

import numpy as np

from tvmops.checks.suite import stored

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
