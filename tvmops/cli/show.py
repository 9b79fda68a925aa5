"""``tvmops show``."""

from __future__ import annotations

from collections.abc import Sequence

import click

from tvmops import dtypes, ops
from tvmops.cli import common
from tvmops.errors import SetupError
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import jit, places

_USUAL = {"cuda": "sm_80", "opencl": "group256"}


def _chosen(option: str, given: str | None, choices: Sequence[str]) -> str:
    if given in choices:
        return str(given)
    if given is not None and given.lower() not in choices:
        raise click.UsageError(f"{option} is {given!r}; expected one of {', '.join(choices)}")
    return choices[0] if given is None else given.lower()


def _text(spec: KernelSpec, form: str) -> str:
    jit.require_tvm("tvmops show")
    from tvmops.compiler import gpu, llvm, sass, stock

    if form == "te":
        return stock.text(spec)
    if form == "tir":
        functions, _ = (llvm if spec.target == "llvm" else gpu).schedule(spec)
        return "\n\n".join(f"# {name}\n{function.script()}" for name, function in functions.items())
    if form == "sass" and spec.target != "cuda":
        raise click.UsageError("sass is the machine code of NVIDIA's GPUs; add --target cuda")
    if spec.target == "llvm":
        return str(llvm.generate(spec)[0].inspect_source("ll" if form == "source" else "asm"))
    if form == "source":
        return gpu.generate(spec)[0]
    if spec.target == "opencl":
        raise click.UsageError("OpenCL has no portable way to get a device's assembly; use --form source or tir")
    built = gpu.build(spec)
    return sass.disassemble(built.binary) if form == "sass" else built.ptx


@click.command("show")
@click.argument("operator", type=common.OPERATOR, metavar="OPERATOR")
@common.import_option
@common.target_option
@click.option(
    "--form",
    type=click.Choice(("te", "tir", "source", "assembly", "sass"), case_sensitive=False),
    default="tir",
    show_default=True,
    help="te is the tensor expressions, before any schedule. The source is LLVM IR, CUDA C or OpenCL C. "
    "The assembly of cuda is PTX, and sass is its machine code.",
)
@click.option("--pass", "step", help="Such as gradient.  [default: the first]")
@click.option("--variant", help="One of those that the list command shows.  [default: the first]")
@click.option("--dtype", help="[default: float32]")
@click.option("--arch", help="Such as x86-64-v4 or sm_90.  [default: this machine's, else sm_80 or group256]")
def command(
    operator: str, target: str, form: str, step: str | None, variant: str | None, dtype: str | None, arch: str | None
) -> None:
    """Print the code of one kernel. This needs no device."""
    entries = {entry.step: entry for entry in ops.catalogue()[operator].entries if target in entry.targets}
    if not entries:
        raise click.UsageError(f"{operator} has an option without a default, so it has no kernel to show")
    entry = entries[_chosen("--pass", step, list(entries))]
    variants = list(dict.fromkeys(one.variant for one in entry.forms(target)))
    dtype, variant = _chosen("--dtype", dtype, entry.types), _chosen("--variant", variant, variants)
    try:
        arch = arch or places.for_host_arrays(target).device.arch
    except SetupError:
        arch = _USUAL.get(target, "x86-64")
    click.echo(_text(KernelSpec(entry, dtype, dtypes.PRECISION[dtype], variant, target, arch.lower()), form))
