"""The reference, cases and benchmarks of clipping."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tvmops.checks import global_norm
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real


def _updates(arrays: Sequence[Values], max_norm: float, p: float = 2.0, eps: float = 0.0) -> list[Exact]:
    norm = global_norm.reference(arrays, p)
    # It is the norm that is returned, in float32 unless an array is float64, which must be finite.
    largest = np.finfo(np.float64 if any(values.dtype == np.float64 for values in arrays) else np.float32).max
    factor = max_norm / (norm.value + eps) if norm.value <= largest and max_norm < norm.value + eps else 1
    scaled = (np.asarray(real(values) * factor) for values in arrays)
    return [
        Exact(new, np.abs(new), slack=norm.slack if old.dtype == np.float64 else 1)
        for old, new in zip(arrays, scaled, strict=True)
    ]


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for max_norm, eps in ((0.5, 0.0), (3.0, 0.25), (math.inf, 0.0), (0.0, 0.0)):
        for arguments, options in global_norm.cases(random, dtype):
            yield Case(arguments, {**options, "max_norm": max_norm, "eps": eps})


def _torch_formula(torch: Any, arrays: Sequence[Any], max_norm: float, eps: float) -> Any:
    """What ``clip_grad_norm_`` does with the gradients."""
    norm = torch.nn.utils.get_total_norm(arrays)
    torch._foreach_mul_(arrays, (max_norm / (norm + eps)).clamp(max=1))
    return norm


def _numpy_formula(
    arrays: Sequence[Values], max_norm: float, eps: float
) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    norm, backward = global_norm.numpy_formula(arrays)
    for values in arrays:
        values *= min(np.float32(max_norm / (norm + eps)), 1)
    return norm, backward


# With a limit of eps the factor stays below 1, so every call in a row has to write.
_ALWAYS = {"max_norm": 1e-6, "eps": 1e-6}
SUITE = Suite(
    cases=_cases,
    reference=lambda arrays, max_norm, p=2.0, eps=0.0: global_norm.reference(arrays, p),
    reference_updates=_updates,
    benchmarks=(
        Benchmark("clipping, 148 arrays", (global_norm.SIZE,), global_norm.gradients_of_gpt2, 1, 1.5, _ALWAYS),
    ),
    torch_formula=_torch_formula,
    numpy_formula=_numpy_formula,
    differentiable=0,
)
