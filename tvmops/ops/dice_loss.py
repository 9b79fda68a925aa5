"""The Dice loss of a mask's logits."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Value
from tvmops.ops.decorators import rowwise
from tvmops.ops.families.overlap import Dice


@rowwise(loss=True, ranges={"labels": (0, 1), "smooth": (0, math.inf)})
def dice_loss(logits: Value, labels: Value, *, smooth: float = 1.0, squared: bool = False) -> Value:
    """``1 - (2Σpz + smooth) / (Σp + Σz + smooth)`` over the last axis, with ``p = σ(logits)`` and the labels z.

    With `squared`, the sums below the line are of squares. The other axes broadcast, and are the result's.

    >>> dice_loss([[0.0, 0.0], [50, -50]], [1, 0], smooth=0).round(4)
    array([0.5, 0. ])
    """
    return Dice(lang.sigmoid(logits), lang.sigmoid(-logits), labels, squared, smooth, smooth).loss


@dice_loss.gradient
def _(grad_output: Value, logits: Value, labels: Value, *, smooth: float, squared: bool) -> object:
    p, q = lang.sigmoid(logits), lang.sigmoid(-logits)
    dp, dz = Dice(p, q, labels, squared, smooth, smooth).slopes()
    return grad_output * dp * (p * q), grad_output * dz
