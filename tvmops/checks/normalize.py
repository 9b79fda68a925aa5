"""The reference, cases and benchmarks of normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from tvmops import dtypes
from tvmops.checks import p_norm
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored, times


def _divided(x: Values, p: float, axis: Any, eps: float) -> tuple[Callable[[Values], Values], Values]:
    """Division by the norm, which float64 need not hold, and where eps takes its place."""
    peak, root = p_norm.scaled(x, p, axis)
    is_eps = peak * root < eps
    return lambda values: np.where(is_eps, values / eps, values / peak / root), is_eps


def _reference(x: Values, p: float = 2.0, axis: Any = -1, eps: float = 1e-12) -> Exact:
    y = _divided(x, p, axis, eps)[0](real(x))
    return Exact(y, np.abs(y))


def _gradients(grad_output: Values, x: Values, p: float = 2.0, axis: Any = -1, eps: float = 1e-12) -> tuple[Exact]:
    (divided, is_eps), upstream = _divided(x, p, axis, eps), real(grad_output)
    (slope,) = p_norm.gradients(np.ones(is_eps.shape), x, p, axis, ties="split")
    terms = upstream * divided(real(x))
    sums = (each.sum(axis, keepdims=True) for each in (terms, np.abs(terms)))
    lost, size = (np.where(is_eps, 0, times(slope.value, each)) for each in sums)
    return (Exact(divided(upstream - lost), divided(np.abs(upstream) + np.abs(size)), slack=slope.slack),)


_LAYOUTS = (((37, 771), -1), ((1201, 3), -1), ((300, 1100), 0), ((11, 23, 3), 1), ((70_001,), 0), ((4, 5, 6), (1, 2)))


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    limits = ml_dtypes.finfo(dtypes.NUMPY[dtype])
    for p in (2.0, 1.0, 0.0, 3.0, math.inf, -math.inf, 2.5, 1.5, -1.0, 0.4):
        for number, (shape, axis) in enumerate(_LAYOUTS):
            x = np.round(random.standard_normal(shape), 1 if math.isinf(p) else 9)
            x = np.where(x == 0, 1, x) if p < 0 else np.where(random.random(shape) < 0.05, 0, x)
            if number < 2:
                # Rows whose squares overflow or underflow, and rows with nothing or with a NaN.
                sizes = [[float(limits.max) ** (0.99 if p == 2 else 0.6)], [float(limits.tiny) ** 0.6], [0]]
                x[:3], x[3, 1] = x[:3].clip(-1, 1) * sizes, np.nan
            yield Case(
                (stored(x, dtype),),
                {"p": p, "axis": axis, "eps": (1e-12, 1e-30 if dtype != "float16" else 1e-3, 0.77)[number % 3]},
            )


def _numpy_formula(x: Values) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    norm = np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1e-12)
    y = x / norm
    return y, lambda grad: ((grad - y * (grad * y).sum(-1, keepdims=True)) / norm,)


SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=_gradients,
    benchmarks=(Benchmark("normalize", (50_304, 768), p_norm.embeddings, 1, 1.5),),
    torch_formula=lambda torch, x: torch.nn.functional.normalize(x, dim=-1),
    numpy_formula=_numpy_formula,
)
