"""The benchmark of the smooth L1 loss."""

from __future__ import annotations

import numpy as np

from tvmops.checks import detection, formulas
from tvmops.checks.suite import Benchmark, Random, Values


def _offsets(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    return random.standard_normal(shape, np.float32), random.standard_normal(shape, np.float32)


SUITE = formulas.built_in(
    "smooth_l1_loss",
    Benchmark("smooth L1", (201_600, 4), _offsets, 1, 2, detection.MEAN),
    torch_formula=lambda torch, x, y, reduction: torch.nn.functional.smooth_l1_loss(x, y, reduction=reduction),
)
