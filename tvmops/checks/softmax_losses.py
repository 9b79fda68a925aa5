"""What the suites of the softmax losses share: the reference for their common options, and their inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tvmops.checks.suite import Case, Exact, Parts, Random, Values, real, stored, times, typical


class Softmax(NamedTuple):
    """Over the last axis: p, ``1 - p`` and ``-log p``, none of which has cancelled."""

    chance: Values
    miss: Values
    surprise: Values


def softmax(z: Values) -> Softmax:
    """The softmax of float64 logits."""
    gap = z.max(-1, keepdims=True) - z
    decay, is_first_peak = np.exp(-gap), np.arange(z.shape[-1]) == np.argmax(z, -1)[..., None]
    rest = np.where(is_first_peak & (gap == 0), 0, decay).sum(-1, keepdims=True)
    chance = decay / (1 + rest)
    return Softmax(chance, np.where(is_first_peak, rest / (1 + rest), 1 - chance), gap + np.log1p(rest))


def cross_entropy(soft: Softmax, q: Values, weight: Values, label_smoothing: float = 0.0) -> Parts:
    """For the probabilities q."""
    target = weight * ((1 - label_smoothing) * q + label_smoothing / q.shape[-1])
    others = target.sum(-1, keepdims=True) - target
    # Without smoothing, one-hot labels leave a single term.
    slopes = others * soft.chance, -target * soft.miss
    return Parts(times(target, soft.surprise).sum(-1), slopes)


class Reference:
    """A loss in float64. `parts` takes the softmax, the labels as probabilities, the weights and its own options."""

    def __init__(self, parts: Callable[..., Parts], counts_weights: bool) -> None:
        self._parts, self._counts_weights = parts, counts_weights

    def _evaluate(
        self,
        logits: Values,
        labels: Values,
        axis: int = -1,
        weight: Any = None,
        sample_weight: Any = 1.0,
        ignore_index: int | None = -100,
        negative_labels: str | None = None,
        reduction: str = "none",
        normalizer: Any = None,
        **own: Any,
    ) -> tuple[Parts, Callable[[Values], Values]]:
        z = np.moveaxis(real(logits), axis, -1)
        weight = np.ones(z.shape[-1]) if weight is None else real(weight)
        if labels.shape == logits.shape:
            q, ignored, count = np.moveaxis(real(labels), axis, -1), np.zeros(z.shape[:-1], bool), z[..., 0].size
        else:
            index = labels.astype(np.int64)
            ignored = np.asarray((index == ignore_index) | ((index < 0) & (negative_labels == "ignore")))
            q = real(np.where(ignored, -1, index)[..., None] == np.arange(z.shape[-1]))
            count = (q * (weight if self._counts_weights else 1)).sum()
        divisor = real(normalizer if normalizer is not None else count if reduction == "mean" else 1).reshape(())
        skipped, factor = (ignored | (divisor == 0))[..., None], real(sample_weight)[..., None]
        return self._parts(softmax(z), q, weight, **own), lambda each: np.where(
            skipped, 0, times(factor, each) / divisor
        )

    def value(self, logits: Values, labels: Values, **options: Any) -> Exact:
        parts, weigh = self._evaluate(logits, labels, **options)
        loss = weigh(parts.loss[..., None])[..., 0]
        loss = loss if options.get("reduction", "none") == "none" else np.asarray(loss.sum())
        return Exact(loss, np.abs(loss))

    def gradients(self, grad_output: Values, logits: Values, labels: Values, **options: Any) -> tuple[Exact]:
        parts, weigh = self._evaluate(logits, labels, **options)
        terms = [
            np.moveaxis(weigh(slope) * real(grad_output)[..., None], -1, options.get("axis", -1))
            for slope in parts.slopes
        ]
        return (Exact(np.asarray(sum(terms)), np.asarray(sum(map(np.abs, terms)))),)


def class_labels(random: Random, shape: tuple[int, ...], classes: int, dtype: str) -> tuple[Values, dict[str, Any]]:
    """Labels of which some are ignored, and the option that says which."""
    ignore_index = 255 if dtype == "uint8" else -100
    labels = random.integers(0, min(classes, 250) if dtype == "uint8" else classes, shape)
    return stored(np.where(random.random(shape) < 0.1, ignore_index, labels), dtype), {"ignore_index": ignore_index}


#: Each reaches another regime of the templates.
_LAYOUTS = (((37, 91), -1), ((1201, 3), -1), ((301, 2), -1), ((3, 5, 1000), -1), ((2, 70_001), -1), ((53, 10), -1))
_AXES = (((3, 19, 7, 45), 1), ((2100, 5), 0), ((11, 4, 3), -2), ((7,), 0), ((5, 1), 1), ((0, 4), 1))


def cases(random: Random, dtype: str, dense: bool, any_axis: bool) -> Iterator[Case]:
    """Calls that cross the shared options with layouts and label types."""
    for number, (shape, axis) in enumerate(_LAYOUTS + _AXES * any_axis):
        classes, rows = shape[axis], tuple(np.delete(shape, axis).tolist())
        options: dict[str, Any] = {"reduction": ("none", "mean", "none", "sum", "mean")[number % 5]}
        z = random.standard_normal((*rows, classes)) * random.choice([0.01, 1, 4, 30], (*rows, 1))
        labels, ignoring = class_labels(random, rows, classes, ("int64", "int32", "uint8")[number % 3])
        hot = labels[..., None] == np.arange(classes)
        # Half of the rows are confident and right.
        z = z + hot * random.choice([0, 20], (*rows, 1))
        if number in (0, 2):
            z[:5, 1], z[5], z[6] = (np.nan, np.inf, -np.inf, -np.inf, -np.inf), 7, -np.inf
        if dense:
            soft = random.dirichlet(np.ones(classes), rows)
            labels = stored(
                np.where(random.random((*rows, 1)) < 0.5, hot, soft), ("float32", dtype, "float64")[number % 3]
            )
            labels = np.ascontiguousarray(np.moveaxis(labels, -1, axis))
        options |= {} if dense else ignoring
        options |= {"axis": axis} if any_axis else {}
        if number % 2:
            options["weight"] = stored(random.uniform(0.5, 2, classes) * (np.arange(classes) != 1), "float32")
        if number % 3 == 0:
            options["sample_weight"] = stored(random.integers(0, 4, rows[-1:]) * random.random(rows[-1:]), "float32")
        if number in (2, 3):
            options["normalizer"] = 3.5 if number == 2 else np.array([7], np.int32)
        yield Case((np.ascontiguousarray(np.moveaxis(stored(z, dtype), -1, axis)), labels), options)


def sample(random: Random, name: str, arguments: Mapping[str, Any]) -> Values | None:
    """Labels that are in range, or probabilities."""
    if name != "labels":
        return typical(random, name, arguments)
    dtype, shape, _ = arguments[name]
    classes = arguments["w"].shape[0] if "w" in arguments else arguments["logits"].shape[arguments.get("axis", -1)]
    if "logits" in arguments and shape == arguments["logits"].shape:
        return np.asarray(2 * random.random(shape, np.float32) / classes)
    return np.asarray(random.integers(0, min(classes, np.iinfo(dtype).max), shape))


def scores(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    """Logits with their classes on the second axis, and class labels."""
    return 3 * random.standard_normal(shape, np.float32), random.integers(0, shape[1], (shape[0], *shape[2:]))


def numpy_logs(x: Values) -> Values:
    """For the formulas in NumPy: ``log softmax(x)`` over the second axis."""
    shifted = x.astype(np.float32, copy=False) - x.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def numpy_parts(x: Values, labels: Values) -> tuple[Values, Values]:
    """Those, and the labels as one-hot."""
    hot = labels[:, None] == np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
    return numpy_logs(x), hot.astype(np.float32)
