"""Long-lived worker processes, which may crash or hang without ending the job.

They are started as programs of their own. `multiprocessing` would run the user's script again in each, and TVM's pool
is not there on a device that has only the runtime.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar

from tvmops import system
from tvmops.errors import Error
from tvmops.ops.families import definition
from tvmops.runtime import paths
from tvmops.runtime.interrupts import Released

T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[4:]; from tvmops.workers import serve; serve(*sys.argv[1:4])"


class CrashError(Error):
    """A worker ended, or raised something unforeseen."""


class HangError(Error):
    """A worker took too long, and was killed."""


def wait(future: Future[Any], timeout: float | None = None) -> bool:
    """Whether `future` is done in time. It waits in short spells, as Windows notices Ctrl-C only between them."""
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    while not future.done() and (left := end - time.monotonic()) > 0:
        futures.wait([future], min(left, 0.2))
    return future.done()


def _answer(replies: IO[bytes], timeout: float | None) -> Any:
    """The next reply. A thread reads it, since Windows can neither time nor interrupt a wait for a pipe."""
    answer: Future[Any] = Future()

    def read() -> None:
        try:
            answer.set_result(pickle.load(replies))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    if not wait(answer, timeout):
        raise HangError(f"no answer in {timeout:.0f} s")
    return answer.result()


class Worker(Released):
    """Runs module-level functions in another process, which starts again after a crash or a hang.

    It knows the user's operators. One that `is_visible` prints where this process does, and may import PyTorch.
    """

    def __init__(self, is_visible: bool = False) -> None:
        self._is_visible, self._operators, self._temporary = is_visible, b"", ""
        self._process: subprocess.Popen[bytes] | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(self._errors.close)

    def start(self) -> subprocess.Popen[bytes]:
        """Start the process, unless it is running."""
        if self._process is None:
            folders = (str(Path(paths.AT_IMPORT, folder)) for folder in sys.path)
            command = [
                sys.executable,
                "-c",
                _START,
                str(os.getpid()),
                json.dumps(paths.origins()),
                "1" * self._is_visible,
                *folders,
            ]
            environment = {name: value for name, value in os.environ.items() if name != "TVMOPS_RECORD"}
            # Idle BLAS threads of the reference would spin on the cores that are being measured.
            environment |= {} if self._is_visible else {"OPENBLAS_THREAD_TIMEOUT": "4"}
            if system.OWN == system.WINDOWS:
                # It cannot delete a library that it has loaded, so its temporary files are deleted when it has ended.
                environment["TMPDIR"] = self._temporary = tempfile.mkdtemp(prefix="tvmops-")
            self._operators = pickle.dumps([])
            options: Any = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": None if self._is_visible else self._errors,
                **system.OWN_GROUP,
            }
            self._process = subprocess.Popen(command, env=environment, **options)
        return self._process

    def kill(self) -> None:
        """From any thread: end the process, which fails the call that waits for it."""
        if process := self._process:
            system.kill_group(process.pid)

    def stop(self) -> None:
        """End the process, and any compiler that it has started."""
        if process := self._process:
            self.kill()
            self._process = None
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()
            if self._temporary:
                shutil.rmtree(self._temporary, ignore_errors=True)

    def call(self, timeout: float | None, function: Callable[..., T], *arguments: Any) -> T:
        """The result of the function. An `Error` that it raises is raised here."""
        process = self.start()
        assert process.stdin and process.stdout
        written = self._errors.seek(0, os.SEEK_END)
        try:
            before, self._operators = self._operators, pickle.dumps(definition.portable())
            process.stdin.write(pickle.dumps([]) if self._operators == before else self._operators)
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result: T | Error = _answer(process.stdout, timeout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            self.stop()
            self._errors.seek(written)
            said = self._errors.read().decode(errors="replace").strip().splitlines()
            status = process.returncode
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise CrashError(f"the worker ended ({cause}){f': {said[-1][:300]}' if said else ''}") from None
        except BaseException:
            self.stop()
            raise
        if isinstance(result, Exception):
            raise result
        return result


class Pool:
    """Several workers, which take calls as they become free."""

    def __init__(self, count: int, is_visible: bool = False) -> None:
        self._workers, self._threads = [Worker(is_visible) for _ in range(count)], ThreadPoolExecutor(count)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            worker.start()
            self._idle.put(worker)

    def _call(self, timeout: float | None, function: Callable[..., T], *arguments: Any) -> T:
        worker = self._idle.get()
        try:
            return worker.call(timeout, function, *arguments)
        finally:
            self._idle.put(worker)

    def submit(self, timeout: float | None, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """`Worker.call`, without waiting."""
        return self._threads.submit(self._call, timeout, function, *arguments)

    def close(self) -> None:
        """End the workers, whatever they are doing."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()


def _end_with(parent: int) -> None:
    system.wait_for_parent(parent)
    system.kill_group(os.getpid())


def serve(parent: str, origins: str, is_visible: str) -> None:
    """The worker's side."""
    paths.inherit(json.loads(origins))
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    # TVM imports PyTorch where it is installed, which takes seconds and would change whose threads run the kernels.
    if not is_visible:
        sys.modules["torch"] = None  # type: ignore[assignment]
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    passed_on = (Error, OSError, ModuleNotFoundError) if is_visible else (Error,)
    while requests.peek(1):
        definition.install(pickle.load(requests))
        function, arguments = pickle.load(requests)
        try:
            result = function(*arguments)
        except passed_on as error:
            result = error
        pickle.dump(result, replies)
        replies.flush()
