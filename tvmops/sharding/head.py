"""A head whose w is sharded by classes. Only the statistics of each row, and dx, cross between the processes."""

from __future__ import annotations

import contextlib
import zlib
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

from tvmops import nested
from tvmops.arrays import adapters, validate
from tvmops.arrays.array import Array
from tvmops.sharding.ranks import Ranks, gathered
from tvmops.tracing import shards
from tvmops.tracing.functions import Arguments, Function, Role


class _ClassShards:
    def __init__(self, function: str, w: Any) -> None:
        self._mesh, self.ranks = w.device_mesh, Ranks(function, [w.device_mesh])
        if not self.ranks.meshes:
            raise validate.bad_value(function, "w", "is on a mesh without this process", "one that holds it")
        if not w.ndim or not all(one.is_replicate() or (type(one) is Shard and one.dim == 0) for one in w.placements):
            raise validate.bad_value(function, "w", f"is placed as {w.placements}", "Shard(0), by classes")
        self._axes = [axis for axis, one in enumerate(w.placements) if not one.is_replicate()]
        own = torch.tensor(len(w.to_local()), device=self._mesh.device_type)
        counts, number = gathered(own, self._mesh, self._axes).tolist(), 0
        for axis in self._axes:
            number = number * self._mesh.size(axis) + self._mesh.get_local_rank(axis)
        self.first_class, self.all_classes, self.count = sum(counts[:number]), sum(counts), len(counts)

    def together(self) -> contextlib.AbstractContextManager[None]:
        return self.ranks.together()

    def gathered(self, own: Array) -> Array:
        self.ranks.meet("to gather the statistics")
        return adapters.wrap("", "", gathered(own.owner, self._mesh, self._axes))

    def add_up(self, own: Array) -> None:
        self.ranks.meet("to add up dx")
        for axis in self._axes:
            dist.all_reduce(own.owner, group=self._mesh.get_group(axis))


def _fact(name: str, value: Any) -> Any:
    """What can be compared cheaply of an argument that every process must have alike."""
    if not adapters.is_array(value):
        return nested.each(lambda one: _fact(name, one) if adapters.is_array(one) else one, value)
    fact = f"{value.dtype}{list(value.shape)}"
    if name == "labels" and getattr(value, "is_cpu", isinstance(value, np.ndarray)):
        return f"{fact} with the checksum {zlib.crc32(np.asarray(value).tobytes())}"
    return fact + " with a gradient" * (getattr(value, "requires_grad", False) and torch.is_grad_enabled())


def _local_bias(function: str, bias: Any, w: Any, ranks: Ranks) -> Any:
    if not isinstance(bias, torch.Tensor):
        raise validate.bad_type(function, "bias", f"is a {type(bias).__name__}", "a tensor, as w is a DTensor")
    if not isinstance(bias, DTensor):
        bias = DTensor.from_local(bias, w.device_mesh, [Replicate()] * w.device_mesh.ndim)
    if bias.device_mesh != w.device_mesh or bias.shape != w.shape[:1]:
        came = f"has shape {tuple(bias.shape)} on {bias.device_mesh}"
        raise validate.bad_value(function, "bias", came, f"{tuple(w.shape[:1])} on the mesh of w")
    if bias.placements != w.placements:
        ranks.meet("to shard the bias")
        bias = bias.redistribute(placements=w.placements)
    return bias.to_local()


def _placed(gradients: tuple[Any, ...], outs: Any, w: Any) -> tuple[Any, ...]:
    """A companion's gradients, with dw and dbias placed as w is."""

    def placed(local: Any, out: Any) -> Any:
        if local is None or isinstance(out, DTensor):
            return local if local is None else out
        shape = w.shape[: local.ndim]
        return DTensor.from_local(local, w.device_mesh, w.placements, shape=shape, stride=(*shape[1:], 1))

    return gradients[0], *map(placed, gradients[1:], (outs or [None] * 3)[1:])


def takes(function: Function, arguments: Arguments) -> bool:
    """Whether the call is one for this module."""
    return isinstance(function.named(arguments)["w"], DTensor)


def call(function: Function, arguments: Arguments) -> Any:
    """The result of a public function."""
    name, given = function.name, function.named(arguments)
    x, w, out, own = given["x"], given["w"], given["out"], _ClassShards(name, given["w"])
    with own.together():
        if not isinstance(x, torch.Tensor) or x.device.type != w.device.type:
            came = f"is on {x.device}" if isinstance(x, torch.Tensor) else f"is a {type(x).__name__}"
            raise validate.bad_value(name, "x", came, f"a tensor on {w.device}, as w is a DTensor")
        if given["target"] not in (None, "llvm" if x.is_cpu else "cuda"):
            raise validate.bad_value(name, "target", f"is {given['target']!r:.40}", "None, as w is a DTensor")
        for key, role in function.roles.items():
            if key not in ("w", "bias") and not isinstance(value := given[key], DTensor):
                own.ranks.facts[key] = _fact(key, value) if role is Role.ARRAY else value
        given["w"], given["out"] = nested.each(
            lambda one: one.to_local() if isinstance(one, DTensor) else one, (w, out)
        )
        if given["bias"] is not None:
            given["bias"] = _local_bias(name, given["bias"], w, own.ranks)
        token = shards.of_classes.set(own)
        try:
            results = function.run(function.ordered(given))
        finally:
            shards.of_classes.reset(token)
    if name.endswith("_and_grad"):
        return results[0], _placed(results[1], out, w)
    return _placed(results, out, w) if function.is_companion else results
