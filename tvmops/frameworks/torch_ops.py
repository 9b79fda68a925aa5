"""Every public function as a custom operator ``torch.ops.tvmops.NAME``, for ``torch.compile`` and ``torch.export``.

An operator takes the function's parameters in order, less ``out``. One that may be an array or a number is two: the
tensor, and then the number. Last come the tensors that need a gradient, and whether autocast was on. It returns the
function's results and then its residuals, which ``NAME_backward`` takes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops import frameworks
from tvmops.errors import BadTypeError, BadValueError
from tvmops.frameworks import autograd, staging, tensor
from tvmops.frameworks.array import Array
from tvmops.frameworks.public import FUNCTIONS
from tvmops.frameworks.staging import Stage, Staged
from tvmops.runtime.workloads import ARRAY, LIST

NUMBERS = int | float | torch.SymInt
_SCHEMA_TYPES = {
    "float": "float",
    "int": "int",
    "bool": "bool",
    "str": "str",
    "int | Sequence[int]": "int[]",
    "tuple[bool, bool]": "bool[]",
    "tuple[bool, bool, bool]": "bool[]",
}
#: Stands in for a size that depends on data, and so has no example.
_SOME_SIZE = 2


class _Size(int):
    """The example value of a symbolic size.

    A result's sizes are those of the inputs, so they find their way back to their symbols without a guard on any.
    """

    symbol: Any


def example(value: Any) -> Any:
    """A plain number in place of a symbolic integer."""
    if not isinstance(value, torch.SymInt):
        return value
    size = _Size(_SOME_SIZE if value.node.hint is None else value.node.hint)
    size.symbol = value
    return size


def blank(function: str, name: str, value: Any) -> Array:
    """A blank array that stands for the tensor `value`."""
    try:
        return staging.blank(tuple(map(example, value.shape)), tensor.type_of(value), value)
    except (BadTypeError, BadValueError) as error:
        raise type(error)(f"{function}: {name} {error}") from None


def on_blanks(staged: Staged, tensors: Sequence[Any]) -> tuple[Staged, list[Array]]:
    """A call with nothing symbolic in it, and its arrays."""
    options = {key: int(example(v)) if isinstance(v, torch.SymInt) else v for key, v in staged.options.items()}
    arrays = [blank(staged.name, *named) for named in zip(staged.parameters, tensors, strict=True)]
    return staged._replace(options=options), arrays


@functools.cache
def _annotations(name: str) -> dict[str, str]:
    return {key: one.annotation for key, one in staging.signature(name).parameters.items() if key != "out"}


def _parameters(name: str) -> str:
    declared = []
    for key, annotation in _annotations(name).items():
        if annotation == ARRAY:
            declared += [f"Tensor? {key}", f"Scalar? {key}_number"]
        elif annotation == LIST:
            declared.append(f"Tensor{'(a!)' * name.endswith('_')}[] {key}")
        else:
            plain = annotation.removesuffix(" | None")
            declared.append(f"{_SCHEMA_TYPES[plain]}{'?' * (plain != annotation)} {key}")
    return ", ".join([*declared, "bool[] tracked", "bool autocasting"])


def encoded(staged: Staged, tensors: Sequence[Any]) -> list[Any]:
    """The operator's arguments, for a call that the function has accepted."""
    arguments, flat = staged.arguments(tensors), []
    for key, annotation in _annotations(staged.name).items():
        value = arguments[key]
        if annotation == ARRAY:
            flat += [value, None] if isinstance(value, torch.Tensor) else [None, value]
        elif "Sequence" in annotation and not isinstance(value, tuple | list | None):
            flat.append([value])
        else:
            flat.append(bool(value) if annotation == "bool" else value)
    return [*flat, list(staged.tracked), staged.autocasting]


def _decoded(name: str, flat: Sequence[Any]) -> tuple[Staged, list[Any]]:
    values, arguments = iter(flat), {}
    for key, annotation in _annotations(name).items():
        arguments[key] = next(values)
        if annotation == ARRAY and (number := next(values)) is not None:
            arguments[key] = number
    staged, tensors = Staged.split(name, arguments, NUMBERS)
    return staged._replace(tracked=next(values), autocasting=next(values)), tensors


def _run(name: str, is_backward: bool, is_fake: bool, *flat: Any) -> Any:
    staged, tensors = _decoded(name, flat[2:] if is_backward else flat)
    wrap: Callable[[str, str, Any], Array] = blank if is_fake else frameworks.wrap
    if is_fake:
        (staged, arrays), stage = on_blanks(staged, tensors), Stage.for_blanks()
    else:
        arrays = [wrap(name, *named) for named in zip(staged.parameters, tensors, strict=True)]
        stage = Stage(tensor.empty)
    if is_backward:
        upstream, *residuals = (wrap(name, "the upstream gradient", one) for one in (flat[0], *flat[1]))
        made = staged.backward(stage, arrays, upstream, residuals)
    else:
        results, residuals = staged.forward(stage, arrays)
        made = [*staging.leaves(results), *residuals]
    outputs = [_fake(array) if is_fake else array.owner for array in made]
    # PyTorch cannot make a pure version of an operator that both writes and returns a list.
    return outputs[0] if name.endswith("_") else outputs


def _fake(array: Array) -> Any:
    shape = [getattr(size, "symbol", size) for size in array.shape]
    return torch.empty(shape, dtype=tensor.TYPES[array.dtype], device=array.owner.device)


def _save(name: str, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.staged, tensors = _decoded(name, inputs)
    ctx.save_for_backward(*tensors, *(() if autograd.is_hooked() else output[1:]))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
    staged, saved, count = ctx.staged, ctx.saved_tensors, len(ctx.staged.parameters)
    # An exported program may be differentiated in other inputs than it was traced for.
    needs = [one.requires_grad for one in saved[:count]]
    residuals = list(saved[count:]) if needs == list(staged.tracked) else []
    backward = getattr(torch.ops.tvmops, f"{staged.name}_backward")
    flat = encoded(staged._replace(tracked=needs), saved[:count])
    gradients = iter(() if upstream[0] is None else backward(upstream[0], residuals, *flat))

    def gradient(value: Any, needed: Any) -> Any:
        if isinstance(needed, list):
            return [gradient(*pair) for pair in zip(value, needed, strict=True)]
        return next(gradients, None) if isinstance(value, torch.Tensor) and value.requires_grad else None

    return tuple(gradient(*pair) for pair in zip(flat, ctx.needs_input_grad, strict=True))


def _define(name: str, is_backward: bool) -> Any:
    written = [key for key, annotation in _annotations(name).items() if annotation == LIST and name.endswith("_")]
    parameters = "Tensor upstream, Tensor[] residuals, " * is_backward + _parameters(name)
    operator = torch.library.custom_op(
        f"tvmops::{name}{'_backward' * is_backward}",
        lambda *flat: _run(name, is_backward, False, *flat),
        mutates_args=written,
        schema=f"({parameters}) -> {'Tensor' if written else 'Tensor[]'}",
    )
    operator.register_fake(lambda *flat: _run(name, is_backward, True, *flat))
    return operator


def _define_all() -> list[Any]:
    defined = []
    for name in FUNCTIONS:
        defined.append(_define(name, is_backward=False))
        if not name.endswith(("_grad", "_")):
            defined[-1].register_autograd(_gradients, setup_context=functools.partial(_save, name))
            defined.append(_define(name, is_backward=True))
    return defined


_OPERATORS = _define_all()
