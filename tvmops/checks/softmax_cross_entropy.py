"""The reference, cases and benchmarks of softmax cross-entropy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops.checks import softmax_losses
from tvmops.checks.softmax_losses import Reference, scores
from tvmops.checks.suite import Benchmark, Case, Random, Suite, Values, stored


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for dense in (False, True):
        for smoothing in (0.0, 0.1, 1.0):
            for arguments, options in softmax_losses.cases(random, dtype, dense, any_axis=True):
                yield Case(arguments, {**options, "label_smoothing": smoothing})
    # With int64 labels, a GPU takes its lean kernels: here along rows with weights, and across them without.
    for shape, weight in (((9, 203), random.uniform(0.5, 2, 203)), ((2, 19, 45), None)):
        logits, labels = softmax_losses.scores(random, shape)
        yield Case((stored(logits, dtype), labels), {"axis": 1, "weight": weight, "reduction": "mean"})


def _torch_formula(torch: Any, x: Any, labels: Any, axis: int, **options: Any) -> Any:
    return torch.nn.functional.cross_entropy(x.float(), labels, **options)


def _numpy_formula(
    x: Values, labels: Values, label_smoothing: float, **_: Any
) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    logs, hot = softmax_losses.numpy_parts(x, labels)
    target = (1 - label_smoothing) * hot + label_smoothing / x.shape[1]
    return -(target * logs).sum() / labels.size, lambda grad: ((np.exp(logs) - target) * (grad / labels.size),)


_NAME, _OPTIONS = "softmax cross-entropy", {"axis": 1, "label_smoothing": 0.1, "reduction": "mean"}
_REFERENCE = Reference(softmax_losses.cross_entropy, counts_weights=True)
SUITE = Suite(
    cases=_cases,
    reference=_REFERENCE.value,
    reference_gradients=_REFERENCE.gradients,
    benchmarks=(
        Benchmark(_NAME, (2048, 32_000), scores, 2, 4, _OPTIONS),
        Benchmark(_NAME, (512, 50_257), scores, 2, 4, _OPTIONS, "bfloat16", ("cuda",)),
        Benchmark(_NAME, (2048, 32_000), scores, 2, 4, _OPTIONS, "bfloat16", ("cuda",)),
        Benchmark(_NAME, (256, 1000), scores, 2, 4, _OPTIONS),
        Benchmark(_NAME, (4, 19, 256, 256), scores, 2, 4, _OPTIONS),
    ),
    torch_formula=_torch_formula,
    numpy_formula=_numpy_formula,
    sample=softmax_losses.sample,
)
