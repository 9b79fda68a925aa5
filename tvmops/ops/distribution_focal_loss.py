"""The distribution focal loss of Generalized Focal Loss (Li et al., 2020)."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Value
from tvmops.ops.decorators import rowwise


class _Bins:
    """A row of logits and its position. The softmax is ``exp(-gap) / (1 + excess)``."""

    def __init__(self, logits: Value, position: Value) -> None:
        column = lang.column()
        self.is_left = (column <= position) & (position < column + 1)
        self.is_right = (column - 1 <= position) & (position < column)
        self.weight = lang.where(
            self.is_left, column + 1 - position, lang.where(self.is_right, position - (column - 1), 0)
        )
        peak = lang.stop_gradient(lang.max(logits))
        self.gap = lang.where(logits == math.inf, 0, peak - logits)
        # Apart from the peak's own 1, the rest keeps its digits however small it is.
        peaks, rest = (lang.sum(lang.where(test, lang.exp(-self.gap), 0)) for test in (logits == peak, logits != peak))
        self.excess = lang.where((position >= 0) & (position <= lang.sum(1) - 1), rest + (peaks - 1), math.nan)


@rowwise(loss=True, ranges={"positions": (0, 2)})
def distribution_focal_loss(logits: Value, positions: lang.PerRow) -> Value:
    """The softmax cross-entropies of the two bins around each row's position, weighted by their nearness to it.

    `logits` is ``[..., bins]``. `positions` has one value for each row, from 0 to ``bins - 1``; any other gives NaN.

    >>> distribution_focal_loss(np.log([[0.5, 0.25, 0.25]]), [0.5]).round(4)
    array([1.0397])
    """
    bins = _Bins(logits, positions)
    # A bin without weight may be masked with -inf.
    is_counted = (bins.weight > 0) | (bins.gap < math.inf)
    return lang.sum(lang.where(is_counted, bins.weight * bins.gap, 0)) + lang.log1p(bins.excess)


@distribution_focal_loss.gradient
def _(grad_output: Value, logits: Value, positions: Value) -> object:
    bins = _Bins(logits, positions)
    dx = (lang.exp(-bins.gap) - bins.weight - bins.weight * bins.excess) * (grad_output / (1 + bins.excess))
    return dx, grad_output * lang.sum(lang.where(bins.is_left, -bins.gap, lang.where(bins.is_right, bins.gap, 0)))
