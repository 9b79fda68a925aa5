"""Tuning jobs."""

import contextlib
import gc
import inspect
import math
import os
import re
import signal
import subprocess
import sys
import time
import types

import numpy as np
import psutil
import pytest

import tvmops
from calls import CHECKED_IN_CI
from helpers import command, python, require_opencl, sweep
from tuning_helpers import CALL, KERNEL, RIGHT, calls, outcomes, own_logs, planted, record, write  # noqa: F401
from tvmops import ops
from tvmops.checks import suites
from tvmops.cli.tune import command as tune_command
from tvmops.cli.tune import report
from tvmops.errors import SetupError
from tvmops.formats import jsonl, records, workloads
from tvmops.formats.spec import KernelSpec
from tvmops.formats.workloads import Workload
from tvmops.runtime import artifact, host, places, tuned
from tvmops.tracing import replay
from tvmops.tracing.call import with_gradient
from tvmops.tracing.functions import of
from tvmops.tracing.recording import describe
from tvmops.tuning import job, load, measure, measurers, search, tasks, verdict
from tvmops.tuning.batch import Batch
from tvmops.tuning.job import Job
from tvmops.tuning.measurers import LocalMeasurer, Reply
from tvmops.tuning.problem import Problem
from tvmops.tuning.progress import Progress
from tvmops.tuning.trials import TrialRunner

SLOW = f"usleep(3000); {RIGHT}"


class Planted:
    """A source whose default is slow, and whose candidates are given."""

    count = 1

    def __init__(self, *candidates, default=None):
        self.built = [planted(SLOW) if default is None else default, *candidates]

    def declared(self, form):
        return (tuned.Knob("which", 0, tuple(range(len(self.built)))),)

    def current(self, task, logged):
        return next((tuned.fit(task.declared, r.knobs) for r in task.records[::-1] if r.outcome == "adopted"), ())

    def propose(self, task, count, history):
        return [(("which", number),) for number in range(1 + len(task.trials), len(self.built))][:count]

    def build(self, wanted):
        return [self.built[dict(knobs).get("which", 0)] for _, knobs in wanted]


def run_job(source, measurer, log, given=(CALL,), trials=None, seconds=math.inf):
    with contextlib.closing(measurer):
        runner = TrialRunner(source, measurer, log, Progress(False))
        return Job(tasks.find(map(Workload.from_fields, given), "llvm"), runner).run(trials, seconds)


@pytest.mark.slow
def test_a_wrong_or_crashing_candidate_cannot_win(tmp_path, monkeypatch):
    monkeypatch.setattr(measurers, "PATIENCE", 2)
    # Other tests run beside this one.
    monkeypatch.setattr(load, "TOLERATED", 1)
    bodies = {
        f"usleep(1000); {RIGHT}": "ok",
        "": "wrong",
        RIGHT.replace("i < f->size", "i < f->size - 1"): "wrong",
        RIGHT.replace("f->in[i]", "f->in[i] * 1.0001"): "wrong",
        "*(volatile int *)0 = 1": "crash",
        f"static int calls; if (++calls > 2) abort(); {RIGHT}": "crash",
        "for (;;) usleep(1000)": "hang",
    }
    source = Planted(*map(planted, bodies), SetupError("no such code"), b"no library")
    (result,) = run_job(source, LocalMeasurer("llvm"), tmp_path / "log")
    *trials, last = records.read([tmp_path / "log"])
    by_candidate = [trial.outcome for trial in sorted(trials, key=lambda trial: trial.knobs["which"])]
    assert by_candidate == [*bodies.values(), "invalid", "crash"]
    assert all((trial.seconds is None) == (trial.outcome != "ok") for trial in trials)
    assert "1 of the 100,000 values" in trials[2].detail
    assert "Segmentation fault" in trials[4].detail
    assert (last.outcome, last.knobs, result.knobs) == ("adopted", {"which": 1}, {"which": 1})


def test_a_wrong_default_ends_the_job(tmp_path):
    with pytest.raises(tvmops.Error, match="the default kernels are wrong on this device"):
        run_job(Planted(planted(RIGHT), default=planted("")), LocalMeasurer("llvm"), tmp_path / "log")


