"""The reference, cases and benchmarks of the sigmoid focal loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops.checks import sigmoid_losses
from tvmops.checks.sigmoid_losses import Reference, masks, sigmoid, softplus
from tvmops.checks.suite import Benchmark, Case, Parts, Random, Suite, Values, real, times


def _parts(
    x: Values, z: Values, classes: Values | None, gamma: float = 2.0, alpha: float | None = 0.25, weight: Any = None
) -> Parts:
    balance = np.ones_like(z) if alpha is None else alpha * z + (1 - alpha) * (1 - z)
    if weight is not None and classes is not None:
        balance = balance * np.append(real(weight), 1)[classes][..., None]
    yes, no = sigmoid(x), sigmoid(-x)
    error, entropy = z * no + (1 - z) * yes, times(z, softplus(-x)) + times(1 - z, softplus(x))
    focus = balance * error**gamma
    drift = times(focus * gamma * np.where(error > 0, yes * no / error, 0), entropy)
    return Parts(times(focus, entropy), (focus * (1 - z) * yes, -focus * z * no, drift * (1 - z), -drift * z))


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for dense in (False, True):
        for gamma, alpha in ((2.0, 0.25), (1.5, None), (0.0, 0.0), (0.3, 1.0), (8.0, 0.75), (20.0, 0.5)):
            for arguments, options in sigmoid_losses.cases(random, dtype, dense):
                width = arguments[0].shape[-1]
                weight = None if dense or width % 2 == 0 else random.random(width + random.integers(2))
                yield Case(arguments, {**options, "gamma": gamma, "alpha": alpha, "weight": weight})
        for gamma in (2.0, 0.3, 8.0):
            for arguments, options in sigmoid_losses.plain_cases(random, dtype, dense):
                yield Case(arguments, {**options, "gamma": gamma})


def _anchors(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    """A detector early in training: logits near its prior, and 1% foreground."""
    rows, classes = shape
    labels = classes - (random.random(rows) < 0.01) * random.integers(1, classes + 1, rows)
    return random.standard_normal(shape, np.float32) - np.float32(4.6), labels


def _saturated(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    """Logits so confident that the powers of their probabilities leave the normal numbers."""
    logits, labels = _anchors(random, shape)
    return 10 * logits, labels


def _torch_formula(torch: Any, x: Any, labels: Any, reduction: str, gamma: float = 2.0, **_: Any) -> Any:
    x = x.float()
    z = (labels if labels.shape == x.shape else labels[:, None] == torch.arange(x.shape[1], device=x.device)).float()
    p = torch.sigmoid(x)
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(x, z, reduction="none")
    loss = (0.25 * z + 0.75 * (1 - z)) * ((1 - p) * z + p * (1 - z)) ** gamma * entropy
    return loss.sum() if reduction == "sum" else loss.mean()


def _numpy_formula(
    x: Values, labels: Values, reduction: str, gamma: float = 2.0, **_: Any
) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    x = x.astype(np.float32, copy=False)
    z = (labels if labels.shape == x.shape else labels[:, None] == np.arange(x.shape[1])).astype(np.float32)
    p, entropy = 1 / (1 + np.exp(-x)), np.maximum(x, 0) - x * z + np.log1p(np.exp(-np.abs(x)))
    error = (1 - p) * z + p * (1 - z)
    focus = (0.75 - 0.5 * z) * error ** (gamma - 1) / (x.size if reduction == "mean" else 1)

    def backward(grad: Values) -> tuple[Values, ...]:
        return (grad * focus * (error * (p - z) + gamma * entropy * (1 - 2 * z) * p * (1 - p)),)

    return (focus * error * entropy).sum(), backward


_SUM, _MEAN = {"reduction": "sum", "label_kind": "class"}, {"reduction": "mean"}
_REFERENCE = Reference(_parts)
SUITE = Suite(
    cases=_cases,
    reference=_REFERENCE.value,
    reference_gradients=_REFERENCE.gradients,
    benchmarks=(
        Benchmark("focal, class labels", (201_600, 80), _anchors, 3, 8, _SUM),
        Benchmark("focal, class labels, γ=1.5", (201_600, 80), _anchors, 3, 8, {**_SUM, "gamma": 1.5}),
        Benchmark("focal, 91 classes", (177_231, 91), _anchors, 3, 8, _SUM),
        Benchmark("focal, saturated logits", (201_600, 80), _saturated, 3, 8, _SUM),
        Benchmark("focal, 1 class", (500_000, 1), _anchors, 2, 8, _SUM),
        Benchmark("focal, 3 classes", (500_000, 3), _anchors, 2, 8, _SUM),
        Benchmark("focal, dense labels", (400, 12_544), masks, 2.5, 5, _MEAN),
        Benchmark("focal, class labels", (201_600, 80), _anchors, 1.5, 4, _SUM, "bfloat16"),
        Benchmark("focal, class labels", (201_600, 80), _anchors, 1.5, 4, _SUM, "float16"),
        Benchmark("focal, dense labels", (400, 12_544), masks, 1.5, 4, _MEAN, "bfloat16"),
        Benchmark("focal, dense labels", (400, 12_544), masks, 1.5, 4, _MEAN, "float16"),
    ),
    torch_formula=_torch_formula,
    numpy_formula=_numpy_formula,
    sample=sigmoid_losses.sample,
)
