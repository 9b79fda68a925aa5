"""Measure the tuner: ``python tools/bench_tuning.py [rate] [metaschedule] [logs]``, by default all three.

Run it on a quiet machine. It takes about 30 minutes, and leaves its logs in build/tuning.
"""

import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

import tvmops
from tvmops import dtypes, ops
from tvmops.bench import benchmark
from tvmops.formats import records
from tvmops.formats.workloads import Workload
from tvmops.runtime import host, kernels, tuned
from tvmops.tuning import setup, tasks, verdict
from tvmops.tuning.builders import Builders
from tvmops.tuning.candidates import CompilingSource
from tvmops.tuning.measure import Request
from tvmops.tuning.measurers import LocalMeasurer

FOLDER = Path("build/tuning")
SHAPES, OUR_SECONDS, THEIR_SECONDS = ((1024, 1024, 1024), (64, 9216, 4096)), 120, 600


def product(rows, depth, columns):
    return {"call": "mul", "x": f"float32[{rows}, {depth}]", "y": f"float32[{depth}, {columns}]", "gradient": False}


def loss(rows, classes):
    arrays = {"logits": f"float32[{rows}, {classes}]", "labels": f"int64[{rows}]"}
    return {"call": "sigmoid_focal_loss_and_grad", **arrays, "reduction": "sum"}


def tune(name, call, trials=None, seconds=None):
    """One job that starts from nothing: its log and its task."""
    log = FOLDER / f"{name}.jsonl"
    log.unlink(missing_ok=True)
    wanted = setup.Wanted(tasks.find([Workload.from_fields(call)], "llvm"), "llvm", trials, 0)
    with mock.patch.object(tuned, "shipped_logs", list), mock.patch.object(tuned, "user_logs", list):
        setup.tune(wanted, seconds, log, show_progress=False)
    return log, wanted.tasks[0]


@contextlib.contextmanager
def referee(target="llvm"):
    """Gives a function that times some knobs afresh, each as a share of the default's time."""
    with (
        contextlib.closing(Builders(portable=False)) as builders,
        contextlib.closing(LocalMeasurer(target)) as measurer,
    ):
        source = CompilingSource(builders, measurer.identity, 0)

        def shares(task, field):
            use, declared = task.uses[0], source.declared(task.form)
            defaults = dict(zip((f.name for f in use.forms), source.build([(f, ()) for f in use.forms]), strict=True))
            built = source.build([(task.form, tuned.fit(declared, knobs)) for knobs in field])
            reply = measurer.answer(Request(use.workload, target, task.form.name, use.sizes, defaults, built, 41, 2))
            assert reply.outcome == "ok", reply.detail
            return [verdict.ratio(times, reply.times[0]) for times in reply.times[1:]]

        yield measurer.identity, shares


def rate():
    """Trials a second, over a whole job with its start and its verdict."""
    norm = {"call": "p_norm", "x": "float32[256, 256]", "axis": 1, "gradient": False}
    for name, call in {"mul": product(128, 128, 128), "focal": loss(56, 80), "p_norm": norm}.items():
        start = time.perf_counter()
        _, task = tune(f"rate-{name}", call, trials=48)
        print(f"{task.text()}: {len(task.trials) / (time.perf_counter() - start):.2f} trials a second")


def _their_problem(rows, depth, columns):
    import tvm
    from tvm import te

    x, y, k = te.placeholder((rows, depth)), te.placeholder((depth, columns)), te.reduce_axis((0, depth))
    z = te.compute((rows, columns), lambda i, j: te.sum(x[i, k] * y[k, j], axis=k))
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return te.create_prim_func([x, y, z]), tvm.target.Target(
        {"kind": "llvm", "mcpu": cpu, "num-cores": host.usable_cpus()}
    )


def _run_metaschedule(folder, *shape):
    import tvm
    from tvm.s_tir import meta_schedule

    def build(module, target, _):
        return tvm.tirx.build(module, target, pipeline="s_tir")

    # Its own builder imports every tensor intrinsic in each new worker, which can take longer than its time limit.
    builder = meta_schedule.builder.LocalBuilder(max_workers=host.usable_cpus(), f_build=build)
    # Small rounds, so that its model gets to learn within the time.
    problem = _their_problem(*map(int, shape))
    meta_schedule.tune_tir(
        *problem, folder, 100_000, builder=builder, num_trials_per_iter=8, num_tuning_cores=host.usable_cpus(), seed=0
    )