def test_a_workload_beyond_the_machine_s_memory_is_left_out_by_its_line(calls, monkeypatch):  # noqa: F811
    class Here(Scripted):
        def run(self, requests, end=None):
            with pytest.raises(SetupError) as raised:
                measure.cost(*requests)
            raise measurers.TaskError(raised.value)

    runner = TrialRunner(Planted(default=b"old"), Here(None), calls.with_name("log"), Progress(False))
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 100}.get)
    monkeypatch.setattr(measure, "_problems", {})
    with pytest.raises(tvmops.Error, match=f"of {calls}:1: checking it needs at least"):
        Job(tasks.find(workloads.read(calls), "llvm"), runner).run(1)


def test_a_record_of_the_longest_workload_can_be_read(tmp_path):
    (task,) = tasks.find([Workload.from_fields(CALL)], "llvm")
    longest = Workload.from_fields({"call": "global_norm", "arrays": ["bfloat16[2, 2, 2, 2, 2, 200]"] * 32_765})
    assert jsonl.LONGEST_LINE - 100 < len(longest.line()) <= jsonl.LONGEST_LINE
    task.uses[0] = task.uses[0]._replace(workload=longest)
    TrialRunner(None, Scripted(None), tmp_path / "log", Progress(False)).record(task, (), "kept", [[1.0]])
    assert outcomes(tmp_path / "log") == ["kept"]


class Scripted:
    """A measurer whose times come from `seconds(code, request)`, which gives None for a wrong result."""

    count, identity = 1, measure.identity("llvm")

    def __init__(self, seconds, load=0):
        self._seconds, self._load = seconds, load

    def run(self, requests, end=None):
        for number, asked in enumerate(requests):
            field = [asked.defaults[asked.kernel], *asked.contenders]
            times = [[self._seconds(code, asked)] * asked.rounds for code in field]
            yield number, Reply("ok", times, "", self._load) if all(map(all, times)) else Reply("wrong", [])

    def close(self):
        pass


@pytest.mark.parametrize(
    ("share", "reason"),
    [
        (lambda asked: 0.9, ""),
        (lambda asked: 0.99, "took 99.0% of the time, and must save 3%"),
        (lambda asked: 0.5 if asked.rounds < 5 else 1, "timed again, the best candidate took 100.0%"),
        (lambda asked: 1.02 if asked.sizes["size"] == 70_000 else 0.5, "takes 2.0% longer at 70000"),
        (lambda asked: 1.02 if asked.sizes["size"] == 80_000 else 0.5, "takes 2.0% longer at 80000"),
        (lambda asked: None if asked.sizes["size"] % 2 else 0.5, "at 100003, the best candidate was logged as wrong"),
        (lambda asked: 1.1, "no new candidate beat the defaults"),
    ],
    ids=["faster", "barely", "lucky", "slower on a second", "slower on an earlier job's", "wrong on a tail", "slower"],
)
def test_a_winner_must_be_clearly_faster_again(tmp_path, share, reason):
    measurer = Scripted(lambda code, asked: share(asked) if code == b"new" else 1)
    given = [CALL, {**CALL, "grad_output": "float32[70000]"}]
    earlier = record({}, size=80_000)._replace(workload={**CALL, "grad_output": "float32[80000]"})
    (result,) = run_job(Planted(b"new", default=b"old"), measurer, write(tmp_path / "log", earlier), given)
    last = records.read([tmp_path / "log"])[-1]
    assert (last.outcome, last.detail, result.adopted) == ("kept" if reason else "adopted", result.reason, not reason)
    assert reason in result.reason


def test_a_busy_machine_adopts_nothing_and_says_so(tmp_path, capsys):
    def job_under(lost):
        source = Planted(*[b"new"] * 4, default=b"old")
        measurer = Scripted(lambda code, _: 0.4 if code == b"new" else 1, lost)
        runner = TrialRunner(source, measurer, tmp_path / "log", Progress(True))
        (result,) = Job(tasks.find([Workload.from_fields(CALL)], "llvm"), runner).run(4)
        report([result])
        return result, capsys.readouterr()

    result, printed = job_under(0.5)
    assert (result.adopted, result.knobs) == (False, {})
    assert "2.50× the default, not yet confirmed" in printed.err
    assert printed.err.count("Warning: the machine was busy: other programs took 50%") == 1
    assert "run the same command when it is quiet" in printed.out
    result, printed = job_under(0.05)
    assert (result.adopted, result.trials, result.reason) == (True, 4, "")
    assert "busy" not in printed.out + printed.err


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs the scheduler's statistics")  # noqa: PTH110
def test_rivals_for_the_cpu_are_noticed():
    program = """
        import os, subprocess, sys, time
        from tvmops.tuning import load
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        spin = [sys.executable, "-c", "print(flush=True)\\nwhile True: pass"]
        with subprocess.Popen(spin, stdout=subprocess.PIPE) as rival:
            rival.stdout.readline()
            lost, end = load.watch(1), time.process_time() + 0.3
            while time.process_time() < end:
                pass
            print(lost())
            rival.kill()
    """
    assert float(python(program).stdout) > load.TOLERATED


