"""The benchmark of the quality focal loss."""

from __future__ import annotations

from typing import Any

from tvmops.checks import detection, formulas
from tvmops.checks.suite import Benchmark


def _torch_formula(torch: Any, x: Any, labels: Any, quality: Any, reduction: str) -> Any:
    z = (labels[:, None] == torch.arange(x.shape[1], device=x.device)) * quality[:, None]
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(x, z, reduction="none")
    return ((z - x.sigmoid()).square() * entropy).mean()


SUITE = formulas.built_in(
    "quality_focal_loss",
    Benchmark("quality focal", (201_600, 80), detection.scored_classes, 3, 8, detection.MEAN),
    torch_formula=_torch_formula,
)
