"""The group of all commands, and how they report warnings and errors."""

from __future__ import annotations

import codecs
import io
import sys
import warnings
from typing import Any

import click

from tvmops.cli import bench, cache, compile, doctor, farm, inspect, listing, logs, measure, show, tune, verify
from tvmops.errors import Error
from tvmops.runtime import tuned
from tvmops.version import VERSION

_IN_ASCII = str.maketrans("×µ", "xu")


def _in_ascii(error: UnicodeError) -> tuple[bytes, int]:
    """What is printed for text that the locale's encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    return error.object[error.start : error.end].translate(_IN_ASCII).encode("ascii", "backslashreplace"), error.end


class _Group(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        codecs.register_error("tvmops", _in_ascii)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
                stream.reconfigure(errors="tvmops")
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except ModuleNotFoundError as error:
            raise click.ClickException(
                f"this needs the package {error.name}, which is not installed: install tvmops with its dependencies"
            ) from error
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from error


def _with_logs(command: click.Command) -> click.Command:
    """A command whose kernels take knobs from ``TVMOPS_TUNING_LOGS``. Unlike a call, it does not go on without one."""
    run = command.callback
    assert run

    def checked(**options: Any) -> None:
        tuned.require_listed()
        run(**options)

    command.callback = checked
    return command


@click.group(
    cls=_Group,
    commands=[
        *(_with_logs(module.command) for module in (verify, bench, compile)),
        *(module.command for module in (listing, inspect, tune, measure, logs, show, cache, doctor)),
        farm.tracker,
        farm.worker,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="tvmops")
def main() -> None:
    """Fast, exact training operators, compiled by TVM."""
