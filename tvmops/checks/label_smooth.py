"""The reference, cases and benchmarks of label smoothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, stored, times


def _reference(x: Values, prior_dist: Any = None, epsilon: float = 0.1) -> Exact:
    kept, added = times(1 - epsilon, x), times(epsilon, 1 / x.shape[-1] if prior_dist is None else prior_dist)
    return Exact(kept + added, np.abs(kept) + np.abs(added))


def _gradients(grad_output: Values, x: Any = None, prior_dist: Any = None, epsilon: float = 0.1) -> tuple[Exact]:
    dx = times(1 - epsilon, grad_output)
    return (Exact(dx, np.abs(dx)),)


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for shape, prior, epsilon in (
        ((37, 91), None, 0.1),
        ((1201, 3), (3,), 0.25),
        ((5, 7, 1100), (7, 1), 0.0),
        ((4, 3, 5, 6), (4, 1, 5, 1), 1.0),
        ((41, 1003), (41, 1003), 1e-9),
    ):
        x = np.where(random.random(shape) < 0.02, random.choice([np.inf, np.nan], shape), random.normal(size=shape))
        yield Case((stored(x, dtype), *([random.random(prior)] if prior else [])), {"epsilon": epsilon})
    if dtype == "float32":
        for integers in ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"):
            yield Case((stored(np.eye(19)[random.integers(0, 19, 70)], integers),), {})


def _one_hot(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    hot = 0 * random.random(shape, np.float32)
    hot[range(shape[0]), random.integers(0, shape[1], shape[0])] = 1
    return (hot,)


def _numpy_formula(x: Values) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    return 0.9 * x + 0.1 / x.shape[-1], lambda grad: (0.9 * grad,)


SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=_gradients,
    benchmarks=(Benchmark("label_smooth", (512, 32_000), _one_hot, 0.9, 1.5),),
    torch_formula=lambda torch, x: 0.9 * x + 0.1 / x.shape[-1],
    numpy_formula=_numpy_formula,
    gradient_reads_inputs=False,
)
