"""``tvmops tune``."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from tvmops.cli import common
from tvmops.formats import jsonl
from tvmops.runtime import tuned
from tvmops.system import OWN, System
from tvmops.tuning import setup
from tvmops.tuning.progress import duration
from tvmops.tuning.tasks import Outcome, sizes_text

time_limit_option = click.option(
    "--time-limit",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Start no trial once the search has run this long. The best ones so far are still timed again.",
)


def report(outcomes: Sequence[Outcome]) -> None:
    """Print where a job has left its kernels."""
    rows = [
        (
            outcome.kernel,
            sizes_text(outcome.sizes),
            "adopted" if outcome.adopted else "kept" if outcome.knobs else "default",
            str(outcome.trials),
            *map(duration, (outcome.default_seconds, outcome.seconds)),
            f"{outcome.default_seconds / outcome.seconds:.2f}×",
        )
        for outcome in outcomes
    ]
    common.show_table(("kernel", "sizes", "knobs", "trials", "default", "now", "speed-up"), rows, left=3)
    if explained := [outcome for outcome in outcomes if outcome.reason]:
        click.echo("\nWhy no candidate was adopted:")
    for outcome in explained:
        click.echo(jsonl.printable(f"  {outcome.kernel} {sizes_text(outcome.sizes)}: {outcome.reason}"))


@click.command("tune")
@common.operators_argument
@common.workloads_option
@common.target_option
@common.dtypes_option
@click.option(
    "--trials",
    type=click.IntRange(min=0),
    help=f"In all, with those in the log.  [default: {setup.USUAL_TRIALS} a kernel, or no limit with --time-limit]",
)
@time_limit_option
@click.option("--log", type=common.FILE, help="[default: your own log, which every call reads]")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seed of the search.")
@click.option("--tracker", metavar="HOST:PORT", help="Measure on the workers of this tracker.")
@click.option("--key", help="The key of those workers.")
@click.option("--export", "batch", type=common.FILE, help="Only build candidates, into this file, for tvmops measure.")
@click.option("--arch", help="With --export: the device's architecture, as tvmops doctor shows it there.")
@common.system_option
def command(
    operators: list[str],
    workload_files: tuple[Path, ...],
    target: str,
    types: list[str],
    trials: int | None,
    time_limit: float | None,
    log: Path | None,
    seed: int,
    tracker: str | None,
    key: str | None,
    batch: Path | None,
    arch: str | None,
    system: System,
) -> None:
    """Search for faster knobs: for the calls of a workload file, or else for the benchmarks.

    Each candidate is checked before it is timed. The same command resumes a job that was interrupted.
    """
    if (batch is None) != (arch is None):
        raise click.UsageError("--export and --arch go together")
    if system != OWN and not batch:
        raise click.UsageError("--system goes with --export, since a job measures kernels for its own system")
    if batch and (tracker or key or log or time_limit is not None):
        raise click.UsageError("--export measures nothing, so it takes no --tracker, --key, --log or --time-limit")
    wanted = setup.Wanted.checked(operators, types, workload_files, target, trials, seed)
    if batch and arch:
        count = setup.export(wanted, arch, system, batch)
        click.echo(f"Built {count} candidates of {len(wanted.tasks)} kernels. On the device, run:")
        click.echo(f"tvmops measure {common.quoted(batch.name)} --log measured.jsonl")
        return
    try:
        report(setup.tune(wanted, time_limit, log, tracker, key))
    except KeyboardInterrupt:
        click.echo("\nInterrupted. The trials so far are in the log, and the same command goes on from them.", err=True)
        raise SystemExit(130) from None
    if log and log.resolve() not in map(Path.resolve, tuned.user_logs()):
        click.echo(f"\nCalls use this log with TVMOPS_TUNING_LOGS={common.quoted(log.resolve())},")
        click.echo(f"or after: tvmops logs merge {common.quoted(log)}")
