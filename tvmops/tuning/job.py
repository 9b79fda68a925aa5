"""A tuning job: share the budget among the tasks, try candidates, and adopt those that are clearly faster."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from tvmops.errors import Error, SetupError
from tvmops.runtime import tuned
from tvmops.runtime.records import VERDICTS, Record
from tvmops.runtime.spec import Form, Knobs
from tvmops.tuning import logbook, verdict
from tvmops.tuning.measure import Request
from tvmops.tuning.progress import Progress
from tvmops.tuning.stations import Reply, Stations
from tvmops.tuning.supply import Supply
from tvmops.tuning.tasks import Outcome, Task, Use

#: The rounds and the seconds of timing: in a trial, among the finalists, and for the winner.
_TRIAL, _HEAT, _FINAL = (3, 0.04), (7, 0.3), (15, 0.8)
_FINALISTS = 4
#: The part of the budget that is shared evenly. The rest follows the tasks' costs.
_EVEN = 0.3
#: With a time limit, a task gets this many trials while there is time, however small its share.
_FEWEST_TRIALS = 4


def _shares(tasks: Sequence[Task]) -> list[float]:
    total = sum(task.cost for task in tasks)
    return [_EVEN / len(tasks) + (1 - _EVEN) * task.cost / total for task in tasks]


class Job:
    """It goes on from what `log` holds, and learns from `earlier` records too."""

    def __init__(
        self,
        tasks: Sequence[Task],
        supply: Supply,
        stations: Stations,
        log: Path,
        progress: Progress,
        earlier: Sequence[Record] = (),
    ) -> None:
        self._tasks, self._supply, self._stations, self._log, self._progress = tasks, supply, stations, log, progress
        self._logged = logbook.open_log(log)
        # Another device's times say nothing of this one.
        self._earlier = [record for record in earlier if record.device == stations.identity]
        for task in tasks:
            task.declared = supply.declared(task.form)
            own = (record for record in self._logged if task.owns(record, stations.identity))
            task.records = [record for record in own if tuned.fit(task.declared, record.knobs) is not None]

    def _built(self, wanted: Sequence[tuple[Form, Knobs]]) -> list[bytes]:
        built = self._supply.build(wanted)
        for (form, _), code in zip(wanted, built, strict=True):
            if isinstance(code, Error):
                raise SetupError(f"{form.name} could not be built: {code}")
        return [code for code in built if isinstance(code, bytes)]

    def _request(self, task: Task, use: Use, contenders: Sequence[bytes], timing: tuple[int, float]) -> Request:
        names, built = (form.name for form in use.forms), self._built([(form, ()) for form in use.forms])
        defaults, target = dict(zip(names, built, strict=True)), self._stations.identity.target
        return Request(use.workload, target, task.form.name, use.sizes, defaults, contenders, *timing)

    def _record(self, task: Task, knobs: Knobs, outcome: str, times: Sequence[list[float]], detail: str = "") -> None:
        """`times` begins with the default's rounds, and ends with those of `knobs`."""
        default = statistics.median(times[0]) if times else None
        seconds = default and default * verdict.ratio(times[-1], times[0])
        seconds, default = (value and float(f"{value:.4g}") for value in (seconds, default))
        where = self._stations.identity, task.form.name, task.sizes
        workload = task.uses[0].workload.fields()
        record = Record(logbook.now(), *where, outcome, seconds, default, task.in_full(knobs), workload, detail)
        logbook.append(self._log, [record.line()])
        self._logged.append(record)
        task.records.append(record)
        self._progress.show(task, record)

    def _weigh(self) -> None:
        """Time each task's default kernel, unless the log has."""
        untimed = []
        for task in self._tasks:
            if logged := [record.default_seconds for record in task.records if record.default_seconds]:
                task.seconds = logged[0]
            else:
                untimed.append(task)
        self._built(list(dict.fromkeys((form, ()) for task in untimed for form in task.uses[0].forms)))
        requests = [self._request(task, task.uses[0], (), (2, 0)) for task in untimed]
        for number, reply in self._stations.run(requests):
            untimed[number].seconds = reply.times[0][0]

    def _search(self, task: Task, trials: float, deadline: float, last_deadline: float) -> None:
        def is_over() -> bool:
            return time.monotonic() >= (deadline if len(task.trials) >= start + _FEWEST_TRIALS else last_deadline)

        start = len(task.trials)
        while (left := start + trials - len(task.trials)) > 0 and not is_over():
            # Nothing is built while anything is timed, as the two would share the cores.
            count = int(min(left, 2 * max(self._supply.count, self._stations.count)))
            own = [record for record in self._logged if record.device == self._stations.identity]
            if not (candidates := self._supply.propose(task, count, [*self._earlier, *own])):
                return
            built = dict(zip(candidates, self._supply.build([(task.form, k) for k in candidates]), strict=True))
            ready = {knobs: code for knobs, code in built.items() if isinstance(code, bytes)}
            for knobs in built.keys() - ready:
                self._record(task, knobs, "invalid", (), str(built[knobs])[:300])
            requests = [self._request(task, task.uses[0], [code], _TRIAL) for code in ready.values()]
            for number, reply in self._stations.run(requests):
                self._record(task, list(ready)[number], *reply)

    def _race(self, task: Task, uses: Sequence[Use], field: Sequence[Knobs], timing: tuple[int, float]) -> list[Reply]:
        built = self._built([(task.form, knobs) for knobs in field])
        replies = dict(self._stations.run([self._request(task, use, built, timing) for use in uses]))
        return [replies[number] for number in range(len(uses))]

    def _finalists(self, task: Task, current: Knobs) -> list[Knobs]:
        """The fastest candidates that have never failed, in the order of a second timing."""
        ratios: dict[Knobs, float] = {}
        for record in task.trials:
            knobs = tuned.fit(task.declared, record.knobs) or ()
            ratios[knobs] = max(record.ratio, ratios.get(knobs, 0))
        field = [knobs for knobs in sorted(ratios, key=ratios.__getitem__) if ratios[knobs] < 1 and knobs != current]
        built = self._supply.build([(task.form, knobs) for knobs in field[:_FINALISTS]])
        # Knobs that came from another device may be worse than none.
        field = [knobs for knobs, code in zip(field, built, strict=False) if isinstance(code, bytes)] + [()] * bool(
            current
        )
        if len(field) < 2:
            return field
        (reply,) = self._race(task, task.uses[:1], field, _HEAT)
        if reply.outcome != "ok":
            return field
        ranks = {
            knobs: verdict.ratio(times, reply.times[0]) for knobs, times in zip(field, reply.times[1:], strict=True)
        }
        return sorted(field, key=ranks.__getitem__)

    def _judge(self, task: Task, current: Knobs) -> bool:
        """Time the best candidates afresh, since the best of many noisy times is too good. True if one is adopted."""
        held: Sequence[list[float]] = ()
        for winner in self._finalists(task, current)[:2]:
            replies = self._race(task, task.uses, [current, winner], _FINAL)
            if failed := next((reply for reply in replies if reply.outcome != "ok"), None):
                self._record(task, winner, *failed)
                continue
            default, incumbent, challenger = replies[0].times
            held = default, incumbent
            # No workload of the bucket may lose, against the current knobs or against the defaults.
            shares = [verdict.ratio(times[2], rival) for _, times, _ in replies for rival in times[not winner : 2]]
            if verdict.is_clearly_faster(challenger, incumbent) and max(shares) <= 1:
                self._record(task, winner, "adopted", (default, challenger if winner else default))
                return True
        self._record(task, current, "kept", held if current else [*held[:1]] or [[task.seconds]])
        return False

    def _outcome(self, task: Task, adopted: bool) -> Outcome:
        knobs = self._supply.current(task, self._logged)
        timed = [record for record in task.records if record.outcome in VERDICTS and record.seconds]
        seconds, default = (timed[-1].seconds, timed[-1].default_seconds) if timed else (None, None)
        times = seconds or task.seconds, default or task.seconds
        return Outcome(task.form.name, task.sizes, len(task.trials), adopted, dict(knobs), *times)

    def run(self, trials: int | None, deadline: float = math.inf) -> list[Outcome]:
        """Go on until the log holds `trials` for these tasks, or until `deadline` on the monotonic clock."""
        self._weigh()
        tasks, outcomes = sorted(self._tasks, key=lambda task: -task.cost), []
        shares = _shares(tasks)
        self._progress.begin(trials, sum(len(task.trials) for task in tasks))
        for number, task in enumerate(tasks):
            wanted = math.inf
            if trials is not None:
                # What is left goes to the tasks that lack their share, in proportion.
                lacks = [max(share * trials - len(t.trials), 1e-9) for t, share in zip(tasks, shares, strict=True)]
                left = trials - sum(len(t.trials) for t in tasks)
                wanted = math.ceil(left * lacks[number] / sum(lacks[number:]) - 1e-6)
            now = time.monotonic()
            self._search(task, wanted, now + (deadline - now) * shares[number] / sum(shares[number:]), deadline)
            is_judged = not task.records or task.records[-1].outcome in VERDICTS
            adopted = not is_judged and self._judge(task, self._supply.current(task, self._logged))
            outcomes.append(self._outcome(task, adopted))
        return outcomes
