"""Put one of our losses in place of another library's, wherever that has bound it."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from tvmops.errors import Error
from tvmops.torch._patching.replacements import ACTIVE, Replacement, Unsupported, note


def in_place_of(original: Callable[..., Any], ours: Callable[..., Any], own: Replacement) -> Callable[..., Any]:
    """A function that calls `ours`, and `original` where that refuses or once `own` is undone."""
    token = own.token

    def call(*arguments: Any, **options: Any) -> Any:
        if token in ACTIVE:
            try:
                result = ours(*arguments, **options)
            except Error as error:
                note(token, f"tvmops refuses a call ({error})")
            except Unsupported as reason:
                note(token, str(reason))
            else:
                note(token)
                return result
        return original(*arguments, **options)

    # torch.compile limits the graphs of each code object, so the replacements must not share one.
    call.__code__ = call.__code__.replace(co_name=original.__name__)
    functools.update_wrapper(call, original)
    # Scripting a detector compiles its loss too, and TorchScript cannot call a kernel of ours.
    vars(call)["__prepare_scriptable__"] = lambda: original
    return call


def modules_in(package: str) -> Iterator[types.ModuleType]:
    """`package` and those of its modules that have been imported."""
    named = list(sys.modules.items())
    return (module for name, module in named if module and f"{name}.".startswith(f"{package}."))


def rebind(own: Replacement, package: str, original: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """Replace a function in each module of `package` that holds it under its own name."""
    call = in_place_of(original, ours, own)
    for module in modules_in(package):
        if vars(module).get(original.__name__) is original:
            own.set(module, original.__name__, call)
