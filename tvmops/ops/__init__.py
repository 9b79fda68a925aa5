"""The operators, one in each module: its formula, its gradient, its entries and its public functions."""

from __future__ import annotations

from tvmops.tracing.functions import OPERATORS, Operator


def catalogue() -> dict[str, Operator]:
    """Every operator by name: the built-in ones, and then the user's."""
    return dict(sorted(OPERATORS.items(), key=lambda named: (named[1].is_users, named[0])))
