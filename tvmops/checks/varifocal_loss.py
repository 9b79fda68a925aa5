"""The benchmark of the varifocal loss."""

from __future__ import annotations

from typing import Any

from tvmops.checks import detection, formulas
from tvmops.checks.suite import Benchmark


def _torch_formula(torch: Any, x: Any, z: Any, reduction: str) -> Any:
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(x, z, reduction="none")
    return (torch.where(z > 0, z, 0.75 * x.sigmoid().square()) * entropy).mean()


SUITE = formulas.built_in(
    "varifocal_loss",
    Benchmark("varifocal", (201_600, 80), detection.scores, 2.5, 5, detection.MEAN),
    torch_formula=_torch_formula,
)
