"""The smooth L1 loss."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Value
from tvmops.ops.decorators import elementwise


@elementwise(loss=True, ranges={"beta": (0, math.inf)})
def smooth_l1_loss(x: Value, y: Value, *, beta: float = 1.0) -> Value:
    """``d²/2β`` where ``d = |x - y|`` is below `beta`, and else ``d - β/2``. ``beta=0`` is the L1 loss.

    `x` and `y` broadcast.

    >>> smooth_l1_loss([0.5, -3.0], 0.0)
    array([0.125, 2.5  ])
    """
    distance = abs(x - y)
    return lang.where(distance < beta, 0.5 * distance * (distance / beta), distance - 0.5 * beta)
