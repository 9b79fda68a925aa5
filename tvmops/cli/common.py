"""What the commands share: their arguments, their tables and their worker processes."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import click
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from tvmops import dtypes, ops
from tvmops.runtime import jsonl, paths
from tvmops.runtime.spec import TARGETS
from tvmops.tuning import files

T = TypeVar("T")
#: Of progress, where it goes to a file.
_MOST_LINES = 40
_PLOT_FORMATS = (".png", ".svg", ".pdf")

FILE = click.Path(dir_okay=False, path_type=Path)
operators_argument = click.argument(
    "operators",
    nargs=-1,
    metavar="[OPERATOR]...",
    type=click.Choice(list(ops.catalogue()), case_sensitive=False),
    callback=lambda _context, _parameter, given: list(dict.fromkeys(given or ops.catalogue())),
)
dtypes_option = click.option(
    "--dtype",
    "types",
    multiple=True,
    type=click.Choice(dtypes.FLOATS, case_sensitive=False),
    callback=lambda _context, _parameter, given: list(dict.fromkeys(given or dtypes.FLOATS)),
    help="Only this type. May be repeated.",
)
target_option = click.option(
    "--target", type=click.Choice(TARGETS, case_sensitive=False), default="llvm", show_default=True
)
workloads_option = click.option(
    "--workloads",
    "workload_files",
    multiple=True,
    type=FILE,
    metavar="FILE",
    help="Only for the calls in this file, which TVMOPS_RECORD writes. May be repeated.",
)


def check_writable(path: Path) -> None:
    """Refuse a file that cannot be written."""
    fault = files.folder_fault(path) if not path.exists() else "" if os.access(path, os.W_OK) else "it is read-only"
    if fault:
        raise click.UsageError(f"cannot write {path}: {fault}")


def check_plot(path: Path) -> None:
    """Refuse a plot that cannot be drawn."""
    check_writable(path)
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise click.UsageError(f"--plot is {path}; expected a name that ends in {', '.join(_PLOT_FORMATS)}")
    if not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: install tvmops with its extra, tvmops[plot]")


def show_table(headers: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """Print a table whose first `left` columns are text and the rest figures. Nothing is cut to fit."""
    columns = [Column(header, justify="left" if n < left else "right") for n, header in enumerate(headers)]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(jsonl.printable, row))
    Console(width=1000, markup=False, highlight=False, emoji=False).print(table)


def _follow_parent(origins: Mapping[str, Sequence[str]]) -> None:
    """Ctrl-C is the parent's to handle: it ends the workers, which print nothing. They also end if it is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    paths.inherit(origins)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _workers(count: int) -> Iterator[ProcessPoolExecutor]:
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent, (paths.origins(),)) as pool:
        try:
            yield pool
        except BaseException as error:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            if isinstance(error, BrokenExecutor):
                raise click.ClickException(
                    "a worker process died: it crashed, or the machine ran out of memory"
                ) from error
            raise


def run_jobs(function: Callable[..., T], jobs: Mapping[str, tuple[Any, ...]], processes: int) -> Iterator[T]:
    """Call `function` with each job's arguments in fresh processes, and show progress on standard error."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn()
    # It is drawn only between jobs, so that it takes no time from a measurement.
    bar = progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with _workers(min(processes, len(jobs))) as pool, bar:
        task = bar.add_task("", total=len(jobs))
        futures = {name: pool.submit(function, *arguments) for name, arguments in jobs.items()}
        for done, (name, future) in enumerate(futures.items()):
            bar.update(task, description=name, completed=done, refresh=True)
            if not console.is_terminal and done % (len(jobs) // _MOST_LINES + 1) == 0:
                console.print(f"[{done + 1}/{len(jobs)}] {name}", soft_wrap=True)
            yield future.result()
