"""``tvmops bench``."""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from tvmops.bench import benchmark, steal
from tvmops.bench.benchmark import Result
from tvmops.bench.contenders import OURS
from tvmops.cli import common, doctor
from tvmops.errors import Error
from tvmops.formats import files
from tvmops.runtime import places


class _Case(NamedTuple):
    """One of `benchmark.workloads`, by its number."""

    operator: str
    number: int

    def text(self) -> str:
        workload = benchmark.workloads(self.operator)[self.number]
        peer = " against float32" if workload.against_float32 else ""
        return f"{workload.name}, {workload.shape}, {workload.dtype}{peer}"


def _check_files(json_file: Path | None, plot_file: Path | None) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if json_file:
        common.check_writable(json_file)
    if plot_file:
        common.check_plot(plot_file)
    if plot_file and json_file and plot_file.resolve() == json_file.resolve():
        raise click.UsageError("--json and --plot name the same file")


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def _verdict(figure: float, floor: float, goal: float) -> str:
    return "MISSED" if figure < floor else "goal" if figure >= goal else "met" if floor else "short"


def _row(result: Result) -> dict[str, str]:
    """The cells of a result, by their headers."""
    ours, peer = result.timings[OURS], result.timings[result.peer()]
    share, aims, limit_aims = (result.limit or 0) / ours.step, "", ""
    if result.aims:
        aims = "{:g}/{:g} ".format(*result.aims) + _verdict(result.ratio(), *result.aims)
    if result.limit_aims:
        limit_aims = "/".join(f"{aim:.0%}" for aim in result.limit_aims if aim)
        limit_aims += f" {_verdict(share, *result.limit_aims)}"
    return {
        "case": result.name if result.dtype == "float32" else f"{result.name}, {result.dtype}",
        "shape": "×".join(map(str, result.shape)),
        "peer": result.peer(),
        "peer ms": _milliseconds(peer.step),
        "ours ms": _milliseconds(ours.step),
        "speed-up": f"{result.ratio():.2f}×",
        "floor/goal": aims,
        "limit ms": _milliseconds(result.limit),
        "set by": result.limited_by or "?",
        "of limit": f"{share:.0%}" if result.limit else "?",
        "its aims": limit_aims,
        "forward ms": _milliseconds(ours.forward),
        "forward": f"{result.ratio('forward'):.2f}×",
        "MB ours/peer": "/".join("?" if one.memory is None else f"{one.memory / 1e6:.0f}" for one in (ours, peer)),
        "steal": "?" if result.steal is None else f"{result.steal:.0%}",
    }


def show(results: list[Result]) -> None:
    """Print the table."""
    rows = [*map(_row, results)]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    common.show_table(headers, [[row[header] for header in headers] for row in rows], left=3)
    if disturbed := sum((result.steal or 0) > steal.TOLERATED for result in results):
        warning = f"over {steal.TOLERATED:.0%} of the CPUs' time was stolen during {disturbed} of {len(results)} cases"
        click.echo(f"\nWarning: {warning}. Time them again later.", err=True)


def _measure(timeout: float | None, *arguments: Any) -> Result:
    """`benchmark.measure`, in a worker that ends if it takes `timeout` seconds."""
    if timeout:
        faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        return benchmark.measure(*arguments)
    except Error:
        raise
    except Exception as error:
        # Some of PyTorch's exceptions cannot be sent to another process.
        raise Error(f"{type(error).__name__}: {error}") from None
    finally:
        if timeout:
            faulthandler.cancel_dump_traceback_later()


def _outcomes(cases: list[_Case], timeout: float | None, *options: Any) -> Iterator[tuple[_Case, Result | str]]:
    """Each case with its result, or with why it failed. A failure may spoil a process, so the rest get a new one."""
    pending = list(cases)
    while pending:
        jobs = {case.text(): (timeout, *case, *options) for case in pending}
        try:
            for result in common.run_jobs(_measure, jobs, processes=1):
                yield pending.pop(0), result
        except Error as error:
            yield pending.pop(0), str(error)
        except click.ClickException as error:
            yield pending.pop(0), error.message + (f", or the case took over {timeout:g} s" if timeout else "")


