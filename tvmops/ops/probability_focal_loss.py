"""The focal and the quality focal loss of probabilities, for mmdetection's ``activated=True``."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Value
from tvmops.ops.decorators import rowwise
from tvmops.ops.families.soft_labels import dense

#: PyTorch's least ``p·(1 - p)`` in the slope of the cross-entropy, which it holds in float32.
_LEAST_VARIANCE = 9.999999960041972e-13


def _entropy(p: Value, z: Value) -> Value:
    """``F.binary_cross_entropy``, which bounds the logarithms and, apart from them, the slope in p."""
    fixed = lang.stop_gradient(p)
    value = -z * lang.maximum(lang.log(fixed), -100) - (1 - z) * lang.maximum(lang.log1p(-fixed), -100)
    slope = (p - z) / lang.maximum(p * (1 - p), _LEAST_VARIANCE)
    return value + (p - fixed) * lang.stop_gradient(slope)


@rowwise(loss=True, ranges={**dict.fromkeys(("p", "labels", "quality", "alpha"), (0, 1)), "gamma": (0, math.inf)})
def probability_focal_loss(
    p: Value,
    labels: Value,
    quality: lang.PerRow | None = None,
    *,
    gamma: float = 2.0,
    alpha: float = 0.25,
    is_quality: float = 0,
) -> Value:
    """The labels are those of `quality_focal_loss`. `is_quality` is a number, so that both losses share a kernel."""
    z = dense(labels, quality)
    miss = lang.where(is_quality, abs(p - z), (1 - p) * z + p * (1 - z))
    balance = lang.where(is_quality, 1, alpha * z + (1 - alpha) * (1 - z))
    return balance * lang.where(miss == 0, 0**gamma, miss**gamma) * _entropy(p, z)
