"""The reference, cases and benchmarks of the divergence of two linear layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tvmops.checks import heads, softmax_losses
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored, times

_OF_A_LAYER = ("bias", "logit_scale", "softcap")


def _kullback_leibler(log_p: Values, log_q: Values) -> tuple[Values, Values, Values]:
    """For each row KL(p‖q) and the sum of its terms' magnitudes, and for each class ``log(p / q)``."""
    p, ratio = np.exp(log_p), np.where(log_p == log_q, 0, log_p - log_q)
    terms = np.where(np.abs(ratio) < 1, p * (ratio + np.expm1(-ratio)), times(p, ratio) + np.exp(log_q) - p)
    return terms.sum(-1), np.abs(times(p, ratio)).sum(-1), ratio


class _Divergence:
    def __init__(
        self,
        x: Values,
        w: Values,
        teacher_x: Values,
        teacher_w: Values,
        beta: float = 0.0,
        temperature: float = 1.0,
        sample_weight: Any = 1.0,
        reduction: str = "none",
        normalizer: Any = None,
        return_entropy: bool = False,
        **options: Any,
    ) -> None:
        rows = x.shape[:-1]
        divisor = real(normalizer if normalizer is not None else math.prod(rows) if reduction == "mean" else 1)
        self.share = np.broadcast_to(real(sample_weight) / divisor.reshape(()) if divisor else 0.0, rows)
        self.student, teacher = (
            heads.Layer(
                *factors,
                self.share != 0,
                **{name: options[whose + name] for name in _OF_A_LAYER if whose + name in options},
                temperature=temperature,
            )
            for whose, factors in (("", (x, w)), ("teacher_", (teacher_x, teacher_w)))
        )
        self.student.slack = max(self.student.slack, teacher.slack)
        log_s, log_t = (-softmax_losses.softmax(one.logits).surprise for one in (self.student, teacher))
        s, t = np.exp(log_s), np.exp(log_t)
        self.entropy = -times(s, log_s).sum(-1)
        if beta == 0:
            self.loss, self.terms, _ = _kullback_leibler(log_t, log_s)
            self.slope, self.slope_terms = s - t, s + t
            return
        log_m = np.logaddexp(np.log(beta) + log_t, np.log1p(-beta) + log_s)
        own, own_terms, ratio = _kullback_leibler(log_s, log_m)
        (other, other_terms, _), factor = _kullback_leibler(log_t, log_m), 1 - beta or 1
        self.loss, self.terms = factor * own + beta * other, factor * own_terms + beta * other_terms
        self.slope = factor * times(s, ratio - own[..., None])
        self.slope_terms = factor * times(s, 1 + np.abs(ratio) + own_terms[..., None])


def _reference(*arguments: Any, **options: Any) -> list[Exact]:
    found = _Divergence(*arguments, **options)
    slack = found.student.slack
    # The rounding of the logits moves each term, and their sum may be far smaller.
    loss, size = times(found.share, found.loss), times(np.abs(found.share), found.loss + (slack - 1) * found.terms)
    if options.get("reduction", "none") != "none":
        loss, size = np.asarray(loss.sum()), np.asarray(size.sum())
    entropy = np.where(found.share != 0, found.entropy, 0)
    return [Exact(loss, size), Exact(entropy, entropy, slack=slack)][: 1 + bool(options.get("return_entropy"))]


def _gradients(grad_output: Values, *arguments: Any, **options: Any) -> tuple[Exact | None, ...]:
    found = _Divergence(*arguments, **options)
    factor = (found.share * real(grad_output))[..., None]
    return found.student.gradients(times(factor, found.slope), times(factor, found.slope_terms))


def _cases(random: Random, dtype: str) -> Iterator[Case]:
    for number, (x, w, options) in enumerate(heads.layers(random, dtype)):
        features = x.shape[-1] + 3
        teacher_x = stored(random.standard_normal((*x.shape[:-1], features)), dtype)
        teacher_w = stored(random.normal(0, 0.3, (features, len(w))), dtype).T
        if number % 4 == 3:
            # A teacher that nearly agrees.
            teacher_x, teacher_w = x.copy(), stored(real(w) * random.normal(1, 0.01, w.shape), dtype)
            options |= {f"teacher_{name}": value for name, value in options.items()}
        elif number % 4 < 2:
            options["teacher_bias"] = stored(random.standard_normal(len(w)), dtype)
            options |= {"teacher_logit_scale": 1.5, "teacher_softcap": 3.0} if number > 3 else {}
        if number == 0:
            options["bias"][[3, 90]] = options["teacher_bias"][[3, 90]] = -np.inf
        options |= {"sample_weight": heads.weights_for(random, x)} if number % 2 == 0 else {}
        options |= {"normalizer": 3.5} if number == 1 else {}
        options |= {"beta": (0.3, 1.0, 0.0)[number % 3], "temperature": (1.0, 0.6, 2.5)[number // 3 % 3]}
        options |= {"reduction": ("none", "mean", "none", "sum", "mean")[number % 5], "return_entropy": number % 4 < 3}
        yield Case((x, w, teacher_x, teacher_w), options)


def _both_heads(random: Random, shape: tuple[int, ...], classes: int) -> tuple[Values, ...]:
    return *heads.head(random, shape, classes)[:2], *heads.head(random, shape, classes)[:2]


def _torch_formula(torch: Any, x: Any, w: Any, teacher_x: Any, teacher_w: Any, reduction: str) -> Any:
    logs, teacher_logs = ((a @ b.T).float().log_softmax(-1) for a, b in ((x, w), (teacher_x, teacher_w)))
    return torch.nn.functional.kl_div(logs, teacher_logs, reduction="batchmean", log_target=True)


def _numpy_formula(*factors: Values, reduction: str) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    x, w, teacher_x, teacher_w = (one.astype(np.float32, copy=False) for one in factors)
    logs, teacher_logs = (softmax_losses.numpy_logs(a @ b.T) for a, b in ((x, w), (teacher_x, teacher_w)))
    t = np.exp(teacher_logs)

    def backward(grad: Values) -> tuple[Values, ...]:
        dz = (np.exp(logs) - t) * (grad / len(x))
        return dz @ w, dz.T @ x

    return (t * (teacher_logs - logs)).sum() / len(x), backward


SUITE = Suite(
    cases=_cases,
    reference=_reference,
    reference_gradients=_gradients,
    benchmarks=(
        Benchmark(
            "divergence, 49152 classes",
            (512, 576),
            functools.partial(_both_heads, classes=49_152),
            1,
            1.4,
            {"reduction": "mean"},
            quick_rows=16,
        ),
    ),
    torch_formula=_torch_formula,
    numpy_formula=_numpy_formula,
    differentiable=2,
    # The teacher's product counts once, and the student's three times.
    flops=lambda x, w, _, teacher_w: 2 * len(x) * (math.prod(w.shape) + math.prod(teacher_w.shape) // 3),
    sample=heads.sample,
)
