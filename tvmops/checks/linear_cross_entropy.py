"""The reference, cases and benchmarks of the cross-entropy of a linear layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops.checks import heads, softmax_losses
from tvmops.checks.softmax_losses import Reference, Softmax
from tvmops.checks.suite import Benchmark, Case, Exact, Parts, Random, Suite, Values, real


class _Loss:
    def __init__(self, x: Values, w: Values, labels: Values, z_loss: float = 0.0, **options: Any) -> None:
        own = {name: options.pop(name) for name in ("bias", "logit_scale", "softcap") if name in options}
        is_counted = np.asarray(labels.astype(np.int64) != options.get("ignore_index", -100))
        self.layer = heads.Layer(x, w, is_counted & (real(options.get("sample_weight", 1)) != 0), **own)
        z = self.layer.logits

        def parts(soft: Softmax, q: Values, weight: Values, **smoothing: float) -> Parts:
            loss, slopes = softmax_losses.cross_entropy(soft, q, weight, **smoothing)
            if not z_loss:
                return Parts(loss, slopes)
            peak, rest = z.max(-1), soft.surprise.min(-1)
            pulls = (2 * z_loss * one[..., None] * soft.chance for one in (peak, rest))
            return Parts(loss + z_loss * (peak + rest) ** 2, (*slopes, *pulls))

        self.reference, self.options = Reference(parts, counts_weights=True), options


def _reference(x: Values, w: Values, labels: Values, **options: Any) -> Exact:
    loss = _Loss(x, w, labels, **options)
    return loss.reference.value(loss.layer.logits, labels, **loss.options)._replace(slack=loss.layer.slack)


def _gradients(grad_output: Values, x: Values, w: Values, labels: Values, **options: Any) -> tuple[Exact | None, ...]:
    loss = _Loss(x, w, labels, **options)
    (exact,) = loss.reference.gradients(grad_output, loss.layer.logits, labels, **loss.options)
    return loss.layer.gradients(exact.value, exact.magnitude)


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for number, (x, w, options) in enumerate(heads.layers(random, dtype)):
        labels, ignoring = heads.labels_for(random, x, w, number)
        options |= {"reduction": ("none", "mean", "sum")[number % 3], "label_smoothing": 0.1 * (number % 2)}
        if number % 3 == 1:
            options |= {"weight": random.uniform(0.5, 2, len(w)), "normalizer": (None, 3.5)[number > 2]}
        if number in (2, 7, 8):
            options |= {"sample_weight": heads.weights_for(random, x), "z_loss": 0.05}
        yield Case((x, w, labels), options | ignoring)


def _torch_formula(torch: Any, x: Any, w: Any, labels: Any, reduction: str) -> Any:
    return torch.nn.functional.cross_entropy((x @ w.T).float(), labels)


def _numpy_formula(
    x: Values, w: Values, labels: Values, reduction: str
) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    is_kept = labels != -100
    rows, w = x[is_kept].astype(np.float32, copy=False), w.astype(np.float32, copy=False)
    logs, hot = softmax_losses.numpy_parts(rows @ w.T, labels[is_kept])

    def backward(grad: Values) -> tuple[Values, ...]:
        dz, dx = (np.exp(logs) - hot) * (grad / len(rows)), np.zeros(x.shape, np.float32)
        dx[is_kept] = dz @ w
        return dx, dz.T @ rows

    return -(hot * logs).sum() / len(rows), backward


def _workload(shape: tuple[int, int], classes: int, floor: float, goal: float, dtype: str) -> Benchmark:
    name, make = f"linear cross-entropy, {classes} classes", functools.partial(heads.head, classes=classes)
    return Benchmark(name, shape, make, floor, goal, {"reduction": "mean"}, dtype, quick_rows=16)


SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=_gradients,
    benchmarks=(_workload((1024, 768), 50_257, 1, 1.4, "float32"), _workload((512, 576), 49_152, 1.1, 1.5, "bfloat16")),
    torch_formula=_torch_formula,
    numpy_formula=_numpy_formula,
    differentiable=2,
    flops=lambda x, w, labels: 2 * int((labels != -100).sum()) * math.prod(w.shape),
    sample=heads.sample,
    has_older_way=True,
)
