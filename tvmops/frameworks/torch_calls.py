"""A call on PyTorch's tensors under a tracer, or under any other dispatch mode. It becomes a custom operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tvmops import frameworks
from tvmops.errors import BadTypeError, BadValueError
from tvmops.frameworks import staging, tensor, torch_ops
from tvmops.frameworks.staging import Stage, Staged


def _as_tensor(function: str, name: str, value: Any) -> Any:
    if isinstance(value, torch.SymFloat):
        # As a number it would be fixed in the graph, and each new value would compile again.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if not isinstance(value, torch.Tensor):
        array = frameworks.wrap(function, name, value)
        return torch.tensor(array.view().tolist(), dtype=tensor.TYPES[array.dtype], device="cpu").reshape(array.shape)
    if type(value) is not torch.Tensor and hasattr(value, "__tensor_flatten__"):
        raise BadTypeError(f"{function}: {name} is a {type(value).__name__}; expected a plain tensor")
    return value


def _copy_out(staged: Staged, tensors: Sequence[Any], results: Any, out: Any) -> Any:
    """The results, with those that `out` asks for copied there."""
    outs = tuple(out) if isinstance(out, list) else out
    blanks = {one: torch_ops.blank(staged.name, "out", one) for one in staging.leaves(outs)}
    plain, arrays = torch_ops.on_blanks(staged, tensors)
    plain = plain._replace(options={**plain.options, "out": staging.rebuilt(outs, blanks.__getitem__)})
    placed, _ = plain.forward(Stage.for_blanks(), arrays)
    values = iter(staging.leaves(results))
    return staging.rebuilt(
        placed, lambda array: array.owner.copy_(next(values)) if array in blanks.values() else next(values)
    )


def call(name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The result of the public function `name`."""
    bound = staging.signature(name).bind(*arguments, **options)
    bound.apply_defaults()
    out = bound.arguments.pop("out")
    staged, given = Staged.split(name, bound.arguments, torch_ops.NUMBERS)
    tensors = [_as_tensor(name, *named) for named in zip(staged.parameters, given, strict=True)]
    for key, one in zip(staged.parameters, tensors, strict=True):
        if one.is_meta and not tensors[0].is_meta:
            raise BadValueError(f"{name}: {key} is on meta; expected it on {tensors[0].device}, where the call runs")
    staged = staged._replace(
        tracked=[one.requires_grad and torch.is_grad_enabled() for one in tensors],
        autocasting=any(not one.is_meta and torch.is_autocast_enabled(one.device.type) for one in tensors[:1]),
    )
    (plain, arrays), stage = torch_ops.on_blanks(staged, tensors), Stage.for_blanks(tensor.autocast_type)
    outline, _ = plain.forward(stage, arrays)
    for number, array in enumerate(arrays):
        if array in stage.casts:
            tensors[number] = tensors[number].to(tensor.TYPES[stage.casts[array]])

    outputs = getattr(torch.ops.tvmops, name).default(*torch_ops.encoded(staged, tensors))
    values = iter([outputs] if isinstance(outputs, torch.Tensor) else outputs)
    results = staging.rebuilt(outline, lambda _: next(values))
    return results if out is None else _copy_out(staged, tensors, results, out)
