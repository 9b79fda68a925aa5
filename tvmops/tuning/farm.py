"""Measure on other machines, through TVM's RPC tracker.

RPC runs whatever it is sent, and has neither passwords nor encryption. Everything here listens where it is told to.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import importlib.util
import json
import math
import multiprocessing
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvmops
from tvmops.errors import BadValueError, Error, SetupError
from tvmops.runtime import jit
from tvmops.runtime.records import Identity
from tvmops.runtime.workloads import Workload
from tvmops.tuning.measure import Request
from tvmops.tuning.stations import Local, Reply, TaskError

_FUNCTION = "tvmops.measure"
#: The seconds to wait for a free worker, and the workers that one request may lose before it counts as a crash.
WAIT, _ATTEMPTS = 60.0, 3
#: A worker that is silent for this long is taken for dead.
_SILENCE = 900.0


def require() -> None:
    """Raise unless TVM's RPC can be imported."""
    jit.require_tvm("a farm")
    if not all(map(importlib.util.find_spec, ("tornado", "psutil", "cloudpickle"))):
        raise SetupError("a farm needs the packages of TVM's RPC: install tvmops with its extra, tvmops[tune]")


def address(text: str) -> tuple[str, int]:
    """``HOST:PORT`` as a pair."""
    host, _, port = text.strip().rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise BadValueError(f"the tracker is {text!r}; expected HOST:PORT, such as 127.0.0.1:9190")
    return host.strip("[]"), int(port)


def checked_key(key: str) -> str:
    """TVM's protocol splits a key at spaces and colons."""
    if not key or not all(letter.isascii() and (letter.isalnum() or letter in "._-") for letter in key):
        raise BadValueError(f"the key is {key!r}; expected letters, digits, '.', '_' and '-'")
    return key


def connect(tracker: tuple[str, int]) -> Any:
    """A session with the tracker. TVM itself would try for a minute before it said that there is none."""
    from tvm import rpc
    from tvm.rpc import base

    try:
        with socket.create_connection(tracker, timeout=10) as trial:
            trial.sendall(magic := base.RPC_TRACKER_MAGIC.to_bytes(4, "little"))
            if trial.recv(4) != magic:
                raise OSError("it answers in another protocol")
        return rpc.connect_tracker(*tracker)
    except (OSError, RuntimeError) as error:
        raise SetupError(
            f"there is no tracker at {tracker[0]}:{tracker[1]} ({error}); start one: tvmops tracker"
        ) from None


def _encoded(request: Request) -> dict[str, Any]:
    def text(code: bytes) -> str:
        return base64.b64encode(code).decode()

    defaults, contenders = {name: text(code) for name, code in request.defaults.items()}, map(text, request.contenders)
    return request._asdict() | {
        "workload": request.workload.fields(),
        "defaults": defaults,
        "contenders": [*contenders],
    }


def _decoded(fields: dict[str, Any]) -> Request:
    return Request(**fields)._replace(
        workload=Workload.from_fields(fields["workload"]),
        defaults={name: base64.b64decode(text) for name, text in fields["defaults"].items()},
        contenders=[*map(base64.b64decode, fields["contenders"])],
    )


_station = functools.cache(Local)


def _answer(message: str) -> str:
    """The worker's side. The kernels run in a further process, so a candidate's crash is not the worker's death."""
    asked = json.loads(message)
    try:
        if asked["tvmops"] != tvmops.__version__:
            raise SetupError(f"it has tvmops {tvmops.__version__}, and the job has {asked['tvmops']}")
        station = _station(asked["target"])
        return json.dumps(
            {"result": station.answer(_decoded(asked["request"])) if "request" in asked else station.identity}
        )
    except Error as error:
        return json.dumps({"error": str(error), "of_task": isinstance(error, TaskError)})


def serve(host: str, ports: tuple[int, int], tracker: tuple[str, int], key: str) -> Any:
    """Start TVM's RPC server as a worker, on a thread of this process."""
    import tvm_ffi
    from tvm.rpc import server

    tvm_ffi.register_global_func(_FUNCTION, _answer, override=True)
    # TVM serves each session in a new process, which finds the function only if it is forked.
    multiprocessing.set_start_method("fork", force=True)
    # The tracker would give out the address that it sees, which need not be the one that is listened on.
    own = None if host in ("", "0.0.0.0", "::") else host
    serving = server._serving

    def survive(connection: socket.socket, *arguments: Any) -> None:
        # TVM would stop listening after a session that ends badly, as one does when its job is killed.
        with contextlib.suppress(RuntimeError), connection:
            serving(connection, *arguments)

    server._serving = survive
    return server.PopenRPCServerState(host, *ports, tracker_addr=tracker, key=key, custom_addr=own, silent=True)


