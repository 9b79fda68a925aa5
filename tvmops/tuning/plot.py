"""Draw how the searches in a log went."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from tvmops.formats.records import Record

_COLUMNS, MOST_PANELS = 3, 60


def draw(searches: Mapping[str, Sequence[Record]], path: Path) -> None:
    """A panel for each search: every trial's time, and the best so far against the number of trials."""
    columns, rows = min(len(searches), _COLUMNS), -(-len(searches) // _COLUMNS)
    figure = Figure(figsize=(4.4 * columns, 2.8 * rows), layout="constrained")
    for number, (title, trials) in enumerate(searches.items(), start=1):
        axes = figure.add_subplot(rows, columns, number)
        # Each time is its share of the default's in the same turns, which takes the machine's drift out.
        default = 1e3 * min(trial.default_seconds for trial in trials if trial.default_seconds)
        times = [default * trial.ratio for trial in trials]
        axes.scatter(range(1, len(times) + 1), times, s=6, color="#9db8d4", label="trial")
        best = list(itertools.accumulate(times, min, initial=default))
        axes.step(range(len(best)), best, where="post", color="#1f5c99", label="best")
        axes.axhline(default, color="black", linewidth=0.8, label="default")
        axes.set(xlabel="trials", ylabel="ms", ylim=(0.9 * best[-1], 1.5 * default))
        axes.set_title(title, fontsize=8, parse_math=False)
    figure.axes[0].legend(fontsize=8)
    figure.savefig(path, dpi=110)
