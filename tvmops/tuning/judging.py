"""Decide which knobs a task ends with. The best of many noisy times is too good, so everything is timed afresh."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tvmops.errors import BadValueError
from tvmops.formats.records import VERDICTS
from tvmops.formats.spec import Knobs
from tvmops.formats.workloads import Workload
from tvmops.runtime import tuned
from tvmops.tuning import load, tasks, verdict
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


def _disturbance(replies: Sequence[Reply]) -> str:
    """Why these times cannot be trusted, if they cannot."""
    worst = max(reply.load for reply in replies)
    return f"{load.text(worst)}; run the same command when it is quiet" if worst > load.TOLERATED else ""


def _challenge(runner: TrialRunner, task: Task, current: Knobs, winner: Knobs) -> str:
    """Adopt `winner` if it is clearly faster, and loses on no other use to the current knobs or to the defaults.

    Gives the reason if it is not adopted.
    """
    uses = task.uses[:1]
    replies = runner.race(task, uses, [current, winner], _FINAL)
    if not _failure(replies):
        doubt = verdict.doubt(replies[0].times[2], replies[0].times[1])
        if reason := _disturbance(replies) or (doubt and f"timed again, the best candidate {doubt}"):
            return reason
        uses += _other_uses(runner, task)
        replies += runner.race(task, uses[1:], [current, winner], _FINAL)
    for use, reply in zip(uses, replies, strict=True):
        if reply.outcome != "ok":
            runner.record(task, winner, *reply)
            return f"at {tasks.sizes_text(use.sizes)}, the best candidate was logged as {reply.outcome}"
    if reason := _disturbance(replies):
        return reason
    for use, reply in zip(uses, replies, strict=True):
        if (share := max(verdict.ratio(reply.times[2], rival) for rival in reply.times[:2])) > 1:
            where = f"at {tasks.sizes_text(use.sizes)}, which shares its knobs"
            return f"the best candidate takes {share - 1:.1%} longer {where}"
    runner.record(task, winner, "adopted", replies[0].times)
    return ""


def _review(runner: TrialRunner, task: Task, current: Knobs) -> tuple[Knobs, str, Sequence[list[float]], str]:
    """What is left of the current knobs, with the outcome, the times and the reason to log if nothing beats them.

    They may come from another shape or from another device of the family, and be worse than none.
    """
    replies = runner.race(task, task.uses, [current], _FINAL)
    if failed := _failure(replies):
        runner.record(task, current, *failed)
        return (), "adopted", [[task.seconds]], f"the earlier knobs were logged as {failed.outcome}"
    if reason := _disturbance(replies):
        return current, "kept", replies[0].times, reason
    if any(verdict.is_clearly_faster(*reply.times) for reply in replies):
        return (), "adopted", [[task.seconds]], "the defaults are faster than the earlier knobs"
    # A log must serve without those that these knobs came from.
    is_logged = any(record.outcome == "adopted" for record in task.records)
    is_new = not is_logged and verdict.is_clearly_faster(*replies[0].times[::-1])
    return current, "adopted" if is_new else "kept", replies[0].times, ""


def is_judged(task: Task) -> bool:
    """Whether a task's trials have their verdict."""
    return not task.records or (task.records[-1].outcome in VERDICTS and load.BUSY not in task.records[-1].detail)


def judge(runner: TrialRunner, task: Task) -> bool:
    """Log the verdict on a task, with its reason. True if the knobs that calls get have changed."""
    before = runner.source.current(task, runner.logged)
    current, outcome, held, reason = _review(runner, task, before) if before else ((), "kept", [[task.seconds]], "")
    objections = []
    for winner in _finalists(runner, task, current):
        objections.append(_challenge(runner, task, current, winner))
        if not objections[-1]:
            return True
    objections.sort(key=lambda objection: load.BUSY not in objection)
    runner.record(task, current, outcome, held, reason or next(iter(objections), "no new candidate beat the defaults"))
    return current != before