class _LostError(Exception):
    """The connection to a worker broke."""


def _in_time(seconds: float, action: Callable[[], Any]) -> Any:
    """TVM's calls have no time limit of their own, and cannot be interrupted."""
    done: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def act() -> None:
        try:
            done.put(action())
        except Exception as error:
            done.put(_LostError((str(error).strip().splitlines() or [repr(error)])[-1][:200]))

    threading.Thread(target=act, daemon=True).start()
    try:
        result = done.get(timeout=seconds)
    except queue.Empty:
        raise _LostError(f"no answer in {seconds:.0f} s") from None
    if isinstance(result, _LostError):
        raise result
    return result


class _Session:
    """One worker, which is ours until this is dropped."""

    def __init__(self, tracker: tuple[str, int], key: str, target: str) -> None:
        self._function = _in_time(10, lambda: connect(tracker).request(key, max_retry=1).get_function(_FUNCTION))
        self._target = target

    def ask(self, **asked: Any) -> Any:
        message = json.dumps({"tvmops": tvmops.__version__, "target": self._target, **asked})
        answer = json.loads(str(_in_time(_SILENCE, lambda: self._function(message))))
        if "error" in answer:
            raise (TaskError if answer["of_task"] else SetupError)(f"a worker failed: {answer['error']}")
        return answer["result"]


class Farm:
    """The workers that have one key, as `Stations`. It takes each as it becomes free, and keeps it to the end."""

    def __init__(self, tracker: tuple[str, int], key: str, target: str, say: Callable[[str], None]) -> None:
        self._tracker, self._key, self._target, self._say = tracker, key, target, say
        self._sessions: list[_Session] = []
        #: Workers with another device. They are held, or the tracker would offer them again and again.
        self._unlike: list[_Session] = []
        self.identity = Identity(target, "", "", 0)
        self._gather()

    @property
    def count(self) -> int:
        return len(self._sessions)

    def _take(self) -> None:
        session = _Session(self._tracker, self._key, self._target)
        device = Identity(*session.ask())
        self.identity = self.identity if self.identity.model else device
        (self._sessions if device == self.identity else self._unlike).append(session)
        self._say(
            f"A worker {'joins' if device == self.identity else 'is left out, as its device differs'}: {device.text()}."
        )

    def _gather(self) -> None:
        """Take the free workers, and wait for one if we have none."""
        deadline, lost = time.monotonic() + WAIT, ""
        while True:
            try:
                tracker = connect(self._tracker)
                for _ in range(_in_time(10, tracker.summary)["queue_info"].get(self._key, {}).get("free", 0)):
                    self._take()
            except _LostError as error:
                lost = f"one could not be reached ({error}); on another machine, a worker needs --host"
            except SetupError:
                # A job that has workers can do without the tracker.
                if not self._sessions:
                    raise
            if self._sessions:
                return
            if time.monotonic() > deadline:
                where = f"{self._tracker[0]}:{self._tracker[1]}"
                advice = lost or f"start one: tvmops worker --tracker {where} --key {self._key}"
                raise SetupError(f"no worker with the key {self._key} became free in {WAIT:.0f} s; {advice}")
            time.sleep(0.5)

    def run(self, requests: Sequence[Request], end: float = math.inf) -> Iterator[tuple[int, Reply]]:
        waiting, losses = list(range(len(requests))), [0] * len(requests)
        done: queue.SimpleQueue[tuple[_Session, int, Any]] = queue.SimpleQueue()
        busy: set[_Session] = set()
        failure: Exception | None = None

        def work(session: _Session, number: int) -> None:
            try:
                done.put((session, number, Reply(*session.ask(request=_encoded(requests[number])))))
            except Exception as error:
                done.put((session, number, error))

        while (waiting := waiting if time.monotonic() < end else []) or busy:
            if not busy:
                self._gather()
            for session in [session for session in self._sessions if session not in busy][: len(waiting)]:
                busy.add(session)
                threading.Thread(target=work, args=(session, waiting.pop(0)), daemon=True).start()
            session, number, result = done.get()
            busy.remove(session)
            if isinstance(result, _LostError):
                self._sessions.remove(session)
                self._say(f"A worker was lost ({result}); its measurement goes to another.")
                losses[number] += 1
                if losses[number] < _ATTEMPTS or not requests[number].contenders:
                    waiting.insert(0, number)
                    continue
                result = Reply("crash", [], f"{_ATTEMPTS} workers were lost while they ran it")
            if isinstance(result, Exception):
                # The other workers' answers must still be read, or the next requests would get them.
                failure, waiting = result, []
            else:
                yield number, result
        if failure:
            raise failure

    def close(self) -> None:
        self._sessions, self._unlike = [], []
