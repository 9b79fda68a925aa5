"""The reference, cases and benchmarks of the p-norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from tvmops import dtypes
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored, typical


def scaled(x: Values, p: float, axis: Any) -> tuple[Values, Values]:
    """The norm as ``peak · root``, with the reduced axes kept."""
    magnitude = np.abs(real(x))
    if p == 0:
        return np.sign(magnitude).sum(axis, keepdims=True), np.ones(())
    peak = magnitude.max(axis, keepdims=True, initial=0) if p > 0 else magnitude.min(axis, keepdims=True)
    root = 1.0 if math.isinf(p) else ((magnitude / peak) ** p).sum(axis, keepdims=True) ** (1 / p)
    return peak, np.where((peak > 0) & (peak < np.inf), root, 1)


def _reference(x: Values, p: float = 2.0, axis: Any = None, keepdims: bool = False, ties: str = "all") -> Exact:
    peak, root = scaled(x, p, axis)
    norm = np.asarray(peak * root if keepdims else np.squeeze(peak * root, axis))
    return Exact(norm, norm, 2e-6, float(np.finfo(np.float32).tiny)) if p >= 1 else Exact(norm, norm)


def gradients(
    grad_output: Values, x: Values, p: float = 2.0, axis: Any = None, keepdims: bool = False, ties: str = "all"
) -> tuple[Exact]:
    """The reference for the gradient."""
    (peak, root), magnitude = scaled(x, p, axis), np.abs(real(x))
    if p in (0, 1):
        slope = np.full(x.shape, p)
    elif math.isinf(p):
        slope = real(magnitude == peak)
        slope = np.where(np.isnan(peak), np.nan, slope / (slope.sum(axis, keepdims=True) if ties == "split" else 1))
    else:
        ratio = magnitude / peak / root
        slope = ratio ** (p - 1)
        # A ratio outside the normal numbers has lost digits, though its power may lie inside them.
        if np.any(is_lost := (magnitude > 0) & ((ratio < np.finfo(np.float64).tiny) | np.isinf(ratio))):
            slope = np.where(is_lost, np.exp((p - 1) * (np.log(magnitude) - np.log(peak) - np.log(root))), slope)
    vanishes = (magnitude == 0) | ((peak == 0) & (p not in (0, 1)))
    dx = np.where(vanishes, 0, np.sign(real(x)) * slope) * real(grad_output).reshape(peak.shape)
    return (Exact(dx, np.abs(dx), slack=1 if math.isinf(p) else max(1, abs(p) / 10)),)


_LAYOUTS: tuple[tuple[tuple[int, ...], Any], ...] = (
    ((37, 771), 1),
    ((1201, 3), -1),
    ((45, 29), 1),
    ((53, 1), 1),
    ((300, 1100), 0),
    ((11, 23, 3), 1),
    ((70_001,), None),
    ((3, 40_000), 1),
    ((4, 5, 6, 7), (0, 2, 3)),
    ((4, 5, 6, 7), (1, 3)),
    ((2300, 17), 0),
)


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    limits = ml_dtypes.finfo(dtypes.NUMPY[dtype])
    for p in (0.0, 1.0, 2.0, 3.0, math.inf, -math.inf, 2.5, 1.1, 0.5, -1.0, -2.5, 40.0, 0.3, 1000.0):
        for number, (shape, axis) in enumerate(_LAYOUTS):
            x = np.round(random.standard_normal(shape), 1 if math.isinf(p) else 9)
            x = np.where(x == 0, 1, x) if p < 0 else np.where(random.random(shape) < 0.05, 0, x)
            if number < 3:
                # Rows that overflow, underflow, or hold nothing, an infinity or a NaN.
                x[:4] = x[:4].clip(-4, 4) * np.array(
                    [[float(limits.max) / 4], [float(limits.tiny)], [float(limits.tiny) / 64], [0]]
                )
                x[4:7, 1] = np.nan, np.inf, 0
            options = {"p": p, "axis": axis, "keepdims": number % 3 == 0, "ties": ("all", "split")[number % 2]}
            yield Case((stored(x, dtype),), options)


def embeddings(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    """A table of embeddings."""
    return (random.standard_normal(shape, np.float32),)


def _numpy_formula(x: Values, p: float, axis: int | None) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    magnitude = np.abs(x)
    norm = magnitude.max(axis, keepdims=True) if math.isinf(p) else (magnitude**p).sum(axis, keepdims=True) ** (1 / p)

    def backward(grad: Values) -> tuple[Values, ...]:
        slope = magnitude == norm if math.isinf(p) else (magnitude / norm) ** (p - 1)
        return (np.copysign(slope, x, dtype=x.dtype) * grad.reshape(norm.shape),)

    return np.squeeze(norm, axis), backward


_TABLE = (50_304, 768)
SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=gradients,
    benchmarks=(
        Benchmark("2-norm of rows", _TABLE, embeddings, 0.9, 1.4, {"p": 2.0, "axis": 1}),
        Benchmark("2-norm of the whole", _TABLE, embeddings, 0.9, 1.4, {"p": 2.0, "axis": None}),
        Benchmark("2-norm of columns", _TABLE, embeddings, 1.3, 2.5, {"p": 2.0, "axis": 0}),
        Benchmark("2-norm of short rows", (4_000_000, 3), embeddings, 0.9, 1.4, {"p": 2.0, "axis": 1}),
        Benchmark("3-norm of rows", _TABLE, embeddings, 2, 4, {"p": 3.0, "axis": 1}),
        Benchmark("2.5-norm of rows", _TABLE, embeddings, 2, 4, {"p": 2.5, "axis": 1}),
        Benchmark("max-norm of rows", _TABLE, embeddings, 2, 4, {"p": math.inf, "axis": 1}),
    ),
    torch_formula=lambda torch, x, p, axis: torch.linalg.vector_norm(x, p, dim=axis),
    numpy_formula=_numpy_formula,
    sample=lambda random, name, arguments: None if name == "norm" else typical(random, name, arguments),
)
