"""Put a job together from what the user asks for."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvmops import dtypes, ops
from tvmops.arrays import validate
from tvmops.checks import suite
from tvmops.errors import BadValueError, SetupError
from tvmops.formats import records, workloads
from tvmops.formats.records import Identity
from tvmops.formats.spec import TARGETS
from tvmops.runtime import host, jit, kernels, tuned
from tvmops.system import System
from tvmops.tracing import replay
from tvmops.tuning import batch, farm, rpc, search, tasks
from tvmops.tuning.builders import Builders
from tvmops.tuning.candidates import CompilingSource
from tvmops.tuning.job import Job
from tvmops.tuning.measurers import LocalMeasurer, Measurers
from tvmops.tuning.progress import Progress
from tvmops.tuning.tasks import Outcome, Task
from tvmops.tuning.trials import TrialRunner

#: For each task, where neither a number of trials nor a time limit is given.
USUAL_TRIALS = 40


def _names(name: str, given: Any, choices: Sequence[str]) -> list[str]:
    listed = list(given) if isinstance(given, list | tuple | set) else [given]
    return [validate.choice("tune", name, getattr(one, "__name__", one), choices) for one in listed] or list(choices)


class Wanted(NamedTuple):
    """What is to be tuned."""

    tasks: list[Task]
    target: str
    trials: int | None
    seed: int

    @staticmethod
    def checked(operators: Any, types: Any, files: Sequence[Path], target: Any, trials: Any, seed: Any) -> Wanted:
        """From the user's arguments."""
        operators, types = _names("operators", operators, list(ops.catalogue())), _names("dtypes", types, dtypes.FLOATS)
        target, seed = validate.choice("tune", "target", target, TARGETS), validate.integer("tune", "seed", seed)
        for name, value in {"trials": 0 if trials is None else trials, "seed": seed}.items():
            if validate.integer("tune", name, value) < 0:
                raise validate.bad_value("tune", name, f"is {value}", "0 or more")
        listed = [workload for path in files for workload in workloads.read(path)]
        listed = listed or tasks.of_benchmarks(operators, types, target, suite.CUDA_ROWS if target == "cuda" else 1)
        if not (found := tasks.find(replay.select(listed, operators, types, target), target)):
            if files:
                raise replay.none_selected(listed, operators, types, target)
            which = "any operator" if len(operators) == len(ops.catalogue()) else " or ".join(operators)
            raise BadValueError(f"no benchmark calls {which} in {' or '.join(types)}; use a workload file")
        return Wanted(found, target, trials, seed)


@contextlib.contextmanager
def _closing() -> Iterator[contextlib.ExitStack]:
    """Later calls in this process pick up what the job has adopted, even if it was interrupted."""
    with contextlib.ExitStack() as stack:
        stack.callback(kernels.forget)
        tuned.forget()
        yield stack


def _refuse_formulas(wanted: Wanted, where: str) -> None:
    for entry in (task.form.entry for task in wanted.tasks if task.form.entry.formula):
        raise BadValueError(
            f"{where} can only measure built-in operators; tune {entry.operator} on the machine that runs it"
        )


def _seconds(time_limit: Any) -> float:
    return math.inf if time_limit is None else validate.number("tune", "time_limit", time_limit, 0)


def tune(
    wanted: Wanted,
    time_limit: float | None,
    log: Path | None,
    tracker: str | None = None,
    key: str | None = None,
    show_progress: bool = True,
) -> list[Outcome]:
    """Search, on this machine's device or on a farm."""
    seconds, log = _seconds(time_limit), (log or tuned.own_log()).expanduser()
    if (tracker is None) != (key is None):
        raise BadValueError("a farm needs both a tracker and a key, and only one was given")
    if tracker is not None:
        _refuse_formulas(wanted, "a farm")
    jit.require_tvm("tuning")
    tuned.require_listed(written=log)
    search.require()
    with _closing() as stack:
        progress = stack.enter_context(contextlib.closing(Progress(show_progress)))
        builders = stack.enter_context(contextlib.closing(Builders(portable=tracker is not None)))
        measurers: Measurers
        if tracker is None or key is None:
            measurers = LocalMeasurer(wanted.target)
        else:
            rpc.require()
            measurers = farm.Farm(rpc.address(tracker), rpc.checked_key(key), wanted.target, progress.say)
        stack.callback(measurers.close)
        progress.say(f"Tuning {len(wanted.tasks)} kernels on {measurers.identity.text()}, into {log}.")
        others = [path for path in (*tuned.shipped_logs(), *tuned.user_logs()) if path.is_file()]
        earlier = records.read(path for path in others if path.resolve() != log.resolve())
        source = CompilingSource(builders, measurers.identity, wanted.seed)
        usual = USUAL_TRIALS * len(wanted.tasks) if time_limit is None else None
        job = Job(wanted.tasks, TrialRunner(source, measurers, log, progress, earlier))
        return job.run(usual if wanted.trials is None else wanted.trials, seconds)


def export(wanted: Wanted, arch: str, system: System, path: Path) -> int:
    """Write a batch for a device of the architecture that a user has named, and count its candidates."""
    jit.require_tvm("tuning")
    from tvmops.compiler import toolchain
    from tvmops.compiler.architectures import architecture

    arch = architecture(wanted.target, arch)
    if wanted.target == "llvm":
        toolchain.require(host.family(arch), system=system)
    _refuse_formulas(wanted, "a batch file")
    batch.require_batch_or_new(path)
    tuned.require_listed()
    # The device of that architecture which the user's logs have heard from last is taken to be the one.
    logged = [
        r for r in records.read(filter(Path.is_file, tuned.user_logs())) if r.device[::2] == (wanted.target, arch)
    ]
    device, trials = logged[-1].device if logged else Identity(wanted.target, "", arch, 0), wanted.trials
    history = [record for record in logged if record.device == device]
    if history:
        search.require()
    tuned.forget()
    with contextlib.closing(Builders(True, system)) as builders:
        source = CompilingSource(builders, device, wanted.seed)
        count = USUAL_TRIALS * len(wanted.tasks) if trials is None else trials
        return batch.write(path, wanted.tasks, source, device, system, count, history)


def measure(path: Path, time_limit: float | None, log: Path) -> list[Outcome]:
    """Measure a batch on this machine's device."""
    seconds, source = _seconds(time_limit), batch.Batch(path)
    with _closing() as stack:
        progress = stack.enter_context(contextlib.closing(Progress(True)))
        measurers = stack.enter_context(contextlib.closing(LocalMeasurer(source.target)))
        # A log names the architecture of the code that was timed, and that must be code which the device would use.
        if source.arch == host.base(measurers.identity.arch):
            measurers.identity = measurers.identity._replace(arch=source.arch)
        if source.arch != measurers.identity.arch:
            device = f"{measurers.identity.model} is {measurers.identity.arch}"
            raise SetupError(f"{path} was built for {source.arch}, and {device}; export it with that --arch")
        progress.say(f"Measuring {len(source.tasks)} kernels on {measurers.identity.text()}, into {log}.")
        return Job(source.tasks, TrialRunner(source, measurers, log, progress)).run(None, seconds)
