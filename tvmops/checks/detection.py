"""A detector's data, for the cases and benchmarks of its losses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tvmops.checks.suite import Case, Random, Suite, Values

MEAN = {"reduction": "mean"}
#: The share of a detector's anchors that match an object.
_POSITIVE = 0.01


def boxes(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    """Boxes near their targets, in an image of a thousand pixels."""
    corners = random.uniform(0, 800, (shape[0], 2))[:, [0, 1, 0, 1]] + random.uniform(0, 50, shape)
    corners[:, 2:] += 100
    return single(corners + random.uniform(-20, 20, shape)), single(corners)


def single(values: Any) -> Any:
    """NumPy draws in float64, and PyTorch in float32 already."""
    return values.astype(np.float32) if isinstance(values, np.ndarray) else values


def scored_classes(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    """Logits, each row's class, which is mostly background, and its quality."""
    is_object = random.random(shape[:1]) < _POSITIVE
    labels = shape[1] - is_object * random.integers(1, shape[1] + 1, shape[:1])
    return 2 * random.standard_normal(shape, np.float32) - 4, labels, is_object * random.random(shape[:1], np.float32)


def scores(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    """Logits, and dense labels that are mostly 0."""
    labels = (random.random(shape, np.float32) < _POSITIVE / shape[1]) * random.random(shape, np.float32)
    return 2 * random.standard_normal(shape, np.float32) - 4, labels


def with_proper_boxes(suite: Suite) -> Suite:
    """Random corners seldom overlap. So all cases but each third have their corners put in order."""

    def ordered(values: Values) -> Values:
        pairs = values.reshape(*values.shape[:-1], 2, 2).astype(np.float64)
        return np.sort(pairs, -2).reshape(values.shape).astype(values.dtype)

    def cases(random: Random, dtype: str) -> Iterator[Case]:
        for number, (arguments, options) in enumerate(suite.cases(random, dtype)):
            yield Case(arguments if number % 3 == 2 else tuple(map(ordered, arguments)), options)

    return dataclasses.replace(suite, cases=cases)
