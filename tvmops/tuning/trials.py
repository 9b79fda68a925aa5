"""`TrialRunner`: what the search and the judging of a job share. It builds, measures and logs."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

from tvmops.errors import Error, SetupError
from tvmops.formats import jsonl
from tvmops.formats.records import Record
from tvmops.formats.spec import Form, Knobs
from tvmops.tuning import logbook, verdict
from tvmops.tuning.candidates import CandidateSource
from tvmops.tuning.measure import Request
from tvmops.tuning.measurers import Measurers, Reply
from tvmops.tuning.progress import Progress
from tvmops.tuning.tasks import Task, Use


class TrialRunner:
    """It adds to `log`, and learns from `earlier` records too."""

    def __init__(
        self,
        source: CandidateSource,
        measurers: Measurers,
        log: Path,
        progress: Progress,
        earlier: Sequence[Record] = (),
    ) -> None:
        self.source, self.measurers, self.progress, self._log = source, measurers, progress, log
        # Another device's times say nothing of this one.
        self.logged = [record for record in logbook.open_log(log) if record.device == measurers.identity]
        self.earlier = [record for record in earlier if record.device == measurers.identity]

    def built(self, wanted: Sequence[tuple[Form, Knobs]]) -> list[bytes]:
        built = self.source.build(wanted)
        for (form, _), code in zip(wanted, built, strict=True):
            if isinstance(code, Error):
                raise SetupError(f"{form.name} could not be built: {code}")
        return [code for code in built if isinstance(code, bytes)]

    def request(self, task: Task, use: Use, contenders: Sequence[bytes], timing: tuple[int, float]) -> Request:
        names, codes = (form.name for form in use.forms), self.built([(form, ()) for form in use.forms])
        defaults, target = dict(zip(names, codes, strict=True)), self.measurers.identity.target
        return Request(use.workload, target, task.form.name, use.sizes, defaults, contenders, *timing)

    def record(
        self, task: Task, knobs: Knobs, outcome: str, times: Sequence[list[float]], detail: str = "", load: float = 0
    ) -> None:
        """`times` begins with the default's rounds, and ends with those of `knobs`."""
        default = statistics.median(times[0]) if times else None
        seconds = default and default * verdict.ratio(times[-1], times[0])
        seconds, default = (value and float(f"{value:.4g}") for value in (seconds, default))
        where = self.measurers.identity, task.form.name, task.sizes
        # A list of very many arrays would take the record past the longest line that can be read.
        call = task.uses[0].workload
        workload = call.fields() if len(call.line()) <= jsonl.LONGEST_LINE // 2 else {}
        record = Record(logbook.now(), *where, outcome, seconds, default, task.in_full(knobs), workload, detail)
        logbook.append(self._log, [record.line()])
        self.logged.append(record)
        task.records.append(record)
        self.progress.show(task, record, load)

    def race(self, task: Task, uses: Sequence[Use], field: Sequence[Knobs], timing: tuple[int, float]) -> list[Reply]:
        """For each use: the times of the default and of `field`, or how one of them failed."""
        built = self.built([(task.form, knobs) for knobs in field])
        replies = dict(self.measurers.run([self.request(task, use, built, timing) for use in uses]))
        return [replies[number] for number in range(len(uses))]
