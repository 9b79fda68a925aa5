"""Show how a job is going, on standard error."""

from __future__ import annotations

import collections
import statistics

from rich import progress
from rich.console import Console

from tvmops.formats import jsonl
from tvmops.formats.records import TRIALS, Record
from tvmops.tuning import load
from tvmops.tuning.tasks import Task

#: Where the output is not a terminal: the most trials between two lines.
_QUIET_TRIALS = 20
#: A machine counts as busy if it was during most of so many trials.
_LOADS = 5


def duration(seconds: float | None) -> str:
    """A time, for people."""
    if seconds is None:
        return "?"
    if seconds < 9.995e-4:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


class Progress:
    """It is drawn only between measurements, so that it takes no time from them."""

    def __init__(self, enabled: bool) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not enabled)
        text = progress.TextColumn("{task.description}", markup=False)
        columns = progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeElapsedColumn(), text
        self._live = enabled and self._console.is_terminal
        self._bar = progress.Progress(
            *columns, console=self._console, transient=True, auto_refresh=False, disable=not self._live
        )
        self._row, self._done = self._bar.add_task("", total=None), 0
        self._loads, self._has_warned = collections.deque([0.0] * _LOADS, _LOADS), False

    def say(self, text: str) -> None:
        self._console.print(jsonl.printable(text), soft_wrap=True)

    def begin(self, trials: int | None, done: int) -> None:
        """The search starts, with `done` of its trials in the log."""
        self._done = done
        if done:
            self.say(f"Resuming: the log holds {done} trials of these kernels.")
        self._bar.update(self._row, total=trials, completed=done)
        self._bar.start()

    def show(self, task: Task, record: Record, lost: float) -> None:
        """A record has been logged. Other programs took the share `lost` of the time in which it was measured."""
        if record.outcome not in TRIALS:
            change = f"{duration(record.default_seconds)} by default, {duration(record.seconds)} now"
            verdict = "new knobs adopted" if record.outcome == "adopted" else "knobs kept"
            self.say(f"{task.text()}: {verdict}; {change}" + f" ({record.detail})" * bool(record.detail))
            return
        self._loads.append(lost)
        if (usual := statistics.median(self._loads)) > load.TOLERATED and not self._has_warned:
            self._has_warned = True
            self.say(f"Warning: {load.text(usual)}. These trials may mislead, and nothing is adopted while that lasts.")
        self._done += 1
        best = min(1, *(trial.ratio for trial in task.trials))
        gain = f"{1 / best:.2f}× the default, not yet confirmed"
        text = f"{task.text()}: best so far {duration(best * task.seconds)}, {gain}"
        self._bar.update(self._row, completed=self._done, description=text, refresh=True)
        if record.outcome != "ok":
            self.say(f"[{self._done}] {task.text()}: a candidate was logged as {record.outcome}: {record.detail}")
        elif not self._live and (record.ratio == best or self._done % _QUIET_TRIALS == 0):
            self.say(f"[{self._done}] {text}")

    def close(self) -> None:
        if self._live:
            self._bar.stop()