def test_the_function_takes_every_option_of_the_command():
    options = {name.removeprefix("--").replace("-", "_") for one in tune_command.params for name in one.opts}
    assert options - set(inspect.signature(tvmops.tune).parameters) == {"import"}


@pytest.mark.slow
def test_the_function_exports_a_batch_from_several_files(calls, tmp_path):  # noqa: F811
    other = write(tmp_path / "other.jsonl", '{"call": "label_smooth_grad", "grad_output": "float32[10]"}')
    options = {"dtype": "float32", "trials": 0, "export": tmp_path / "batch.zip", "arch": "haswell"}
    assert tvmops.tune(workloads=[calls, other], **options) == []
    batch = Batch(tmp_path / "batch.zip")
    assert (batch.arch, [task.sizes["size"] for task in batch.tasks]) == ("x86-64-v3", [100_000, 10])


@pytest.mark.parametrize("share", [None, 1.2], ids=["wrong", "slower"])
def test_bad_knobs_from_before_give_way_to_the_defaults(tmp_path, share):
    measurer = Scripted(lambda code, _: {b"before": share, b"new": 1.5}.get(code, 1))
    log = write(tmp_path / "log", record({"which": 1}, "ok"), record({"which": 1}))
    (result,) = run_job(Planted(b"before", b"new", default=b"old"), measurer, log)
    assert (result.adopted, result.knobs, outcomes(log)[-1]) == (True, {}, "adopted")


def test_a_time_limit_reaches_every_task_and_a_failing_one_ends_no_other(tmp_path, monkeypatch):
    def seconds(_, asked):
        if asked.sizes["size"] == 10**7 and asked.contenders:
            raise measurers.TaskError("out of memory")
        clock.append(0.5 if asked.rounds < 5 else 1)
        return asked.sizes["size"] * 1e-9

    clock, given = [], [{**CALL, "grad_output": f"float32[{size}]"} for size in (10**7, 10**5, 10)]
    monkeypatch.setattr(job, "time", types.SimpleNamespace(monotonic=lambda: sum(clock)))
    with pytest.raises(tvmops.Error, match=r"1 of 3 kernels were left out; .*10000000: out of memory"):
        run_job(Planted(*[b"new"] * 99, default=b"old"), Scripted(seconds), tmp_path / "log", given, seconds=40)
    sizes = [one.sizes["size"] for one in records.read([tmp_path / "log"]) if one.outcome == "ok"]
    assert sizes.count(10**5) >= sizes.count(10) >= 4
    assert sum(clock) < 45


def test_noise_is_not_taken_for_a_gain(random):
    def wins(share):
        return sum(verdict.is_clearly_faster(*random.lognormal(0, 0.1, (2, 15)) * [[share], [1]]) for _ in range(1000))

    assert wins(1) <= 10
    assert wins(0.7) >= 990


def test_the_costliest_kernel_gets_most_trials_and_gets_them_first(tmp_path):
    given = [{**CALL, "grad_output": "float32[10]", "calls": 10}, CALL]
    measurer = Scripted(lambda _, asked: asked.sizes["size"] * 1e-9)
    results = run_job(Planted(*[b"new"] * 40, default=b"old"), measurer, tmp_path / "log", given, trials=20)
    assert [(result.sizes["size"], result.trials) for result in results] == [(100_000, 17), (10, 3)]


def test_another_device_s_records_are_not_resumed(tmp_path):
    others = [
        record({"which": 1}, "ok", model="Other"),
        record({"which": 1}, "ok", threads=999),
        record({"old": 1}, "ok"),
    ]
    run_job(Planted(b"new", default=b"old"), Scripted(lambda *_: 1), write(tmp_path / "log", *others), trials=1)
    assert outcomes(tmp_path / "log") == ["ok"] * 4 + ["kept"]


