"""The reference, cases and benchmarks of the matrix product."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops import dtypes
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored


def flat(array: Any, split: int) -> Any:
    """`array` as a matrix whose rows are its axes before `split`."""
    return array.reshape(math.prod(array.shape[:split]), math.prod(array.shape[split:]))


def exact_product(left: Values, right: Values, shape: tuple[int, ...]) -> Exact:
    """The product of two matrices, in `shape`."""
    value, magnitude = real(left) @ real(right), np.abs(real(left)) @ np.abs(real(right))
    return Exact(value.reshape(shape), magnitude.reshape(shape), max(1e-5, len(right) * 2.0**-24))


def _reference(x: Values, y: Values, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Exact:
    shape = x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:]
    return exact_product(flat(x, x_num_col_dims), flat(y, y_num_col_dims), shape)


def _gradients(
    grad_output: Values, x: Values, y: Values, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> tuple[Exact, Exact]:
    grad = flat(grad_output, x_num_col_dims)
    return exact_product(grad, flat(y, y_num_col_dims).T, x.shape), exact_product(
        flat(x, x_num_col_dims).T, grad, y.shape
    )


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    def values(*shape: int) -> Values:
        return stored(random.standard_normal(shape), dtype)

    sizes = ((1, 1, 1), (7, 3, 5), (1, 700, 91), (91, 700, 1), (131, 277, 263), (601, 19, 1100), (5, 0, 4), (0, 3, 2))
    # The sums of the next two are cut into parts. The last two are aligned, as a GPU's pipeline needs.
    for rows, depth, columns in (*sizes, (31, 2100, 29), (24, 1096, 40), (1168, 72, 1160)):
        yield Case((values(rows, depth), values(depth, columns)), {})
        yield Case((values(depth, rows).T, values(columns, depth).T), {})
    yield Case((values(2, 3, 4, 5), values(5, 4, 3, 2)), {"x_num_col_dims": 2, "y_num_col_dims": 2})


def _factors(split: int, random: Random, shape: tuple[int, ...], columns: int) -> tuple[Values, ...]:
    right = math.prod(shape[split:]), columns
    return random.standard_normal(shape, np.float32), random.standard_normal(right, np.float32)


def _formula(x: Any, y: Any, x_num_col_dims: int = 1) -> Any:
    return (flat(x, x_num_col_dims) @ y).reshape(*x.shape[:x_num_col_dims], -1)


def _numpy_formula(
    x: Values, y: Values, x_num_col_dims: int = 1
) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    # OpenBLAS has no half types.
    x, y = x.astype(np.float32, copy=False), y.astype(np.float32, copy=False)

    def backward(grad: Values) -> tuple[Values, ...]:
        grad = flat(grad.astype(np.float32, copy=False), x_num_col_dims)
        return (grad @ y.T).reshape(x.shape), flat(x, x_num_col_dims).T @ grad

    return _formula(x, y, x_num_col_dims), backward


def workload(left: tuple[int, ...], columns: int, floor: float, goal: float, split: int = 1, **rest: Any) -> Benchmark:
    name, make = f"mul, by {math.prod(left[split:])}×{columns}", functools.partial(_factors, split, columns=columns)
    return Benchmark(name, left, make, floor, goal, {"x_num_col_dims": split} if split > 1 else {}, **rest)


_layer = functools.partial(workload, (8, 128, 768), 3072, split=2)
#: With sixteen times the rows, these would be other cases.
_CPU = ("llvm",)
SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=_gradients,
    benchmarks=(
        workload((1024, 1024), 1024, 0.95, 1.1),
        _layer(0.95, 1.2, dtype="bfloat16", targets=("llvm", "cuda"), cpu_flag="avx512_bf16"),
        _layer(0.95, 1.2, dtype="float16", targets=("cuda",)),
        _layer(0.8, 1.05),
        workload((1001, 997), 1003, 0.95, 1.1),
        workload((64, 256, 6, 6), 4096, 0.8, 1.3),
        workload((1, 4096), 4096, 0.95, 1.2, targets=_CPU),
        workload((64, 100_000), 64, 1, 1.3),
        workload((64, 64), 64, 0.8, 1, targets=_CPU),
        workload((128, 256), 256, 1, 1.2, targets=_CPU),
        *(_layer(0.9, 1.1, dtype=half, targets=_CPU, against_float32=True) for half in dtypes.HALVES),
    ),
    torch_formula=lambda torch, *arguments, **options: _formula(*arguments, **options),
    numpy_formula=_numpy_formula,
    differentiable=2,
    flops=lambda x, y: 2 * x.size * y.shape[1],
)
