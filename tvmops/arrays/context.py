"""How the present call is being run, where that changes what arrays do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: Whether the call is part of a traced program. Its backward pass then runs on a new `Call`, which is given the
#: `Call.residuals` and must leave them unchanged.
under_tracer = ContextVar("under_tracer", default=False)
#: While a call is recorded: the type that autocast has given each argument, by its ``id``.
conversions: ContextVar[dict[int, str] | None] = ContextVar("conversions", default=None)


class Traced(Exception):
    """An argument has no values yet. The call begins again in `tracer`, a module of ``tvmops.tracing``."""

    def __init__(self, tracer: str) -> None:
        self.tracer = tracer


@dataclass
class Footprint:
    """What a call has done, besides launching the host's kernels."""

    #: Each new `Array`.
    made: list[Any] = field(default_factory=list)
    #: Whether Python has looked at any values, on which its course may then depend.
    has_read_values: bool = False
    #: The arguments of each launch on PyTorch's CUDA stream, after the stream.
    launches: list[tuple[Any, ...]] = field(default_factory=list)


#: Set while a call is being prepared.
footprint: ContextVar[Footprint | None] = ContextVar("footprint", default=None)


class Library(NamedTuple):
    """What a prepared call needs of a kind of array."""

    #: From some arrays to a test of whether a call on others would take the same course.
    guard: Callable[[Sequence[Any]], Callable[..., bool]]
    address: Callable[[Any], int]
    #: Whether an array's memory has been taken away.
    is_missing: Callable[[Any], bool]
    #: From an array to a function that makes another such.
    maker: Callable[[Any], Callable[[], Any]]


#: Only below this can an address be a mere offset, into memory that has been taken away.
LOW_ADDRESS = 1 << 40
#: By the class of the arrays.
libraries: dict[type, Library] = {}
