"""Write the header of a bundle's C library."""

from __future__ import annotations

import math
import re
import string
import textwrap
from collections.abc import Iterable
from pathlib import Path

from tvmops import dtypes
from tvmops.aot import interface
from tvmops.aot.interface import Function
from tvmops.formats.spec import Form, Kind, Param
from tvmops.version import VERSION

_TYPES = {"float32": "float", "float64": "double"}
_SCALARS = {Kind.INTEGER: "int64_t ", Kind.NUMBER: "double ", Kind.OPERAND: "tvmops_operand "}


def _declaration(function: Function, param: Param) -> str:
    if param.kind is not Kind.ARRAY:
        return f"{_SCALARS[param.kind]}{param.name}"
    use = next((found[param.name] for found in map(interface.uses, function.variants) if param.name in found), None)
    if use is None:
        return f"void *{param.name}"
    return f"{'const ' * (not use.written)}{_TYPES.get(use.dtype, f'{use.dtype}_t')} *{param.name}"


def prototypes(function: Function) -> tuple[str, str]:
    """Of the function, and of the one that gives the size of its workspace."""
    declared = ", ".join(_declaration(function, param) for param in function.entry.params)
    return f"int32_t {function.name}({declared}, void *workspace)", f"int64_t {function.name}_workspace({declared})"


def _interval(low: float, high: float) -> str:
    return f"{low:.10g}" if low == high else f"{low:.10g} to {high:.10g}".replace(str(math.inf), "INFINITY")


def _comment(function: Function) -> list[str]:
    lines = []
    for param in function.entry.params:
        found = [uses[param.name] for uses in map(interface.uses, function.built) if param.name in uses]
        if found:
            shapes = " or ".join(dict.fromkeys(f"[{', '.join(use.axes) or 1}]" for use in found))
            role = ("written" if found[0].written else "read") + ("" if found[0].required else " unless NULL")
            lines.append(f"{param.name}: {'broadcast to ' * (param.kind is Kind.OPERAND)}{shapes}, {role}")
    for form in function.built:
        limits = (
            f"{name} {' or '.join(_interval(*interval) for interval in intervals)}"
            for name, intervals in form.entry.domain(form.precision, form.variant).items()
        )
        lines.append(f"kernel {form.variant}: {', '.join(limits) or 'any arguments'}")
    return [f"// {line}" for line in lines]


def _wrapped(prototype: str) -> str:
    unbroken = re.sub(r"(?<!,) ", "\0", prototype) + ";"
    return textwrap.fill(unbroken, 120, subsequent_indent="    ", break_long_words=False).replace("\0", " ")


def render(forms: Iterable[Form]) -> str:
    """The header of a library with these kernels."""
    lines = []
    for function in interface.functions(forms):
        lines += ["", *_comment(function)]
        lines += map(_wrapped, prototypes(function))
    return string.Template(Path(__file__).with_name("header.h").read_text()).substitute(
        version=VERSION,
        types="".join(f"  TVMOPS_{name.upper()} = {code},\n" for name, code in dtypes.CODE.items()).rstrip(",\n"),
        functions="\n".join(lines),
    )
