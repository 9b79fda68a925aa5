"""Sweep each elementary function against arbitrary precision, to the bound that its docstring states."""

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest

from helpers import assert_same, run_formula
from tvmops.checks.suite import stored
from tvmops.lang import vector_math
from tvmops.lang.field import at_least, at_most

both_types = pytest.mark.parametrize("dtype", ["float32", "float64"])


def sweep(low, high, dtype, seed=0):
    """Evenly spread values, and values spread evenly over the binades."""
    random, count = np.random.default_rng(seed), 500_000 if dtype == "float32" else 4000
    bits = np.array([low, high], dtype).view(f"u{np.dtype(dtype).itemsize}")
    binades = random.integers(bits[0], bits[1], count, dtype=bits.dtype).view(dtype)
    return np.concatenate([[low, high], random.uniform(low, high, count), binades]).astype(dtype)


def errors(formula, dtype, results, *arguments):
    """The error of the sum of `results`, and the exact value. `formula` takes NumPy or mpmath, then the arguments."""
    if dtype == "float32":
        exact = formula(np, *(values.astype(float) for values in arguments))
        return abs(sum(values.astype(float) for values in results) - exact), exact
    with mp.workdps(40):
        exact = [formula(mp, *map(mp.mpf, row)) for row in np.transpose(arguments).tolist()]
        error = [abs(mp.fsum(row) - value) for row, value in zip(np.transpose(results).tolist(), exact, strict=True)]
        # Scaled by the caller's division, an error near the smallest number would underflow as a float.
        return np.array(error, object), np.array(exact, object)


def assert_within(error, scale, dtype, bounds):
    worst = float(max(error[scale != 0] / abs(scale[scale != 0])))
    assert not error[scale == 0].any()
    assert worst <= bounds[dtype == "float64"]


@both_types
def test_exp_of_minus(dtype):
    x = sweep(0, -np.log(np.finfo(dtype).tiny) - 0.001, dtype)
    got = run_formula(lambda _, x: vector_math.exp_of_minus(x), dtype, x)
    assert_within(*errors(lambda m, x: m.exp(-x), dtype, [got], x), dtype, (3e-7, 3e-16))
    ends = run_formula(lambda _, x: vector_math.exp_of_minus(x), dtype, stored([0, 1e4, np.inf, np.nan], dtype))
    assert_same(ends, stored([1, 0, 0, np.nan], dtype))


@both_types
@pytest.mark.parametrize("part", [0, 1], ids=["value", "slope"])
def test_tanh(dtype, part):
    x = np.concatenate([sweep(1e-30, 40, dtype), -sweep(0.1, 1, dtype)])
    got = run_formula(lambda _, x: vector_math.tanh(x)[part], dtype, x)
    assert_within(*errors(lambda m, x: (m.tanh(x), m.cosh(x) ** -2)[part], dtype, [got], x), dtype, (1e-6, 1e-15))


@both_types
def test_log1p(dtype):
    x = sweep(np.finfo(dtype).tiny, 1, dtype)
    got = run_formula(lambda _, x: vector_math.log1p(x), dtype, x)
    assert_within(*errors(lambda m, x: m.log1p(x), dtype, [got], x), dtype, (4e-7, 5e-16))


@pytest.mark.parametrize("part", ["high", "low", "tail"])
def test_logistic(part):
    x = sweep(0, 85, "float32")
    got = run_formula(lambda _, x: getattr(vector_math.logistic(x), part), "float32", x)
    decay = np.exp(-x.astype(float))
    exact = {"high": 1 / (1 + decay), "low": decay / (1 + decay), "tail": np.log1p(decay)}[part]
    assert (abs(got / exact - 1) <= 8e-7).all()


@both_types
def test_log2(dtype):
    x = np.concatenate([sweep(np.finfo(dtype).tiny, np.finfo(dtype).max, dtype), sweep(0.5, 2, dtype)])
    whole, part = (run_formula(lambda _, x, n=n: vector_math.log2(x)[n], dtype, x) for n in (0, 1))
    assert_same(whole, whole.round())
    assert abs(part).max() <= 0.500001
    mantissa = np.ldexp(x, -whole.astype(int))
    assert_within(*errors(lambda m, x: m.log(x) / m.log(2), dtype, [part], mantissa), dtype, (4e-7, 5e-16))


@both_types
def test_log2_of_ratio(dtype):
    x, y = (sweep(np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max, dtype, seed) for seed in (0, 1))
    parts = [run_formula(lambda _, x, y, n=n: vector_math.log2_of_ratio(x, y)[n], dtype, x, y) for n in (0, 1)]
    error, _ = errors(lambda m, x, y: m.log(x / y) / m.log(2), dtype, parts, x, y)
    assert_within(error, np.ones(len(x)), dtype, (3e-7, 4e-16))


@both_types
@pytest.mark.parametrize("factor", [1.0, -0.3, 7.7])
def test_exp2_of_product(dtype, factor):
    reach = (np.finfo(dtype).maxexp - 12) / abs(factor)
    major, minor = 2 * sweep(0, reach, dtype) - stored(reach, dtype), sweep(0, 1, dtype, 1)
    got = run_formula(vector_math.exp2_of_product, dtype, major, minor, number=factor)
    error, exact = errors(lambda _, a, b: 2 ** (factor * (a + b)), dtype, [got], major, minor)
    assert_within(error, exact * (3 + abs(factor * minor.astype(float))), dtype, (1e-7, 2e-16))
    far = stored([-1e30, 1e30], dtype)
    ends = run_formula(vector_math.exp2_of_product, dtype, far, far * 0, number=abs(factor))
    assert_same(ends, stored([0, np.inf], dtype))


