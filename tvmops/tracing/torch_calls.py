"""A call on PyTorch's tensors under a tracer, or under any other dispatch mode. It becomes a custom operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tvmops import nested
from tvmops.arrays import adapters, tensor
from tvmops.errors import BadTypeError, BadValueError
from tvmops.tracing import torch_ops
from tvmops.tracing.functions import Arguments, Function
from tvmops.tracing.staging import Stage, Staged, names_of


def _as_tensor(function: str, name: str, value: Any) -> Any:
    if isinstance(value, torch.SymFloat):
        # As a number it would be fixed in the graph, and each new value would compile again.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if not isinstance(value, torch.Tensor):
        array = adapters.wrap(function, name, value)
        return torch.tensor(array.view().tolist(), dtype=tensor.TYPES[array.dtype], device="cpu").reshape(array.shape)
    if type(value) is not torch.Tensor and hasattr(value, "__tensor_flatten__"):
        raise BadTypeError(f"{function}: {name} is a {type(value).__name__}; expected a plain tensor")
    return value


def _copy_out(staged: Staged, tensors: Sequence[Any], results: Any, out: Any) -> Any:
    """The results, with those that `out` asks for copied there."""
    outs = tuple(out) if isinstance(out, list) else out
    blanks = {one: torch_ops.blank(staged.name, "out", one) for one in nested.present(outs)}
    plain, arrays = torch_ops.on_blanks(staged, tensors)
    plain = plain._replace(options={**plain.options, "out": nested.each(blanks.__getitem__, outs)})
    placed, _ = plain.forward(Stage.for_blanks(), arrays)
    values = iter(nested.present(results))
    return nested.each(
        lambda array: array.owner.copy_(next(values)) if array in blanks.values() else next(values), placed
    )


def call(function: Function, arguments: Arguments) -> Any:
    """The result of a public function."""
    name, out = function.name, arguments[-1]
    staged, given = Staged.split(function, arguments, torch_ops.NUMBERS)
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

    outputs = torch_ops.run(staged._replace(results=names_of(outline)), tensors)
    values = iter([outputs] if isinstance(outputs, torch.Tensor) else outputs)
    results = nested.each(lambda _: next(values), outline)
    return results if out is None else _copy_out(staged, tensors, results, out)
