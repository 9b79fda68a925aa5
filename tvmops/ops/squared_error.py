"""The squared error, for the drop-in for mmdetection's ``MSELoss``."""

from __future__ import annotations

from tvmops.lang.values import Value
from tvmops.ops.decorators import elementwise


@elementwise(loss=True)
def squared_error(x: Value, y: Value) -> Value:
    """``(x - y)²``."""
    return (x - y) ** 2
