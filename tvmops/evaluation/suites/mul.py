"""The reference, cases and benchmarks of the matrix product."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops import dtypes
from tvmops.evaluation.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored


def _flat(array: Any, split: int) -> Any:
    return array.reshape(math.prod(array.shape[:split]), math.prod(array.shape[split:]))


def _product(left: Values, right: Values, shape: tuple[int, ...]) -> Exact:
    value, magnitude = real(left) @ real(right), np.abs(real(left)) @ np.abs(real(right))
    return Exact(value.reshape(shape), magnitude.reshape(shape), max(1e-5, len(right) * 2.0**-24))


def _reference(x: Values, y: Values, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Exact:
    shape = x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:]
    return _product(_flat(x, x_num_col_dims), _flat(y, y_num_col_dims), shape)


def _gradients(
    grad_output: Values, x: Values, y: Values, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> tuple[Exact, Exact]:
    grad = _flat(grad_output, x_num_col_dims)
    return _product(grad, _flat(y, y_num_col_dims).T, x.shape), _product(_flat(x, x_num_col_dims).T, grad, y.shape)


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    def values(*shape: int) -> Values:
        return stored(random.standard_normal(shape), dtype)

    sizes = ((1, 1, 1), (7, 3, 5), (1, 700, 91), (91, 700, 1), (131, 277, 263), (601, 19, 1100), (5, 0, 4), (0, 3, 2))
    for rows, depth, columns in sizes:
        yield Case((values(rows, depth), values(depth, columns)), {})
        yield Case((values(depth, rows).T, values(columns, depth).T), {})
    yield Case((values(2, 3, 4, 5), values(5, 4, 3, 2)), {"x_num_col_dims": 2, "y_num_col_dims": 2})


def _factors(right: tuple[int, int], random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    return random.standard_normal(shape, np.float32), random.standard_normal(right, np.float32)


def _formula(x: Any, y: Any, x_num_col_dims: int = 1) -> Any:
    return (_flat(x, x_num_col_dims) @ y).reshape(*x.shape[:x_num_col_dims], -1)


def _numpy_formula(
    x: Values, y: Values, x_num_col_dims: int = 1
) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    def backward(grad: Values) -> tuple[Values, ...]:
        grad = _flat(grad, x_num_col_dims)
        return (grad @ y.T).reshape(x.shape), _flat(x, x_num_col_dims).T @ grad

    return _formula(x, y, x_num_col_dims), backward


def _workload(name: str, left: tuple[int, ...], right: tuple[int, int], goal: float, **options: int) -> Benchmark:
    return Benchmark(f"{name}, by {right[0]}×{right[1]}", left, functools.partial(_factors, right), 0.8, goal, options)


_LAYER = _workload("mul", (8, 128, 768), (768, 3072), 1.05, x_num_col_dims=2)
SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=_gradients,
    benchmarks=(
        _workload("mul", (1024, 1024), (1024, 1024), 1.05),
        _LAYER,
        _workload("mul", (1001, 997), (997, 1003), 1.05),
        _workload("mul", (64, 256, 6, 6), (9216, 4096), 1.3),
        *(dataclasses.replace(_LAYER, dtype=half, targets=("cuda",)) for half in dtypes.HALVES),
    ),
    torch_formula=lambda torch, *arguments, **options: _formula(*arguments, **options),
    numpy_formula=_numpy_formula,
    differentiable=2,
    flops=lambda x, y: 2 * x.size * y.shape[1],
)
