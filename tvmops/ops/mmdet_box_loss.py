"""mmdetection's box losses, for its drop-ins. It clamps where torchvision adds, and has its own CIoU."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Like, Value
from tvmops.ops.decorators import rowwise
from tvmops.ops.families.boxes import Pair, ratio


def _clamped(x: Value, least: Like = 0) -> Value:
    """As ``torch.clamp``, which passes the whole gradient at its limit."""
    return lang.where(x < least, least, x)


@rowwise(loss=True, ranges={"kind": ("iou", "giou", "diou", "ciou"), "eps": (0, math.inf), "power": (0, 2)})
def mmdet_box_loss(boxes: Value, targets: Value, *, kind: str = "giou", eps: float = 1e-6, power: float = 0) -> Value:
    """The loss of the class of that `kind`. ``IoULoss`` is ``1 - IoU^power``, or ``-log IoU`` for the power 0."""
    pair = Pair(boxes, targets)
    overlap = _clamped(pair.x.shared) * _clamped(pair.y.shared)
    union, width, height = pair.areas - overlap, _clamped(pair.x.enclosing), _clamped(pair.y.enclosing)
    if kind == "iou":
        iou = _clamped(overlap / lang.maximum(union, 1e-6), eps)
        return lang.where(power == 0, -lang.log(iou), 1 - iou * lang.where(power == 2, iou, 1))
    if kind == "giou":
        union = lang.maximum(union, eps)
        return 1 - ratio(overlap, union) + (1 - ratio(union, lang.maximum(width * height, eps), of_nothing=1))
    iou = ratio(overlap, union + eps)
    loss = 1 - iou + ratio(pair.squared_distance, width**2 + height**2 + eps)
    if kind == "diou":
        return loss
    gap = pair.aspect_gap(added_height=eps)
    loss += lang.stop_gradient(lang.where(iou > 0.5, ratio(gap, _clamped(1 - iou) + gap), 0)) * gap
    return lang.where(loss > 2, 2, loss)
