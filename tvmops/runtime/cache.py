"""Compiled libraries on disk.

An entry is the folder ``kernels/<name>-<key>``, holding one file that is named after its own checksum. A file that
does not match its name is a miss, so a damaged library is never loaded.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from tvmops import system
from tvmops.errors import SetupError
from tvmops.formats import files
from tvmops.runtime import paths

T = TypeVar("T")

#: The suffix of an entry that holds a shared library.
LIBRARY = system.OWN.suffix
_PACKAGE = Path(__file__).parent.parent
#: What generated code depends on: these folders, and the files outside them that they take definitions from.
_SOURCE_FOLDERS = ("lang", "ops", "compiler", "schedules")
_SOURCE_FILES = (
    "dtypes.py",
    "arrays/copying.py",
    *(f"formats/{name}.py" for name in ("artifact", "labels", "plan", "spec")),
)
_ENTRY_NAME = re.compile(r"(.+)-[0-9a-f]{24}")
_LOCK_SECONDS = 60
_STORE_ATTEMPTS = 3
_SCRATCH_BYTES = 8 << 20
_unusable: set[Path] = set()


class Stored(NamedTuple):
    """One entry of the cache."""

    name: str
    folder: Path
    size: int
    modified: float


def directory() -> Path:
    """The cache's folder, which may not exist yet."""
    if chosen := paths.one("TVMOPS_CACHE_DIR", os.environ.get("TVMOPS_CACHE_DIR", "")):
        return chosen
    import platformdirs

    return platformdirs.user_cache_path("tvmops", appauthor=False)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def source_digest(package: Path) -> str:
    """A checksum of the sources under `package` that generated code depends on."""
    sources = [package / name for name in _SOURCE_FILES]
    for folder in _SOURCE_FOLDERS:
        sources += sorted(path for path in (package / folder).rglob("*") if path.suffix in (".py", ".c", ".h"))
    return _digest(b"\0".join(path.name.encode() + b"\0" + path.read_bytes() for path in sources))


@functools.cache
def _fingerprint() -> tuple[str, ...]:
    import platform
    from importlib import metadata

    try:
        tvm_version = metadata.version("apache-tvm")
    except metadata.PackageNotFoundError:
        tvm_version = "absent"
    return source_digest(_PACKAGE), tvm_version, system.OWN.key, platform.machine(), *platform.libc_ver()


def _load_stored(folder: Path, load: Callable[[Path], T], suffix: str) -> T | None:
    with contextlib.suppress(OSError):
        for path in folder.glob(f"*{suffix}"):
            with contextlib.suppress(OSError):
                if _digest(path.read_bytes()) == path.stem:
                    return load(path)
    return None


def _write(folder: Path, library: bytes, suffix: str) -> Path:
    path = folder / f"{_digest(library)}{suffix}"
    # Another process may have stored and loaded the same bytes, and Windows replaces no library that is loaded.
    if not (path.is_file() and path.read_bytes() == library):
        with files.replacing(path, is_durable=False) as file:
            file.write(library)
    return path


def _store(folder: Path, library: bytes, load: Callable[[Path], T], suffix: str) -> T:
    def attempt() -> T:
        folder.mkdir(parents=True, exist_ok=True)
        return load(_write(folder, library, suffix))

    # The cache may be cleared between any two of those steps, which does not make it unusable.
    for _ in range(_STORE_ATTEMPTS - 1):
        with contextlib.suppress(OSError):
            return attempt()
    return attempt()


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Let one process build an entry while the others wait. Writes are atomic, so going ahead without is safe."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(system.lock_file(folder / "lock", _LOCK_SECONDS))
        yield


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    # The usual folder is often on the cache's disk, and so full when that is.
    for parent in (tempfile.gettempdir, lambda: "/dev/shm"):
        with contextlib.suppress(OSError):
            if shutil.disk_usage(parent()).free >= _SCRATCH_BYTES:
                return tempfile.TemporaryDirectory(prefix="tvmops-", dir=parent(), ignore_cleanup_errors=True)
    raise SetupError(
        f"tvmops needs {_SCRATCH_BYTES >> 20} MiB of temporary files to build a kernel; "
        "set TMPDIR to a folder that has the room and can be written"
    )


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder with room to build a kernel. LLVM ends the process if a write of its own fails."""
    with _temporary_folder() as folder:
        yield Path(folder)


def _folder(name: str, identity: object) -> Path:
    return directory() / "kernels" / f"{name}-{_digest(repr((identity, _fingerprint())).encode())}"


def find(name: str, identity: object, load: Callable[[Path], T], suffix: str = LIBRARY) -> T | None:
    """What `fetch` would give without building, or None. This writes nothing."""
    return _load_stored(_folder(name, identity), load, suffix)


def fetch(
    name: str, identity: object, build: Callable[[], bytes], load: Callable[[Path], T], suffix: str = LIBRARY
) -> T:
    """Load the library that the `repr` of `identity` stands for, building and storing it first if need be."""
    root, folder = directory(), _folder(name, identity)
    if (loaded := _load_stored(folder, load, suffix)) is not None:
        return loaded
    with _turn(folder):
        if (loaded := _load_stored(folder, load, suffix)) is not None:
            return loaded
        library = build()
        try:
            return _store(folder, library, load, suffix)
        except OSError as error:
            if root not in _unusable:
                _unusable.add(root)
                warnings.warn(
                    f"tvmops cannot keep kernels in {root} ({error}), so every process will compile them again; "
                    "set TVMOPS_CACHE_DIR to a folder that can be written",
                    RuntimeWarning,
                    stacklevel=2,
                )
    try:
        with scratch() as temporary:
            return load(_write(temporary, library, suffix))
    except OSError as error:
        raise SetupError(f"cannot load {name} from {root} or from a temporary folder: {error}") from error


def entries() -> list[Stored]:
    """What the cache holds. Files that tvmops did not put there are passed over."""
    found = []
    for folder in sorted((directory() / "kernels").glob("*")):
        if (match := _ENTRY_NAME.fullmatch(folder.name)) and folder.is_dir() and not folder.is_symlink():
            with contextlib.suppress(FileNotFoundError):
                size = sum(path.stat().st_size for path in folder.iterdir())
                found.append(Stored(match[1], folder, size, folder.stat().st_mtime))
    return found


def clear() -> tuple[list[Stored], list[Stored]]:
    """Delete every entry. Returns those that were deleted, and those that the system would not let go."""
    deleted, kept = [], []
    for entry in entries():
        try:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(entry.folder)
        except PermissionError:
            kept.append(entry)
        else:
            deleted.append(entry)
    return deleted, kept
