"""What wraps a public function: it hands a traced call to its tracer, and may record the calls."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from tvmops.frameworks.call import Traced
from tvmops.frameworks.recording import recorded
from tvmops.runtime import interrupts
from tvmops.runtime.workloads import LIST

P = ParamSpec("P")
T = TypeVar("T")

#: Each public function by its name, as it runs on arrays that have values.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def is_watched_by_dynamo() -> bool:
    """Whether ``torch.compile`` traces this code, or would trace the functions that it calls."""
    if "torch._dynamo" not in sys.modules:
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Mark an operator or one of its companions."""
    name, takes_list = function.__name__, LIST in function.__annotations__.values()
    run = FUNCTIONS[name] = recorded(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if takes_list:
            # A call that turns out to be traced begins again, and would find a generator used up.
            arguments = tuple(_listed(value) for value in arguments)
            options = {key: _listed(value) for key, value in options.items()}
        if is_watched_by_dynamo():
            # Importing Dynamo takes seconds, so it waits until the program has done so.
            from tvmops.frameworks import dynamo

            return dynamo.call(name, *arguments, **options)
        try:
            return run(*arguments, **options)
        except Traced as traced:
            tracer = traced.tracer
        return interrupts.imported(f"tvmops.frameworks.{tracer}").call(name, arguments, options)

    return call
