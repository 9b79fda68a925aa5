"""``tvmops cache``."""

from __future__ import annotations

from datetime import datetime

import click

from tvmops.cli import common
from tvmops.runtime import cache


def _summary(entries: list[cache.Stored]) -> str:
    count = f"{len(entries)} {'library' if len(entries) == 1 else 'libraries'}"
    return f"{count}, {sum(entry.size for entry in entries) / 1e6:.1f} MB"


@click.group("cache")
def command() -> None:
    """Show or delete the compiled kernels."""


@command.command("dir")
def directory() -> None:
    """Print the cache's folder."""
    # As bytes, so that a script gets the true name in any locale.
    click.echo(bytes(cache.directory()))


@command.command("list")
def listing() -> None:
    """List the compiled kernels."""
    entries = cache.entries()
    if entries:
        rows = [
            (e.name, f"{datetime.fromtimestamp(e.modified):%Y-%m-%d %H:%M}", f"{e.size / 1e3:.0f}") for e in entries
        ]
        common.show_table(("kernel", "built", "kB"), rows, left=2)
    click.echo(f"{_summary(entries)} in {cache.directory()}")


@command.command("clear")
def clear() -> None:
    """Delete the compiled kernels, and nothing else in the folder."""
    deleted, kept = cache.clear()
    click.echo(f"Deleted {_summary(deleted)} from {cache.directory()}")
    if kept:
        raise click.ClickException(f"could not delete {_summary(kept)}: read-only, or loaded by a program on Windows")
