"""``tvmops bench``."""

from __future__ import annotations

import importlib.util
import json
import os
from pathlib import Path

import click

from tvmops.cli import common, doctor
from tvmops.evaluation import benchmark, suite
from tvmops.evaluation.benchmark import Result
from tvmops.evaluation.contenders import OURS
from tvmops.runtime import places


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


def _verdict(ratio: float, first: float, goal: float) -> str:
    return f"{first:g}/{goal:g} {'goal' if ratio >= goal else 'met' if ratio >= first else 'MISSED'}"


def _row(result: Result) -> list[str]:
    ours, peer = result.timings[OURS], result.timings[result.peer()]
    memory = "/".join("?" if timing.memory is None else f"{timing.memory / 1e6:.0f}" for timing in (ours, peer))
    return [
        result.name if result.dtype == "float32" else f"{result.name}, {result.dtype}",
        "×".join(map(str, result.shape)),
        result.peer(),
        *map(_milliseconds, (peer.step, ours.step, result.limit)),
        "?" if result.limit is None else f"{result.limit / ours.step:.0%}",
        f"{result.ratio():.2f}×",
        *([_verdict(result.ratio(), *result.aims)] if result.aims else []),
        _milliseconds(ours.forward),
        f"{result.ratio('forward'):.2f}×",
        memory,
    ]


def _record(result: Result) -> dict[str, object]:
    timings = {name: timing._asdict() for name, timing in result.timings.items()}
    return {**result._asdict(), "timings": timings, "ratio": result.ratio(), "forward_ratio": result.ratio("forward")}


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
def command(
    operators: list[str],
    types: list[str],
    target: str,
    quick: bool,
    with_torch: bool | None,
    json_file: Path | None,
    plot_file: Path | None,
) -> None:
    """Time forward plus backward beside the fastest peer."""
    installed = importlib.util.find_spec("torch") is not None
    if with_torch and not installed:
        raise click.UsageError("--torch needs PyTorch, which is not installed")
    with_torch = installed if with_torch is None else with_torch
    _check_files(json_file, plot_file)
    jobs = {
        f"{workload.name}, {workload.shape}, {workload.dtype}": (operator, number, target, with_torch, quick)
        for operator in operators
        for number, workload in enumerate(suite.load(operator).benchmarks)
        if workload.dtype in types and target in workload.targets
    }
    if not jobs:
        raise click.UsageError(f"{', '.join(operators)}: there is no workload in {', '.join(types)}")
    for name, value in benchmark.ENVIRONMENT.items():
        os.environ.pop(name, None)
        os.environ.update({name: value} if value else {})

    device = places.for_host_arrays(target).device
    machine = {**doctor.facts(), "target": target, "device": device.model}
    results: list[Result] = []
    try:
        results.extend(common.run_jobs(benchmark.measure, jobs, processes=1))
    finally:
        # What was measured before a failure or Ctrl-C is still reported.
        if results:
            headers = ["case", "shape", "peer", "peer ms", "ours ms", "limit ms", "of limit", "speed-up"]
            headers += [*(["first/goal"] if results[0].aims else []), "forward ms", "speed-up", "MB ours/peer"]
            common.show_table(headers, [_row(result) for result in results], left=3)
            threads = f"{machine['threads']} threads of " if target == "llvm" else ""
            click.echo(f"\nForward plus backward, on {threads}{device.model} ({target}, {device.arch}).")
        if results and json_file:
            document = {"format": 1, "machine": machine, "quick": quick, "complete": len(results) == len(jobs)}
            json_file.write_text(json.dumps({**document, "results": [*map(_record, results)]}, indent=1) + "\n")
    if plot_file:
        from tvmops.evaluation import plot

        plot.draw(results, plot_file)
