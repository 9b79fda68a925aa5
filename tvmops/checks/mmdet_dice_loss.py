"""The cases of mmdetection's Dice loss."""

from __future__ import annotations

from tvmops.checks import formulas

SUITE = formulas.built_in("mmdet_dice_loss")
