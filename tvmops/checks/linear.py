"""The reference, cases and benchmarks of a linear layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops.checks.mul import exact_product, flat
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored


def _reference(x: Values, w: Values, bias: Values | None = None) -> Exact:
    exact, bias = exact_product(flat(x, -1), w.T, (*x.shape[:-1], len(w))), real(0 if bias is None else bias)
    return exact._replace(value=exact.value + bias, magnitude=exact.magnitude + np.abs(bias))


def _gradients(grad_output: Values, x: Values, w: Values, bias: Values | None = None) -> tuple[Exact | None, ...]:
    grad = flat(grad_output, -1)
    dbias = None if bias is None else Exact(real(grad).sum(0), np.abs(real(grad)).sum(0))
    return exact_product(grad, w, x.shape), exact_product(grad.T, flat(x, -1), w.shape), dbias


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    def values(*shape: int) -> Values:
        return stored(random.standard_normal(shape), dtype)

    for *rows, features, outputs in (
        (70, 5),
        (2, 3, 700, 91),
        (131, 77, 263),
        (90, 1100, 3),
        (72, 40, 88),
        (5, 0, 4),
        (0, 3, 2),
    ):
        yield Case((values(*rows, features), values(outputs, features), values(outputs)), {})
    yield Case((values(19, 33).T, values(19, 27).T), {})


def _layer(random: Random, shape: tuple[int, ...], outputs: int) -> tuple[Values, ...]:
    return tuple(random.standard_normal(own, np.float32) for own in (shape, (outputs, shape[-1]), (outputs,)))


def _numpy_formula(x: Values, w: Values, bias: Values) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    rows, w = flat(x, -1).astype(np.float32, copy=False), w.astype(np.float32, copy=False)

    def backward(grad: Values) -> tuple[Values, ...]:
        grad = flat(grad, -1).astype(np.float32, copy=False)
        return (grad @ w).reshape(x.shape), grad.T @ rows, grad.sum(0)

    result = rows @ w.T
    result += bias
    return result.reshape(*x.shape[:-1], -1), backward


def _workload(shape: tuple[int, ...], outputs: int, **rest: Any) -> Benchmark:
    return Benchmark(f"linear, {outputs} outputs", shape, functools.partial(_layer, outputs=outputs), 0.95, 1.2, **rest)


SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=_gradients,
    benchmarks=(_workload((512, 576), 1536), _workload((512, 576), 1536, dtype="bfloat16")),
    torch_formula=lambda torch, *arguments: torch.nn.functional.linear(*arguments),
    numpy_formula=_numpy_formula,
    differentiable=3,
    flops=lambda x, w, bias: 2 * x.size * len(w),
)
