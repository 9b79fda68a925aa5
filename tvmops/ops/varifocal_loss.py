"""The varifocal loss of VarifocalNet (Zhang et al., 2021)."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Value
from tvmops.ops.decorators import elementwise
from tvmops.ops.families.soft_labels import Prediction


@elementwise(loss=True, ranges={"labels": (-1, 1), "alpha": (0, math.inf), "gamma": (0, math.inf)})
def varifocal_loss(
    logits: Value, labels: Value, *, alpha: float = 0.75, gamma: float = 2.0, iou_weighted: bool = True
) -> Value:
    """The sigmoid cross-entropy times z where the label z is above 0, and else times ``alpha·σ(x)^γ``.

    Without `iou_weighted`, the first factor is 1. `logits` and `labels` broadcast.

    >>> varifocal_loss([0.0, 0.0], [0.5, 0.0]).round(4)
    array([0.3466, 0.13  ])
    """
    own = Prediction(logits, labels)
    return lang.where(labels > 0, labels * own.entropy if iou_weighted else own.entropy, alpha * own.focal(gamma))


@varifocal_loss.gradient
def _(grad_output: Value, logits: Value, labels: Value, *, alpha: float, gamma: float, iou_weighted: bool) -> object:
    own = Prediction(logits, labels)
    positive = (labels * own.gap, own.entropy - labels * logits) if iou_weighted else (own.gap, -logits)
    pairs = zip(positive, own.focal_slopes(gamma), strict=True)
    return [grad_output * lang.where(labels > 0, slope, alpha * other) for slope, other in pairs]
