"""The public functions. Each checks its arguments, reduces them to a canonical shape and runs an entry."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from tvmops.runtime.spec import Entry


class Operator(NamedTuple):
    """An operator: a module of this package that declares ``ENTRIES``."""

    name: str
    #: The function of that name, then its companions.
    functions: tuple[Callable[..., Any], ...]
    #: All that its calls launch, which may include those of another operator.
    entries: tuple[Entry, ...]

    @property
    def own_entries(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if entry.operator == self.name)


def catalogue() -> dict[str, Operator]:
    """Every operator, by name."""
    found = {}
    for _, name, _ in pkgutil.iter_modules(__path__):
        members = vars(importlib.import_module(f"{__name__}.{name}"))
        if "ENTRIES" in members:
            functions = tuple(value for key, value in members.items() if key.startswith(name) and callable(value))
            found[name] = Operator(name, functions, tuple(members["ENTRIES"]))
    return found
