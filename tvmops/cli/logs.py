"""``tvmops logs``."""

from __future__ import annotations

import contextlib
from pathlib import Path

import click

from tvmops import ops
from tvmops.cli import common
from tvmops.errors import BadValueError
from tvmops.formats import jsonl, records
from tvmops.formats.records import Record
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import jit, tuned
from tvmops.tuning import logbook
from tvmops.tuning.progress import duration
from tvmops.tuning.tasks import sizes_text


def _row(found: list[Record]) -> list[str]:
    trials = [record for record in found if record.outcome in records.TRIALS]
    best = next(iter(logbook.winners(found)), None)
    state = best.outcome if best else "unconfirmed"
    best = best or min(trials, key=lambda record: record.ratio)
    failed = sum(record.outcome != "ok" for record in trials)
    times = map(duration, (best.default_seconds, best.seconds))
    return [best.kernel, sizes_text(best.sizes), state, str(len(trials)), str(failed), *times, f"{1 / best.ratio:.2f}×"]


def _fits(record: Record) -> bool:
    target, _, arch, _ = record.device
    entries = (entry for operator in ops.catalogue().values() for entry in operator.entries)
    form = next((form for entry in entries for form in entry.forms(target) if form.name == record.kernel), None)
    with contextlib.suppress(BadValueError):
        return (
            form is not None
            and tuned.fit(tuned.declared_now(KernelSpec(*form, target, arch)), record.knobs) is not None
        )
    return False


@click.group("logs")
def command() -> None:
    """Show, merge or prune tuning logs."""


@command.command("show")
@click.argument("files", nargs=-1, type=common.FILE)
@click.option("--plot", "plot_file", type=common.FILE, help="Draw best time against trials: a .png, .svg or .pdf.")
def show(files: tuple[Path, ...], plot_file: Path | None) -> None:
    """Show each kernel's default time against its best. Without FILES: in the logs that calls read."""
    if plot_file:
        common.check_plot(plot_file)
    sources = {"": list(files)} if files else {"Your logs: ": tuned.user_logs(), "Shipped: ": tuned.shipped_logs()}
    paths = [path for own in sources.values() for path in own]
    devices: dict[tuple[str, records.Identity], dict[object, list[Record]]] = {}
    for source, own in sources.items():
        for record in records.distinct(records.read(own)):
            groups = devices.setdefault((source, record.device), {})
            groups.setdefault((record.kernel, record.bucket), []).append(record)
    searches = {}
    for (source, device), groups in devices.items():
        click.echo(f"{source}{device.text()}\n")
        rows = sorted(map(_row, groups.values()))
        common.show_table(("kernel", "sizes", "knobs", "trials", "failed", "default", "best", "speed-up"), rows, left=3)
        click.echo()
        for found in groups.values():
            trials = [record for record in found if record.outcome in records.TRIALS]
            if any(record.default_seconds for record in trials):
                title = trials[0].kernel[:80], f"{sizes_text(trials[0].sizes)[:60]} on {device.model[:40]}"
                searches["\n".join(map(jsonl.printable, title))] = trials
    click.echo(f"{'From' if devices else 'There is no record in'} {', '.join(map(str, paths)) or 'any log'}.")
    if not files:
        click.echo(f"Your own log is {tuned.own_log()}.")
    if plot_file:
        if not searches:
            raise click.ClickException("there is nothing to plot: these logs hold no timed trial")
        from tvmops.tuning import plot

        if len(searches) > plot.MOST_PANELS:
            click.echo(f"The plot has the {plot.MOST_PANELS} searches with the most trials, of {len(searches)}.")
            searches = dict(sorted(searches.items(), key=lambda item: -len(item[1]))[: plot.MOST_PANELS])
        plot.draw(searches, plot_file)


@command.command("merge")
@click.argument("files", nargs=-1, required=True, type=common.FILE)
@click.option("-o", "--output", type=common.FILE, help="The log to add to.  [default: your own]")
def merge(files: tuple[Path, ...], output: Path | None) -> None:
    """Add the records of FILES to a log, except those that it has."""
    output = output or tuned.own_log()
    click.echo(f"Added {logbook.merge(files, output)} records to {output}.")


@command.command("prune")
@click.argument("file", required=False, type=common.FILE)
def prune(file: Path | None) -> None:
    """Keep only the winner of each device, kernel and bucket in FILE, by default your own log.

    Calls get the same knobs as before. A later job no longer learns from the other trials.
    """
    jit.require_tvm("tvmops logs prune")
    file = file or tuned.own_log()
    kept, dropped = logbook.prune(file, _fits)
    click.echo(f"Kept {kept} records and dropped {dropped} in {file}.")
