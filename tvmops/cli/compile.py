"""``tvmops compile``."""

from __future__ import annotations

from pathlib import Path

import click

from tvmops.aot import build, folder, selection
from tvmops.cli import common
from tvmops.compiler import toolchain
from tvmops.formats import workloads
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import host, jit
from tvmops.system import OWN, System


def _architectures(target: str, names: tuple[str, ...], system: System) -> list[str]:
    from tvmops.compiler.architectures import architecture

    found = {name: architecture(target, name) for text in names for name in text.split(",")}
    for name, arch in found.items():
        if name.strip().lower() != arch:
            click.echo(f"{name} runs the code of {arch}.", err=True)
    archs = list(dict.fromkeys(found.values())) or list(selection.default_architectures(target, system))
    # Such a bundle also serves CPUs without the instruction for bfloat16, at the cost of a few kernels.
    archs = list(dict.fromkeys(one for arch in archs for one in (host.base(arch), arch)))
    for arch in archs if target == "llvm" else ():
        toolchain.require(host.family(arch), system=system)
    return archs


def _compiled(specs: list[KernelSpec], system: System) -> dict[KernelSpec, bytes]:
    """A worker takes seconds to load the compiler, so none is started for what the cache has."""
    cached = {spec: code for spec in specs if (code := build.cached_kernel(spec, system))}
    missing = [spec for spec in specs if spec not in cached]
    jobs = {f"{spec.name}{f' {dict(spec.knobs)}' if spec.knobs else ''}": (spec, system) for spec in missing}
    built = common.run_jobs(build.compile_kernel, jobs, min(host.usable_cpus(), 32)) if jobs else ()
    cached |= zip(missing, built, strict=True)
    return {spec: cached[spec] for spec in specs}


@click.command("compile")
@common.operators_argument
@common.target_option
@click.option(
    "--arch",
    "arch_names",
    multiple=True,
    help="Such as x86-64-v3, aarch64, znver4 or sm_80. May be repeated.  [default: a portable set]",
)
@common.system_option
@common.dtypes_option
@common.workloads_option
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The bundle's folder.")
def command(
    operators: list[str],
    target: str,
    arch_names: tuple[str, ...],
    system: System,
    types: list[str],
    workload_files: tuple[Path, ...],
    output: Path,
) -> None:
    """Build a bundle: kernels for any shape, which run without TVM or a C compiler.

    With no operator named it builds them all. An earlier bundle in the folder stays whole until the new one is.
    """
    jit.require_tvm("tvmops compile")
    destination = output.expanduser().resolve()
    folder.check(destination)
    listed = [workload for path in workload_files for workload in workloads.read(path)]
    wanted = (
        selection.for_workloads(listed, operators, types, target)
        if listed
        else selection.for_operators(operators, types, target)
    )
    names = [entry.name for entry in dict.fromkeys(form.entry for form in wanted)]
    for name in (name for name in names if names.count(name) > 1):
        raise click.UsageError(f"{name} is a kernel of your operator and of a built-in one; build them in two bundles")
    contents = {
        arch: {form: found for form, sizes in wanted.items() if (found := selection.specs(form, sizes, target, arch))}
        for arch in _architectures(target, arch_names, system)
    }
    specs = list(dict.fromkeys(spec for forms in contents.values() for each in forms.values() for _, spec in each))
    files = build.assemble(target, system, contents, _compiled(specs, system))
    folder.replace(destination, files)
    size = sum(map(len, files.values())) / 1e6
    where = f" on {system.name}" if target == "llvm" and system != OWN else ""
    click.echo(f"Built {len(specs)} kernels for {', '.join(contents)}{where} in {output} ({size:.1f} MB).")
    if where:
        click.echo("Copy the folder to that system, and use it with TVMOPS_BUNDLE or with tvmops.load_bundle.")
    else:
        click.echo(f"Use them with TVMOPS_BUNDLE={common.quoted(destination)}, or with tvmops.load_bundle.")
