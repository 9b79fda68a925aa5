"""Calls inside ``torch.compile``.

Its tracer must never step into a public function: it cannot see what a kernel does through an address, and would
free or reorder the arrays behind it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

import tvmops
from tvmops.frameworks import staging, torch_ops  # noqa: F401, the operators must exist before a graph needs them
from tvmops.frameworks.public import FUNCTIONS
from tvmops.runtime.workloads import ARRAY

#: For each parameter of each function: whether it takes an array. A number there may change from call to call.
_VARIES = {
    name: {key: one.annotation == ARRAY for key, one in staging.signature(name).parameters.items()}
    for name in FUNCTIONS
}


@torch.compiler.disable(reason="tvmops joins a graph only when its arrays are tensors")  # type: ignore[untyped-decorator]
def unseen(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Break the graph, and call `function` as it is."""
    return function(*arguments, **options)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(name: str, *arguments: Any, **options: Any) -> Any:
    """Dynamo keeps this as one node. The tracers after it run it on their tensors, and find a custom operator."""
    return getattr(tvmops, name)(*arguments, **options)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(_is_plain(item) for item in value)
    return value is None or isinstance(value, torch.Tensor | int | float | str)


def _has_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(_has_tensor(item) for item in value)
    return isinstance(value, torch.Tensor)


def _fixed(value: Any, varies: bool) -> Any:
    """An option, or a number in a list, is a constant of the graph, even where Dynamo would make a symbol of it."""
    if isinstance(value, tuple | list):
        return type(value)([_fixed(item, False) for item in value])
    return guard_scalar(value) if not varies and isinstance(value, int | float) else value


def call(name: str, *arguments: Any, **options: Any) -> Any:
    """The result of the public function `name`."""
    given = [*arguments, *options.values()]
    if torch.compiler.is_dynamo_compiling() and _is_plain(given) and _has_tensor(given):
        varies = _VARIES[name]
        if len(arguments) <= len(varies):
            arguments = tuple(_fixed(*pair) for pair in zip(arguments, varies.values(), strict=False))
        options = {key: _fixed(value, varies.get(key, True)) for key, value in options.items()}
        return _in_graph(name, *arguments, **options)
    return unseen(getattr(tvmops, name), *arguments, **options)
