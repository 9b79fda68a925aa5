"""The ``tvmops`` command."""

from __future__ import annotations

from typing import Any

import click

import tvmops
from tvmops.cli import bench, cache, doctor, listing, show, verify


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (tvmops.Error, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Group,
    commands=[listing.command, verify.command, bench.command, show.command, cache.command, doctor.command],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(tvmops.__version__, prog_name="tvmops")
def main() -> None:
    """Fast, exact training operators, compiled by TVM."""
