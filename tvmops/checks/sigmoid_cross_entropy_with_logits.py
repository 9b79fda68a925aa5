"""The reference, cases and benchmarks of sigmoid cross-entropy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops.checks import sigmoid_losses
from tvmops.checks.sigmoid_losses import Reference, masks, sigmoid, softplus
from tvmops.checks.suite import Benchmark, Case, Parts, Random, Suite, Values, times


def _parts(x: Values, z: Values, classes: Values | None, pos_weight: Any = 1.0) -> Parts:
    yes, no = times(z, pos_weight), 1 - z
    return Parts(times(yes, softplus(-x)) + times(no, softplus(x)), (no * sigmoid(x), -yes * sigmoid(-x)))


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for dense in (False, True):
        yield from sigmoid_losses.cases(random, dtype, dense)
        yield from sigmoid_losses.plain_cases(random, dtype, dense)
        for arguments, options in sigmoid_losses.cases(random, dtype, dense):
            pos_weight = random.integers(0, 3, arguments[0].shape[-1]) * random.random()
            yield Case(arguments, {**options, "pos_weight": pos_weight, "normalize": "normalizer" not in options})


def _torch_formula(torch: Any, x: Any, z: Any, reduction: str) -> Any:
    entropy = torch.nn.functional.binary_cross_entropy_with_logits
    if x.dtype == torch.float32:
        return entropy(x, z, reduction=reduction)
    return entropy(x, z, reduction="none").mean(dtype=torch.float32)


def _numpy_formula(x: Values, z: Values, reduction: str) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    x, z = x.astype(np.float32, copy=False), z.astype(np.float32, copy=False)
    loss = np.maximum(x, 0) - x * z + np.log1p(np.exp(-np.abs(x)))
    return loss.mean(), lambda grad: ((1 / (1 + np.exp(-x)) - z) * (grad / x.size),)


_MEAN = {"reduction": "mean"}
_REFERENCE = Reference(_parts)
SUITE = Suite(
    cases=_cases,
    reference=_REFERENCE.value,
    reference_gradients=_REFERENCE.gradients,
    benchmarks=(
        Benchmark("cross-entropy", (400, 12_544), masks, 1.5, 3, _MEAN),
        Benchmark("cross-entropy, small", (56, 80), masks, 1, 1.3, _MEAN),
        Benchmark("cross-entropy", (400, 12_544), masks, 1.5, 4, _MEAN, "bfloat16"),
        Benchmark("cross-entropy", (400, 12_544), masks, 1.5, 4, _MEAN, "float16"),
    ),
    torch_formula=_torch_formula,
    numpy_formula=_numpy_formula,
    sample=sigmoid_losses.sample,
)
