"""The devices that measure kernels. Each takes one request at a time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from tvmops.errors import Error, SetupError
from tvmops.formats.records import Identity
from tvmops.tuning import measure
from tvmops.tuning.measure import Request
from tvmops.workers import CrashError, HangError, Worker

#: A contender hangs if it takes these seconds, and this many times as long as the default kernel, to check and time.
PATIENCE, _SLOWEST = 20.0, 30
#: A worker never unloads a library, and a system allows only so many.
_REQUESTS_FOR_A_WORKER = 500


class TaskError(SetupError):
    """A workload cannot be measured, even with the default kernels. Others may be."""


class Reply(NamedTuple):
    """What came of a request."""

    #: One of `records.TRIALS`.
    outcome: str
    #: In each round: the seconds of the default kernel, and then of each contender.
    times: list[list[float]]
    detail: str = ""
    #: The share of the CPUs' time that other programs took meanwhile.
    load: float = 0


class Measurers(Protocol):
    """One or more measurers with the same kind of device."""

    identity: Identity

    @property
    def count(self) -> int:
        """How many requests can run at once."""

    def run(self, requests: Sequence[Request], end: float = math.inf) -> Iterator[tuple[int, Reply]]:
        """The number and the reply of each request, as it ends. None starts after `end` on the monotonic clock.

        A request without contenders only times the default.
        """

    def close(self) -> None:
        """Release the measurers."""


class LocalMeasurer:
    """This machine's device, as `Measurers`."""

    count = 1

    def __init__(self, target: str) -> None:
        self._worker, self._served = Worker(), 0
        #: What the worker has prepared, and the seconds that a request without contenders takes there.
        self._prepared: tuple[object, float] = None, 0
        try:
            self.identity = self._worker.call(None, measure.identity, target)
        except BaseException:
            self.close()
            raise

    def _patience(self, request: Request) -> float:
        key = request.workload.key(), request.kernel, request.sizes
        if self._prepared[0] != (key, self._worker.start()):
            self._worker.call(None, measure.prepare, request)
            start = time.perf_counter()
            self._worker.call(None, measure.compare, request._replace(contenders=(), rounds=1, seconds=0))
            self._prepared = (key, self._worker.start()), time.perf_counter() - start
        usual = self._prepared[1] * max(request.rounds, 1) + request.seconds
        return len(request.contenders) * (PATIENCE + _SLOWEST * usual)

    def answer(self, request: Request) -> Reply:
        """The reply to one request."""
        self._served += 1
        if self._served % _REQUESTS_FOR_A_WORKER == 0:
            self._worker.stop()
        try:
            if not request.contenders:
                return Reply("ok", [[self._worker.call(None, measure.cost, request)]])
            patience = self._patience(request)
        except Error as error:
            raise TaskError(f"{error}, for the workload {request.workload.line()[:300]}") from None
        failures: dict[type, str] = {CrashError: "crash", HangError: "hang"}
        try:
            fault, times, load = self._worker.call(patience, measure.compare, request)
        except (CrashError, HangError, SetupError) as error:
            reply = Reply(failures.get(type(error), "invalid"), [], str(error)[:300])
        else:
            reply = Reply("wrong" if fault else "ok", times, fault, load)
        if reply.outcome != "ok":
            # It may have damaged the worker's memory, or left the device in an error.
            self._worker.stop()
        return reply

    def run(self, requests: Sequence[Request], end: float = math.inf) -> Iterator[tuple[int, Reply]]:
        return enumerate(map(self.answer, itertools.takewhile(lambda _: time.monotonic() < end, requests)))

    def close(self) -> None:
        self._worker.stop()
