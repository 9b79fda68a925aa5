"""The processes of some device meshes, which must fail together or not at all."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from tvmops.errors import BadValueError

#: The attribute of an exception that every process has heard of.
_TOLD = "_tvmops_was_told"


def gathered(own: Any, mesh: Any, axes: Sequence[int]) -> Any:
    """The tensors of the processes along these axes of a mesh, side by side on a new last axis."""
    joined = own.contiguous()[..., None]
    for axis in reversed(axes):
        parts = [torch.empty_like(joined) for _ in range(mesh.size(axis))]
        dist.all_gather(parts, joined, mesh.get_group(axis))
        joined = torch.cat(parts, -1)
    return joined


class Ranks:
    """Those of the `meshes` that hold this process, in a call of `function`.

    They meet before each exchange and at the end of each block. One that has failed goes to the next meeting in place
    of its work, so the others raise an error there and do not wait for it.
    """

    def __init__(self, function: str, meshes: Iterable[Any]) -> None:
        self._function = function
        self.meshes = [mesh for mesh in dict.fromkeys(meshes) if mesh.get_coordinate() is not None]
        self._groups = [(mesh.get_group(axis), mesh.device_type) for mesh in self.meshes for axis in range(mesh.ndim)]
        #: What must be the same in every process, by name.
        self.facts: dict[str, Any] = {}

    def _reports(self, own: tuple[str, dict[str, str]]) -> list[tuple[int, tuple[str, dict[str, str]]]]:
        found = {dist.get_rank(): own}
        for group, _ in self._groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, found, group)
            found = {rank: report for part in parts for rank, report in part.items()}
        return sorted(found.items())

    def meet(self, purpose: str, failure: BaseException | None = None) -> None:
        """Wait for all. Raise if another has failed, or has other facts or another purpose."""
        facts = {name: repr(value) for name, value in {**self.facts, "the next step": purpose}.items()}
        checksum = zlib.crc32(repr(facts).encode())
        state = torch.tensor([failure is not None, checksum, -checksum])
        for group, device in self._groups:
            dist.all_reduce(state := state.to(device), dist.ReduceOp.MAX, group)
        has_failed, highest, negative_lowest = state.tolist()
        if not has_failed and highest == -negative_lowest:
            return
        reports = self._reports((f"{type(failure).__name__}: {failure}" if failure else "", facts))
        error = failure or BadValueError(f"{self._function}: {_cause(reports)}")
        setattr(error, _TOLD, True)
        if not failure:
            raise error

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that fails in every process if it does in one."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, _TOLD):
                self.meet("to fail", error)
            raise
        self.meet("to end the call")


def _cause(reports: Sequence[tuple[int, tuple[str, dict[str, str]]]]) -> str:
    for rank, (failure, _) in reports:
        if failure:
            return f"rank {rank} has failed, with {failure}"
    first, (_, expected) = reports[0]
    return next(
        f"{name} is {facts.get(name)} on rank {rank} and {expected.get(name)} on rank {first}; expected the same on all"
        for rank, (_, facts) in reports
        for name in {**expected, **facts}
        if facts.get(name) != expected.get(name)
    )
