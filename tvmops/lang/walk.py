"""Walk a graph without recursion, which a long formula would exhaust."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def walk(roots: Iterable[T], inputs: Callable[[T], Iterable[T]], key: Callable[[T], Hashable]) -> Iterator[T]:
    """`roots` and all that they depend on, inputs first, and one node for each `key`."""
    seen = set()
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if key(node) not in seen:
                seen.add(key(node))
                stack.append((node, iter(inputs(node))))
                break
        else:
            if (done := stack.pop()[0]) is not None:
                yield done
