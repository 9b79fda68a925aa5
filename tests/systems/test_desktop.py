"""What a user does, in new processes. This file needs only pytest, and runs on Linux, macOS and Windows:

pytest --noconftest tests/systems/test_desktop.py
"""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time

import pytest

import tvmops
from tvmops import system, workers
from tvmops.runtime import host

pytestmark = pytest.mark.exhaustive
on_windows = pytest.mark.skipif(system.OWN != system.WINDOWS, reason="is about Windows")

#: Enough elements for several threads, and a result that comes from the pool.
CALL = """
import sys, numpy as np, tvmops
x = np.random.default_rng(0).random(2**21, np.float32)
np.testing.assert_array_equal(tvmops.label_smooth_grad(x, epsilon=0.5), x / 2, strict=True)
print("tvm" in sys.modules)
"""
WORKLOAD = '{"call": "label_smooth_grad", "grad_output": "float32[100000]"}'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("Zoë's 数据; files")


@pytest.fixture(autouse=True)
def settings(home, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("TVMOPS_")]:
        monkeypatch.delenv(name)
    for name in ("TMPDIR", "TEMP", "TMP"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(home / "cache"))
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    monkeypatch.chdir(tmp_path)


def start(*arguments, **variables):
    environment = os.environ | {f"TVMOPS_{name}": str(value) for name, value in variables.items()}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, encoding="utf-8", **pipes)


def finish(process, status=0):
    output, errors = process.communicate(timeout=900)
    assert process.returncode == status, output + errors
    return output + errors


def python(*sources, **variables):
    return finish(start("-c", "\n".join(map(textwrap.dedent, sources)), **variables))


def command(*arguments, status=0, **variables):
    return finish(start("-m", "tvmops", *arguments, **variables), status)


def compile_into(folder, dtype="float32", status=0):
    return command("compile", "label_smooth", "--dtype", dtype, "--arch", "native", "-o", folder, status=status)


def test_a_cold_call_and_a_warm_one(home):
    assert [python(CALL, CACHE_DIR=home / "cold") for _ in range(2)] == ["True\n", "False\n"]


def test_of_three_processes_one_builds(tmp_path):
    source = """
    import pathlib, time
    from tvmops.runtime import cache
    pathlib.Path(str(time.time_ns())).touch()
    while len(list(pathlib.Path().iterdir())) < 3:
        time.sleep(0.01)
    cache.fetch("name", 1, lambda: print("built") or time.sleep(2) or b"code", pathlib.Path.read_bytes)
    """
    processes = [start("-c", textwrap.dedent(source)) for _ in range(3)]
    assert sorted(map(finish, processes)) == ["", "", "built\n"]


def test_threads_that_come_and_go_share_the_helpers():
    source = """
    import psutil, threading
    right, before = [], psutil.Process().num_threads()
    def work():
        right.extend(np.array_equal(tvmops.label_smooth_grad(x, epsilon=0.5), x / 2) for _ in range(20))
    for _ in range(5):
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert right == [True] * 400
    print(before)
    """
    python(CALL)
    alone, helped = (int(python(CALL, source, NUM_THREADS=count).split()[1]) for count in (1, 5))
    assert helped == alone + 4


def test_processes_record_into_one_file(home):
    source = "import sys, tvmops; [tvmops.label_smooth_grad([1.0] * n) for n in (1, 2, int(sys.argv[1]))]"
    for process in [start("-c", source, size, RECORD=home / "calls.jsonl") for size in (3, 4, 5)]:
        finish(process)
    shapes = [json.loads(line)["grad_output"] for line in (home / "calls.jsonl").read_text().splitlines()]
    assert sorted(shapes) == [f"float64[{size}]" for size in range(1, 6)]


def test_bundles_are_built_replaced_listed_and_run(tmp_path):
    first, second = tmp_path / "één bundle", tmp_path / "other"
    compile_into(first, "float16")
    shutil.copytree(first, second)
    compile_into(first)
    assert f"This machine uses {host.architectures()[-1]}" in command("inspect", first)
    assert "kernels are within their bounds" in command("verify", "--bundle", second)
    both = f"{second}{os.pathsep}{first}"
    assert python(CALL, BUNDLE=both, JIT=0, CACHE_DIR=tmp_path / "none") == "False\n"
    assert {path.name for path in tmp_path.iterdir()} == {first.name, second.name}


