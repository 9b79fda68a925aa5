"""Calls inside ``torch.compile``.

Its tracer must never step into a public function: it cannot see what a kernel does through an address, and would
free or reorder the arrays behind it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tvmops import nested
from tvmops.tracing import torch_ops  # noqa: F401, the operators must exist before a graph needs them
from tvmops.tracing.functions import FUNCTIONS, Arguments, Function, Role


@torch.compiler.disable(reason="tvmops joins a graph only when its arrays are plain tensors")  # type: ignore[untyped-decorator]
def _unseen(function: Function, arguments: Arguments) -> Any:
    """Break the graph, and make the call as it is."""
    return function.enter(arguments)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(number: int, *arguments: Any) -> Any:
    """Dynamo keeps this as one node. The tracers after it run it on their tensors, and find a custom operator."""
    results = FUNCTIONS[number].enter(arguments)
    # A node cannot give a dict.
    return tuple(results.values()) if isinstance(results, dict) else results


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(_is_plain(item) for item in nested.listed(value))
    return value is None or isinstance(value, torch.Tensor | int | float | str)


def _are_plain_tensors(arguments: Arguments) -> bool:
    """Whether there are tensors, and none is sharded: a call on those waits for other processes."""
    tensors = [one for one in nested.listed(arguments) if isinstance(one, torch.Tensor)]
    return bool(tensors) and not any(type(one).__name__ == "DTensor" for one in tensors)


def _fixed(value: Any, varies: bool) -> Any:
    """An option, or a number in a list, is a constant of the graph, even where Dynamo would make a symbol of it."""
    if isinstance(value, tuple | list | dict):
        return nested.each(lambda item: _fixed(item, False), value)
    return guard_scalar(value) if not varies and isinstance(value, int | float) else value


def call(function: Function, arguments: Arguments) -> Any:
    """The result of a public function."""
    if torch.compiler.is_dynamo_compiling() and _is_plain(arguments) and _are_plain_tensors(arguments):
        # A number in the place of an array may change from call to call.
        varies = [role is Role.ARRAY for role in function.roles.values()] + [False, False]
        results = _in_graph(function.number, *[_fixed(*pair) for pair in zip(arguments, varies, strict=False)])
        if not function.named_by:
            return results
        names = nested.listed(arguments[list(function.roles).index(function.named_by)])
        return dict(zip(dict.fromkeys(names), results, strict=True))
    return _unseen(function, arguments)