def best_found(seed, guided, trials, history=()):
    """On a made-up surface, where each knob has one best value: the least time, and the records."""
    (task,) = tasks.find([Workload.from_fields(CALL)], "llvm")
    task.declared = tuple(tuned.Knob(f"knob{number}", 2, tuple(range(6))) for number in range(8))
    finder = search.Search(task, seed, guided)
    while len(task.records) < trials:
        for knobs in map(task.in_full, finder.propose(4, [*history, *task.records])):
            distance = sum(abs(value - number % 6) for number, value in enumerate(knobs.values()))
            task.records.append(record(knobs, "ok", seconds=2e-5 * math.exp(0.05 * (distance - 12))))
    assert len({str(one.knobs) for one in task.records}) == trials
    return min(one.ratio for one in task.records), task.records


def test_the_model_beats_chance_and_learns_from_other_kernels():
    guided, blind = ([best_found(seed, guided, 48)[0] for seed in range(4)] for guided in (True, False))
    assert max(guided) < min(blind)
    others = [one._replace(sizes={"size": 10}) for one in best_found(9, False, 200)[1]]
    cold, warm = ([best_found(seed, True, 4, history)[0] for seed in range(4)] for history in ((), others))
    assert max(warm) < min(cold)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", sweep(ops.catalogue(), CHECKED_IN_CI))
def test_every_function_has_valid_inputs_and_a_reference(random, name, dtype):
    function, *companions = ops.catalogue()[name].functions
    for arguments, options in list(suites.load(name).cases(random, dtype))[1:24:4]:
        given = dict(zip(inspect.signature(function).parameters, arguments, strict=False)) | options
        given.pop("needs", None)
        for called in (function, *companions):
            parameters = inspect.signature(called).parameters
            upstream = with_gradient(function(**given), of(function).without_gradient)
            values = {key: value for key, value in (given | {"grad_output": upstream}).items() if key in parameters}
            problem = Problem(
                Workload(called.__name__, describe(of(called), of(called).ordered(values)).arguments), places.HOST
            )
            results = problem.checked.run()
            assert problem.fault(results) == ""
            others = problem.timed.run()
            if not np.array_equal(replay.get(results[0]), replay.get(others[0])):
                assert "outside their bounds" in problem.fault(others)


def test_the_check_is_strict_where_a_workload_s_own_would_not_be():
    arrays = {"logits": "float32[9, 4]", "labels": "int64[9]", "sample_weight": None, "normalizer": 0}
    loss = Problem(Workload.from_fields({"call": "sigmoid_focal_loss", **arrays}), places.HOST)
    product = Problem(
        Workload.from_fields({"call": "mul", "x": "float32[2, 500000]", "y": "float32[500000, 2]"}), places.HOST
    )
    for problem in (loss, product):
        results = problem.checked.run()
        assert problem.fault(results) == ""
        replay.get(results[0])[...] = 0
        assert "outside their bounds" in problem.fault(results)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", "opencl"])
def test_a_job_from_a_script_without_a_main_guard(calls, target):  # noqa: F811
    if target == "opencl":
        require_opencl()
    script = calls.with_name("script.py")
    script.write_text(f"import tvmops\nprint(*tvmops.tune(workloads={str(calls)!r}, target={target!r}, trials=3))")
    done = python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")
    assert done.stdout.count(f"kernel='{KERNEL}', sizes={{'size': 100000}}, trials=3") == 1
    assert "best so far" in done.stderr or "knobs kept" in done.stderr
    assert outcomes(tuned.own_log())[:3] == ["ok"] * 3
    assert {one.device.target for one in records.read([tuned.own_log()])} == {target}


@pytest.mark.slow
def test_cuda_candidates_are_checked_and_timed(emulator):
    (task,) = tasks.find([Workload.from_fields({**CALL, "grad_output": "float32[3001]"})], "cuda")
    specs = [KernelSpec(*task.form, "cuda", "sm_80", knobs) for knobs in ((), (("map_vectors", 1),))]
    default, candidate = (artifact.fetch(spec).shipped().to_bytes() for spec in specs)
    request = measure.Request(task.uses[0].workload, "cuda", KERNEL, task.sizes, {KERNEL: default}, [candidate], 2)
    fault, times, _ = measure.compare(request)
    measure._problems.clear()
    gc.collect()
    assert (fault, np.shape(times)) == ("", (2, 2))
    assert not emulator.memory


