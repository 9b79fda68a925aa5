"""A tuning job: share the budget among the tasks, and try candidates for each."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from tvmops.errors import SetupError
from tvmops.formats.records import VERDICTS
from tvmops.runtime import tuned
from tvmops.tuning import judging
from tvmops.tuning.measurers import TaskError
from tvmops.tuning.tasks import Outcome, Task
from tvmops.tuning.trials import TrialRunner

#: The rounds and the seconds of timing in a trial.
_TRIAL = 3, 0.04
#: The part of the budget that is shared evenly. The rest follows the tasks' costs.
_EVEN = 0.3
#: With a time limit, a task gets this many trials in the log while there is time, however small its share.
_FEWEST_TRIALS = 4
#: Until one has been seen: the seconds that a task takes beyond its share, for its first batch and its verdict.
_OVERRUN = 5.0


def _shares(tasks: Sequence[Task]) -> list[float]:
    total = sum(task.cost for task in tasks)
    return [_EVEN / len(tasks) + (1 - _EVEN) * task.cost / total for task in tasks]


class Job:
    """It goes on from what the runner's log holds."""

    def __init__(self, tasks: Sequence[Task], runner: TrialRunner) -> None:
        self._tasks, self._runner = tasks, runner
        #: Why some tasks were given up.
        self._failures: list[str] = []
        for task in tasks:
            task.declared = runner.source.declared(task.form)
            own = (record for record in runner.logged if task.owns(record, runner.measurers.identity))
            task.records = [record for record in own if tuned.fit(task.declared, record.knobs) is not None]

    def _give_up(self, task: Task, cause: object) -> None:
        origin = task.uses[0].workload.origin
        self._failures.append(f"{task.text()}{f' of {origin}' if origin else ''}: {cause}")
        self._runner.progress.say(f"Left out {self._failures[-1]}")

    def _weigh(self) -> None:
        """Time each task's default kernel, unless the log has."""
        runner = self._runner
        for task in self._tasks:
            task.seconds = next((record.default_seconds for record in task.records if record.default_seconds), 0)
        untimed = [task for task in self._tasks if not task.seconds]
        runner.built(list(dict.fromkeys((form, ()) for task in untimed for form in task.uses[0].forms)))
        for task in untimed:
            try:
                ((_, reply),) = runner.measurers.run([runner.request(task, task.uses[0], (), (2, 0))])
                task.seconds = reply.times[0][0]
            except TaskError as error:
                self._give_up(task, error)

    def _search(self, task: Task, trials: float, share_end: float, end: float) -> None:
        runner, goal = self._runner, len(task.trials) + trials
        while (left := goal - len(task.trials)) > 0:
            if time.monotonic() >= (end if len(task.trials) < _FEWEST_TRIALS else share_end):
                return
            # Nothing is built while anything is timed, as the two would share the cores.
            count = int(min(left, 2 * max(runner.source.count, runner.measurers.count)))
            if not (candidates := runner.source.propose(task, count, [*runner.earlier, *runner.logged])):
                return
            built = dict(zip(candidates, runner.source.build([(task.form, k) for k in candidates]), strict=True))
            ready = {knobs: code for knobs, code in built.items() if isinstance(code, bytes)}
            for knobs in built.keys() - ready:
                runner.record(task, knobs, "invalid", (), str(built[knobs])[:300])
            requests = [runner.request(task, task.uses[0], [code], _TRIAL) for code in ready.values()]
            for number, reply in runner.measurers.run(requests, end):
                runner.record(task, list(ready)[number], *reply)

    def _outcome(self, task: Task, adopted: bool) -> Outcome:
        knobs = self._runner.source.current(task, self._runner.logged)
        timed = [record for record in task.records if record.outcome in VERDICTS and record.seconds]
        seconds, default = (timed[-1].seconds, timed[-1].default_seconds) if timed else (None, None)
        times = seconds or task.seconds, default or task.seconds
        outcome = Outcome(task.form.name, task.sizes, len(task.trials), adopted, dict(knobs), *times)
        outcome.reason = timed[-1].detail if timed else ""
        return outcome

    def run(self, trials: int | None, seconds: float = math.inf) -> list[Outcome]:
        """Go on until the log holds `trials` for these tasks, or until the search has taken `seconds`."""
        self._weigh()
        tasks, outcomes = sorted((task for task in self._tasks if task.seconds), key=lambda task: -task.cost), []
        shares, end, overruns = _shares(tasks), time.monotonic() + seconds, [_OVERRUN]
        self._runner.progress.begin(trials, sum(len(task.trials) for task in tasks))
        for number, task in enumerate(tasks):
            wanted = math.inf
            if trials is not None:
                # What is left goes to the tasks that lack their share, in proportion.
                lacks = [max(share * trials - len(t.trials), 1e-9) for t, share in zip(tasks, shares, strict=True)]
                left = trials - sum(len(t.trials) for t in tasks)
                wanted = math.ceil(left * lacks[number] / sum(lacks[number:]) - 1e-6)
            start, reserve = time.monotonic(), (len(tasks) - number - 1) * sum(overruns) / len(overruns)
            share_end = start + max(end - start - reserve, 0) * shares[number] / sum(shares[number:])
            try:
                self._search(task, wanted, share_end, end)
                outcomes.append(self._outcome(task, not judging.is_judged(task) and judging.judge(self._runner, task)))
            except TaskError as error:
                self._give_up(task, error)
            overruns.append(max(time.monotonic() - share_end, 0))
        if self._failures:
            raise SetupError(f"{len(self._failures)} of {len(self._tasks)} kernels were left out; {self._failures[0]}")
        return outcomes
