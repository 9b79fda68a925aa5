"""The replacements that are in place, with their leases and with what has become of their calls."""

from __future__ import annotations

import collections
import contextlib
import inspect
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

_ABSENT = object()
_by_key: dict[Hashable, Replacement] = {}
#: By token. Modules hold only that, which is text, so their copies share the patch and their pickles need no tvmops.
ACTIVE: dict[str, Replacement] = {}


class Unsupported(Exception):
    """Something cannot be replaced. The message says why."""


def warn(message: str) -> None:
    """Tell the user."""
    warnings.warn(f"tvmops.torch.patch {message}", RuntimeWarning, stacklevel=2)


def _times(count: int) -> str:
    return f"{count:,} time{'s' * (count != 1)}"


class Replacement:
    """One thing that is replaced, for as long as it has a lease."""

    def __init__(self, title: str, is_minor: bool) -> None:
        self.title, self.token = title, uuid.uuid4().hex
        #: Whether it is one of many, of which a program uses few. Until it runs, it has no line of its own in a report.
        self.is_minor = is_minor
        #: What puts the original back.
        self.undo = contextlib.ExitStack()
        #: Why it could not be put in place, if so.
        self.refusal = ""
        #: The leases, and those of them that keep the logits.
        self.leases = self.keeping = 0
        #: By the reason for which they went to the original, or by "". Compiled code counts once for each graph.
        self.calls: collections.Counter[str] = collections.Counter()
        self.graphs: collections.Counter[str] = collections.Counter()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute. If others have replaced it in turn by the end, theirs stays."""
        before = vars(owner).get(name, _ABSENT)

        def restore() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        setattr(owner, name, value)
        self.undo.callback(restore)

    def _count(self, reason: str) -> str:
        graphs = self.graphs[reason]
        return _times(self.calls[reason]) + f", and in {graphs} compiled graph{'s' * (graphs != 1)}" * bool(graphs)

    @property
    def is_idle(self) -> bool:
        return self.is_minor and not (self.refusal or self.calls or self.graphs)

    def report(self) -> Iterator[str]:
        if self.refusal:
            yield f"left {self.title}, as {self.refusal}"
        elif self.title:
            yield f"replaced {self.title}: ran {self._count('')}"
        for reason in filter(None, self.calls | self.graphs):
            yield f"  the original ran {self._count(reason)}, as {reason}"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note(token: str, reason: str, is_traced: bool) -> bool:
    """Dynamo runs this while it traces, and leaves it out of the graph."""
    if own := ACTIVE.get(token):
        is_new = reason not in own.calls and reason not in own.graphs
        (own.graphs if is_traced else own.calls)[reason] += 1
        if reason and is_new:
            warn(f"runs the original of {own.title}, as {reason}")
    return True


def note(token: str, reason: str = "") -> None:
    """Count a call that tvmops has made, or one that goes to the original for this `reason`."""
    _note(token, reason, torch.compiler.is_compiling())


class Lease:
    """Keeps the replacement of `key` in place. `install` puts it there for the first lease, or raises `Unsupported`."""

    def __init__(
        self,
        key: Hashable,
        title: str,
        install: Callable[[Replacement], None],
        keeps: bool = False,
        is_minor: bool = False,
    ) -> None:
        self._key, self._keeps = key, keeps
        self.replacement = own = _by_key.get(key) or Replacement(title, is_minor)
        if key not in _by_key:
            try:
                with own.undo:
                    install(own)
                    kept = own.undo.pop_all()
                own.undo = kept
            except Unsupported as reason:
                own.refusal = str(reason)
                warn(f"leaves {title}, as {reason}")
            _by_key[key] = ACTIVE[own.token] = own
        own.leases, own.keeping = own.leases + 1, own.keeping + keeps

    def release(self) -> None:
        own = self.replacement
        own.leases, own.keeping = own.leases - 1, own.keeping - self._keeps
        if not own.leases:
            del _by_key[self._key], ACTIVE[own.token]
            own.undo.close()


def is_leased(key: Hashable) -> bool:
    """Whether any `Lease` has this key."""
    return key in _by_key


def expect_parameters(function: Any, name: str, expected: str) -> None:
    """Raise unless a library's private function is there, with just these parameters."""
    if not callable(function):
        raise Unsupported(f"this version has no {name}")
    if (found := list(inspect.signature(function).parameters)) != expected.split():
        raise Unsupported(f"{name} takes ({', '.join(found)}) in this version, and not ({', '.join(expected.split())})")
