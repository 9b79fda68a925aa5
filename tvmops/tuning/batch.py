"""Batches: built candidates in one file, for a device that has no compiler and no network.

A batch is a ZIP file with ``batch.json`` and a member for each kernel. It is native code, and it is only for the
release that built it.
"""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from tvmops.errors import BadValueError, Error, SetupError
from tvmops.formats import files
from tvmops.formats.records import Identity, Record
from tvmops.formats.spec import Form, Knob, Knobs
from tvmops.formats.workloads import Workload
from tvmops.runtime import tuned
from tvmops.system import OWN, System, name_of
from tvmops.tuning import tasks as tuning_tasks
from tvmops.tuning.candidates import CandidateSource
from tvmops.tuning.tasks import Task
from tvmops.version import VERSION

_INDEX = "batch.json"


def _member(form: Form, knobs: Knobs) -> str:
    return f"{form.name}/{','.join(f'{name}={value}' for name, value in knobs) or 'default'}"


def require_batch_or_new(path: Path) -> None:
    """Raise unless a batch can be written to `path` with nothing else lost."""
    if path.exists() and not (zipfile.is_zipfile(path) and zipfile.Path(path, _INDEX).exists()):
        raise BadValueError(f"{path} exists and is not a batch; expected a new file")
    if fault := files.folder_fault(path):
        raise BadValueError(f"cannot write {path}: {fault}")


def write(
    path: Path,
    tasks: Sequence[Task],
    source: CandidateSource,
    device: Identity,
    system: System,
    trials: int,
    history: Sequence[Record],
) -> int:
    """Build about `trials` candidates that `history` lacks, evenly over the tasks, and count them."""
    wanted: list[tuple[Form, Knobs]] = [(form, ()) for task in tasks for use in task.uses for form in use.forms]
    listed = {}
    for number, task in enumerate(tasks):
        task.declared = source.declared(task.form)
        task.records = [record for record in history if task.owns(record, device)]
        current, count = source.current(task, ()), (trials + number) // len(tasks)
        candidates = [knobs for knobs in source.propose(task, count, history) if knobs != current]
        listed[task.text()] = {"declared": task.declared, "current": current, "candidates": candidates}
        wanted += [(task.form, knobs) for knobs in (current, *candidates)]
    workloads = {use.workload.key(): use.workload.fields() for task in tasks for use in task.uses}
    index = {"tvmops": VERSION, "target": device.target, "arch": device.arch, "system": system.key, "tasks": listed}
    wanted = list(dict.fromkeys(wanted))
    with files.replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_INDEX, json.dumps({**index, "workloads": [*workloads.values()]}, indent=1))
        for (form, knobs), code in zip(wanted, source.build(wanted), strict=True):
            if isinstance(code, bytes):
                archive.writestr(_member(form, knobs), code)
            elif not knobs:
                raise SetupError(f"{form.name} could not be built: {code}")
    return sum(len(each["candidates"]) for each in listed.values())


def _knobs(pairs: list[list[int]]) -> Knobs:
    return tuple(sorted((str(name), value) for name, value in pairs))


class Batch:
    """A batch as a `CandidateSource`, with its tasks."""

    count = 1

    def __init__(self, path: Path) -> None:
        try:
            self._archive = zipfile.ZipFile(path)
            if damaged := self._archive.testzip():
                raise zipfile.BadZipFile(f"its member {damaged} is damaged")
            index = json.loads(self._archive.read(_INDEX))
            release, self.target, self.arch, self._listed, calls = (
                index[key] for key in ("tvmops", "target", "arch", "tasks", "workloads")
            )
        except OSError as error:
            raise BadValueError(f"{path} cannot be read: {error.strerror}") from None
        except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError) as error:
            raise BadValueError(f"{path} is not a whole batch from tvmops tune --export: {error}") from None
        if release != VERSION:
            raise BadValueError(f"{path} was built by tvmops {release}; export it again with {VERSION}")
        if self.target == "llvm" and (key := index.get("system", OWN.key)) != OWN.key:
            raise SetupError(f"{path} was built for {name_of(key)}; export it with --system {OWN.name.lower()}")
        found = tuning_tasks.find(map(Workload.from_fields, calls), self.target)
        self.tasks = [task for task in found if task.text() in self._listed]

    def declared(self, form: Form) -> tuple[Knob, ...]:
        listed = next(self._listed[task.text()] for task in self.tasks if task.form == form)
        return tuned.declared_from_json(listed["declared"])

    def current(self, task: Task, logged: Sequence[Record]) -> Knobs:
        adopted = [tuned.fit(task.declared, record.knobs) for record in task.records if record.outcome == "adopted"]
        names = self._archive.namelist()
        held = [knobs for knobs in adopted if knobs is not None and _member(task.form, knobs) in names]
        return held[-1] if held else _knobs(self._listed[task.text()]["current"])

    def propose(self, task: Task, count: int, history: Sequence[Record]) -> list[Knobs]:
        tried = {tuned.fit(task.declared, record.knobs) for record in task.trials}
        return [knobs for knobs in map(_knobs, self._listed[task.text()]["candidates"]) if knobs not in tried][:count]

    def build(self, wanted: Sequence[tuple[Form, Knobs]]) -> list[bytes | Error]:
        names, members = set(self._archive.namelist()), (_member(*key) for key in wanted)
        return [self._archive.read(name) if name in names else SetupError("the batch lacks it") for name in members]
