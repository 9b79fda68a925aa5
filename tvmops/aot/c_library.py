"""Write the functions of a bundle's C library. Each checks its arguments, picks a kernel and runs its plan."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path

from tvmops.aot import c_header, interface
from tvmops.aot.contents import Contents, prefix
from tvmops.aot.interface import Function
from tvmops.formats.buckets import PRODUCT, Bucket
from tvmops.formats.spec import Form, Kind
from tvmops.runtime import host

_MEMBERS = {Kind.INTEGER: "int64_t ", Kind.NUMBER: "double ", Kind.ARRAY: "const void *"}

_FUNCTION = """
typedef struct {{ Header header; {members} }} {name}_frame;

static int32_t {name}_pick({name}_frame *f, Code *code) {{
  int64_t size = PRODUCT({sizes});
  int architecture = best_architecture(), status = TVMOPS_BAD_ARGUMENT;
  if (architecture < 0) return TVMOPS_WRONG_CPU;
  if (size < 0) return TVMOPS_BAD_ARGUMENT;
{variants}
  return status;
}}

{run} {{
  {name}_frame f = {{header(workspace), {arguments}}};
  Code code;
  int32_t status = {name}_pick(&f, &code);
  return status ? status : code.run(&f);
}}

{workspace} {{
  {name}_frame f = {{header(NULL), {arguments}}};
  Code code;
  int32_t status = {name}_pick(&f, &code);
  return status ? status : code.workspace_size(&f);
}}
"""


def _all(conditions: Iterator[str]) -> str:
    return " && ".join(conditions) or "1"


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else repr(value).replace("inf", "INFINITY")


def _within(value: str, low: float, high: float) -> str:
    return f"{value} == {_number(low)}" if low == high else f"({value} >= {_number(low)} && {value} <= {_number(high)})"


def _in_domain(form: Form) -> Iterator[str]:
    for name, intervals in form.entry.domain(form.precision, form.variant).items():
        yield f"({' || '.join(_within(f'f->{name}', *interval) for interval in intervals)})"


def _well_formed(form: Form) -> Iterator[str]:
    kinds = {param.name: param.kind for param in form.entry.params}
    for name, use in interface.uses(form).items():
        size = f"PRODUCT({', '.join(f'f->{axis}' for axis in use.axes) or 1})"
        if kinds[name] is Kind.OPERAND:
            yield f"fits(&f->{name}, {size}, {int(use.dtype == 'int64')})"
        elif use.required:
            yield f"(f->{name} ? {size} >= 0 : {size} == 0)"


def _in_bucket(bucket: Bucket) -> Iterator[str]:
    for name, start, stop in bucket:
        value = "size" if name == PRODUCT else f"f->{name}"
        yield f"{value} >= {start}" + ("" if stop is None else f" && {value} < {stop}")


def _variant(form: Form, kernels: Contents) -> Iterator[str]:
    yield f"  if ({_all(_in_domain(form))}) {{"
    yield f"    if (!({_all(_well_formed(form))})) return TVMOPS_BAD_ARGUMENT;"
    for number, forms in enumerate(kernels.values()):
        for bucket, spec in forms.get(form, ()):
            yield f"    if (architecture == {number} && {_all(_in_bucket(bucket))})"
            yield f"      return *code = (Code){{{prefix(spec)}_run, {prefix(spec)}_workspace_size}}, TVMOPS_OK;"
    yield "    status = TVMOPS_NOT_BUILT;"
    yield "  }"


def _function(function: Function, kernels: Contents) -> str:
    params, (run, workspace) = function.entry.params, c_header.prototypes(function)
    return _FUNCTION.format(
        name=function.name,
        members=" ".join(f"{_MEMBERS.get(param.kind, 'tvmops_operand ')}{param.name};" for param in params),
        sizes=", ".join(f"f->{name}" for name in function.entry.sizes),
        variants="\n".join(line for form in function.variants for line in _variant(form, kernels)),
        run=run,
        workspace=workspace,
        arguments=", ".join(param.name for param in params),
    )


def exports(kernels: Contents, header: str, launcher: str) -> list[str]:
    """The library's symbols: the functions of its `header`, and those that Python's loader calls."""
    declared = re.findall(r"^(?!static)\w[\w *]*\b(tvmops_\w+)\(", f"{header}\n{launcher}", re.MULTILINE)
    specs = (spec for forms in kernels.values() for choices in forms.values() for _, spec in choices)
    return list(dict.fromkeys([*declared, *(f"{prefix(spec)}_run" for spec in specs)]))


def source(kernels: Contents, plans: str) -> str:
    """The C source of the library for one family of CPUs, around the source of its kernels' `plans`."""
    levels = (str(int(host.base(arch).partition("-v")[2] or 1) + (host.base(arch) != arch)) for arch in kernels)
    functions = interface.functions(form for forms in kernels.values() for form in forms)
    return "\n".join(
        [
            '#define _GNU_SOURCE\n#include "tvmops.h"',
            plans,
            f"static const int levels[] = {{{', '.join(levels)}}};",
            "static const char *const names[] = {" + ", ".join(f'"{arch}"' for arch in kernels) + "};",
            Path(__file__).with_name("library.h").read_text(),
            *(_function(function, kernels) for function in functions),
        ]
    )
