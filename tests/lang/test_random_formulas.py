"""Random formulas: their values and derived gradients against float64 PyTorch, in NumPy and as kernels."""

import functools
import random as plain_random
import types

import numpy as np
import pytest
import torch

import tvmops
from helpers import marks_of, require_opencl
from tvmops import lang
from tvmops.checks import accuracy, suites


def along(function):
    return lambda x: function(x, -1, keepdim=True)


IN_TORCH = types.SimpleNamespace(
    **{
        name: getattr(torch, name)
        for name in [
            "exp",
            "expm1",
            "log",
            "log1p",
            "sqrt",
            "rsqrt",
            "sigmoid",
            "tanh",
            "erf",
            "atan",
            "sign",
            "minimum",
            "maximum",
            "where",
        ]
    },
    **{
        "sum": along(torch.sum),
        "mean": along(torch.mean),
        "max": along(torch.amax),
        "logsumexp": along(torch.logsumexp),
    },
    softplus=lambda x: torch.logaddexp(x, x.new_zeros(())),
    stop_gradient=torch.detach,
    take=lambda x, label: x.gather(-1, label),
)
#: Each keeps its values moderate, and inside the domain of its functions.
STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - 0.5 * b,
    lambda m, a, b: m.tanh(a) * b,
    lambda m, a, b: a / (1 + b * b),
    lambda m, a, b: m.exp(-abs(a)),
    lambda m, a, b: m.expm1(m.atan(a)),
    lambda m, a, b: m.log(m.softplus(a) + 0.1),
    lambda m, a, b: m.log1p(a * a) * m.sign(b),
    lambda m, a, b: m.sqrt(a**2 + 1) - m.rsqrt(b**4 + 2),
    lambda m, a, b: m.sigmoid(a) * m.sigmoid(-b),
    lambda m, a, b: m.erf(a) + m.stop_gradient(b),
    lambda m, a, b: m.maximum(a, b) - 2 * m.minimum(a, -b),
    lambda m, a, b: m.where((a > 0.25) & ~(b >= 1), a, -b),
    lambda m, a, b: m.where((a < -0.5) | (b > 0.5), 3 - a, a * b),
    lambda m, a, b: (1 + abs(a)) ** m.tanh(b),
    lambda m, a, b: (m.sigmoid(a) + 0.1) ** -1.5 + 2 ** m.atan(b),
]
ROW_STEPS = [
    lambda m, a, b, labels: a - m.mean(b),
    lambda m, a, b, labels: a * m.rsqrt(m.sum(b * b) + 1),
    lambda m, a, b, labels: m.exp(a - m.logsumexp(a)) + b,
    lambda m, a, b, labels: a + m.tanh(m.max(b)),
    lambda m, a, b, labels: a * m.sigmoid(m.take(b + 0 * a, labels)),
    lambda m, a, b, labels: m.where(m.mean(a) > 0.1, a, b),
]


def drawn(seed, is_rowwise):
    """A function of the module of functions, two arrays and the labels."""
    random, steps = plain_random.Random(seed), []
    for number in range(6):
        is_row = is_rowwise and number % 3 == 1
        steps.append(
            (random.choice(ROW_STEPS if is_row else STEPS), is_row, random.randrange(number + 1), random.random() < 0.5)
        )
    ends_in_a_sum = is_rowwise and seed % 2

    def formula(m, x, y, labels=None):
        known = [y, x]
        for step, is_row, other, swap in steps:
            known.append(step(m, *(known[-1], known[other])[:: -1 if swap else 1], *[labels] * is_row))
        result = known[-1] + x * y
        return m.sum(result) if ends_in_a_sum else result

    return formula, ends_in_a_sum


def problem(seed, is_rowwise):
    """An operator, its arguments, an upstream gradient, and PyTorch's result and gradients."""
    (formula, ends_in_a_sum), random = drawn(seed, is_rowwise), np.random.default_rng(seed)

    def row(x, y, labels: lang.PerRow):
        return formula(lang, x, y, labels)

    operator = tvmops.rowwise(row) if is_rowwise else tvmops.elementwise(lambda x, y: formula(lang, x, y))
    length = int(random.choice([3, 17, 64, 300]))
    arrays = [
        random.standard_normal(shape, np.float32)
        for shape in ((4, 5, length), [(4, 5, length), (length,), (4, 1, length)][seed % 3])
    ]
    labels = [random.integers(0, length, (4, 5))] * is_rowwise
    leaves = [torch.from_numpy(one).double().requires_grad_() for one in arrays]
    result = formula(
        IN_TORCH, *(one.expand(4, 5, length) for one in leaves), *(torch.from_numpy(one)[..., None] for one in labels)
    )
    result = result[..., 0] if ends_in_a_sum else result
    upstream = random.standard_normal(result.shape, np.float32)
    expected = [result.detach(), *torch.autograd.grad(result, leaves, torch.from_numpy(upstream).double())]
    return operator, [*arrays, *labels], upstream, [one.numpy() for one in expected]


def references(operator, arguments, upstream):
    suite = suites.load(operator.__name__)
    return [suite.reference(*arguments), *suite.reference_gradients(upstream, *arguments)[:2]]


every_kind = pytest.mark.parametrize("is_rowwise", [False, True], ids=["elementwise", "rowwise"])


@every_kind
def test_derived_gradients_are_those_of_pytorch(is_rowwise):
    for seed in range(60):
        operator, arguments, upstream, expected = problem(seed, is_rowwise)
        for exact, wanted in zip(references(operator, arguments, upstream), expected, strict=True):
            np.testing.assert_allclose(
                exact.value, wanted, rtol=1e-9, atol=1e-11 * abs(wanted).max(), err_msg=str(seed)
            )
            assert np.isfinite(exact.allowed).all(), f"verify would accept anything for seed {seed}"


def seeds(target, in_ci):
    marks = functools.partial(pytest.param, marks=pytest.mark.slow if marks_of(target) else ())
    return [
        (marks if seed < in_ci else functools.partial(pytest.param, marks=pytest.mark.exhaustive))(target, seed)
        for seed in range(24)
    ]


@every_kind
@pytest.mark.parametrize(("name", "seed"), [*seeds("llvm", 3), *seeds("opencl", 1), *seeds("cuda", 0)])
def test_kernels_give_them_within_a_tight_bound(request, is_rowwise, name, seed):
    if name == "opencl":
        require_opencl()
    if name == "cuda":
        request.getfixturevalue("emulator")
    operator, arguments, upstream, expected = problem(seed, is_rowwise)
    got = [operator(*arguments, target=name), *operator.grad(upstream, *arguments, target=name)[:2]]
    for values, exact, wanted in zip(got, references(operator, arguments, upstream), expected, strict=True):
        assert accuracy.deviation(values, exact._replace(value=wanted), "float32").share <= 1
        assert np.median(exact.allowed) < 1e-3 * np.abs(wanted).mean()
        assert np.abs(values - wanted).mean() < 1e-5 * np.abs(wanted).mean()
