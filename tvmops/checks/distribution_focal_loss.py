"""The benchmark of the distribution focal loss."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvmops.checks import detection, formulas
from tvmops.checks.suite import Benchmark, Random, Values


def _distances(random: Random, shape: tuple[int, ...]) -> tuple[Values, ...]:
    return random.standard_normal(shape, np.float32), (shape[1] - 1.1) * random.random(shape[:1], np.float32)


def _torch_formula(torch: Any, x: Any, positions: Any, reduction: str) -> Any:
    left, surprise = positions.long()[:, None], -x.log_softmax(-1)
    return surprise.gather(1, left).lerp(surprise.gather(1, left + 1), positions[:, None] - left).mean()


SUITE = formulas.built_in(
    "distribution_focal_loss",
    Benchmark("distribution focal", (8064, 17), _distances, 1, 2, detection.MEAN),
    torch_formula=_torch_formula,
)
