"""Where a job gets its candidates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tvmops.errors import Error
from tvmops.formats.records import Identity, Record
from tvmops.formats.spec import Form, KernelSpec, Knob, Knobs
from tvmops.runtime import tuned
from tvmops.tuning.builders import Builders
from tvmops.tuning.search import Search
from tvmops.tuning.tasks import Task

#: Builds that are kept for the timing of the winners.
_KEPT = 256


class CandidateSource(Protocol):
    """Chooses and builds kernels."""

    #: How many candidates it can build at once.
    count: int

    def declared(self, form: Form) -> tuple[Knob, ...]:
        """The knobs of a kernel."""

    def current(self, task: Task, logged: Sequence[Record]) -> Knobs:
        """The knobs that calls get for the task, if they also read `logged`."""

    def propose(self, task: Task, count: int, history: Sequence[Record]) -> list[Knobs]:
        """Up to `count` candidates that the task has not tried."""

    def build(self, wanted: Sequence[tuple[Form, Knobs]]) -> list[bytes | Error]:
        """Each kernel, or what kept it from being built."""


class CompilingSource:
    """A `CandidateSource` that searches, and compiles for `device`."""

    def __init__(self, builders: Builders, device: Identity, seed: int) -> None:
        self._builders, self._device, self._seed = builders, device, seed
        self.count = builders.count
        self._searches: dict[Task, Search] = {}
        self._built: dict[tuple[Form, Knobs], bytes | Error] = {}

    def _spec(self, form: Form, knobs: Knobs = ()) -> KernelSpec:
        return KernelSpec(*form, self._device.target, self._device.arch, knobs)

    def declared(self, form: Form) -> tuple[Knob, ...]:
        return self._builders.knobs(self._spec(form))

    def current(self, task: Task, logged: Sequence[Record]) -> Knobs:
        target, model, arch, _ = self._device
        known = dict(tuned.choices(task.form, target, arch, model, lambda _: task.declared, logged))
        return known.get(task.bucket, ())

    def propose(self, task: Task, count: int, history: Sequence[Record]) -> list[Knobs]:
        if task not in self._searches:
            self._searches[task] = Search(task, self._seed)
        return self._searches[task].propose(count, history)

    def build(self, wanted: Sequence[tuple[Form, Knobs]]) -> list[bytes | Error]:
        missing = [key for key in dict.fromkeys(wanted) if key not in self._built]
        self._built |= zip(missing, self._builders.build([self._spec(*key) for key in missing]), strict=True)
        built = [self._built[key] for key in wanted]
        for key in [key for key in self._built if key[1]][:-_KEPT]:
            del self._built[key]
        return built
