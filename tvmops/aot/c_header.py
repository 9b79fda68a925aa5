"""Write the header of a bundle's C library."""

from __future__ import annotations

import math
import re
import string
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tvmops import dtypes
from tvmops.aot import c_routines, interface
from tvmops.aot.interface import Function, Use
from tvmops.formats import labels
from tvmops.formats.spec import Domain, Form, Kind, Param
from tvmops.version import VERSION

_TYPES = {"float32": "float", "float64": "double"}
_SCALARS = {Kind.INTEGER: "int64_t ", Kind.NUMBER: "double ", Kind.OPERAND: "tvmops_operand "}


def _declaration(param: Param, uses: Iterable[Mapping[str, Use]]) -> str:
    if param.kind is not Kind.ARRAY:
        return f"{_SCALARS[param.kind]}{param.name}"
    if (use := next((found[param.name] for found in uses if param.name in found), None)) is None:
        return f"void *{param.name}"
    return f"{'const ' * (not use.written)}{_TYPES.get(use.dtype, f'{use.dtype}_t')} *{param.name}"


def _prototypes(name: str, params: Iterable[Param], uses: Sequence[Mapping[str, Use]]) -> tuple[str, str]:
    declared = ", ".join(_declaration(param, uses) for param in params)
    return f"int32_t {name}({declared}, void *workspace)", f"int64_t {name}_workspace({declared})"


def prototypes(function: Function) -> tuple[str, str]:
    """Of the function, and of the one that gives the size of its workspace."""
    return _prototypes(function.name, function.entry.params, [*map(interface.uses, function.variants)])


def routine_prototypes(whole: c_routines.Offered) -> tuple[str, str]:
    """The same for a routine."""
    return _prototypes(whole.name, whole.routine.params, [whole.uses])


def _interval(low: float, high: float) -> str:
    return f"{low:.10g}" if low == high else f"{low:.10g} to {high:.10g}".replace(str(math.inf), "INFINITY")


def _arrays(params: Iterable[Param], every: Sequence[Mapping[str, Use]]) -> Iterator[str]:
    for param in params:
        if found := [uses[param.name] for uses in every if param.name in uses]:
            shapes = " or ".join(dict.fromkeys(f"[{', '.join(use.axes) or 1}]" for use in found))
            role = ("written" if found[0].written else "read") + ("" if found[0].required else " unless NULL")
            yield f"// {param.name}: {'broadcast to ' * (param.kind is Kind.OPERAND)}{shapes}, {role}"


def _limits(domain: Domain) -> str:
    limits = (f"{name} {' or '.join(_interval(*one) for one in intervals)}" for name, intervals in domain.items())
    return ", ".join(limits) or "any arguments"


def _comment(function: Function) -> Iterator[str]:
    yield from _arrays(function.entry.params, [*map(interface.uses, function.built)])
    for form in function.built:
        yield f"// kernel {form.variant}: {_limits(form.entry.domain(form.precision, form.variant))}"


def _routine_comment(whole: c_routines.Offered) -> list[str]:
    return [*_arrays(whole.routine.params, [whole.uses]), f"// takes {_limits(whole.routine.domain)}"]


def _wrapped(prototype: str) -> str:
    unbroken = re.sub(r"(?<!,) ", "\0", prototype) + ";"
    return textwrap.fill(unbroken, 120, subsequent_indent="    ", break_long_words=False).replace("\0", " ")


def render(forms: Iterable[Form]) -> str:
    """The header of a library with these kernels."""
    lines = []
    functions = interface.functions(forms)
    for function in (one for one in functions if not one.entry.is_piece):
        lines += ["", *_comment(function), *map(_wrapped, prototypes(function))]
    for whole in c_routines.offered(functions):
        lines += ["", *_routine_comment(whole), *map(_wrapped, routine_prototypes(whole))]
    return string.Template(Path(__file__).with_name("header.h").read_text()).substitute(
        vars(labels),
        version=VERSION,
        types="".join(f"  TVMOPS_{name.upper()} = {code},\n" for name, code in dtypes.CODE.items()).rstrip(",\n"),
        functions="\n".join(lines),
    )
