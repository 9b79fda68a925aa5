"""Decide which knobs a task ends with. The best of many noisy times is too good, so everything is timed afresh."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tvmops.errors import BadValueError
from tvmops.formats.spec import Knobs
from tvmops.formats.workloads import Workload
from tvmops.runtime import tuned
from tvmops.tuning import tasks, verdict
from tvmops.tuning.measurers import Reply
from tvmops.tuning.tasks import Task, Use
from tvmops.tuning.trials import TrialRunner

#: The rounds and the seconds of timing: among the finalists, and for a winner.
_HEAT, _FINAL = (7, 0.3), (15, 0.8)
_FINALISTS, _WINNERS, _EARLIER_WORKLOADS = 4, 2, 4


def _other_uses(runner: TrialRunner, task: Task) -> list[Use]:
    """What else the bucket's knobs serve: the job's other workloads, earlier jobs' ones, and an odd neighbour."""
    workloads = []
    for record in (*runner.earlier, *runner.logged):
        if (record.kernel, record.outcome, record.bucket) == (task.form.name, "adopted", task.bucket):
            with contextlib.suppress(BadValueError):
                workloads.append(Workload.from_fields(record.workload))
    workloads = [*workloads[-_EARLIER_WORKLOADS:], tasks.neighbour(task.uses[0].workload)]
    uses = [*task.uses, *(tasks.use_of(task, workload, runner.measurers.identity.target) for workload in workloads)]
    return list({use.workload.key(): use for use in uses if use}.values())[1:]


def _failure(replies: Sequence[Reply]) -> Reply | None:
    return next((reply for reply in replies if reply.outcome != "ok"), None)


def _finalists(runner: TrialRunner, task: Task, current: Knobs) -> list[Knobs]:
    """The fastest candidates that have never failed, in the order of a second timing."""
    ratios: dict[Knobs, float] = {}
    for record in task.trials:
        knobs = tuned.fit(task.declared, record.knobs) or ()
        ratios[knobs] = max(record.ratio, ratios.get(knobs, 0))
    field = [knobs for knobs in sorted(ratios, key=ratios.__getitem__) if ratios[knobs] < 1 and knobs != current]
    built = runner.source.build([(task.form, knobs) for knobs in field[:_FINALISTS]])
    field = [knobs for knobs, code in zip(field, built, strict=False) if isinstance(code, bytes)]
    if len(field) < 2 or (reply := runner.race(task, task.uses[:1], field, _HEAT)[0]).outcome != "ok":
        return field
    ranks = {knobs: verdict.ratio(times, reply.times[0]) for knobs, times in zip(field, reply.times[1:], strict=True)}
    return sorted(field, key=ranks.__getitem__)[:_WINNERS]


def _challenge(runner: TrialRunner, task: Task, current: Knobs, winner: Knobs) -> bool:
    """Adopt `winner` if it is clearly faster, and loses on no other use to the current knobs or to the defaults."""
    replies = runner.race(task, task.uses[:1], [current, winner], _FINAL)
    if not _failure(replies):
        if not verdict.is_clearly_faster(replies[0].times[2], replies[0].times[1]):
            return False
        replies += runner.race(task, _other_uses(runner, task), [current, winner], _FINAL)
    if failed := _failure(replies):
        runner.record(task, winner, *failed)
        return False
    if any(verdict.ratio(times[2], rival) > 1 for _, times, _ in replies for rival in times[:2]):
        return False
    runner.record(task, winner, "adopted", replies[0].times)
    return True


def judge(runner: TrialRunner, task: Task) -> bool:
    """Log the verdict on a task. True if the knobs that calls get have changed."""
    current, outcome, changed = runner.source.current(task, runner.logged), "kept", False
    held: Sequence[list[float]] = [[task.seconds]]
    if current:
        # They may come from another shape or from another device of the family, and be worse than none.
        replies = runner.race(task, task.uses, [current], _FINAL)
        if failed := _failure(replies):
            runner.record(task, current, *failed)
        if failed or any(verdict.is_clearly_faster(*reply.times) for reply in replies):
            current, outcome, changed = (), "adopted", True
        else:
            held, is_logged = replies[0].times, any(record.outcome == "adopted" for record in task.records)
            # A log must serve without those that these knobs came from.
            outcome = "adopted" if not is_logged and verdict.is_clearly_faster(*held[::-1]) else "kept"
    if any(_challenge(runner, task, current, winner) for winner in _finalists(runner, task, current)):
        return True
    runner.record(task, current, outcome, held)
    return changed
