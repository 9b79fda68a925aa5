"""What differs between Linux, macOS and Windows while tvmops runs. `compiler.toolchain` knows how to link for each.

On Linux this needs only the standard library, because a bundle must run there with nothing but NumPy and ml_dtypes.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple


class System(NamedTuple):
    """An operating system that kernels can be built for."""

    #: As people write it. In lower case, it is the value of ``--system``.
    name: str
    #: As `platform.system` and a bundle's manifest have it.
    key: str
    #: Of a shared library.
    suffix: str
    #: The families of CPUs that it runs tvmops on.
    families: tuple[str, ...]


LINUX = System("Linux", "Linux", ".so", ("x86-64", "aarch64"))
MACOS = System("macOS", "Darwin", ".dylib", ("aarch64",))
WINDOWS = System("Windows", "Windows", ".dll", ("x86-64",))
BY_OPTION = {one.name.lower(): one for one in (LINUX, MACOS, WINDOWS)}
OWN = {"darwin": MACOS, "win32": WINDOWS}.get(sys.platform, LINUX)


def name_of(key: str) -> str:
    """The name of the system that a file calls `key`."""
    return next((one.name for one in BY_OPTION.values() if one.key == key), key)


class Cpu(NamedTuple):
    """This machine's CPU, in the words of Linux."""

    name: str
    #: The numbers of its design, such as its family and model.
    design: dict[str, str]
    #: Its features, with spaces between them.
    flags: str


def _linux_cpu() -> Cpu:
    info = {}
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in iter(lambda: lines.readline().strip(), ""):
            name, _, value = line.partition(":")
            info[name.strip()] = value.strip()
    words = {"cpu family": "family", "model": "model", "CPU implementer": "implementer", "CPU part": "part"}
    design = {word: info[key] for key, word in words.items() if key in info}
    return Cpu(info.get("model name", ""), design, info.get("flags") or info.get("Features", ""))


@functools.cache
def cpu() -> Cpu:
    """What the system says of the CPU."""
    if OWN == LINUX:
        return _linux_cpu()
    from archspec.cpu import detect

    # Windows gives the CPU's own flags. macOS gives only its name, by which archspec knows them.
    features = (detect.detected_info() if OWN == WINDOWS else detect.host()).features
    design = dict(re.findall(r"(family|model) (\d+)", platform.processor().lower()))
    return Cpu((detect.brand_string() or "").strip(), design, " ".join(sorted(features)))


def is_forked() -> bool:
    """Whether Linux says that this process came from a fork with no exec, even one before tvmops was imported."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC, see proc_pid_stat(5)


if sys.platform == "win32":
    #: Keeps Ctrl-C from a new process, and lets `kill_group` find what that process starts.
    OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

    def around_forks(**hooks: Callable[[], object]) -> None:
        """Windows has no forks."""

    def kill_group(process: int) -> None:
        import psutil

        with contextlib.suppress(psutil.Error):
            leader = psutil.Process(process)
            for one in (group := [*leader.children(recursive=True), leader]):
                with contextlib.suppress(psutil.Error):
                    one.kill()
            # They end a little later, and hold their files until then.
            psutil.wait_procs(group, timeout=5)

    def wait_for_parent(parent: int) -> None:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()

    def total_memory() -> int:
        import psutil

        return int(psutil.virtual_memory().total)

    def is_memory_limited() -> bool:
        return False

    def fresh_pages(size: int, is_reserved: bool = True) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def lock_file(path: Path, seconds: float) -> contextlib.AbstractContextManager[object]:
        import filelock

        return filelock.FileLock(path, timeout=seconds)

    def locked(path: Path) -> contextlib.AbstractContextManager[object]:
        # A file that is open cannot be replaced, so the lock is on another. -1 waits for ever.
        return lock_file(Path(f"{path.resolve()}.lock"), seconds=-1)

    @contextlib.contextmanager
    def appending(path: Path) -> Iterator[IO[bytes]]:
        with locked(path), path.open("a+b", buffering=0) as file:
            yield file

    def uninterrupted() -> contextlib.AbstractContextManager[None]:
        """Windows cannot hold signals back."""
        return contextlib.nullcontext()

    def command_line(words: Sequence[str]) -> str:
        return subprocess.list2cmdline(words)

else:
    import fcntl
    import resource

    OWN_GROUP = {"start_new_session": True}
    around_forks = os.register_at_fork

    def kill_group(process: int) -> None:
        """End a process that was started in its `OWN_GROUP`, and those that it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process, signal.SIGKILL)

    def wait_for_parent(parent: int) -> None:
        """Return once the process that started this one has ended."""
        while os.getppid() == parent:
            time.sleep(0.5)

    def total_memory() -> int:
        """The machine's, in bytes."""
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def is_memory_limited() -> bool:
        """Whether ``ulimit`` limits the process's address space or data."""
        kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA
        return any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in kinds)

    def fresh_pages(size: int, is_reserved: bool = True) -> mmap.mmap:
        """Zeros that take no memory until they are touched. Linux refuses to reserve more than the machine has."""
        no_reserve = 0x4000 if OWN == LINUX and not is_reserved else 0  # MAP_NORESERVE
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve)

    @contextlib.contextmanager
    def lock_file(path: Path, seconds: float) -> Iterator[None]:
        """Hold a lock that one process has at a time. Raises `TimeoutError` if it is not free within `seconds`.

        Unlike flock's, this lock is not inherited, so it ends with its process whatever children live on. filelock is
        no alternative here: during a fork it keeps other threads from unlocking, and our forks wait for those.
        """
        deadline = time.monotonic() + seconds
        with path.open("ab") as file:
            while True:
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{path} is locked")
                time.sleep(0.02)
            yield

    @contextlib.contextmanager
    def appending(path: Path) -> Iterator[IO[bytes]]:
        """The file, created if need be, while no other process appends to it or replaces it."""
        while True:
            with path.open("a+b", buffering=0) as file:
                # Some network file systems have no locks. A line is still added by a single write.
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield file
                    return

    def locked(path: Path) -> contextlib.AbstractContextManager[object]:
        """Keeps other processes from `appending` to the file, which this one may replace meanwhile."""
        return appending(path)

    @contextlib.contextmanager
    def uninterrupted() -> Iterator[None]:
        """Signals that would end the process wait for the end of the block."""
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def command_line(words: Sequence[str]) -> str:
        """The words, quoted for the system's shell."""
        return shlex.join(words)


def exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, and say whether that worked. Only Linux can, on most file systems."""
    here, swap = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if OWN == LINUX else None
    return rename is not None and bool(rename(here, bytes(one), here, bytes(other), swap) == 0)


def lasting_name(file: IO[bytes]) -> Path | None:
    """A name that means this open file for as long as the process lives, and no other before. Only Linux has one."""
    if not (folder := Path("/proc/self/fd")).is_dir() or OWN != LINUX:
        return None
    return folder / str(os.dup(file.fileno()))