def _record(result: Result) -> dict[str, object]:
    timings = {name: timing._asdict() for name, timing in result.timings.items()}
    return {**result._asdict(), "timings": timings, "ratio": result.ratio(), "forward_ratio": result.ratio("forward")}


def _write(path: Path, document: dict[str, object]) -> None:
    """Where it can, this replaces the file at once, so that a run which is killed leaves a whole one."""
    text, real = json.dumps(document, indent=1) + "\n", path.resolve()
    if (path.exists() and not path.is_file()) or not os.access(real.parent, os.W_OK):
        path.write_text(text)
        return
    with files.replacing(real) as file:
        file.write(text.encode())


@click.command("bench")
@common.operators_argument
@common.dtypes_option
@common.target_option
@click.option("--quick", is_flag=True, help="Smaller shapes and fewer turns.")
@click.option(
    "--torch/--no-torch",
    "with_torch",
    default=None,
    help="Compare with PyTorch, or with NumPy alone.  [default: PyTorch if installed]",
)
@click.option("--json", "json_file", type=common.FILE, help="Write every figure to this file.")
@click.option("--plot", "plot_file", type=common.FILE, help="Draw the speed-ups in this .png, .svg or .pdf file.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, max=1e6, min_open=True),
    metavar="SECONDS",
    help="Count a case that takes longer as failed.",
)
def command(
    operators: list[str],
    types: list[str],
    target: str,
    quick: bool,
    with_torch: bool | None,
    json_file: Path | None,
    plot_file: Path | None,
    timeout: float | None,
) -> None:
    """Time forward plus backward beside the fastest peer.

    Each result is written as it comes. If a case fails, the others still run, and the status is 1.
    """
    installed = importlib.util.find_spec("torch") is not None
    if with_torch and not installed:
        raise click.UsageError("--torch needs PyTorch, which is not installed")
    with_torch = installed if with_torch is None else with_torch
    _check_files(json_file, plot_file)
    if target == "cuda" and not with_torch:
        raise click.UsageError("the peers on cuda are PyTorch's, so --target cuda needs PyTorch and --torch")
    cases = [
        _Case(operator, number)
        for operator in operators
        for number, workload in enumerate(benchmark.workloads(operator))
        if workload.dtype in types and benchmark.applies(workload, target, with_torch)
    ]
    if not cases:
        raise click.UsageError(f"none of these operators has a benchmark in {' or '.join(types)} for {target}")
    for name, value in benchmark.ENVIRONMENT.items():
        os.environ.pop(name, None)
        os.environ.update({name: value} if value else {})

    device = places.for_host_arrays(target).device
    machine = {**doctor.facts(), "target": target, "device": device.model}
    done: dict[_Case, Result] = {}
    results: list[Result] = []
    failures: dict[str, str] = {}
    try:
        # Every operator's first case comes first, so that a run which is cut short has met them all.
        for case, outcome in _outcomes(sorted(cases, key=lambda case: case.number), timeout, target, with_torch, quick):
            if isinstance(outcome, str):
                failures[case.text()] = outcome
                click.echo(f"  FAILED: {case.text()}: {outcome}", err=True)
            else:
                done[case] = outcome
                results = [done[case] for case in cases if case in done]
                line = "  {case}, {shape}: {ours ms} ms, {speed-up} against {peer}"
                click.echo(line.format_map(_row(outcome)), err=True)
            if json_file:
                document = {"format": 1, "machine": machine, "quick": quick, "complete": len(done) == len(cases)}
                _write(json_file, {**document, "results": [*map(_record, results)], "failures": failures})
    finally:
        # What was measured before Ctrl-C is still shown.
        if results:
            show(results)
            threads = f"{machine['threads']} threads of " if target == "llvm" else ""
            click.echo(f"\nForward plus backward, on {threads}{device.model} ({target}, {device.arch}).")
    if plot_file and results:
        from tvmops.bench import plot

        plot.draw(results, plot_file)
    if failures:
        raise click.ClickException(f"{len(failures)} of {len(cases)} cases failed: {'; '.join(failures)}")
