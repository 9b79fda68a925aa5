"""A job's side of a farm: measure on other machines, through TVM's RPC tracker."""

from __future__ import annotations

import json
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvmops import system
from tvmops.errors import SetupError
from tvmops.formats.records import Identity
from tvmops.tuning import rpc
from tvmops.tuning.measure import Request
from tvmops.tuning.measurers import Reply, TaskError
from tvmops.version import VERSION

#: The seconds to wait for a free worker, and the workers that one request may lose before it counts as a crash.
WAIT, _ATTEMPTS = 60.0, 3
#: A worker is taken for dead if it is silent for these seconds, or busy with one request for those.
SILENCE, _BUSY = 30.0, 900.0
#: The bytes a second that a slow network carries. A worker cannot answer before it has the whole question.
_SLOWEST_NETWORK = 100_000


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
        self._function = _in_time(10, lambda: rpc.connect(tracker).request(key, max_retry=1).get_function(rpc.FUNCTION))
        self._target = target

    def _send(self, question: dict[str, Any]) -> Any:
        message = json.dumps(question)
        return json.loads(str(_in_time(SILENCE + len(message) / _SLOWEST_NETWORK, lambda: self._function(message))))

    def ask(self, **asked: Any) -> Any:
        deadline = time.monotonic() + _BUSY
        answer = self._send({"tvmops": VERSION, "system": system.OWN.name, "target": self._target, **asked})
        while "busy" in answer:
            if time.monotonic() > deadline:
                raise _LostError(f"no result in {_BUSY:.0f} s")
            answer = self._send({})
        if "error" in answer:
            raise (TaskError if answer["of_task"] else SetupError)(f"a worker failed: {answer['error']}")
        return answer["result"]


class Farm:
    """The workers that have one key, as `Measurers`. It takes each as it becomes free, and keeps it to the end."""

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
                tracker = rpc.connect(self._tracker)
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
                done.put((session, number, Reply(*session.ask(request=rpc.encoded(requests[number])))))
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