def test_a_bundle_that_changes_under_a_process_never_runs_stale_code(tmp_path):
    compile_into("bundle", "float16")
    compile_into("new")
    source = """
    import os, sys, numpy as np, tvmops
    tvmops.load_bundle("bundle")
    try:
        os.rename("bundle", "old"), os.rename("new", "bundle")
        tvmops.load_bundle("bundle")
    except (PermissionError, tvmops.Error) as error:
        print(type(error).__name__, error)
    else:
        print(tvmops.label_smooth_grad(np.float32([2]), epsilon=0.5))
    """
    output = python(source, JIT=0, CACHE_DIR="none")
    if system.OWN == system.LINUX:
        assert output == "[1.]\n"
    else:
        assert output.startswith("PermissionError") or "has changed since this process loaded it" in output


def test_the_commands_that_report(tmp_path):
    assert f"system          {system.OWN.name}" in command("doctor", "--target", "llvm")
    assert "label_smooth" in command("list")
    assert "tvmops_map_0" in command("show", "label_smooth", "--form", "assembly")
    command("bench", "label_smooth", "--dtype", "float32", "--quick", "--no-torch", "--json", "bench.json")
    assert json.loads((tmp_path / "bench.json").read_text())["complete"]
    assert "label_smooth.forward" in command("cache", "list")


def test_clearing_the_cache(tmp_path):
    python(CALL, CACHE_DIR=tmp_path)
    assert "Deleted 0" not in command("cache", "clear", CACHE_DIR=tmp_path)
    assert not list((tmp_path / "kernels").iterdir())


@on_windows
def test_a_library_that_is_loaded_stays_in_the_cache(tmp_path):
    holder = start("-u", "-c", f"{CALL}input()", CACHE_DIR=tmp_path)
    holder.stdout.readline()
    assert "could not delete 2 libraries" in command("cache", "clear", status=1, CACHE_DIR=tmp_path)
    holder.communicate("\n")
    assert python(CALL, CACHE_DIR=tmp_path, JIT=0) == "False\n"


def outcomes(log):
    return [json.loads(line)["outcome"] for line in log.read_text().splitlines()]


def test_tuning_and_pruning(tmp_path, home):
    (tmp_path / "calls.jsonl").write_text(WORKLOAD)
    command("tune", "--workloads", "calls.jsonl", "--trials", 3, "--log", log := tmp_path / "één log.jsonl")
    assert outcomes(log).count("ok") == 3
    command("logs", "prune", log)
    assert outcomes(log) in (["adopted"], ["kept"])
    # Windows lets a job's process delete no candidate that it has loaded.
    assert not list(home.rglob("candidate*"))


def test_a_batch_is_exported_and_measured(tmp_path):
    (tmp_path / "calls.jsonl").write_text(WORKLOAD)
    command("tune", "--workloads", "calls.jsonl", "--trials", 2, "--export", "batch", "--arch", "native")
    command("measure", "batch", "--log", "log.jsonl")
    assert outcomes(tmp_path / "log.jsonl").count("ok") == 2


@on_windows
def test_a_farm_s_worker_is_refused_with_the_alternative():
    assert "tune --export" in command("worker", "--tracker", "127.0.0.1:9190", "--key", "any", status=1)


def test_a_worker_that_hangs_or_crashes_is_replaced():
    worker = workers.Worker()
    try:
        first = worker.call(120, os.getpid)
        with pytest.raises(workers.HangError):
            worker.call(0.5, time.sleep, 600)
        with pytest.raises(tvmops.Error, match="status 3"):
            worker.call(120, os._exit, 3)
        assert worker.call(120, os.getpid) != first
    finally:
        worker.stop()


def test_a_worker_ends_with_its_parent():
    psutil = pytest.importorskip("psutil")
    source = "import os, time; from tvmops import workers; w = workers.Worker(); print(w.call(120, os.getpid))"
    with start("-u", "-c", f"{source}; w.call(None, time.sleep, 600)") as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        time.sleep(0.5)
        parent.kill()
        deadline = time.monotonic() + 30
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)
