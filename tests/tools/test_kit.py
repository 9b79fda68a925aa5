"""The kit for a GPU machine: its clock, the order of its steps, and its rehearsal."""

import argparse
import fcntl
import importlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from helpers import ROOT, require_program

#: It holds a lock for as long as its child lives.
HANGS = """
import fcntl, os, time
fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX)
if os.fork():
    print("half a result", flush=True)
time.sleep(600)
"""


@pytest.fixture
def kit(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools" / "kit")
    yield importlib.import_module("check")
    for name in ("check", "runner"):
        del sys.modules[name]


def run(kit, folder, steps, seconds):
    """The outcomes of steps, each of which is a budget and Python's source by a label."""
    listed = [
        kit.Step(name, budget, lambda _, own=sources: {key: ["-S", "-c", own[key]] for key in own}, os.environ, 2)
        for name, (budget, sources) in steps.items()
    ]
    with (folder / "report.txt").open("w") as report:
        return kit.Runner(folder, report).run(listed, seconds)


def test_later_steps_outlive_one_that_fails_or_hangs(kit, tmp_path):
    steps = {
        "first": (2, {"crash": "import os; os.abort()", "hang": HANGS, "fine": ""}),
        "second": (60, {"": "assert '[hang] half a result\\n' in open('report.txt').read()"}),
    }
    assert run(kit, tmp_path, steps, 62) == {"first": "FAILED (crash), out of time (hang)", "second": "ok"}
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_the_limit_of_the_run_overrides_the_budgets(kit, tmp_path):
    steps = {"first": (600, {"": "import time; time.sleep(600)"}), "second": (600, {"": ""})}
    assert run(kit, tmp_path, steps, 0.2) == {"first": "out of time", "second": "not run"}


def test_a_step_gets_the_time_that_others_leave(kit, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    given = []
    steps = [kit.Step(str(budget), budget, lambda seconds: given.append(seconds) or {}, {}) for budget in (10, 30)]
    with (tmp_path / "report.txt").open("w") as report:
        kit.Runner(tmp_path, report).run(steps, 80)
    assert given == [20, 80]


def test_the_most_valuable_steps_come_first_and_tuning_starts_in_time(kit, tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "KIT", tmp_path)
    for folder in ("candidates/cuda", "comparisons"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "mul.zip").touch()
    packed = {"operators": ["mul", "global_norm"], "dtypes": ["float32"], "has_tests": True}
    given = argparse.Namespace(only=[], steps=kit.KINDS, tune=None, rehearse=False, quick=False, output=tmp_path)
    steps = kit.all_steps(given, packed, {"cuda": {}, "opencl": {}})
    assert [step.name for step in steps] == [
        *("cuda doctor", "cuda compare", "cuda verify", "cuda tests", "opencl doctor", "opencl verify"),
        *("cuda bench", "cuda bench of lists", "opencl bench", "cuda tune mul"),
    ]
    assert sum(step.budget for step in steps) <= 60 * kit.MINUTES - kit.RESERVE


def test_opencl_gets_nvidia_s_driver_beside_the_listed_ones(kit, tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "VENDORS", tmp_path)
    (tmp_path / "other.icd").write_text("libother.so")
    monkeypatch.setenv("OCL_ICD_VENDORS", "mine")
    assert kit.vendors(tmp_path / "new") == "mine"
    monkeypatch.delenv("OCL_ICD_VENDORS")
    assert kit.vendors(tmp_path / "new") == f"{tmp_path}/new/"
    drivers = {path.read_text().strip() for path in (tmp_path / "new").iterdir()}
    assert drivers == {"libother.so", "libnvidia-opencl.so.1"}


@pytest.mark.slow
def test_the_kit_s_tests_need_nothing_outside_it(tmp_path):
    add = "import pack, pathlib, sys; pack.add_programs(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", add, tmp_path], cwd=ROOT / "tools" / "kit", check=True)
    collect = "import pytest, sys; sys.modules['tvm'] = None; sys.exit(pytest.main(['--collect-only', 'tests']))"
    alone = {**os.environ, "PYTHONPATH": ""}
    done = subprocess.run([sys.executable, "-c", collect], cwd=tmp_path, env=alone, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_rehearsal_of_a_small_kit(tmp_path):
    require_program("g++")
    pack = [ROOT / "tools/kit/pack.py", tmp_path / "kit.tar.xz", "--targets", "cuda", "--trials", "1"]
    subprocess.run([sys.executable, *pack, "--only", "mul", "--dtype", "bfloat16"], check=True, capture_output=True)
    shutil.unpack_archive(tmp_path / "kit.tar.xz", tmp_path)
    check = [sys.executable, "tvmops-kit/check.py", "--rehearse"]
    done = subprocess.run(check, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = tmp_path / "report"
    assert (
        (report / "report.txt")
        .read_text()
        .endswith("cuda compare: ok\ncuda verify: ok\ncuda bench: ok\ncuda tune mul: ok\n")
    )
    assert json.loads((report / "bench-cuda.json").read_text())["complete"]
    assert '"simple": 1' in (report / "comparison.jsonl").read_text()
    assert '"ok"' in (report / "tuning-cuda.jsonl").read_text()
