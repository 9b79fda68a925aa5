"""How the present call is being run, where that changes what arrays do."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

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
    """What a call has done with host arrays, besides launching kernels."""

    #: Each new `Array`.
    made: list[Any] = field(default_factory=list)
    #: Whether Python has looked at any values, on which its course may then depend.
    has_read_values: bool = False


#: Set while a call is being prepared.
footprint: ContextVar[Footprint | None] = ContextVar("footprint", default=None)
#: For each class of array that a prepared call takes: what gives all that the call may depend on, and the address.
#: The address is 0 for an array that must go the long way.
describers: dict[type, Callable[[Any], tuple[Hashable, int]]] = {}
