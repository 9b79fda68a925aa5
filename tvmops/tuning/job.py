"""A tuning job: share the budget among the tasks, and try candidates for each."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from tvmops.errors import SetupError
from tvmops.runtime import tuned
from tvmops.runtime.records import VERDICTS
from tvmops.tuning import judging
from tvmops.tuning.lab import Lab
from tvmops.tuning.stations import TaskError
from tvmops.tuning.tasks import Outcome, Task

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
    """It goes on from what the lab's log holds."""

    def __init__(self, tasks: Sequence[Task], lab: Lab) -> None:
        self._tasks, self._lab = tasks, lab
        #: Why some tasks were given up.
        self._failures: list[str] = []
        for task in tasks:
            task.declared = lab.supply.declared(task.form)
            own = (record for record in lab.logged if task.owns(record, lab.stations.identity))
            task.records = [record for record in own if tuned.fit(task.declared, record.knobs) is not None]

    def _give_up(self, task: Task, cause: object) -> None:
        origin = task.uses[0].workload.origin
        self._failures.append(f"{task.text()}{f' of {origin}' if origin else ''}: {cause}")
        self._lab.progress.say(f"Left out {self._failures[-1]}")

    def _weigh(self) -> None:
        """Time each task's default kernel, unless the log has."""
        lab = self._lab
        for task in self._tasks:
            task.seconds = next((record.default_seconds for record in task.records if record.default_seconds), 0)
        untimed = [task for task in self._tasks if not task.seconds]
        lab.built(list(dict.fromkeys((form, ()) for task in untimed for form in task.uses[0].forms)))
        for task in untimed:
            try:
                ((_, reply),) = lab.stations.run([lab.request(task, task.uses[0], (), (2, 0))])
                task.seconds = reply.times[0][0]
            except TaskError as error:
                self._give_up(task, error)

    def _search(self, task: Task, trials: float, share_end: float, end: float) -> None:
        lab, goal = self._lab, len(task.trials) + trials
        while (left := goal - len(task.trials)) > 0:
            if time.monotonic() >= (end if len(task.trials) < _FEWEST_TRIALS else share_end):
                return
            # Nothing is built while anything is timed, as the two would share the cores.
            count = int(min(left, 2 * max(lab.supply.count, lab.stations.count)))
            if not (candidates := lab.supply.propose(task, count, [*lab.earlier, *lab.logged])):
                return
            built = dict(zip(candidates, lab.supply.build([(task.form, k) for k in candidates]), strict=True))
            ready = {knobs: code for knobs, code in built.items() if isinstance(code, bytes)}
            for knobs in built.keys() - ready:
                lab.record(task, knobs, "invalid", (), str(built[knobs])[:300])
            requests = [lab.request(task, task.uses[0], [code], _TRIAL) for code in ready.values()]
            for number, reply in lab.stations.run(requests, end):
                lab.record(task, list(ready)[number], *reply)

    def _outcome(self, task: Task, adopted: bool) -> Outcome:
        knobs = self._lab.supply.current(task, self._lab.logged)
        timed = [record for record in task.records if record.outcome in VERDICTS and record.seconds]
        seconds, default = (timed[-1].seconds, timed[-1].default_seconds) if timed else (None, None)
        times = seconds or task.seconds, default or task.seconds
        return Outcome(task.form.name, task.sizes, len(task.trials), adopted, dict(knobs), *times)

    def run(self, trials: int | None, seconds: float = math.inf) -> list[Outcome]:
        """Go on until the log holds `trials` for these tasks, or until the search has taken `seconds`."""
        self._weigh()
        tasks, outcomes = sorted((task for task in self._tasks if task.seconds), key=lambda task: -task.cost), []
        shares, end, overruns = _shares(tasks), time.monotonic() + seconds, [_OVERRUN]
        self._lab.progress.begin(trials, sum(len(task.trials) for task in tasks))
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
                is_judged = not task.records or task.records[-1].outcome in VERDICTS
                outcomes.append(self._outcome(task, not is_judged and judging.judge(self._lab, task)))
            except TaskError as error:
                self._give_up(task, error)
            overruns.append(max(time.monotonic() - share_end, 0))
        if self._failures:
            raise SetupError(f"{len(self._failures)} of {len(self._tasks)} kernels were left out; {self._failures[0]}")
        return outcomes
