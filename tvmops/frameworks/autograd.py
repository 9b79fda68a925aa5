"""One PyTorch autograd node for every operator. It runs the operator's manual gradient."""

from __future__ import annotations

from typing import Any

import torch

from tvmops.errors import BadValueError
from tvmops.frameworks import is_tensor, wrap
from tvmops.frameworks.array import Array
from tvmops.frameworks.call import Call, Inputs
from tvmops.frameworks.public import is_watched_by_dynamo

_dispatch_modes = torch._C._len_torch_dispatch_stack


def _unseen(ctx: Any, grad_output: Any) -> tuple[Any, ...]:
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


def _drop_copies(others: Inputs) -> None:
    """The inputs that are not tensors live as long as the graph, and their converted copies should not."""
    for value in others:
        if isinstance(value, Array):
            value.drop_copies()


class _NoSecondDerivative(torch.autograd.Function):  # type: ignore[misc]
    """Ties a gradient to what it depends on, so that differentiating it fails and does not give 0."""

    @staticmethod
    def forward(ctx: Any, name: str, gradient: Any, *sources: Any) -> Any:
        ctx.operator = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        raise BadValueError(f"{ctx.operator}: a second derivative was asked for; only the first is provided")


class TvmopsFunction(torch.autograd.Function):  # type: ignore[misc]
    """Takes ``(call, inputs)``, then the tensors behind the differentiable inputs."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Call, Inputs], *_: Any) -> Any:
        call, inputs = job
        ctx.call, ctx.others = call, ()
        if call.reads_inputs:
            others, held = list(inputs), [None] * len(inputs)
            for number, value in enumerate(inputs):
                if isinstance(value, Array) and is_tensor(value):
                    others[number], held[number] = (value.shape, value.dtype, value.place.device), value.owner
            ctx.others = others
            ctx.save_for_backward(*held)
        result = call.forward(inputs, None, True)
        _drop_copies(ctx.others)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Any) -> tuple[Any, ...]:
        # The kernels of a call that was not traced must not be traced now either.
        if is_watched_by_dynamo():
            return _unseen(ctx, grad_output)
        if _dispatch_modes():
            with torch.utils._python_dispatch._disable_current_modes():
                return TvmopsFunction.gradients(ctx, grad_output)
        return TvmopsFunction.gradients(ctx, grad_output)

    @staticmethod
    def gradients(ctx: Any, grad_output: Any) -> tuple[Any, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        if grad_output.layout is not torch.strided:
            grad_output = grad_output.to_dense()
        elif grad_output._is_zerotensor():
            grad_output = torch.zeros((), dtype=grad_output.dtype, device=grad_output.device).expand_as(grad_output)

        def inputs() -> Inputs:
            triples = zip(call.inputs, saved, ctx.others, strict=True)
            return [other if held is None else _unchanged(call, name, held, other) for name, held, other in triples]

        gradients = call.backward(
            wrap(call.name, "the upstream gradient", grad_output), inputs, ctx.needs_input_grad[1:]
        )
        _drop_copies(ctx.others)
        if torch.is_grad_enabled():
            gradients = [
                g if g is None else _NoSecondDerivative.apply(call.name, g, grad_output, *saved) for g in gradients
            ]
        return None, *gradients
