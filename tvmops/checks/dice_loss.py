"""The benchmark of the Dice loss."""

from __future__ import annotations

from typing import Any

from tvmops.checks import detection, formulas
from tvmops.checks.sigmoid_losses import masks
from tvmops.checks.suite import Benchmark


def _torch_formula(torch: Any, x: Any, z: Any, reduction: str) -> Any:
    p = x.sigmoid()
    return (1 - (2 * (p * z).sum(-1) + 1) / (p.sum(-1) + z.sum(-1) + 1)).mean()


SUITE = formulas.built_in(
    "dice_loss", Benchmark("Dice", (400, 12_544), masks, 1.5, 3, detection.MEAN), torch_formula=_torch_formula
)
