"""Long-lived worker processes, which may crash or hang without ending the job.

They are started as programs of their own. `multiprocessing` would run the user's script again in each, and TVM's pool
is not there on a device that has only the runtime.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tvmops.errors import Error
from tvmops.runtime import paths
from tvmops.runtime.interrupts import Released

T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[3:]; from tvmops.tuning.processes import serve; serve(*sys.argv[1:3])"


class CrashError(Error):
    """A worker ended, or raised something unforeseen."""


class HangError(Error):
    """A worker took too long, and was killed."""


class Worker(Released):
    """Runs module-level functions in another process, which starts again after a crash or a hang."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(self._errors.close)

    def start(self) -> subprocess.Popen[bytes]:
        """Start the process, unless it is running."""
        if self._process is None:
            folders = (str(Path(paths.AT_IMPORT, folder)) for folder in sys.path)
            command = [sys.executable, "-c", _START, str(os.getpid()), json.dumps(paths.origins()), *folders]
            environment = {name: value for name, value in os.environ.items() if name != "TVMOPS_RECORD"}
            # Idle BLAS threads of the reference would spin on the cores that are being measured.
            environment["OPENBLAS_THREAD_TIMEOUT"] = "4"
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
            self._process = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
        return self._process

    def stop(self) -> None:
        """End the process, and any compiler that it has started."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()

    def call(self, timeout: float | None, function: Callable[..., T], *arguments: Any) -> T:
        """The result of the function. An `Error` that it raises is raised here."""
        process = self.start()
        assert process.stdin and process.stdout
        written = self._errors.seek(0, os.SEEK_END)
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            if not select.select([process.stdout], [], [], timeout)[0]:
                raise HangError(f"no answer in {timeout:.0f} s")
            result: T | Error = pickle.load(process.stdout)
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
        if isinstance(result, Error):
            raise result
        return result


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def serve(parent: str, origins: str) -> None:
    """The worker's side."""
    paths.inherit(json.loads(origins))
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    # TVM imports PyTorch where it is installed, which takes seconds and would change whose threads run the kernels.
    sys.modules["torch"] = None  # type: ignore[assignment]
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        try:
            result = function(*arguments)
        except Error as error:
            result = error
        pickle.dump(result, replies)
        replies.flush()
