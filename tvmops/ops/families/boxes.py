"""The geometry that the box losses share, for formulas."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Like, Value


def ratio(above: Like, below: Value, of_nothing: float = 0) -> Value:
    """The quotient, or `of_nothing` where it would divide by 0."""
    return lang.where(below == 0, of_nothing, above / below)


def _angle(width: Value, height: Value) -> Value:
    """``atan(width / height)``, with a finite slope where the height is 0. A point has the angle 0."""
    is_flat = abs(width) > abs(height)
    smaller = lang.atan(ratio(lang.where(is_flat, height, width), lang.where(is_flat, width, height)))
    right = lang.where(height < 0, -math.pi / 2, math.pi / 2) * lang.sign(width)
    return lang.where(is_flat, right - smaller, smaller)


class _Sides:
    """Two boxes along one axis."""

    def __init__(self, low: Value, high: Value, target_low: Value, target_high: Value) -> None:
        self.own, self.target = high - low, target_high - target_low
        #: It is negative where they are apart.
        self.shared = lang.minimum(high, target_high) - lang.maximum(low, target_low)
        self.enclosing = lang.maximum(high, target_high) - lang.minimum(low, target_low)
        #: Between the centres. Summing each box's corners first would round away the distance of large coordinates.
        self.offset = 0.5 * ((low - target_low) + (high - target_high))


class Pair:
    """A box and its target, each given as its corners."""

    def __init__(self, boxes: Value, targets: Value) -> None:
        own, target = lang.columns(boxes, 4), lang.columns(targets, 4)
        self.x, self.y = x, y = [_Sides(*own[axis::2], *target[axis::2]) for axis in (0, 1)]
        self.areas = x.own * y.own + x.target * y.target
        self.squared_distance = x.offset**2 + y.offset**2

    def aspect_gap(self, added_height: Like = 0) -> Value:
        """CIoU's v."""
        x, y = self.x, self.y
        return 4 / math.pi**2 * (_angle(x.target, y.target + added_height) - _angle(x.own, y.own + added_height)) ** 2
