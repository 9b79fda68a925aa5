"""Find the suite of an operator."""

from __future__ import annotations

import importlib

from tvmops.checks import formulas
from tvmops.checks.suite import Suite
from tvmops.tracing.functions import OPERATORS


def load(operator: str) -> Suite:
    """A built-in's is ``SUITE`` in the module of its name in this package. A user's comes from its formula."""
    if OPERATORS[operator].is_users:
        return formulas.suite_of(OPERATORS[operator].definition)
    suite: Suite = importlib.import_module(f"tvmops.checks.{operator}").SUITE
    return suite
