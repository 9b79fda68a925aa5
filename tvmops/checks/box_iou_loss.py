"""The cases and benchmarks of the box losses."""

from __future__ import annotations

import math
from typing import Any

from tvmops.checks import detection, formulas
from tvmops.checks.suite import Benchmark


def _torch_formula(torch: Any, boxes: Any, targets: Any, reduction: str, kind: str) -> Any:
    (low, high), (target_low, target_high) = boxes.split(2, -1), targets.split(2, -1)
    w, h = (high - low).unbind(-1)
    target_w, target_h = (target_high - target_low).unbind(-1)
    shared_w, shared_h = (high.minimum(target_high) - low.maximum(target_low)).clamp(min=0).unbind(-1)
    outer_w, outer_h = (high.maximum(target_high) - low.minimum(target_low)).unbind(-1)
    overlap = shared_w * shared_h
    union = w * h + target_w * target_h - overlap
    loss = 1 - overlap / (union + 1e-7)
    if kind == "giou":
        outer = outer_w * outer_h
        return (loss + (outer - union) / (outer + 1e-7)).mean()
    distance = (low + high - target_low - target_high).square().sum(-1) / 4
    v = 4 / math.pi**2 * ((target_w / target_h).atan() - (w / h).atan()) ** 2
    return (loss + distance / (outer_w**2 + outer_h**2 + 1e-7) + (v / (loss + v + 1e-7)).detach() * v).mean()


SUITE = detection.with_proper_boxes(
    formulas.built_in(
        "box_iou_loss",
        Benchmark("GIoU", (512, 4), detection.boxes, 2, 4, {"kind": "giou", **detection.MEAN}),
        Benchmark("CIoU", (100_000, 4), detection.boxes, 2, 5, {"kind": "ciou", **detection.MEAN}),
        torch_formula=_torch_formula,
    )
)
