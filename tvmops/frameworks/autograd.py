"""One PyTorch autograd node for every operator. It runs the operator's manual gradient."""

from __future__ import annotations

from typing import Any

import torch

from tvmops.errors import BadValueError
from tvmops.frameworks import tensor
from tvmops.frameworks.array import Array
from tvmops.frameworks.call import Call, Inputs
from tvmops.frameworks.eager import eager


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
                if isinstance(value, Array) and value.framework is tensor:
                    others[number], held[number] = None, value.owner
            ctx.others = others
            ctx.save_for_backward(*held)
        return call.forward(inputs, None, True)

    @staticmethod
    @eager
    def backward(ctx: Any, grad_output: Any) -> tuple[Any, ...]:
        call, saved = ctx.call, ctx.saved_tensors

        def inputs() -> Inputs:
            return [other if held is None else tensor.wrap(held) for held, other in zip(saved, ctx.others, strict=True)]

        gradients = call.backward(tensor.wrap(grad_output), inputs, ctx.needs_input_grad[1:])
        if torch.is_grad_enabled():
            gradients = [
                g if g is None else _NoSecondDerivative.apply(call.name, g, grad_output, *saved) for g in gradients
            ]
        return None, *gradients


def record(call: Call, inputs: Inputs) -> Any:
    """The result of `call`, with a node in the graph."""
    return TvmopsFunction.apply((call, inputs), *[value.owner for value in inputs[: call.differentiable]])
