"""Make an operator's public functions, and all that commands and tracers know of it, from one declaration.

A declaration is a `Call` whose method ``prepare`` has the operator's parameters and docstring. Their annotations say
what each takes, and it gets them checked. ``**shared`` stands for the keywords of the next ``prepare`` among its bases.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from tvmops.arrays import adapters, validate
from tvmops.arrays.array import Array, Inputs
from tvmops.formats.spec import Entry
from tvmops.tracing import public
from tvmops.tracing.call import Call
from tvmops.tracing.functions import OPERATORS, Arguments, Function, Operator, Role
from tvmops.tracing.routines import Routine

#: Takes the names of a function and of a parameter, and a value. It gives the value in the form that `Call` takes.
Check: TypeAlias = Callable[[str, str, Any], Any]


class Takes(NamedTuple):
    """An annotation's account of a parameter."""

    role: Role
    check: Check | None = None


def between(low: float, high: float) -> Takes:
    """For a real number."""
    return Takes(Role.NUMBER, lambda function, name, value: validate.number(function, name, value, low, high))


#: An array of a float type; of any type; that or a plain number; and one of those two with one element.
Floats: TypeAlias = Annotated[Array, Takes(Role.ARRAY, validate.floats)]
Values: TypeAlias = Annotated[Array, Takes(Role.ARRAY, adapters.wrap)]
Operand: TypeAlias = Annotated[Array | float, Takes(Role.ARRAY, validate.operand)]
Single: TypeAlias = Annotated[Array | float, Takes(Role.ARRAY, validate.single)]
#: An array or a number that the operator checks itself.
Unchecked: TypeAlias = Annotated[Any, Takes(Role.ARRAY)]
Fraction: TypeAlias = Annotated[float, between(0, 1)]
NotNegative: TypeAlias = Annotated[float, between(0, sys.float_info.max)]
_PLAIN = {
    float: Takes(Role.NUMBER, validate.number),
    int: Takes(Role.OPTION, validate.integer),
    bool: Takes(Role.OPTION, validate.flag),
}


class Declared(NamedTuple):
    """A parameter. Its check is left out for its default, and for None where `is_optional`."""

    shown: Parameter
    takes: Takes
    is_optional: bool = False


def _declared(parameter: Parameter, hint: Any) -> Declared:
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    kinds, text = [one for one in members if one is not type(None)], str(parameter.annotation)
    takes, origin = _PLAIN.get(kinds[0]) if len(kinds) == 1 else None, typing.get_origin(kinds[0])
    if origin is Literal:
        takes, text = Takes(Role.OPTION, functools.partial(validate.choice, choices=typing.get_args(kinds[0]))), "str"
    elif origin is Annotated:
        held = kinds[0].__origin__
        takes, text = kinds[0].__metadata__[0], str(held) if typing.get_origin(held) is tuple else "float"
    is_optional = len(kinds) < len(members)
    text += " | None" * (is_optional and origin in (Literal, Annotated))
    takes = takes or Takes(Role.OPTION)
    text = {Role.ARRAY: "Any", Role.LIST: "Iterable[Any]"}.get(takes.role, text)
    return Declared(parameter.replace(annotation=text), takes, is_optional)


@functools.cache
def _parameters(method: Callable[..., Any]) -> list[Declared]:
    hints, listed = typing.get_type_hints(method, include_extras=True), inspect.signature(method).parameters.values()
    return [_declared(one, hints[one.name]) for one in listed if one.name != "self"]


def keywords(method: Callable[..., Any]) -> list[Declared]:
    """The keyword-only parameters of a method."""
    return [one for one in _parameters(method) if one.shown.kind is Parameter.KEYWORD_ONLY]


def _inherited(kind: type[Call]) -> Iterator[Declared]:
    first, *bases = (vars(base)["prepare"] for base in kind.__mro__ if "prepare" in vars(base))
    yield from (one for one in _parameters(first) if one.shown.kind is not Parameter.VAR_KEYWORD)
    for before, method in zip([first, *bases], bases, strict=False):
        if _parameters(before)[-1].shown.kind is not Parameter.VAR_KEYWORD:
            break
        yield from keywords(method)


def _checker(function: str, parameters: Sequence[Declared]) -> Callable[[Arguments], dict[str, Any]]:
    """What checks the arguments of these parameters and gives them by name. As one expression, it needs no loop."""
    scope: dict[str, Any] = {"__name__": __name__, "function": function}
    items = []
    for at, (shown, takes, is_optional) in enumerate(parameters):
        scope |= {f"name{at}": shown.name, f"check{at}": takes.check, f"default{at}": shown.default}
        is_plain = f"given[{at}] is default{at}" + f" or given[{at}] is None" * is_optional
        otherwise = f" if {is_plain} else check{at}(function, name{at}, given[{at}])" * bool(takes.check)
        items.append(f"name{at}: given[{at}]{otherwise}")
    return eval(f"lambda given: {{{', '.join(items)}}}", scope)  # type: ignore[no-any-return]


