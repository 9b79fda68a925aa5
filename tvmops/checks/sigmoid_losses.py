"""What the suites of the sigmoid losses share: the reference for their common options, and their inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tvmops.checks.suite import Case, Exact, Parts, Random, Values, real, stored, times, typical


def softplus(x: Values) -> Values:
    """``log(1 + eˣ)``."""
    result: Values = np.logaddexp(0, x)
    return result


def sigmoid(x: Values) -> Values:
    """``1 / (1 + e⁻ˣ)``."""
    result: Values = np.exp(-softplus(-x))
    return result


class Reference:
    """A loss in float64. `parts` takes x, dense labels z, the class labels or None, and the loss's own options."""

    def __init__(self, parts: Callable[..., Parts]) -> None:
        self._parts = parts

    def _evaluate(
        self,
        logits: Values,
        labels: Values,
        sample_weight: Any = 1.0,
        ignore_index: int | None = -100,
        negative_labels: str | None = None,
        label_kind: str | None = None,
        reduction: str = "none",
        normalizer: Any = None,
        normalize: bool = False,
        **own: Any,
    ) -> tuple[Parts, Callable[[Values], Values]]:
        x, weight = real(logits), real(sample_weight)
        ignored = real(labels) == (np.nan if ignore_index is None else ignore_index)
        ignored = ignored | ((real(labels) < 0) & (negative_labels == "ignore"))
        if normalizer is None:
            normalizer = np.count_nonzero(~ignored) if normalize or reduction == "mean" else 1
        if labels.shape == x.shape:
            parts = self._parts(x, np.where(ignored, 0, real(labels)), None, **own)
        else:
            classes = np.where(ignored, 0, labels).astype(np.int64)
            classes = np.where(classes < 0, x.shape[-1], classes)
            parts = self._parts(x, real(classes[..., None] == np.arange(x.shape[-1])), classes, **own)
            ignored, weight = ignored[..., None], weight[..., None] if weight.shape == labels.shape else weight
        divisor = real(normalizer).reshape(())
        return parts, lambda values: np.where(ignored | (divisor == 0), 0, times(weight, values) / divisor)

    def value(self, logits: Values, labels: Values, **options: Any) -> Exact:
        parts, weigh = self._evaluate(logits, labels, **options)
        loss = weigh(parts.loss)
        if options.get("reduction", "none") == "none":
            return Exact(loss, np.abs(loss))
        return Exact(np.asarray(loss.sum()), np.asarray(np.abs(loss).sum()))

    def gradients(self, grad_output: Values, logits: Values, labels: Values, **options: Any) -> tuple[Exact]:
        parts, weigh = self._evaluate(logits, labels, **options)
        terms = np.array([weigh(slope) * real(grad_output) for slope in parts.slopes])
        return (Exact(terms.sum(0), np.abs(terms).sum(0)),)


def logits(random: Random, shape: tuple[int, ...], dtype: str, special: bool) -> Values:
    """Logits of every size up to saturation, with zeros, infinities and NaN if `special`."""
    values = random.standard_normal(shape) * random.choice([0.01, 1, 4, 30, 300], shape)
    if special:
        values = np.where(random.random(shape) < 0.1, random.choice([0, -0.0, np.inf, -np.inf, np.nan], shape), values)
    return stored(values, dtype)


def cases(random: Random, dtype: str, dense: bool) -> Iterator[Case]:
    """Calls that cross the shared options with widths and label types."""
    shapes = ((37, 91), (1201, 3), (2050, 1), (3, 5, 80), (2, 2500), (433, 83))
    label_types = ("float32", "bool", "float64", dtype, "uint8", "int64") if dense else ("int64", "int32", "uint8") * 2
    for number, (shape, label_type) in enumerate(zip(shapes, label_types, strict=True)):
        width, reduction = shape[-1], ("none", "mean", "none", "sum", "none", "mean")[number]
        if not dense:
            labels = random.integers(0, min(width, 250) + 1, shape[:-1]).astype(float)
        elif "float" in label_type:
            labels = np.where(random.random(shape) < 0.5, random.random(shape), random.integers(0, 2, shape))
        else:
            labels = random.integers(0, 2, shape).astype(float)
        options: dict[str, Any] = {"reduction": reduction, "label_kind": "dense" if dense else "class"}
        if label_type != "bool":
            options["ignore_index"] = 255 if label_type == "uint8" else -100
            labels[random.random(labels.shape) < 0.1] = options["ignore_index"]
        if number in (1, 3) and label_type != "bool":
            options["negative_labels"] = "ignore" if dense or number == 1 else "background"
            labels[random.random(labels.shape) < 0.1] = -2
        if weights := (shape[:-1], None, shape, (width,), (shape[0], 1), None)[number]:
            weights = (*weights, 1) if dense and number == 0 else weights
            options["sample_weight"] = stored(random.integers(0, 4, weights) * random.random(weights), "float32")
        if number in (2, 3):
            options["normalizer"] = 3.5 if number == 2 else np.array([7], np.int32)
        yield Case((logits(random, shape, dtype, special=reduction == "none"), stored(labels, label_type)), options)


def plain_cases(random: Random, dtype: str, dense: bool) -> Iterator[Case]:
    """Calls without weights and with the usual types of labels, which a GPU has its lean kernels for."""
    for number, width in enumerate((80, 91, 3, 91)):
        shape, reduction = (3000 // width, width), ("mean", "sum", "mean", "none")[number]
        labels = random.random(shape) if dense else random.integers(0, width + 1, shape[0])
        labels[random.random(labels.shape) < 0.1] = -100
        x, label_type = (
            logits(random, shape, dtype, special=False),
            (dtype, "float32")[number == 1] if dense else "int64",
        )
        x[0, :3] = (np.inf, -np.inf, np.nan) if reduction == "none" else 0
        yield Case((x, stored(labels, label_type)), {"reduction": reduction})


def sample(random: Random, name: str, arguments: Mapping[str, Any]) -> Values | None:
    """Mostly negative logits, and labels that are mostly background, as in a detector."""
    dtype, shape = arguments[name].dtype, tuple(map(int, arguments[name].shape))
    if name == "logits":
        return 2 * random.standard_normal(shape, np.float32) - np.float32(2)
    if name != "labels":
        return typical(random, name, arguments)
    if shape == arguments["logits"].shape:
        return np.asarray(random.random(shape, np.float32) < 0.3)
    background = min(arguments["logits"].shape[-1], np.iinfo(dtype).max)
    return np.where(random.random(shape) < 0.05, random.integers(0, background + 1, shape), background)


def masks(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    """The logits and the hard labels of a mask head."""
    return 3 * random.standard_normal(shape, np.float32), (random.random(shape) < 0.3) * np.float32(1)
