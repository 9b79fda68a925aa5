"""The cases of mmdetection's box losses."""

from __future__ import annotations

from tvmops.checks import detection, formulas

SUITE = detection.with_proper_boxes(formulas.built_in("mmdet_box_loss"))
