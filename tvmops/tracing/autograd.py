"""One PyTorch autograd node for every operator. It runs the operator's manual gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tvmops import nested
from tvmops.arrays.adapters import wrap
from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.tensor import saving_hooks
from tvmops.errors import BadValueError
from tvmops.runtime import kernels
from tvmops.tracing import prepared
from tvmops.tracing.call import Call, with_gradient
from tvmops.tracing.tape import Tape
from tvmops.tracing.watching import is_watched_by_dynamo

_Tensor, _grad_enabled = torch.Tensor, torch.is_grad_enabled
_interceptor = kernels.interceptor.get
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_dispatch_modes, _has_transforms = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active


def is_hooked() -> bool:
    """Whether saved tensors go through a hook, as they do under activation checkpointing.

    A hook may give back other values than it was handed. Whatever was derived from the first ones would then be
    wrong, so backward must start from the saved inputs alone.
    """
    return saving_hooks(False) is not None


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
    if type(tensor) is dict:
        return {name: _upstream(call, one) for name, one in tensor.items()}
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    elif tensor._is_zerotensor():
        tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand_as(tensor)
    return wrap(call.name, "the upstream gradient", tensor)


def _gradients(call: Call, others: list[Any], saved: Sequence[Any], upstream: Any, needs: Any) -> tuple[Any, ...]:
    """What the node's backward returns."""

    def inputs() -> Inputs:
        held, pairs = iter(saved), zip(call.inputs, others, strict=True)
        return [_unchanged(call, name, next(held), other) if type(other) is tuple else other for name, other in pairs]

    if call.early is None:
        return None, *call.backward(_upstream(call, upstream), inputs, needs[1:])
    return None, *call.backward(0.0 if upstream._is_zerotensor() else upstream.item(), inputs, needs[1:])  # type: ignore[arg-type]


def _of_prepared(ctx: Any, saved: Sequence[Any], upstream: Any) -> tuple[Any, ...]:
    """`_gradients`, for the node of a prepared call. Those differ in nothing but their tensors."""
    node, memory, addresses, early = ctx.kept
    if early and upstream.data_ptr() and (gradients := node.scaled(early, upstream.item(), addresses)):
        return gradients  # type: ignore[no-any-return]
    memo, is_plain = node.backward_passes, early is None and not _interceptor()
    for replay in memo.replays if is_plain else ():
        if (gradients := replay(upstream, *saved, *addresses)) is not None:
            return gradients  # type: ignore[no-any-return]
    call = node.call(memory, addresses, early is not None)
    run = functools.partial(_gradients, call, node.others, saved, upstream, ctx.needs_input_grad)
    return memo.prepare(Tape([upstream, *saved], call.residuals), run) if is_plain and memo.is_due() else run()


class TvmopsFunction(torch.autograd.Function):  # type: ignore[misc]
    """Takes a result with what backward needs, and then the tensors behind the differentiable inputs."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, Any, Sequence[Any]], *_: Any) -> Any:
        result, ctx.kept, held = done
        ctx.save_for_backward(*held)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Any) -> tuple[Any, ...]:
        # The kernels of a call that was not traced must not be traced now either.
        if is_watched_by_dynamo():
            return torch.compiler.disable(TvmopsFunction.backward)(ctx, grad_output)  # type: ignore[no-any-return]
        if _dispatch_modes():
            with torch.utils._python_dispatch._disable_current_modes():
                return TvmopsFunction.backward(ctx, grad_output)
        saved = ctx.saved_tensors
        if type(call := ctx.kept[0]) is prepared.Node:
            others: list[Any] = []
            gradients = _of_prepared(ctx, saved, grad_output)
        else:
            _, others, hooked = ctx.kept
            gradients = _gradients(call.copy() if hooked else call, others, saved, grad_output, ctx.needs_input_grad)
        if call.reads_inputs and not _keeps_graph():
            # The node lives as long as its result, and PyTorch frees only the tensors that it has saved.
            del ctx.kept
        else:
            for other in others:
                _without_copies(other)
        if not _grad_enabled():
            return gradients
        sources = (*nested.listed(grad_output), *saved)
        return tuple(g if g is None else _NoSecondDerivative.apply(call.name, g, *sources) for g in gradients)


class TvmopsNamedFunction(torch.autograd.Function):  # type: ignore[misc]
    """The same for a dict of results. Those that the loss does not depend on are left out of the upstream gradient."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, Any, Sequence[Any]], *_: Any) -> Any:
        ctx.names = list(done[0])
        ctx.set_materialize_grads(False)
        return tuple(TvmopsFunction.forward(ctx, done).values())

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Any, ...]:
        pairs = zip(ctx.names, upstreams, strict=True)
        return TvmopsFunction.backward(ctx, {name: one for name, one in pairs if one is not None})


#: The Python part of ``apply`` only serves ``torch.func``, whose tensors are refused before they get here.
_plain_apply = super(torch.autograd.Function, TvmopsFunction).apply
# The engine calls this. PyTorch's own only finds out, at every step, whether the method is ``backward`` or ``vjp``.
TvmopsFunction._backward_cls.apply = TvmopsFunction.backward


def record(call: Call, inputs: Inputs) -> Any:
    """The result of `call`, with a node in the graph."""
    hooked = is_hooked()
    result = call.copy().forward(inputs, None, call.rounds_differently) if hooked else call.forward(inputs, None, True)
    others, held = [], []
    for value in inputs if call.reads_inputs else ():
        if isinstance(value, Array) and isinstance(value.owner, _Tensor):
            others.append((value.shape, value.dtype, value.place.device))
            held.append(value.owner)
        else:
            others.append(_without_copies(value))
    tensors = [
        value.owner if isinstance(value, Array) and value.tracked else None for value in inputs[: call.differentiable]
    ]
    if (nodes := prepared.nodes.get()) is not None:
        nodes.append((result, None if hooked or _has_transforms() else call, others, _plain_apply, held, tensors))
    apply, kept = TvmopsFunction.apply if _has_transforms() else _plain_apply, (call, others, hooked)
    if type(result) is tuple:
        return apply((result[0], kept, held), *tensors), *result[1:]
    if type(result) is dict:
        named = with_gradient(result, call.without_gradient)
        return result | dict(
            zip(named, named and TvmopsNamedFunction.apply((named, kept, held), *tensors), strict=True)
        )
    return apply((result, kept, held), *tensors)
