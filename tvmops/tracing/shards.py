"""What a call knows of other processes, where its arrays are parts of sharded ones. `tvmops.sharding` provides it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol

from tvmops.arrays.array import Array


class ClassShards(Protocol):
    """For a head whose w is one shard of the classes. The methods wait for all shards."""

    #: The first class of this shard, the classes of all, and the shards.
    first_class: int
    all_classes: int
    count: int

    def together(self) -> AbstractContextManager[None]:
        """A block that every process runs. If it fails in one, it fails in all."""

    def gathered(self, own: Array) -> Array:
        """Every shard's array, along a new last axis."""

    def add_up(self, own: Array) -> None:
        """Replace an array by the sum of every shard's."""


class ListShards(Protocol):
    """For a list of arrays of which some are shards."""

    def norms(self, p: float) -> Array:
        """The float64 norms of some parts, which together are the whole arrays. It waits for all shards."""


#: Each is set while such a call begins.
of_classes: ContextVar[ClassShards | None] = ContextVar("of_classes", default=None)
of_list: ContextVar[ListShards | None] = ContextVar("of_list", default=None)
