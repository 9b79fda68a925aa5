"""The reference, cases and benchmarks of the softmax focal loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops.checks import softmax_losses
from tvmops.checks.softmax_losses import Reference, Softmax, scores
from tvmops.checks.suite import Benchmark, Case, Parts, Random, Suite, Values, times


def _parts(soft: Softmax, hot: Values, weight: Values, gamma: float = 2.0, alpha: float | None = 0.25) -> Parts:
    chance, miss, surprise, own = (np.where(hot > 0, each, 0).sum(-1, keepdims=True) for each in (*soft, weight))
    focus = own * (1 if alpha is None else alpha) * miss**gamma
    factor = focus + focus * gamma * np.where(miss == 0, 0, times(chance, surprise) / miss)
    return Parts(times(focus, surprise)[..., 0], (factor * np.where(hot > 0, -soft.miss, soft.chance),))


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for gamma, alpha in ((2.0, 0.25), (0.0, None), (0.3, 1.0), (5.0, 0.75), (20.0, 0.5)):
        for arguments, options in softmax_losses.cases(random, dtype, dense=False, any_axis=False):
            yield Case(arguments, {**options, "gamma": gamma, "alpha": alpha})


def _torch_formula(torch: Any, x: Any, labels: Any, reduction: str) -> Any:
    surprise = torch.nn.functional.cross_entropy(x.float(), labels, reduction="none")
    return (0.25 * (1 - torch.exp(-surprise)) ** 2 * surprise).mean()


def _numpy_formula(x: Values, labels: Values, reduction: str) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    logs, hot = softmax_losses.numpy_parts(x, labels)
    surprise = -(logs * hot).sum(1, keepdims=True)
    miss = -np.expm1(-surprise)

    def backward(grad: Values) -> tuple[Values, ...]:
        return (grad * 0.25 / labels.size * miss * (miss + 2 * (1 - miss) * surprise) * (np.exp(logs) - hot),)

    return (0.25 * miss**2 * surprise).mean(), backward


_REFERENCE = Reference(_parts, counts_weights=False)
SUITE = Suite(
    cases=_cases,
    reference=_REFERENCE.value,
    reference_gradients=_REFERENCE.gradients,
    benchmarks=(Benchmark("softmax focal", (201_600, 81), scores, 1, 4, {"reduction": "mean"}),),
    torch_formula=_torch_formula,
    numpy_formula=_numpy_formula,
    sample=softmax_losses.sample,
)
