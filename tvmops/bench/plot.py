"""Draw the results of a benchmark."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from tvmops.bench.benchmark import Result


def draw(results: list[Result], path: Path) -> None:
    """One bar for each workload: its speed-up over the fastest peer, to the left of 1 for a loss."""
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(results)), layout="constrained")
    axes, rows = figure.subplots(), range(len(results))
    axes.barh(rows, [result.ratio() - 1 for result in results], left=1, color="#3b7dbf")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.use_sticky_edges = False
    labels = [f"{result.ratio():.2f}× {result.peer()}" for result in results]
    axes.secondary_yaxis("right").set_yticks(rows, labels, fontsize=8)
    axes.set_yticks(rows, [f"{r.name}, {'×'.join(map(str, r.shape))}, {r.dtype}" for r in results], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.03, y=0.01)
    axes.set_xlabel("speed-up of forward plus backward over the fastest peer")
    figure.savefig(path, dpi=120)
