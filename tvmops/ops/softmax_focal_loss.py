"""The focal loss of a softmax."""

from __future__ import annotations

from typing import Any

from tvmops.arrays.array import Array, Inputs, Slots
from tvmops.formats.spec import Domain, Kind, params
from tvmops.lang.field import Field, at_least, fma
from tvmops.lang.graph import Axes, Graph, Step
from tvmops.lang.vector_math import FORMATS, power, scaled, times
from tvmops.ops.declaration import (
    Floats,
    Fraction,
    NotNegative,
    Values,
    declare,
)
from tvmops.ops.families.softmax_loss import GRADIENT, SoftmaxLoss, entry
from tvmops.ops.families.softmax_steps import Labelled, Rows, Statistics, Terms, steps

#: A power multiplies the error of its base by gamma. Above the first, float32 arithmetic would miss the bound.
_LARGEST_GAMMA = {"float32": 5.0, "float64": 1e300}


def _terms(graph: Graph, axes: Axes, z: Field, rows: Rows | None) -> Terms:
    """``-a·(1-p)^γ·log p``, whose derivative is that of ``-log p`` times ``a·(1-p)^γ·(1 - γ·p·log p / (1-p))``."""
    assert rows
    real, gamma, hot = graph.precision, graph.number("gamma"), Labelled(z, axes[1], rows.label)
    miss = at_least(hot.miss, FORMATS[real].smallest)
    focus = scaled(rows.weight, graph.number("alpha").astype(real)) * power(miss, gamma)
    factor = focus * fma(times(hot.chance, hot.surprise) / miss, gamma.astype(real), 1)
    statistics = Statistics(hot.peak, factor / hot.whole, -factor * hot.miss)
    return Terms(times(focus, hot.surprise), statistics.slope(hot.is_hot, hot.decay), statistics)


def _both(graph: Graph) -> list[Step]:
    """The loss, its gradient, or the two."""
    return steps(graph, _terms, counts_weights=False)


def _domain(precision: str, _: str) -> Domain:
    return {"gamma": ((0, _LARGEST_GAMMA[precision]),), "alpha": ((0, 1),)}


class _Focal(SoftmaxLoss):
    entry = entry("softmax_focal_loss", _both, params(Kind.NUMBER, "gamma alpha"), ("class",), ("class",), _domain)

    def prepare(
        self, logits: Floats, labels: Values, *, gamma: NotNegative = 2.0, alpha: Fraction | None = 0.25, **shared: Any
    ) -> Inputs:
        """``-alpha · weight[label] · (1-p)^γ · log p`` for each row, where p is the softmax of its label.

        The classes are the last axis, and labels lie in ``[0, C)``. The mean divides by the rows that are not ignored.

        >>> softmax_focal_loss(np.zeros((1, 2)), [0]).round(4)
        array([0.0433])
        """
        inputs = super().prepare(logits, labels, **shared)
        self.gamma, self.alpha = min(gamma, _LARGEST_GAMMA["float64"]), 1.0 if alpha is None else alpha
        if self.gamma > _LARGEST_GAMMA["float32"]:
            self.precision = "float64"
        return inputs

    def own_slots(self, labels: Array) -> Slots:
        return self.gamma, self.alpha


softmax_focal_loss, softmax_focal_loss_grad, softmax_focal_loss_and_grad = declare(
    "softmax_focal_loss",
    _Focal,
    (_Focal.entry, GRADIENT),
    grad="""The gradient of `softmax_focal_loss` by the logits. `grad_output` is a number, or broadcasts to the loss.

    >>> softmax_focal_loss_grad(1.0, np.zeros((1, 2)), [0]).round(4)
    array([[-0.0746,  0.0746]])
    """,
    and_grad="""`softmax_focal_loss`, and `grad_scale` times the gradient of its sum, while each row is in cache.

    >>> loss, dlogits = softmax_focal_loss_and_grad(np.zeros((1, 2)), [0], gamma=0, alpha=None, reduction="sum")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([[-0.5,  0.5]]))
    """,
)