@both_types
@pytest.mark.parametrize("exponent", [0.0, 1 / 3, 1.5, -2.5, 8.0])
def test_power(dtype, exponent):
    reach = 2.0 ** ((np.finfo(dtype).maxexp - 4) / max(abs(exponent), 1))
    x = np.concatenate([sweep(1 / reach, reach, dtype), sweep(0.5, 2, dtype)])
    got = run_formula(lambda number, x: vector_math.power(x, number), dtype, x, number=exponent)
    error, exact = errors(lambda _, x: x**exponent, dtype, [got], x)
    assert_within(error, exact * (3 + 2 * abs(exponent)), dtype, (1e-7, 2e-16))


@pytest.mark.slow
def test_cuda_s_approximations_keep_their_bounds(emulator):
    def share(formula, exact, bound, *arguments, number=0.0):
        got = run_formula(formula, "float32", *arguments, number=number, target="cuda", is_lean=True)
        return (abs(got / exact - 1) / bound)[exact > 1e-37].max()

    x = sweep(0, 85, "float32")[::5]
    wide = x.astype(float)
    decay, coarse = np.exp(-wide), 2e-6 + 7.3e-8 * wide
    shares = [
        share(lambda _, x: vector_math.exp_of_minus(x), decay, 3.6e-7, x),
        share(lambda _, x: vector_math.exp_of_minus(x, coarse=True), decay, 3.6e-7 + 7.3e-8 * wide, x),
        share(lambda _, x: vector_math.logistic(x, coarse=True).low, decay / (1 + decay), coarse, x),
        share(lambda _, x: vector_math.logistic(x, coarse=True).tail, np.log1p(decay), coarse, x),
        share(
            lambda n, x: vector_math.exp2_of_product(n, x, x * 0, coarse=True),
            2 ** (-1.3 * wide),
            3.4e-7 + 4.2e-8 * 1.3 * wide,
            x,
            number=-1.3,
        ),
        share(lambda n, x: vector_math.power(x, n), (x + 0.5).astype(float) ** 8, 3.4e-7 + 16e-7, x + 0.5, number=8),
    ]
    # The emulator errs as far as NVIDIA's manual allows, so no bound can be far off.
    assert all(0.4 < one <= 1 for one in shares), shares


def test_floats_are_not_simplified_as_real_numbers(target):
    x, y = np.float32([1, np.inf, np.nan]), np.float32([1e30, 1, 1])
    assert_same(
        run_formula(lambda _, x, y: (x + y) - y, "float32", x, y, target=target), np.float32([0, np.inf, np.nan])
    )
    assert_same(run_formula(lambda _, x: x * 0 + (x - x), "float32", x, target=target), np.float32([0, np.nan, np.nan]))


@both_types
def test_every_target_computes_the_bits_of_the_cpu(dtype, device_target):
    def formula(number, x):
        return vector_math.power(vector_math.log1p(vector_math.exp_of_minus(x)), number)

    x = sweep(0.01, 20, dtype)[:4000]
    expected = run_formula(formula, dtype, x, number=1.7)
    assert_same(run_formula(formula, dtype, x, number=1.7, target=device_target), expected)


@both_types
@pytest.mark.parametrize("factor", [0.0, -3.0, -np.inf, np.nan])
def test_zero_wins_over_infinity_and_not_over_nan(dtype, factor, target):
    x = stored([0, -0.0, 2, -2, np.inf, -np.inf, np.nan], dtype)
    same = np.full_like(x, factor)
    with np.errstate(invalid="ignore"):
        expected = np.where((np.isinf(x) & (same == 0)) | (np.isinf(same) & (x == 0)), 0, x * same)
    for formula in [
        lambda _, x, same: vector_math.scaled(x, same),
        lambda number, x, _: vector_math.scaled(number.astype(dtype), x),
    ]:
        np.testing.assert_array_equal(run_formula(formula, dtype, x, same, number=factor, target=target), expected)


def test_clamps_keep_nan():
    x = np.float32([-5, 0.5, 5, np.nan])
    assert_same(run_formula(lambda _, x: at_least(at_most(x, 1), 0), "float32", x), np.float32([0, 0.5, 1, np.nan]))


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_types_convert_exactly_and_round_to_nearest_even(half, target):
    every = np.arange(2**16, dtype=np.uint16).view(half).astype(np.float32)
    name = np.dtype(half).name
    assert_same(run_formula(lambda _, x: x, "float32", every.astype(half), target=target), every)
    with np.errstate(all="ignore"):
        ties = every[:-1] / 2 + every[1:] / 2
        payloads = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F7FFFFF]).view(np.float32)
        x = np.concatenate([every, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), payloads])
        for is_lean in (False, True)[: 1 + (target != "llvm")]:
            got = run_formula(lambda _, x: x, name, x, target=target, is_lean=is_lean)
            assert_same(got.astype(np.float32), x.astype(half).astype(np.float32))
