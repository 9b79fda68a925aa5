"""What the formulas share that compare a sigmoid with a label from 0 to 1."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Like, Value


def dense(labels: Value, quality: Value | None) -> Value:
    """`labels` themselves. With a `quality` they are classes, and the row has that quality at its class."""
    return labels if quality is None else lang.where(lang.column() == lang.per_row(labels), quality, 0)


class Prediction:
    """A logit x, with ``p = σ(x)``, and its label z. Nothing here takes ``1 - p``, which would round to 0."""

    def __init__(self, x: Value, z: Value) -> None:
        self.x, self.p, self.q = x, lang.sigmoid(x), lang.sigmoid(-x)
        #: p - z, which is also the slope of the cross-entropy.
        self.gap = (1 - z) * self.p - z * self.q
        entropy = z * lang.softplus(-x) + (1 - z) * lang.softplus(x)
        self.entropy = lang.where((self.gap == 0) & (abs(x) == math.inf), 0, entropy)

    def focal(self, exponent: Like) -> Value:
        """``|p - z|^exponent`` times the cross-entropy."""
        return abs(self.gap) ** exponent * self.entropy

    def focal_slopes(self, exponent: Like) -> tuple[Value, Value]:
        """Those of `focal`, in x and in z. They are finite at an exact prediction, whatever the exponent."""
        size = abs(self.gap)
        weight, steepness = size**exponent, exponent * size ** (exponent - 1)
        steepness = lang.where(self.gap > 0, steepness, lang.where(self.gap < 0, -steepness, 0))
        # Where the cross-entropy is beyond this, p·q is 0.
        bounded = lang.minimum(self.entropy, 1e30)
        in_z = lang.where(weight == 0, 0, -weight * self.x - steepness * self.entropy)
        return weight * self.gap + steepness * (self.p * self.q) * bounded, in_z
