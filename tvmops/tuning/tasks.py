"""Tasks: a kernel in one bucket, with the workloads that launch it there."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tvmops import ops
from tvmops.checks import suites
from tvmops.errors import Error
from tvmops.formats import buckets
from tvmops.formats.records import TRIALS, Identity, Record
from tvmops.formats.spec import Form, Knob, Knobs
from tvmops.formats.workloads import Named, Several, Shaped, Workload
from tvmops.tracing import replay

#: A winner is timed on this many of a task's workloads, spread over their sizes.
_MOST_USES = 4


def sizes_text(sizes: Mapping[str, int]) -> str:
    """A launch's sizes, for people."""
    return "×".join(map(str, sizes.values()))


class Use(NamedTuple):
    """One workload of a task."""

    workload: Workload
    #: Of its largest launch in the bucket.
    sizes: dict[str, int]
    #: Every kernel that the workload launches.
    forms: tuple[Form, ...]
    #: The product of the sizes, over all its launches in the bucket and all its calls.
    work: float


@dataclass(eq=False)
class Task:
    """The search runs on the first of `uses`, which has the most work."""

    form: Form
    uses: list[Use]
    #: The work of all its workloads, as a multiple of one call of the first.
    calls: float
    declared: tuple[Knob, ...] = ()
    #: The seconds that the default kernel takes in one call of the first use.
    seconds: float = 0
    records: list[Record] = field(default_factory=list)

    @property
    def sizes(self) -> dict[str, int]:
        return self.uses[0].sizes

    @property
    def bucket(self) -> buckets.Bucket:
        return buckets.bucket_of(self.sizes)

    @property
    def cost(self) -> float:
        return self.seconds * self.calls

    @property
    def trials(self) -> list[Record]:
        return [record for record in self.records if record.outcome in TRIALS]

    def text(self) -> str:
        return f"{self.form.name} {sizes_text(self.sizes)}"

    def owns(self, record: Record, device: Identity) -> bool:
        """Whether `record` is a measurement of this task on `device`."""
        return (record.device, record.kernel, record.sizes) == (device, self.form.name, self.sizes)

    def in_full(self, knobs: Knobs) -> dict[str, int]:
        """Every knob's value, as a log holds them: a record keeps its meaning if a default changes."""
        return {knob.name: knob.default for knob in self.declared} | dict(knobs)


class _Figures(NamedTuple):
    kernel: str
    sizes: dict[str, int]
    #: In the log, earlier jobs included.
    trials: int
    #: Whether this job has changed the knobs.
    adopted: bool
    #: Those that differ from the template's defaults.
    knobs: dict[str, int]
    seconds: float
    default_seconds: float


class Outcome(_Figures):
    """Where a job has left one kernel."""

    #: Why no candidate was adopted. It is no part of the tuple, which programs may unpack.
    reason = ""


def _spread(uses: list[Use]) -> list[Use]:
    ordered = sorted(uses, key=lambda use: -use.work)
    picks = np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_USES)).round()
    return [ordered[int(position)] for position in picks]


def find(workloads: Iterable[Workload], target: str) -> list[Task]:
    """The tasks of some workloads."""
    found: dict[tuple[Form, buckets.Bucket], list[Use]] = {}
    for workload in workloads:
        launches = replay.rehearse(workload, target)
        own = [launch for launch in launches if not launch.form.entry.is_shared and all(launch.sizes.values())]
        forms = tuple(dict.fromkeys(form for form, _ in launches))
        groups: dict[tuple[Form, buckets.Bucket], list[dict[str, int]]] = {}
        for form, sizes in own:
            groups.setdefault((form, buckets.bucket_of(sizes)), []).append(dict(sizes))
        for key, group in groups.items():
            work = [math.prod(sizes.values()) for sizes in group]
            use = Use(workload, group[work.index(max(work))], forms, sum(work) * workload.calls)
            found.setdefault(key, []).append(use)
    tasks = []
    for (form, _), uses in found.items():
        first = (kept := _spread(uses))[0]
        tasks.append(Task(form, kept, sum(use.work for use in uses) / first.work * first.workload.calls))
    return tasks


def use_of(task: Task, workload: Workload, target: str) -> Use | None:
    """A further workload of `task`, unless it is no valid call, lies in another bucket, or needs other kernels."""
    try:
        found = find([workload], target)
    except Error:
        return None
    known = {form for use in task.uses for form in use.forms}
    uses = (other.uses[0] for other in found if (other.form, other.bucket) == (task.form, task.bucket))
    return next((use for use in uses if known.issuperset(use.forms)), None)


def neighbour(workload: Workload) -> Workload:
    """The workload with its long axes a little longer, and odd, so that no tile divides them."""

    def moved(value: Any) -> Any:
        if isinstance(value, Several):
            return Several(map(moved, value))
        if isinstance(value, Named):
            return Named({name: moved(one) for name, one in value.items()})
        if not isinstance(value, Shaped):
            return value
        return value._replace(shape=tuple(length if length <= 16 else (length | 1) + 2 for length in value.shape))

    return dataclasses.replace(workload, arguments={name: moved(value) for name, value in workload.arguments.items()})


def of_benchmarks(operators: Sequence[str], types: Sequence[str], target: str, rows: int) -> list[Workload]:
    """The benchmarks as workloads, with `rows` times their rows."""
    found = []
    for operator in operators:
        names = inspect.signature(ops.catalogue()[operator].functions[0]).parameters
        for case in suites.load(operator).benchmarks:
            if case.dtype in types and target in case.targets:
                # An array that is made for two rows and for three shows whether it follows the rows.
                two, three = (case.make(np.random.default_rng(0), (count, *case.shape[1:])) for count in (2, 3))
                arguments: dict[str, Any] = {}
                for name, values, other in zip(names, two, three, strict=False):
                    if values is None:
                        continue
                    if isinstance(values, list):
                        whole = case.make(np.random.default_rng(0), case.shape)[0]
                        arguments[name] = Several(Shaped(case.dtype, one.shape) for one in whole)
                        continue
                    shape = values.shape if values.shape == other.shape else (rows * case.shape[0], *values.shape[1:])
                    arguments[name] = Shaped(case.dtype if values.dtype == np.float32 else values.dtype.name, shape)
                if ops.catalogue()[operator].definition:
                    arguments["needs"] = tuple(at < suites.load(operator).differentiable for at in range(len(two)))
                found.append(Workload(operator, {**arguments, **case.options}))
    return found
