"""What the suites of the language-model head share: the reference of a layer, and their inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tvmops import dtypes
from tvmops.checks import softmax_losses
from tvmops.checks.suite import Exact, Random, Values, real, stored, times


class Layer:
    """A layer's logits in float64. The rows that are skipped count as zeros."""

    def __init__(
        self,
        x: Values,
        w: Values,
        is_kept: Any,
        bias: Any = None,
        logit_scale: float = 1,
        softcap: float | None = None,
        temperature: float = 1,
    ) -> None:
        self._rounding = 2.0**-8 * (x.dtype.name == w.dtype.name == "bfloat16")
        self._x, self._w, self._has_bias = (
            np.where(np.asarray(is_kept)[..., None], real(x), 0),
            real(w),
            bias is not None,
        )
        bias = real(0 if bias is None else bias)
        z, steepness = (self._x @ self._w.T + bias) * logit_scale, real(logit_scale)
        if softcap is not None:
            z, steepness = softcap * np.tanh(z / softcap), logit_scale / np.cosh(z / softcap) ** 2
        self.logits, self._steepness = z / temperature, steepness / temperature
        terms = abs(logit_scale) / temperature * (np.abs(self._x) @ np.abs(self._w).T + np.abs(bias))
        #: For each logit: the sum of its terms' magnitudes, which its rounding error grows with.
        self.terms = np.where(np.isfinite(terms), terms, 0)
        #: An error in a logit is a relative error in its probability, and so puts a factor on every bound.
        self.slack = 1 + float(self.terms.max(initial=0)) / 10

    def gradients(self, by_logits: Values, magnitude: Values) -> tuple[Exact | None, ...]:
        """dx, dw and dbias."""
        x, w, slack, rounding = self._x, self._w, self.slack, self._rounding
        dz, size = (times(self._steepness, one).reshape(-1, len(w)) for one in (by_logits, magnitude))
        rows, size = x.reshape(len(dz), w.shape[1]), np.abs(size)
        dx = Exact((dz @ w).reshape(x.shape), (size @ np.abs(w)).reshape(x.shape), max(1e-5, len(w) * 2.0**-24))
        dw = Exact(dz.T @ rows, size.T @ np.abs(rows), max(1e-5, len(dz) * 2.0**-24))
        dbias = Exact(dz.sum(0), size.sum(0), slack=slack) if self._has_bias else None
        return *(one._replace(slack=slack, rounding=rounding) for one in (dx, dw)), dbias


#: The shape of x, and the classes.
_SHAPES = (
    ((37, 19), 91),
    ((3, 50, 70), 301),
    ((131, 5), 3),
    ((2, 33), 9001),
    ((9,), 4),
    ((0, 3), 5),
    ((4, 0), 2),
    ((70, 64), 136),
)


def layers(random: Random, dtype: str) -> Iterator[tuple[Values, Values, dict[str, Any]]]:
    """x, w and the options of the logits. For a half type, the last two have one factor in float32."""
    typed: list[Any] = [(*one, dtype, dtype) for one in _SHAPES]
    typed += [((23, 40), 50, dtype, "float32"), ((29, 17), 45, "float32", dtype)] * (dtype in dtypes.HALVES)
    for number, (shape, classes, x_type, w_type) in enumerate(typed):
        x, w = (
            stored(random.standard_normal(shape), x_type),
            stored(random.normal(0, 0.3, (classes, shape[-1])), w_type),
        )
        options: dict[str, Any] = {"bias": stored(random.standard_normal(classes), dtype)} if number % 4 < 2 else {}
        options |= {"logit_scale": -0.7, "softcap": (2.0, 1e4)[number // 4 % 2]} if number % 2 else {}
        yield x, np.asfortranarray(w) if number % 2 else w, options


def labels_for(random: Random, x: Values, w: Values, number: int) -> tuple[Values, dict[str, Any]]:
    """Labels and their option. The rows of x that they ignore become NaN."""
    labels, options = softmax_losses.class_labels(random, x.shape[:-1], len(w), ("int64", "int32", "uint8")[number % 3])
    x[labels == options["ignore_index"]] = np.nan
    return labels, options


def weights_for(random: Random, x: Values) -> Values:
    """Sample weights. The rows of x where they are 0 become NaN."""
    weights = stored(random.integers(0, 4, x.shape[:-1]) * random.uniform(0.5, 1, x.shape[:-1]), "float32")
    x[weights == 0] = np.nan
    return weights


def sample(random: Random, name: str, arguments: Mapping[str, Any]) -> Values | None:
    """Values that give logits of about 1."""
    shape = arguments[name].shape
    if name in ("w", "teacher_w"):
        return np.asarray(random.standard_normal(shape, np.float32) * np.float32(max(shape[1], 1) ** -0.5))
    return (
        random.standard_normal(shape, np.float32)
        if name == "teacher_x"
        else softmax_losses.sample(random, name, arguments)
    )


def head(random: Random, shape: tuple[int, ...], classes: int) -> tuple[Values, ...]:
    """The hidden states, the weights and the labels of a language model's last layer."""
    w = random.standard_normal((classes, shape[1]), np.float32) * np.float32(0.05)
    return random.standard_normal(shape, np.float32), w, random.integers(0, classes, shape[0])
