"""One PyTorch autograd node for every operator. It runs the operator's manual gradient."""

from __future__ import annotations

import copy
from typing import Any

import torch

from tvmops.errors import BadValueError
from tvmops.frameworks import wrap
from tvmops.frameworks.array import Array
from tvmops.frameworks.call import Call, Inputs
from tvmops.frameworks.public import is_watched_by_dynamo

_Tensor, _grad_enabled = torch.Tensor, torch.is_grad_enabled
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_dispatch_modes, _has_transforms = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active


def is_hooked() -> bool:
    """Whether saved tensors go through a hook, as they do under activation checkpointing.

    A hook may give back other values than it was handed. Whatever was derived from the first ones would then be
    wrong, so backward must start from the saved inputs alone.
    """
    return _saving_hooks(False) is not None


def _unseen(ctx: Any, grad_output: Any) -> tuple[Any, ...]:
    # Importing Dynamo takes seconds, so it waits until the program has done so.
    from tvmops.frameworks import dynamo

    gradients: tuple[Any, ...] = dynamo.unseen(TvmopsFunction.backward, ctx, grad_output)
    return gradients


def _unchanged(call: Call, name: str, held: Any, before: tuple[Any, ...]) -> Array:
    """A saved input. Assigning to its ``data``, as ``Module.to`` does, escapes PyTorch's own check."""
    array = wrap(call.name, name, held)
    if (array.shape, array.dtype, array.place.device) != before:
        raise BadValueError(
            f"{call.name}: {name} has changed its shape, type or device since the forward pass; "
            f"expected {before[1]} of shape {before[0]} on {before[2].name}"
        )
    return array


def _without_copies(value: Any) -> Any:
    """The inputs that are not tensors live as long as the graph, and their converted copies should not."""
    if isinstance(value, Array):
        value.drop_copies()
    return value


class _NoSecondDerivative(torch.autograd.Function):  # type: ignore[misc]
    """Ties a gradient to what it depends on, so that differentiating it fails and does not give 0."""

    @staticmethod
    def forward(ctx: Any, name: str, gradient: Any, *sources: Any) -> Any:
        ctx.operator = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        raise BadValueError(f"{ctx.operator}: a second derivative was asked for; only the first is provided")


def _upstream(call: Call, tensor: Any) -> Any:
    if call.takes_number:
        return 0.0 if tensor._is_zerotensor() else tensor.item()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    elif tensor._is_zerotensor():
        tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand_as(tensor)
    return wrap(call.name, "the upstream gradient", tensor)


class TvmopsFunction(torch.autograd.Function):  # type: ignore[misc]
    """Takes ``(call, inputs)``, then the tensors behind the differentiable inputs."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Call, Inputs], *_: Any) -> Any:
        call, inputs = job
        if hooked := is_hooked():
            result = copy.copy(call).forward(inputs, None, call.rounds_differently)
        else:
            result = call.forward(inputs, None, True)
        others, held = [], []
        for value in inputs if call.reads_inputs else ():
            if isinstance(value, Array) and isinstance(value.owner, _Tensor):
                others.append((value.shape, value.dtype, value.place.device))
                held.append(value.owner)
            else:
                others.append(_without_copies(value))
                held.append(None)
        ctx.kept = call, others, hooked
        ctx.save_for_backward(*held)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Any) -> tuple[Any, ...]:
        # The kernels of a call that was not traced must not be traced now either.
        if is_watched_by_dynamo():
            return _unseen(ctx, grad_output)
        if _dispatch_modes():
            with torch.utils._python_dispatch._disable_current_modes():
                return TvmopsFunction.backward(ctx, grad_output)
        saved = ctx.saved_tensors
        call, others, hooked = ctx.kept
        call = copy.copy(call) if hooked else call

        def inputs() -> Inputs:
            triples = zip(call.inputs, saved, others, strict=True)
            return [other if held is None else _unchanged(call, name, held, other) for name, held, other in triples]

        gradients = call.backward(_upstream(call, grad_output), inputs, ctx.needs_input_grad[1:])
        if saved and not _keeps_graph():
            # The node lives as long as its result, and PyTorch frees only the tensors that it has saved.
            del ctx.kept
        else:
            for other in others:
                _without_copies(other)
        if _grad_enabled():
            gradients = [
                g if g is None else _NoSecondDerivative.apply(call.name, g, grad_output, *saved) for g in gradients
            ]
        return None, *gradients


#: The Python part of ``apply`` only serves ``torch.func``, whose tensors are refused before they get here.
_plain_apply = super(torch.autograd.Function, TvmopsFunction).apply


def apply(*arguments: Any) -> Any:
    """`TvmopsFunction.apply`, some microseconds sooner."""
    return (TvmopsFunction.apply if _has_transforms() else _plain_apply)(*arguments)
