"""Each function of the language keeps the bound that it states, and gives what PyTorch gives at the edges."""

import functools
import itertools
import math
import re
from unittest import mock

import mpmath as mp
import numpy as np
import pytest
import torch

import tvmops
from helpers import ROOT, assert_same, roles
from tvmops import lang
from tvmops.lang.primitives import PRIMITIVES
from tvmops.tracing.functions import OPERATORS

EXACT = {
    "exp": mp.exp,
    "expm1": mp.expm1,
    "log": mp.log,
    "log1p": mp.log1p,
    "sqrt": mp.sqrt,
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "softplus": lambda x: mp.log1p(mp.exp(x)),
    "tanh": mp.tanh,
    "erf": mp.erf,
    "atan": mp.atan,
}
IN_TORCH = {name: getattr(torch, name, None) for name in EXACT} | {
    "softplus": lambda x: torch.logaddexp(x, x.new_zeros(()))
}
both_types = pytest.mark.parametrize("dtype", ["float32", "float64"])

with mock.patch.dict(OPERATORS):

    @tvmops.elementwise
    def chosen(x, y, *, number):
        """One kernel for all functions. Those after the last are the power by an array, and by the number."""
        cases = [*(getattr(lang, name)(x) for name in EXACT), x**y]
        return functools.reduce(
            lambda rest, n: lang.where(number == 1000 + n, cases[n], rest), range(len(cases)), x**number
        )


def run(name, x, y=0.0, target=None):
    return chosen(x, y, number=1000 + [*EXACT, "**"].index(name), target=target)


def spread(random, dtype, count):
    """Numbers of either sign: around 0 and 1, up to where the exponential overflows, and over all binades."""
    limit, bits = np.log(np.finfo(dtype).max), np.array(np.finfo(dtype).max).view(f"u{np.dtype(dtype).itemsize}")
    binades = random.integers(1, bits, count, dtype=bits.dtype).view(dtype) * random.choice([-1, 1], count)
    parts = [random.uniform(-size, size, count) for size in (0.5, 2, 7, limit)]
    return np.concatenate([*parts, 1 + parts[0] / 100, binades, [limit - 1e-4]]).astype(dtype)


def worst_error(got, dtype, in_float64, in_mpmath, *arguments):
    """Relative, where the exact result is a normal number. A power may overflow in the highest binade."""
    exact = in_float64(*(torch.from_numpy(one.astype(float)) for one in arguments)).numpy()
    largest = np.finfo(dtype).max / len(arguments)
    kept = (abs(exact) > 4 * np.finfo(dtype).tiny) & (abs(exact) < largest)
    assert kept.mean() > 0.3
    if dtype == "float32":
        return abs(got[kept] / exact[kept] - 1), kept
    with mp.workdps(40):
        rows = zip(got[kept].tolist(), *(one[kept].tolist() for one in arguments), strict=True)
        return np.array([float(abs(value / in_mpmath(*map(mp.mpf, given)) - 1)) for value, *given in rows]), kept


@both_types
@pytest.mark.parametrize("name", EXACT)
def test_the_bound(random, name, dtype):
    x = spread(random, dtype, 200_000 if dtype == "float32" else 500)
    errors, _ = worst_error(run(name, x), dtype, IN_TORCH[name], EXACT[name], x)
    assert errors.max() <= PRIMITIVES[name].bounds[dtype == "float64"]


@both_types
def test_the_bound_of_a_power(random, dtype):
    x = abs(spread(random, dtype, 100_000 if dtype == "float32" else 500))
    for y in (random.uniform(-9, 9, x.shape).astype(dtype), np.full(x.shape, 1 / 3), np.full(x.shape, -7.3)):
        got = run("**", x, y) if y[0] != y[1] else chosen(x, 0.0, number=y[0])
        errors, kept = worst_error(got, dtype, torch.pow, mp.power, x, y)
        assert (errors / (2 + abs(y[kept]))).max() <= PRIMITIVES["**"].bounds[dtype == "float64"]


def test_the_manual_and_the_docstrings_state_those_bounds():
    rows = re.findall(
        r"^\| `(\w+)` \|[^|]*\| ([0-9.e-]+) \| ([0-9.e-]+) \|", (ROOT / "docs/own-operators.md").read_text(), re.M
    )
    assert {name: (float(narrow), float(wide)) for name, narrow, wide in rows} == {
        name: PRIMITIVES[name].bounds for name in EXACT
    }
    for name, narrow, wide in rows:
        assert f"within {narrow} and {wide}" in getattr(lang, name).__doc__


@both_types
def test_the_edges(dtype):
    x = np.array([0, -0.0, 1, -1, -2, 1e30, -1e30, math.inf, -math.inf, math.nan], dtype)
    for name, function in IN_TORCH.items():
        np.testing.assert_allclose(run(name, x), function(torch.from_numpy(x)), rtol=1e-6, err_msg=name)


@both_types
def test_powers_at_the_edges(dtype):
    bases, exponents = (
        [0, -0.0, 1, -1, 2.5, -2.5, 0.5, math.inf, -math.inf, math.nan],
        [0, 1, 2, 3, -1, -2, 2.5, -0.3, 1e9, math.inf, -math.inf],
    )
    x, y = np.array([*itertools.product(bases, exponents)], dtype).T
    expected = torch.pow(torch.from_numpy(x), torch.from_numpy(y)).numpy()
    np.testing.assert_allclose(run("**", x, y), expected, rtol=1e-6)
    np.testing.assert_array_equal(run("**", x, x * np.nan), torch.pow(torch.from_numpy(x), torch.tensor(math.nan)))
    for p in exponents:
        np.testing.assert_allclose(chosen(x[y == p], 0.0, number=p), expected[y == p], rtol=1e-6, err_msg=str(p))


def test_a_device_computes_the_bits_of_the_cpu(random, device_target):
    """Broadcast, y takes the simple kernel, which has no approximations."""
    x = spread(random, "float32", 100)
    for name in ("exp", "expm1", "log", "sqrt"):
        assert_same(run(name, x[x > 1e-30], target=device_target), run(name, x[x > 1e-30]))


@pytest.mark.slow
def test_the_bounds_and_edges_survive_the_worst_errors_of_cuda_s_approximations(random, emulator):
    x = spread(random, "float32", 30_000)
    edges = np.float32([0, -0.0, 1, -1, -2, 88.7228, 88.7229, 1e30, -1e30, math.inf, -math.inf, math.nan])
    for name, function in IN_TORCH.items():
        errors, _ = worst_error(run(name, x, x, "cuda"), "float32", function, EXACT[name], x)
        assert errors.max() <= PRIMITIVES[name].bounds[0], name
        expected = function(torch.from_numpy(edges))
        np.testing.assert_allclose(run(name, edges, edges, "cuda"), expected, rtol=1e-6, err_msg=name)
    assert run("sigmoid", *[np.float32([20, math.inf])] * 2, "cuda").tolist() == [1, 1]
    for y in (random.uniform(-9, 9, x.shape).astype(np.float32), random.uniform(-0.1, 0.1, x.shape).astype(np.float32)):
        errors, kept = worst_error(run("**", abs(x), y, "cuda"), "float32", torch.pow, mp.power, abs(x), y)
        assert (errors / (2 + abs(y[kept]))).max() <= PRIMITIVES["**"].bounds[0]
    assert roles(emulator) == {"lean_map"}


def test_products_are_rounded_before_they_are_added(random):
    @tvmops.elementwise
    def gap(a, b, c, d):
        return a * b - c * d

    a, b = random.standard_normal((2, 1000), np.float32)
    assert not gap(a, b, b, a).any()
