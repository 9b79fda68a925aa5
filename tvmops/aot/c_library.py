"""Write the functions of a bundle's C library. Each checks its arguments, picks a kernel and runs its plan."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path

from tvmops.aot import c_header, c_routines, interface
from tvmops.aot.contents import Contents, prefix
from tvmops.aot.interface import Function
from tvmops.formats.buckets import PRODUCT, Bucket
from tvmops.formats.spec import Domain, Form, Kind
from tvmops.runtime import host
from tvmops.tracing.routines import ALIGNMENT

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


# The first pass runs nothing. It checks every launch and adds up the workspace, so that a failure writes no result.
_ROUTINE = """
static int64_t {name}_steps({declared}, char *workspace, int is_trial) {{
  int64_t used = 0, status = TVMOPS_OK;
  if (PRODUCT({sizes}) < 0 || !({domain})) return TVMOPS_BAD_ARGUMENT;
{body}
  return is_trial ? used : status;
}}

{workspace} {{ return {name}_steps({arguments}, (char *){alignment}, 1); }}

{run} {{
  int64_t bytes = {name}_workspace({arguments});
  if (bytes < 0) return (int32_t)bytes;
  void *own = workspace ? NULL : malloc(bytes);
  if (!workspace && !own) return TVMOPS_OUT_OF_MEMORY;
  int64_t status = {name}_steps({arguments}, workspace ? workspace : own, 0);
  free(own);
  return (int32_t)status;
}}
"""


def _all(conditions: Iterator[str]) -> str:
    return " && ".join(conditions) or "1"


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else repr(value).replace("inf", "INFINITY")


def _within(value: str, low: float, high: float) -> str:
    return f"{value} == {_number(low)}" if low == high else f"({value} >= {_number(low)} && {value} <= {_number(high)})"


def _in_domain(domain: Domain, holder: str = "f->") -> Iterator[str]:
    for name, intervals in domain.items():
        yield f"({' || '.join(_within(holder + name, *interval) for interval in intervals)})"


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
    yield f"  if ({_all(_in_domain(form.entry.domain(form.precision, form.variant)))}) {{"
    yield f"    if (!({_all(_well_formed(form))})) return TVMOPS_BAD_ARGUMENT;"
    for number, forms in enumerate(kernels.values()):
        for bucket, spec in forms.get(form, ()):
            yield f"    if (architecture == {number} && {_all(_in_bucket(bucket))})"
            yield f"      return *code = (Code){{{prefix(spec)}_run, {prefix(spec)}_workspace_size}}, TVMOPS_OK;"
    yield "    status = TVMOPS_NOT_BUILT;"
    yield "  }"


def _function(function: Function, kernels: Contents) -> str:
    params = function.entry.params
    run, workspace = ("static " * function.entry.is_piece + one for one in c_header.prototypes(function))
    return _FUNCTION.format(
        name=function.name,
        members=" ".join(f"{_MEMBERS.get(param.kind, 'tvmops_operand ')}{param.name};" for param in params),
        sizes=", ".join(f"f->{name}" for name in function.entry.sizes),
        variants="\n".join(line for form in function.variants for line in _variant(form, kernels)),
        run=run,
        workspace=workspace,
        arguments=", ".join(param.name for param in params),
    )


def _routine(whole: c_routines.Offered) -> str:
    params, (run, workspace) = whole.routine.params, c_header.routine_prototypes(whole)
    return _ROUTINE.format(
        name=whole.name,
        declared=workspace.partition("(")[2].removesuffix(")"),
        sizes=", ".join(param.name for param in params if param.is_size),
        domain=_all(_in_domain(whole.routine.domain, "")),
        body=whole.body,
        run=run,
        workspace=workspace,
        arguments=", ".join(param.name for param in params),
        alignment=ALIGNMENT,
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
            *map(_routine, c_routines.offered(functions)),
        ]
    )
