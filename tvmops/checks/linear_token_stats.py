"""The reference, cases and benchmarks of the statistics of tokens."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tvmops.checks import heads, softmax_losses
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, times

_OUTPUTS = ("log_probs", "entropy", "logsumexp", "argmax", "mean_logits", "log_sum_sq_probs")


class _Tokens:
    def __init__(self, x: Values, w: Values, labels: Values, ignore_index: int | None = -100, **options: Any) -> None:
        index = np.asarray(labels).astype(np.int64)
        self.is_kept = np.asarray(index != ignore_index)
        self.layer = heads.Layer(x, w, self.is_kept, **options)
        self.soft, self.is_hot = softmax_losses.softmax(self.layer.logits), index[..., None] == np.arange(len(w))
        self.entropy = times(self.soft.chance, self.soft.surprise).sum(-1)


def _reference(x: Values, w: Values, labels: Values, outputs: Sequence[str] = _OUTPUTS[:1], **options: Any) -> Any:
    tokens = _Tokens(x, w, labels, **options)
    (chance, miss, surprise), z, terms = tokens.soft, tokens.layer.logits, tokens.layer.terms
    own, least, peak = np.where(tokens.is_hot, surprise, 0).sum(-1), surprise.min(-1), z.max(-1)
    collision = (chance * chance).sum(-1)
    log_collision = np.where(collision < 0.5, np.log(collision), np.log1p(-(chance * miss).sum(-1)))
    found = {
        "log_probs": (-own, own),
        "entropy": (tokens.entropy, tokens.entropy),
        "logsumexp": (peak + least, terms.max(-1) + least),
        "mean_logits": (z.mean(-1), terms.mean(-1)),
        "log_sum_sq_probs": (log_collision, -log_collision),
    }
    exact = {
        name: Exact(np.where(tokens.is_kept, value, 0), np.where(tokens.is_kept, size, 0), slack=tokens.layer.slack)
        for name, (value, size) in found.items()
    }
    # Rounding may decide between two logits that nearly tie.
    rivals = (z < peak[..., None]) & (z > (peak - 1e-6 * terms.max(-1))[..., None])
    best = np.where(tokens.is_kept, z.argmax(-1), np.asarray(labels).astype(np.int64))
    exact["argmax"] = Exact(real(best), np.ones(best.shape), allowed=np.where(rivals.any(-1), len(w), 0.5))
    return [exact[name] for name in dict.fromkeys([outputs] if isinstance(outputs, str) else outputs)]


def _gradients(
    grad_output: dict[str, Any], x: Values, w: Values, labels: Values, outputs: Any = (), **options: Any
) -> tuple[Exact | None, ...]:
    tokens = _Tokens(x, w, labels, **options)
    chance, miss, surprise = tokens.soft
    slopes = {
        "log_probs": [np.where(tokens.is_hot, miss, -chance)],
        "entropy": [times(chance, surprise), -chance * tokens.entropy[..., None]],
        "logsumexp": [chance],
    }
    terms = [np.zeros(chance.shape)] + [
        np.where(tokens.is_kept[..., None], real(upstream)[..., None] * slope, 0)
        for name, upstream in grad_output.items()
        for slope in slopes[name]
    ]
    return tokens.layer.gradients(np.asarray(sum(terms)), np.asarray(sum(map(np.abs, terms))))


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for number, (x, w, options) in enumerate(heads.layers(random, dtype)):
        labels, ignoring = heads.labels_for(random, x, w, number)
        if number == 0:
            # Masked classes, one of them a label, and a confident row.
            options["bias"][[3, 90]], labels[:2], x[:2] = -np.inf, (3, 7), (x.dtype.type(8) * w[7], w[7])
        outputs = (_OUTPUTS, _OUTPUTS[::-1], _OUTPUTS[:1], _OUTPUTS[1:4])[number % 4]
        options |= {"outputs": outputs, "temperature": (1.0, 0.6, 2.5)[number % 3]}
        yield Case((x, w, labels), options | ignoring)


def _torch_formula(torch: Any, x: Any, w: Any, labels: Any, outputs: Any) -> Any:
    logs = (x @ w.T).float().log_softmax(-1)
    return {"log_probs": logs.gather(1, labels[:, None])[:, 0], "entropy": -(logs.exp() * logs).sum(-1)}


def _numpy_formula(
    x: Values, w: Values, labels: Values, outputs: Any
) -> tuple[Any, Callable[[Any], tuple[Values, ...]]]:
    x, w = x.astype(np.float32, copy=False), w.astype(np.float32, copy=False)
    logs, hot = softmax_losses.numpy_parts(x @ w.T, labels)
    chance = np.exp(logs)
    entropy = -(chance * logs).sum(1)

    def backward(grad: Any) -> tuple[Values, ...]:
        dz = grad["log_probs"][:, None] * (hot - chance) - grad["entropy"][:, None] * chance * (logs + entropy[:, None])
        return dz @ w, dz.T @ x

    return {"log_probs": logs[np.arange(len(x)), labels], "entropy": entropy}, backward


SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=_gradients,
    benchmarks=(
        Benchmark(
            "log-probabilities and entropy, 49152 classes",
            (512, 576),
            functools.partial(heads.head, classes=49_152),
            1,
            1.4,
            {"outputs": _OUTPUTS[:2]},
            quick_rows=16,
        ),
    ),
    torch_formula=_torch_formula,
    numpy_formula=_numpy_formula,
    differentiable=2,
    flops=lambda x, w, labels: 2 * len(x) * math.prod(w.shape),
    sample=heads.sample,
)