@pytest.mark.exhaustive
@pytest.mark.parametrize("stop", sweep([signal.SIGINT, signal.SIGKILL], [signal.SIGINT]), ids=["Ctrl-C", "kill -9"])
def test_the_same_command_resumes(calls, stop):  # noqa: F811
    log = write(calls.with_name("log"))
    arguments = ["tune", "--workloads", calls, "--log", log, "--trials", "12"]
    process = subprocess.Popen([sys.executable, "-m", "tvmops", *arguments], stderr=subprocess.PIPE, text=True)
    while log.read_text().count("\n") < 2:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    workers = psutil.Process(process.pid).children()
    process.send_signal(stop)
    assert ("Interrupted" in process.communicate(timeout=60)[1]) == (stop == signal.SIGINT)
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in psutil.wait_procs(workers, 10)[1])

    before = log.read_text() + '{"format": 1, "date": "2026-'
    log.write_text(before)
    assert f"Resuming: the log holds {before.count(chr(10))} trials" in command(*arguments)
    assert log.read_text().startswith(f"{before}\n")
    with pytest.warns(RuntimeWarning, match="skips a line"):
        *trials, last = records.read([log])
    assert len({str(trial.knobs) for trial in trials}) == len(trials) == 12
    assert last.outcome in records.VERDICTS


@pytest.mark.exhaustive
def test_a_batch_is_measured_without_the_compiler(calls, tmp_path):  # noqa: F811
    batch, log, arch = tmp_path / "batch.zip", tmp_path / "measured.jsonl", host.architectures()[-1]
    assert "Built 3 candidates" in command(
        "tune", "--workloads", calls, "--trials", 3, "--export", batch, "--arch", arch
    )
    (tmp_path / "tvm.py").write_text("raise ImportError('there is no compiler here')")
    program = f"from tvmops.cli import main; main(['measure', {str(batch)!r}, '--log', {str(log)!r}])"
    # Other tests keep the machine busy, and the second run would then reach its verdict again.
    program = f"from tvmops.tuning import load; load.TOLERATED = 1; {program}"
    for _ in range(2):
        assert re.search(rf"{KERNEL} +100000 +\w+ +3 ", python(program, PYTHONPATH=tmp_path, PATH="").stdout)
    assert "Added 4 records" in command("logs", "merge", log)
    assert outcomes(tuned.own_log())[:3] == ["ok"] * 3

    command("tune", "--workloads", calls, "--trials", 3, "--export", batch, "--arch", arch)
    command("measure", batch, "--log", tmp_path / "again.jsonl")
    assert len({str(one.knobs) for one in records.read([log, tmp_path / "again.jsonl"]) if one.outcome == "ok"}) == 6

    other = "aarch64" if arch != "aarch64" else "x86-64"
    command("tune", "--workloads", calls, "--trials", 0, "--export", batch, "--arch", other)
    assert f"was built for {other}" in command("measure", batch, "--log", log, status=1)
    batch.write_bytes(batch.read_bytes()[:-200])
    assert "is not a whole batch" in command("measure", batch, "--log", log, status=1)
    assert "is not a batch" in command("tune", "--workloads", calls, "--export", calls, "--arch", arch, status=1)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"operators": "norm"}, "operators is 'norm'; expected one of"),
        ({"trials": -1}, "trials is -1"),
        ({"time_limit": "1h"}, "time_limit is str"),
        ({"operators": ["mul"], "dtypes": "float64"}, "no benchmark calls mul"),
        ({"tracker": "127.0.0.1:1"}, "both a tracker and a key"),
        ({"tracker": "9190", "key": "a"}, "expected HOST:PORT"),
        ({"workloads": "no/such/file"}, "cannot be read"),
        ({"workloads": [7]}, "workloads is int 7; expected the name of a file"),
        ({"export": "batch.zip"}, "export and arch go together"),
        ({"export": "batch.zip", "arch": "native", "time_limit": 1}, "export measures nothing"),
    ],
)
def test_bad_arguments(arguments, text):
    with pytest.raises(tvmops.Error, match=text):
        tvmops.tune(**{"operators": "label_smooth", **arguments})
