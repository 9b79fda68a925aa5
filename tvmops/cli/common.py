"""What the commands share: their arguments, their tables and their worker processes."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from tvmops import dtypes, ops, system
from tvmops.errors import Error
from tvmops.formats import files, jsonl
from tvmops.formats.spec import TARGETS
from tvmops.workers import CrashError, Pool, wait

T = TypeVar("T")
#: Of progress, where it goes to a file.
_MOST_LINES = 40
_PLOT_FORMATS = (".png", ".svg", ".pdf")

FILE = click.Path(dir_okay=False, path_type=Path)


def _import(_context: click.Context, _parameter: click.Parameter, names: tuple[str, ...]) -> None:
    for name in names:
        path = Path(name).expanduser()
        folder, module = (path.absolute().parent, path.stem) if name.endswith(".py") else (Path.cwd(), name)
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        try:
            found = importlib.import_module(module)
        except Error:
            raise
        except Exception as error:
            raise click.ClickException(f"--import {name} failed: {type(error).__name__}: {error}") from error
        if name.endswith(".py") and Path(found.__file__ or "").resolve() != path.resolve():
            raise click.ClickException(f"--import {name} failed: another module is named {module}; rename the file")


class _OperatorName(click.Choice):  # type: ignore[type-arg]
    """Its choices are looked up when they are needed, since ``--import`` adds to them."""

    def __init__(self) -> None:
        self.case_sensitive = False

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(ops.catalogue())

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value in self.choices else super().convert(value, param, ctx)


def _operators(_context: click.Context, _: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(given or ops.catalogue()))


OPERATOR = _OperatorName()
import_option = click.option(
    "--import",
    multiple=True,
    is_eager=True,
    expose_value=False,
    callback=_import,
    metavar="MODULE",
    help="A module or a .py file that defines operators of your own. May be repeated.",
)


def operators_argument(command: Callable[..., T]) -> Callable[..., T]:
    """The operators that a command is for, by default all, and ``--import``."""
    return import_option(
        click.argument("operators", nargs=-1, metavar="[OPERATOR]...", type=OPERATOR, callback=_operators)(command)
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
system_option = click.option(
    "--system",
    type=click.Choice(list(system.BY_OPTION), case_sensitive=False),
    callback=lambda _context, _parameter, given: system.BY_OPTION.get(given, system.OWN),
    help="The operating system that is to run the CPU kernels.  [default: this one]",
)
workloads_option = click.option(
    "--workloads",
    "workload_files",
    multiple=True,
    type=FILE,
    metavar="FILE",
    help="Only for the calls in this file, which TVMOPS_RECORD writes. May be repeated.",
)


def quoted(path: Path | str) -> str:
    """A path as one word of this system's shell."""
    return system.command_line([str(path)])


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


def run_jobs(function: Callable[..., T], jobs: Mapping[str, tuple[Any, ...]], processes: int) -> Iterator[T]:
    """Call `function` with each job's arguments in fresh processes, and show progress on standard error."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn()
    # It is drawn only between jobs, so that it takes no time from a measurement.
    bar = progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with contextlib.closing(Pool(min(processes, len(jobs)), is_visible=True)) as pool, bar:
        task = bar.add_task("", total=len(jobs))
        futures = {name: pool.submit(None, function, *arguments) for name, arguments in jobs.items()}
        for done, (name, future) in enumerate(futures.items()):
            bar.update(task, description=name, completed=done, refresh=True)
            if not console.is_terminal and done % (len(jobs) // _MOST_LINES + 1) == 0:
                console.print(f"[{done + 1}/{len(jobs)}] {name}", soft_wrap=True)
            wait(future)
            if isinstance(future.exception(), CrashError):
                raise click.ClickException("a worker process died: it crashed, or the machine ran out of memory")
            yield future.result()
