"""The reference, cases and benchmarks of the cross-entropy of a linear layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tvmops.checks import softmax_losses
from tvmops.checks.softmax_losses import Reference
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored

_LOSS = Reference(softmax_losses.cross_entropy, counts_weights=True)


def _logits(x: Values, w: Values, bias: Any, logit_scale: float, softcap: float | None) -> tuple[Values, Values, float]:
    """The logits, their derivative by the product, and the factor that their rounding puts on every bound.

    An error in a logit is a relative error in its probability, and grows with the magnitudes of the logit's terms.
    """
    bias = real(0 if bias is None else bias)
    z, steepness = (real(x) @ real(w).T + bias) * logit_scale, real(logit_scale)
    if softcap is not None:
        z, steepness = softcap * np.tanh(z / softcap), logit_scale / np.cosh(z / softcap) ** 2
    terms = abs(logit_scale) * (np.abs(real(x)) @ np.abs(real(w)).T + np.abs(bias))
    return z, steepness, 1 + float(terms.max(initial=0, where=np.isfinite(terms))) / 10


def _reference(
    x: Values, w: Values, labels: Values, bias: Any = None, logit_scale: float = 1, softcap: Any = None, **options: Any
) -> Exact:
    z, _, slack = _logits(x, w, bias, logit_scale, softcap)
    return _LOSS.value(z, labels, **options)._replace(slack=slack)


def _gradients(
    grad_output: Values,
    x: Values,
    w: Values,
    labels: Values,
    bias: Any = None,
    logit_scale: float = 1,
    softcap: Any = None,
    **options: Any,
) -> tuple[Exact | None, ...]:
    is_kept = labels.astype(np.int64) != options.get("ignore_index", -100)
    x = np.where(np.asarray(is_kept)[..., None], real(x), 0)
    z, steepness, slack = _logits(x, w, bias, logit_scale, softcap)
    (exact,) = _LOSS.gradients(grad_output, z, labels, **options)
    dz, size = (each.reshape(-1, len(w)) for each in (exact.value * steepness, exact.magnitude * np.abs(steepness)))
    rows = x.reshape(len(dz), w.shape[1])
    return (
        Exact(
            (dz @ real(w)).reshape(x.shape),
            (size @ np.abs(real(w))).reshape(x.shape),
            max(1e-5, len(w) * 2.0**-24),
            slack=slack,
        ),
        Exact(dz.T @ rows, size.T @ np.abs(rows), max(1e-5, len(dz) * 2.0**-24), slack=slack),
        None if bias is None else Exact(dz.sum(0), size.sum(0), slack=slack),
    )


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for number, (shape, classes) in enumerate(
        (
            ((37, 19), 91),
            ((3, 50, 70), 301),
            ((131, 5), 3),
            ((2, 33), 9001),
            ((9,), 4),
            ((0, 3), 5),
            ((4, 0), 2),
            ((70, 64), 130),
        )
    ):
        x, w = stored(random.standard_normal(shape), dtype), stored(random.normal(0, 0.3, (classes, shape[-1])), dtype)
        labels, options = softmax_losses.class_labels(
            random, shape[:-1], classes, ("int64", "int32", "uint8")[number % 3]
        )
        x[labels == options["ignore_index"]] = np.nan
        options |= {"reduction": ("none", "mean", "sum")[number % 3], "label_smoothing": 0.1 * (number % 2)}
        options |= {"bias": stored(random.standard_normal(classes), dtype)} if number % 4 < 2 else {}
        options |= {"logit_scale": -0.7, "softcap": (2.0, 1e4)[number // 4]} if number % 4 in (1, 3) else {}
        options |= (
            {"weight": random.uniform(0.5, 2, classes), "normalizer": (None, 3.5)[number > 2]}
            if number % 3 == 1
            else {}
        )
        yield Case((x, np.asfortranarray(w) if number % 2 else w, labels), options)


def _sample(random: Random, name: str, arguments: Mapping[str, Any]) -> Values | None:
    if name != "w":
        return softmax_losses.sample(random, name, arguments)
    shape = arguments[name].shape
    return np.asarray(random.standard_normal(shape, np.float32) * np.float32(max(shape[1], 1) ** -0.5))


def head(random: Random, shape: tuple[int, ...], classes: int) -> tuple[Values, ...]:
    """The hidden states, the weights and the labels of a language model's last layer."""
    w = random.standard_normal((classes, shape[1]), np.float32) * np.float32(0.05)
    return random.standard_normal(shape, np.float32), w, random.integers(0, classes, shape[0])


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
    name, make = f"linear cross-entropy, {classes} classes", functools.partial(head, classes=classes)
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
    sample=_sample,
)
