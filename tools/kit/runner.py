"""Run steps against a clock. A step that fails or hangs costs only its own time."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

OK, FAILED, OUT_OF_TIME, NOT_RUN = "ok", "FAILED", "out of time", "not run"
#: From the seconds that a step has, to the arguments of Python for each of its commands, by a label.
Commands = Callable[[float], Mapping[str, Sequence[str]]]


class Step(NamedTuple):
    """Commands that may run side by side."""

    name: str
    #: Its seconds. It also gets those that earlier steps have not used.
    budget: float
    commands: Commands
    environment: Mapping[str, str]
    #: How many of the commands run at once.
    lanes: int = 1


class Runner:
    """It copies each line of output to the screen and to `report` as it comes."""

    def __init__(self, folder: Path, report: IO[str]) -> None:
        self._folder, self._report, self._lock = folder, report, threading.Lock()
        self._is_stopping = threading.Event()

    def say(self, line: str) -> None:
        with self._lock:
            for stream in (self._report, sys.stdout):
                print(line, file=stream, flush=True)

    def _copy(self, output: IO[str], label: str) -> None:
        with output:
            for line in output:
                self.say(f"{label}{line.rstrip()}")

    def _command(self, step: Step, label: str, arguments: Sequence[str], deadline: float) -> str:
        def has_time() -> bool:
            return time.monotonic() < deadline and not self._is_stopping.is_set()

        if not has_time():
            return OUT_OF_TIME
        label = label and f"[{label}] "
        self.say(f"{label}$ python {' '.join(arguments)}")
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self._folder,
            env=step.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        reader = threading.Thread(target=self._copy, args=(process.stdout, label), daemon=True)
        reader.start()
        while (status := process.poll()) is None and has_time():
            time.sleep(0.05)
        # Its workers go too. Nothing waits long for them, as a process that is stuck in a driver outlives a kill.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        reader.join(1)
        process.poll()
        return OUT_OF_TIME if status is None else FAILED if status else OK

    def _step(self, step: Step, deadline: float) -> str:
        commands = step.commands(deadline - time.monotonic())
        with ThreadPoolExecutor(step.lanes) as pool:
            futures = {label: pool.submit(self._command, step, label, one, deadline) for label, one in commands.items()}
            try:
                outcomes = {label: future.result() for label, future in futures.items()}
            except BaseException:
                self._is_stopping.set()
                raise
        parts = []
        for outcome in (FAILED, OUT_OF_TIME):
            if labels := [label for label in outcomes if outcomes[label] == outcome]:
                parts.append(f"{outcome} ({', '.join(labels)})" if any(labels) else outcome)
        return ", ".join(parts) or OK

    def run(self, steps: Sequence[Step], seconds: float) -> dict[str, str]:
        """The outcome of each step. Budgets grow in proportion if `seconds` is more than all of them together."""
        start, outcomes = time.monotonic(), {}
        scale, planned = max(seconds / sum(step.budget for step in steps), 1), 0.0
        for step in steps:
            planned += step.budget * scale
            began, deadline = time.monotonic(), start + min(planned, seconds)
            if began >= deadline:
                outcomes[step.name] = NOT_RUN
                continue
            self.say(f"\n== {step.name}, for up to {deadline - began:.0f} s")
            outcomes[step.name] = self._step(step, deadline)
            self.say(f"== {step.name}: {outcomes[step.name]}, after {time.monotonic() - began:.0f} s")
        return outcomes
