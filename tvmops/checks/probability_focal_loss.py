"""The cases of the focal losses of probabilities."""

from __future__ import annotations

from tvmops.checks import formulas

SUITE = formulas.built_in("probability_focal_loss")
