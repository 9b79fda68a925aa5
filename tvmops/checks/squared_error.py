"""The cases of the squared error."""

from __future__ import annotations

from tvmops.checks import formulas

SUITE = formulas.built_in("squared_error")
