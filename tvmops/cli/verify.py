"""``tvmops verify``."""

from __future__ import annotations

import click

from tvmops.cli import common
from tvmops.evaluation import accuracy
from tvmops.runtime import host, places


@click.command("verify")
@common.operators_argument
@common.dtypes_option
@common.target_option
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seed of the random inputs.")
def command(operators: list[str], types: list[str], target: str, seed: int) -> None:
    """Check every kernel against a float64 reference.

    Kernels that are not in the cache are compiled first. The status is 1 if any result misses its bound.
    """
    device = places.for_host_arrays(target).device
    if not device.has_float64 and "float64" in types and len(types) > 1:
        click.echo(f"float64 is left out, as {device.model} lacks it.", err=True)
        types.remove("float64")
    jobs = {f"{operator} {dtype}": (operator, dtype, seed, target) for operator in operators for dtype in types}
    reports = list(common.run_jobs(accuracy.verify, jobs, min(host.usable_cpus(), 8)))
    rows = [
        (name, report.dtype, f"{found.relative:.1e}", f"{found.share:.0%}", "ok" if found.share <= 1 else "FAILED")
        for report in reports
        for name, found in report.worst.items()
    ]
    common.show_table(("function", "type", "worst error", "of bound", ""), rows, left=2)
    for report in reports:
        for name in report.unchecked:
            click.echo(f"No case reaches the kernel {name}.")
    if failed := [f"{report.operator} in {report.dtype}" for report in reports if not report.passed]:
        raise click.ClickException(f"not verified: {', '.join(failed)}")
    kernels, cases = sum(report.kernels for report in reports), sum(report.cases for report in reports)
    click.echo(f"\nAll {kernels} kernels are within their bounds, in {cases} cases on {device.model} ({target}).")
