"""Whether a call may compile the kernel that it needs."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tvmops.errors import BadValueError, SetupError
from tvmops.runtime import cache, interrupts

T = TypeVar("T")

_WORDS = dict.fromkeys(("", "1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)


class NotBuiltError(SetupError):
    """Something is not in the cache and may not be compiled. The message is the reason."""


def has_tvm() -> bool:
    """Whether the compiler is installed. This does not import it."""
    found = importlib.util.find_spec("tvm")
    return found is not None and found.origin is not None


def require_tvm(purpose: str) -> None:
    """Raise unless the compiler is installed."""
    if not has_tvm():
        raise SetupError(
            f"{purpose} needs TVM, which is not installed: install tvmops with its dependencies, not tvmops-runtime"
        )


def is_enabled() -> bool:
    """The value of ``TVMOPS_JIT``."""
    text = os.environ.get("TVMOPS_JIT", "")
    if (enabled := _WORDS.get(text.strip().lower())) is None:
        raise BadValueError(f"TVMOPS_JIT is {text!r}; expected 0 or 1")
    return enabled


def fetch(
    name: str, identity: object, build: Callable[[], bytes], load: Callable[[Path], T], suffix: str = cache.LIBRARY
) -> T:
    """`cache.fetch`, which builds only if calls may compile."""
    if not has_tvm():
        raise NotBuiltError("TVM is not installed")
    if is_enabled():
        return cache.fetch(name, identity, lambda: interrupts.whole(build), load, suffix)
    if (found := cache.find(name, identity, load, suffix)) is None:
        raise NotBuiltError("TVMOPS_JIT=0 forbids compiling")
    return found
