"""Every public function as a custom operator ``torch.ops.tvmops.NAME``, for ``torch.compile`` and ``torch.export``.

All users' operators share the name ``own``. An operator takes the call's tensors, those of its numbers that are
symbolic, and the rest as text. It returns the function's results and then its residuals, which ``NAME_backward`` takes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops import nested
from tvmops.arrays import adapters, tensor
from tvmops.arrays.array import Array
from tvmops.errors import BadTypeError, BadValueError
from tvmops.tracing import autograd, staging
from tvmops.tracing.functions import FUNCTIONS, Function, Role
from tvmops.tracing.staging import Stage, Staged

NUMBERS = int | float | torch.SymInt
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


#: Among the options in a call's text: it stands for the next of its symbolic numbers.
_SYMBOL = {"symbol": True}
_PARAMETERS = "Tensor{written}[] tensors, SymInt[] symbols, str call"


def _operator_name(function: Function) -> str:
    return "own" if function.formula else function.name


def run(staged: Staged, tensors: Sequence[Any]) -> Any:
    """The operator's outputs, for a call that the function has accepted."""
    options, symbols = dict(staged.options), []
    for key, value in options.items():
        if isinstance(value, torch.SymInt) and staged.function.roles[key] is Role.ARRAY:
            symbols.append(value)
            options[key] = _SYMBOL
        elif isinstance(value, torch.SymInt):
            options[key] = int(value)
    operator = getattr(torch.ops.tvmops, _operator_name(staged.function)).default
    return operator(tensors, symbols, staged._replace(options=options).text())


def _decoded(symbols: Sequence[Any], text: str) -> Staged:
    staged, left = Staged.from_text(text), iter(symbols)
    if not symbols:
        return staged
    return staged._replace(options={key: next(left) if v == _SYMBOL else v for key, v in staged.options.items()})


def _run(is_fake: bool, tensors: Sequence[Any], symbols: Sequence[Any], text: str, *for_backward: Any) -> Any:
    staged = _decoded(symbols, text)
    wrap: Callable[[str, str, Any], Array] = blank if is_fake else adapters.wrap
    if is_fake:
        (staged, arrays), stage = on_blanks(staged, tensors), Stage.for_blanks()
    else:
        arrays = [wrap(staged.name, *named) for named in zip(staged.parameters, tensors, strict=True)]
        stage = Stage(tensor.empty)
    if for_backward:
        upstreams, residuals = nested.each(lambda one: wrap(staged.name, "the upstream gradient", one), for_backward)
        made = staged.backward(stage, arrays, staged.with_gradient(upstreams), residuals)
    else:
        results, residuals = staged.forward(stage, arrays)
        made = [*nested.present(results), *residuals]
    outputs = [_fake(array) if is_fake else array.owner for array in made]
    # PyTorch cannot make a pure version of an operator that both writes and returns a list.
    return outputs[0] if staged.function.is_in_place else outputs


def _fake(array: Array) -> Any:
    shape = [getattr(size, "symbol", size) for size in array.shape]
    return torch.empty(shape, dtype=tensor.TYPES[array.dtype], device=array.owner.device)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    tensors, ctx.symbols, ctx.text = inputs
    count = len((staged := Staged.from_text(ctx.text)).results)
    ctx.save_for_backward(*tensors, *(() if autograd.is_hooked() else output[count:]))
    kept = nested.listed(staged.with_gradient(range(count)))
    ctx.mark_non_differentiable(*(one for at, one in enumerate(output) if at not in kept))
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
    staged, saved = Staged.from_text(ctx.text), ctx.saved_tensors
    tensors = list(saved[: len(staged.parameters)])
    # An exported program may be differentiated in other inputs than it was traced for.
    needs = [one.requires_grad for one in tensors]
    residuals = list(saved[len(tensors) :]) if needs == list(staged.tracked) else []
    backward = getattr(torch.ops.tvmops, f"{_operator_name(staged.function)}_backward")
    given = staging.by_name(staged.with_gradient(upstream[: len(staged.results)]))
    given = {name: one for name, one in given.items() if one is not None}
    text = staged._replace(tracked=needs, results=list(given)).text()
    gradients = iter(backward(tensors, ctx.symbols, text, list(given.values()), residuals) if given else ())
    return [next(gradients, None) if needed else None for needed in needs], None if ctx.symbols else [], None


def _define(name: str, parameters: str, is_in_place: bool = False) -> Any:
    operator = torch.library.custom_op(
        f"tvmops::{name}",
        lambda *flat: _run(False, *flat),
        mutates_args=["tensors"] * is_in_place,
        schema=f"({parameters.format(written='(a!)' * is_in_place)}) -> Tensor{'[]' * (not is_in_place)}",
    )
    operator.register_fake(functools.partial(_run, True))
    return operator


def _define_all() -> list[Any]:
    built_in = [(one.name, one.is_in_place, one.is_companion) for one in FUNCTIONS if not one.formula]
    defined = []
    for name, is_in_place, is_companion in [*built_in, ("own", False, False)]:
        defined.append(_define(name, _PARAMETERS, is_in_place))
        if not (is_in_place or is_companion):
            defined[-1].register_autograd(_gradients, setup_context=_save)
            defined.append(_define(f"{name}_backward", f"{_PARAMETERS}, Tensor[] upstreams, Tensor[] residuals"))
    return defined


_OPERATORS = _define_all()