def _their_best(shape):
    """MetaSchedule's best kernel when its time is up, and its trials."""
    import tvm
    from tvm.s_tir import meta_schedule

    folder = FOLDER / f"metaschedule-{'x'.join(map(str, shape))}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    # Its workers also start seconds sooner if they find no PyTorch.
    (folder / "torch.py").write_text("raise ImportError")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder.absolute()), *sys.path])}
    with (folder / "output.txt").open("w") as output:
        command = [sys.executable, __file__, "_run_metaschedule", folder, *map(str, shape)]
        job = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            sys.exit(f"MetaSchedule ended early with status {job.wait(THEIR_SECONDS)}; see {folder}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    database, (function, target) = meta_schedule.database.JSONDatabase(work_dir=str(folder)), _their_problem(*shape)
    schedule = meta_schedule.tir_integration.compile_tir(database, function, target)
    (folder / "best.txt").write_text(schedule.mod.script())
    return tvm.tirx.build(schedule.mod, target, pipeline="s_tir"), len(database)


def metaschedule():
    """The two winners take turns on the same threads. Ours is called through `tvmops.mul`."""
    # TVM's pool would take half of the CPUs.
    os.environ["TVM_NUM_THREADS"] = str(host.usable_cpus())
    import tvm

    for shape in SHAPES:
        theirs, their_trials = _their_best(shape)
        log, task = tune(f"against-{'x'.join(map(str, shape))}", product(*shape), seconds=OUR_SECONDS)
        x, y = (np.random.default_rng(0).standard_normal(sizes, np.float32) for sizes in (shape[:2], shape[1:]))
        z = np.zeros(shape[::2], np.float32)
        tensors = [*map(tvm.runtime.tensor, (x, y, z))]
        calls = {"ours": lambda x=x, y=y, z=z: tvmops.mul(x, y, out=z), "theirs": lambda f=theirs, t=tensors: f(*t)}
        times = {name: [] for name in calls}
        with (
            mock.patch.object(tuned, "user_logs", lambda log=log: [log]),
            mock.patch.object(tuned, "shipped_logs", list),
        ):
            kernels.forget()
            for _ in range(9):
                for name, call in calls.items():
                    benchmark.settle()
                    times[name].append(min(_timed(call) for _ in range(6)))
        np.testing.assert_allclose(z, tensors[2].numpy(), atol=1e-4 * shape[1] ** 0.5)
        ours, their = (1e3 * statistics.median(own) for own in times.values())
        print(f"{task.text()}: ours {ours:.1f} ms ({len(task.trials)} trials), theirs {their:.1f} ms ({their_trials})")


def _timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def logs(target="llvm"):
    """Every benchmark that a shipped log of this device tunes, against its default."""
    shipped, found = records.read(tuned.shipped_logs()), []
    with referee(target) as (device, shares):
        own = [r for r in shipped if (r.device.target, r.device.model, r.outcome) == (target, device.model, "adopted")]
        adopted = {(r.kernel, r.bucket): r.knobs for r in own if host.base(r.device.arch) == host.base(device.arch)}
        for workload in tasks.of_benchmarks(list(ops.catalogue()), dtypes.FLOATS, target, 1):
            for task in tasks.find([workload], target):
                if knobs := adopted.get((task.form.name, task.bucket)):
                    found += shares(task, [knobs])
                    print(f"{task.text()}: {found[-1]:.3f} of the default")
    print(json.dumps({"tuned": len(found), "least": min(found, default=None), "most": max(found, default=None)}))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    parts = {part.__name__: part for part in (rate, metaschedule, logs)}
    if sys.argv[1:2] == ["_run_metaschedule"]:
        _run_metaschedule(*sys.argv[2:])
    elif not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    else:
        for name in sys.argv[1:] or parts:
            print(f"== {name}")
            parts[name]()