def _result(call: Call, inputs: Inputs, out: Any) -> Any:
    """The result of `call`, recorded by autograd if an input requires a gradient."""
    for value in inputs:
        if isinstance(value, Array) and value.tracked:
            break
    else:
        return call.forward(inputs, out)
    adapters.refuse_tracked(call.name, call.inputs[call.differentiable :], inputs[call.differentiable :])
    if out is not None:
        raise validate.bad_value(call.name, "out", "was given while an input requires a gradient", "no out")
    first = inputs[0] if isinstance(inputs[0], Array) else next(one for one in inputs if isinstance(one, Array))
    if adapters.is_tensor(first):
        return _torch_autograd().record(call, inputs)
    if (record := getattr(first.framework, "record", None)) is None:
        came = "is not a tensor, so the result cannot carry the gradient that another input requires"
        raise validate.bad_type(call.name, call.inputs[inputs.index(first)], came, "a tensor")
    return record(call, inputs)


@functools.cache
def _torch_autograd() -> Any:
    from tvmops.tracing import autograd

    return autograd


_GRAD_OUTPUT = Declared(Parameter("grad_output", Parameter.POSITIONAL_OR_KEYWORD, annotation="Any"), Takes(Role.ARRAY))
_ENDS = [
    Parameter("target", Parameter.KEYWORD_ONLY, default=None, annotation="str | None"),
    Parameter("out", Parameter.KEYWORD_ONLY, default=None, annotation="Any"),
]
#: For each companion: the method that gives its result. It takes the inputs, ``out``, and keywords of its own.
_METHODS = {"_grad": "gradient", "_and_grad": "both"}


def function_of(name: str, suffix: str, kind: type[Call], parameters: Sequence[Declared]) -> Function:
    """The operator's function for the suffix "", and else a companion."""
    name, first, method = (
        name + suffix,
        [_GRAD_OUTPUT] * (suffix == "_grad"),
        getattr(kind, _METHODS.get(suffix, ""), None),
    )
    lead = next(iter(parameters)).shown.name
    if first and not kind.reads_inputs:
        # The upstream gradient stands in for the first array, and the others keep their defaults.
        first = [_GRAD_OUTPUT._replace(takes=parameters[0].takes)]
        parameters = [one for one in parameters if one.takes.role is not Role.ARRAY]
    own = [*first, *(keywords(method) if method else ())]
    every = [*first, *parameters, *own[len(first) :]]
    check, own_names = _checker(name, every), [one.shown.name for one in own]
    prepare = kind.prepare  # type: ignore[attr-defined]

    def run(arguments: Arguments) -> Any:
        call = kind(name, arguments[-2], False)
        return _result(call, prepare(call, **check(arguments)), arguments[-1])

    def run_companion(arguments: Arguments) -> Any:
        call, given = kind(name, arguments[-2], True), check(arguments)
        further = {key: given.pop(key) for key in own_names}
        inputs = (
            prepare(call, **given) if kind.reads_inputs else prepare(call, **{lead: further["grad_output"]}, **given)
        )
        adapters.refuse_tracked(name, (*further, *call.inputs), (*further.values(), *inputs))
        return method(call, inputs, arguments[-1], **further)  # type: ignore[misc]

    signature = inspect.Signature([*(one.shown for one in every), *_ENDS])
    roles = {one.shown.name: one.takes.role for one in every}
    function = Function(name, signature, roles, run_companion if suffix else run, bool(suffix), kind.is_in_place)
    function.without_gradient, function.sharding = kind.without_gradient, kind.sharding
    function.named_by = "" if suffix else kind.named_by
    return function


def declare(
    name: str, kind: type[Call], entries: Sequence[Entry], routine: Routine | None = None, **companions: str
) -> tuple[Callable[..., Any], ...]:
    """The public functions of a built-in operator. `companions` has the docstrings of ``grad`` and ``and_grad``."""
    parameters, prepare = list(_inherited(kind)), kind.prepare  # type: ignore[attr-defined]
    docs = {"": prepare.__doc__} | {f"_{key}": doc for key, doc in companions.items()}
    functions = tuple(
        public.public(function_of(name, suffix, kind, parameters), kind.__module__, inspect.cleandoc(doc or ""))
        for suffix, doc in docs.items()
    )
    differentiable = () if kind.is_in_place else getattr(kind, "inputs", ("arrays",))[: kind.differentiable]
    OPERATORS[name] = Operator(name, functions, lambda: entries, differentiable, routine=routine)
    return functions
