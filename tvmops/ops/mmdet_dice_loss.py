"""mmdetection's Dice loss, for its drop-in. It may take probabilities, and smooths only below the line by default."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Value
from tvmops.ops.decorators import rowwise
from tvmops.ops.families.overlap import Dice


def _dice(pred: Value, labels: Value, eps: float, naive: float, activate: bool) -> tuple[Dice, Value | float]:
    """With the slope of the probability in `pred`."""
    p, q = (lang.sigmoid(pred), lang.sigmoid(-pred)) if activate else (pred, 1 - pred)
    return Dice(p, q, labels, naive == 0, naive * eps, (2 - naive) * eps), p * q if activate else 1


@rowwise(loss=True, ranges={"pred": (0, 1), "labels": (0, 1), "eps": (0, math.inf), "naive": (0, 1)})
def mmdet_dice_loss(pred: Value, labels: Value, *, eps: float = 1e-3, naive: float = 0, activate: bool = True) -> Value:
    """``DiceLoss``. `naive` is the number 0 or 1, so that both forms share a kernel."""
    return _dice(pred, labels, eps, naive, activate)[0].loss


@mmdet_dice_loss.gradient
def _(grad_output: Value, pred: Value, labels: Value, *, eps: float, naive: float, activate: bool) -> object:
    dice, slope = _dice(pred, labels, eps, naive, activate)
    dp, dz = dice.slopes()
    return grad_output * dp * slope, grad_output * dz
