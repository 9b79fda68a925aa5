"""Arguments and results that may be one array, or several in lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each item, at any depth. None stays None."""
    if isinstance(value, dict):
        return {name: each(function, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [each(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return None if value is None else function(value)


def listed(value: Any) -> list[Any]:
    """The items of `value`, at any depth."""
    value = list(value.values()) if isinstance(value, dict) else value
    return [one for item in value for one in listed(item)] if isinstance(value, tuple | list) else [value]


def present(value: Any) -> list[Any]:
    """Those that are not None."""
    return [one for one in listed(value) if one is not None]
