"""The quality focal loss of Generalized Focal Loss (Li et al., 2020)."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Value
from tvmops.ops.decorators import rowwise
from tvmops.ops.families.soft_labels import Prediction, dense


@rowwise(loss=True, ranges={"labels": (0, 1), "quality": (0, 1), "beta": (0, math.inf)})
def quality_focal_loss(logits: Value, labels: Value, quality: lang.PerRow | None = None, *, beta: float = 2.0) -> Value:
    """``|z - σ(x)|^β`` times the sigmoid cross-entropy, for each element of `logits`.

    `labels` are the z, and broadcast. With `quality`, both have one value for each row: z is the quality in the column
    that the label names, and 0 elsewhere. A label that names no column is background.

    >>> quality_focal_loss(np.zeros((2, 2)), [0, 2], [0.75, 0.0]).round(4)
    array([[0.0433, 0.1733],
           [0.1733, 0.1733]])
    """
    return Prediction(logits, dense(labels, quality)).focal(beta)


@quality_focal_loss.gradient
def _(grad_output: Value, logits: Value, labels: Value, quality: Value | None, *, beta: float) -> object:
    dx, dz = (grad_output * slope for slope in Prediction(logits, dense(labels, quality)).focal_slopes(beta))
    if quality is None:
        return dx, dz, None
    return dx, None, lang.sum(lang.where(lang.column() == labels, dz, 0))
