"""``tvmops verify``."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from tvmops.checks import accuracy, bundled
from tvmops.checks.accuracy import Report
from tvmops.cli import common
from tvmops.errors import SetupError
from tvmops.runtime import bundles, host, places
from tvmops.runtime.kernels import Device

_MOST_WORKERS = 8


def _usable(types: list[str], device: Device) -> list[str]:
    if device.has_float64 or "float64" not in types or len(types) == 1:
        return types
    click.echo(f"float64 is left out, as {device.model} lacks it.", err=True)
    return [dtype for dtype in types if dtype != "float64"]


def _conclude(reports: Sequence[Report], required: Sequence[str], reached: set[str], where: str) -> None:
    """Print the worst errors, and raise unless they are within their bounds and every required kernel was reached."""
    worst = accuracy.worst_of((f"{name}\t{r.dtype}", found) for r in reports for name, found in r.worst.items())
    rows = [
        (*name.split("\t"), f"{found.relative:.1e}", f"{found.share:.0%}", "ok" if found.share <= 1 else "FAILED")
        for name, found in worst.items()
    ]
    common.show_table(("function", "type", "worst error", "of bound", ""), rows, left=2)
    unchecked = [name for name in required if name not in reached]
    for name in unchecked:
        click.echo(f"No case reaches the kernel {name}.")
    wrong = (report for report in reports if not all(found.share <= 1 for found in report.worst.values()))
    failed = list(dict.fromkeys(f"{report.operator} in {report.dtype}" for report in wrong))
    if failed := failed + [f"no case reaches {len(unchecked)} of the {len(required)} kernels"] * bool(unchecked):
        raise click.ClickException(f"not verified: {', '.join(failed)}")
    cases = sum(report.cases for report in reports)
    click.echo(f"\nAll {len(required)} kernels are within their bounds, in {cases} cases on {where}.")


def _verify_bundle(folder: Path, operators: list[str], types: list[str], target: str | None, seed: int) -> None:
    bundle = bundles.load(folder)
    if target not in (None, bundle.manifest.target):
        raise click.UsageError(f"--target is {target}, and {folder} is a bundle for {bundle.manifest.target}")
    device = places.for_host_arrays(bundle.manifest.target).device
    if others := [arch for arch in sorted(bundle.manifest.kernels) if arch not in device.archs]:
        if len(others) == len(bundle.manifest.kernels):
            raise SetupError(f"{folder} holds code for {', '.join(others)}, and {device.model} is {device.arch}")
        click.echo(f"The code for {', '.join(others)} is left out, as {device.model} cannot run it.", err=True)
    required, runs = bundled.plan(bundle, device.archs, operators, _usable(types, device))
    jobs = {run.text(): (bundle.folder, run, seed) for run in runs}
    reports = list(common.run_jobs(bundled.verify, jobs, min(host.usable_cpus(), _MOST_WORKERS))) if jobs else []
    reached = {name for report in reports for name in report.reached}
    if any(signature.endswith("}") for signature in bundle.manifest.entries.values()) and set(required) - reached:
        click.echo("An operator of your own needs --import, with the formula that it was compiled from.", err=True)
    _conclude(reports, required, reached, f"{device.model} ({device.target})")


@click.command("verify")
@common.operators_argument
@common.dtypes_option
@common.target_option
@click.option(
    "--bundle",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Check just the kernels of this bundle, on its target. This compiles nothing.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seed of the random inputs.")
def command(operators: list[str], types: list[str], target: str, bundle: Path | None, seed: int) -> None:
    """Check every kernel against a float64 reference, forward and backward.

    Kernels that are not in the cache are compiled first. The status is 1 if any result misses its bound, or if no case
    reaches a kernel.
    """
    if bundle:
        is_named = click.get_current_context().get_parameter_source("target") is not ParameterSource.DEFAULT
        _verify_bundle(bundle, operators, types, target if is_named else None, seed)
        return
    device = places.for_host_arrays(target).device
    types = _usable(types, device)
    jobs = {f"{operator} {dtype}": (operator, dtype, seed, target) for operator in operators for dtype in types}
    try:
        reports = list(common.run_jobs(accuracy.verify, jobs, min(host.usable_cpus(), _MOST_WORKERS)))
    except SetupError as error:
        if "TVMOPS_BUNDLE" not in str(error) or not bundles.active():
            raise
        raise SetupError(f"{error}. To check just what a bundle holds, name it with --bundle") from None
    required = [name for report in reports for name in report.required]
    reached = {name for report in reports for name in report.required if name in report.reached}
    _conclude(reports, required, reached, f"{device.model} ({target})")
