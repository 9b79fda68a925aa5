"""``tvmops measure``."""

from __future__ import annotations

from pathlib import Path

import click

from tvmops.cli import common, tune
from tvmops.tuning import setup


@click.command("measure")
@click.argument("batch", type=common.FILE)
@click.option("--log", type=common.FILE, required=True, help="Add the records to this file.")
@tune.time_limit_option
def command(batch: Path, log: Path, time_limit: float | None) -> None:
    """Check and time the candidates that tvmops tune --export has built. This needs no compiler.

    A batch is native code: run only one that you trust. The same command resumes.
    """
    tune.report(setup.measure(batch, time_limit, log))
    click.echo(f"\nTake the log back, and run there: tvmops logs merge {common.quoted(log.name)}")
