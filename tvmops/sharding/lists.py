"""One norm over tensors that are sharded on any meshes. A plain tensor counts as the same in every process."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from tvmops.arrays import adapters
from tvmops.arrays.array import Array
from tvmops.ops.global_norm import global_norm
from tvmops.sharding.ranks import Ranks, gathered
from tvmops.tracing import shards
from tvmops.tracing.functions import Arguments, Function


def _listed(arrays: Any) -> list[Any]:
    return list(arrays) if isinstance(arrays, Iterable) and not adapters.is_array(arrays) else [arrays]


def _meshes(arrays: Iterable[Any]) -> list[Any]:
    return [one.device_mesh for one in arrays if isinstance(one, DTensor)]


def _is_partial(array: Any) -> bool:
    return isinstance(array, DTensor) and any(one.is_partial() for one in array.placements)


def _summed(array: Any) -> Any:
    """With its partial sums added up."""
    return array.redistribute(placements=[Replicate() if one.is_partial() else one for one in array.placements])


def _local(array: Any) -> Any:
    return array.to_local() if isinstance(array, DTensor) else array


def _is_counted_here(array: Any) -> bool:
    """Of the processes that hold the same shard, only the first counts it."""
    pairs = zip(array.placements, array.device_mesh.get_coordinate(), strict=True)
    return not any(one.is_replicate() and position for one, position in pairs)


class _ListShards:
    def __init__(self, ranks: Ranks, arrays: list[Any]) -> None:
        self._ranks, self._arrays = ranks, arrays
        self._device = next(one.device for one in arrays if isinstance(one, DTensor))

    def _norm(self, arrays: list[Any], p: float) -> Any:
        """In float64, which a list gives if one of its arrays has that type."""
        nothing = torch.empty(0, dtype=torch.float64, device=self._device)
        if p < 0 and not any(math.prod(one.shape) for one in arrays):
            return nothing.new_tensor(math.inf)
        return global_norm([nothing, *arrays], p)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def norms(self, p: float) -> Array:
        sharded, token = [one for one in self._arrays if isinstance(one, DTensor)], shards.of_list.set(None)
        try:
            plain = self._norm([one for one in self._arrays if not isinstance(one, DTensor)], p)
            own = {
                mesh: self._norm(
                    [one.to_local() for one in sharded if one.device_mesh == mesh and _is_counted_here(one)], p
                )
                for mesh in self._ranks.meshes
            }
        finally:
            shards.of_list.reset(token)
        self._ranks.meet("to gather the norms")
        parts = [gathered(norm.to(mesh.device_type), mesh, range(mesh.ndim)) for mesh, norm in own.items()]
        return adapters.wrap("", "", torch.cat([plain[None], *(one.to(self._device) for one in parts)]))


def takes(function: Function, arguments: Arguments) -> bool:
    """Whether the call is one for this module."""
    return bool(_meshes(_listed(arguments[0])))


def call(function: Function, arguments: Arguments) -> Any:
    """The result of a public function."""
    arrays, *options = arguments
    arrays, ranks = _listed(arrays), Ranks(function.name, _meshes(_listed(arrays)))
    with ranks.together():
        ranks.facts = {
            name: value for name, value in function.named(arguments).items() if name in ("p", "max_norm", "eps")
        }
        ranks.facts["the shapes of the partial sums"] = partial = [
            tuple(one.shape) for one in arrays if _is_partial(one)
        ]
        if partial:
            ranks.meet("to add up the partial sums")
        whole = [_summed(one) if _is_partial(one) else one for one in arrays]
        token = shards.of_list.set(_ListShards(ranks, whole))
        try:
            # A factor on each partial sum is one on their total.
            return function.run([[*map(_local, arrays if function.is_in_place else whole)], *options])
        finally:
            shards.of_list.reset(token)


@contextlib.contextmanager
def for_parameters(function: str, parameters: list[Any]) -> Iterator[None]:
    """A block around such a call on the gradients of `parameters`, which fails in every process if it does in one."""
    ranks = Ranks(function, _meshes(parameters))
    with ranks.together():
        used = _meshes(getattr(one, "grad", None) for one in parameters)
        ranks.facts["whether each mesh has gradients"] = [mesh in used for mesh in ranks.meshes]
        ranks.meet("to begin")
        yield
