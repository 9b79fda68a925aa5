"""The ``tvmops`` command."""

from __future__ import annotations

import warnings
from typing import Any

import click

import tvmops
from tvmops.cli import bench, cache, compile, doctor, farm, inspect, listing, logs, measure, show, tune, verify


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (tvmops.Error, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Group,
    commands=[
        *(m.command for m in (listing, verify, bench, compile, inspect, tune, measure, logs, show, cache, doctor)),
        farm.tracker,
        farm.worker,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(tvmops.__version__, prog_name="tvmops")
def main() -> None:
    """Fast, exact training operators, compiled by TVM."""
