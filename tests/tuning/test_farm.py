"""A farm with TVM's real tracker and two workers, all on this machine's loopback address."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import psutil
import pytest

from helpers import command
from tuning_helpers import CALL, KERNEL, RIGHT, calls, outcomes, own_logs, planted  # noqa: F401
from tvmops.formats.workloads import Workload
from tvmops.runtime import tuned
from tvmops.tuning import farm, rpc
from tvmops.tuning.measure import Request

pytestmark = pytest.mark.slow


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for one in [*psutil.Process(process.pid).children(recursive=True), process]:
            one.kill()
    process.wait()


@pytest.fixture
def started():
    """The tracker's address, and the processes of the tracker and the workers."""
    address, processes = ("127.0.0.1", free_port()), []

    def start(*arguments):
        processes.append(subprocess.Popen([sys.executable, "-m", "tvmops", *arguments], stdout=subprocess.PIPE))
        assert b"listens on 127.0.0.1:" in processes[-1].stdout.readline()

    try:
        start("tracker", "--port", str(address[1]))
        for _ in range(2):
            start("worker", "--tracker", "{}:{}".format(*address), "--key", "cpu", "--port", str(free_port()))
        while rpc.connect(address).summary()["queue_info"].get("cpu", {}).get("free") != 2:
            time.sleep(0.1)
        yield address, processes
    finally:
        for process in processes:
            kill(process)


def test_a_job_uses_both_workers(started, calls):  # noqa: F811
    address, processes = started
    for process in processes:
        listening = [c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"]
    output = command("tune", "--workloads", calls, "--trials", 6, "--tracker", "{}:{}".format(*address), "--key", "cpu")
    assert output.count("A worker joins") == 2
    assert outcomes(tuned.own_log())[:6] == ["ok"] * 6
    for process in processes:
        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.exhaustive
def test_a_worker_that_dies_costs_a_retry_and_a_crash_costs_no_worker(started, tmp_path):
    address, (_, *workers) = started
    said, noted = [], json.dumps(str(tmp_path / "%d"))
    note = f"char name[999]; sprintf(name, {noted}, getppid()); close(creat(name, 0600)); {RIGHT}"
    default = {KERNEL: planted(RIGHT)}

    def run(*bodies):
        asked = Request(Workload.from_fields(CALL), "llvm", KERNEL, {"size": 100_000}, default, (), 2)
        replies = dict(measurers.run([asked._replace(contenders=[planted(body)]) for body in bodies]))
        return [replies[number].outcome for number in range(len(bodies))]

    with contextlib.closing(farm.Farm(address, "cpu", "llvm", said.append)) as measurers:
        assert run(note, note, "abort()", "") == ["ok", "ok", "crash", "wrong"]
        assert (measurers.count, len(list(tmp_path.glob("[0-9]*")))) == (2, 2)
        kill(workers[0])
        assert run(RIGHT, RIGHT, RIGHT) == ["ok"] * 3
        assert measurers.count == 1
    assert sum("A worker was lost" in text for text in said) == 1


@pytest.mark.exhaustive
def test_a_missing_tracker_or_worker_is_named(started, calls, monkeypatch):  # noqa: F811
    monkeypatch.setattr(farm, "WAIT", 0)
    tune = ["tune", "--workloads", calls, "--key", "gpu", "--tracker"]
    assert "no worker with the key gpu" in command(*tune, "{}:{}".format(*started[0]), status=1)
    assert "there is no tracker at" in command(*tune, f"127.0.0.1:{free_port()}", status=1)
    assert "cannot listen on" in command("tracker", "--port", started[0][1], status=1)


@pytest.mark.exhaustive
def test_a_silent_worker_is_given_up_and_a_busy_one_is_not(started, monkeypatch):
    address, (_, *workers) = started
    said, code = [], planted(RIGHT)
    asked = Request(Workload.from_fields(CALL), "llvm", KERNEL, {"size": 100_000}, {KERNEL: code}, [code], 2)
    slow = asked._replace(contenders=[planted(f"static int calls; if (!calls++) sleep(8); {RIGHT}")])
    with contextlib.closing(farm.Farm(address, "cpu", "llvm", said.append)) as measurers:
        monkeypatch.setattr(farm, "SILENCE", 3 * rpc.HEARTBEAT)
        for session in psutil.Process(workers[0].pid).children():
            session.suspend()
        assert [reply.outcome for _, reply in measurers.run([slow, asked])] == ["ok", "ok"]
        assert measurers.count == 1
    assert sum("A worker was lost (no answer in" in text for text in said) == 1
