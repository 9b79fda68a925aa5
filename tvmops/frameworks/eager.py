"""What wraps a public function: it keeps ``torch.compile`` from tracing into it, and may record its calls."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tvmops.frameworks.recording import recorded

P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Make a compiled PyTorch program break its graph and call `function` as it is.

    A tracer cannot see what a kernel does through an address, and would free or reorder the arrays behind it.
    """
    untraced: list[Callable[P, T]] = []

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if not untraced:
            if "torch._dynamo" not in sys.modules:
                return function(*arguments, **options)
            untraced.append(sys.modules["torch"].compiler.disable(function))
        return untraced[0](*arguments, **options)

    return call


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Mark an operator or one of its companions."""
    return eager(recorded(function))
