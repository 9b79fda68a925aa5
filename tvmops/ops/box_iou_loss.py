"""The losses of the overlap of two boxes."""

from __future__ import annotations

import math

from tvmops import lang
from tvmops.lang.values import Value
from tvmops.ops.decorators import rowwise
from tvmops.ops.families.boxes import Pair, ratio


@rowwise(loss=True, ranges={"kind": ("iou", "giou", "diou", "ciou"), "eps": (0, math.inf)})
def box_iou_loss(boxes: Value, targets: Value, *, kind: str = "giou", eps: float = 1e-7) -> Value:
    """1 minus the ``"iou"``, ``"giou"``, ``"diou"`` or ``"ciou"`` of each box and its target, as in torchvision.

    Both are ``[..., 4]``, as the corners ``x1, y1, x2, y2``. Their other axes broadcast, and are the result's.

    >>> box_iou_loss([[0.0, 0, 2, 2], [3, 0, 4, 2]], [0.0, 0, 1, 2], eps=0)
    array([0.5, 1.5])
    """
    pair, added = Pair(boxes, targets), 1e-7 if kind == "ciou" else eps
    x, y = pair.x, pair.y
    overlap = lang.where((x.shared > 0) & (y.shared > 0), x.shared * y.shared, 0)
    union = pair.areas - overlap + added
    loss = 1 - ratio(overlap, union)
    if kind == "giou":
        return loss + (1 - ratio(union, x.enclosing * y.enclosing + added, of_nothing=1))
    if kind == "iou":
        return loss
    distance = ratio(pair.squared_distance, x.enclosing**2 + y.enclosing**2 + added)
    if kind == "diou":
        return loss + distance
    gap = pair.aspect_gap()
    return loss + distance + lang.stop_gradient(ratio(gap, lang.maximum(loss, 0) + gap + eps)) * gap
