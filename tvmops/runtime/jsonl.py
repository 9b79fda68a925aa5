"""JSON Lines files that people edit and that several processes append to."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tvmops.errors import BadValueError

LARGEST_FILE, LONGEST_LINE = 256 << 20, 1 << 20


def read_text(path: Path) -> str:
    """The text of a JSON or JSON Lines file. Bytes that are no text become U+FFFD."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1) if not path.is_file() else None
            if len(data or b"") > LARGEST_FILE or path.stat().st_size > LARGEST_FILE:
                raise BadValueError(f"{path} is too large; expected at most {LARGEST_FILE >> 20} MiB")
            data = file.read() if data is None else data
    except OSError as error:
        raise BadValueError(f"{path} cannot be read: {error.strerror}") from error
    return data.decode(json.detect_encoding(data), errors="replace")


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """The place, for messages, and the text of each line that is neither blank nor a ``#`` comment."""
    for number, line in enumerate(read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1):
        # Files that were joined have a byte-order mark where each began.
        text = line.lstrip("\ufeff").strip()
        if text and not text.startswith("#"):
            yield f"{path}:{number}", text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {key.strip().lower(): value for key, value in pairs}
    if len(found) < len(pairs):
        keys = [key.strip().lower() for key, _ in pairs]
        raise BadValueError(f"{next(key for key in keys if keys.count(key) > 1)!r} is given twice")
    return found


def parse(text: str) -> dict[str, Any]:
    """The object on a line, with its keys in lower case. The errors leave out the place, which the caller adds."""
    if len(text) > LONGEST_LINE:
        raise BadValueError(f"the line is too long; expected at most {LONGEST_LINE:,} characters")
    try:
        value = json.loads(text, object_pairs_hook=_object)
    except BadValueError:
        raise
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)[:80]
        raise BadValueError(f"this is not JSON ({cause}); expected one object on each line") from None
    if not isinstance(value, dict):
        raise BadValueError(f"the line holds {value!r:.40}; expected an object in braces")
    return value


def check_format(given: Any, known: int) -> None:
    """Raise unless `given` is a format version that this release reads."""
    if type(given) is not int or given < 1:
        raise BadValueError(f'"format" is {given!r:.40}; expected a whole number from 1 to {known}')
    if given > known:
        raise BadValueError(f"format {given} is newer than this tvmops reads ({known}); upgrade tvmops")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[IO[bytes]]:
    """The file, created if need be, while no other process appends to it or replaces it."""
    while True:
        with path.open("a+b", buffering=0) as file:
            # Some network file systems have no locks. A line is still added by a single write.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return


def append(file: IO[bytes], text: str) -> None:
    """Add lines to a `locked` file. A last line that was cut short stays apart from them."""
    size = os.fstat(file.fileno()).st_size
    if not json.detect_encoding(os.pread(file.fileno(), 4, 0)).startswith("utf-8"):
        raise BadValueError(f"{file.name} is not UTF-8, so nothing can be added to it; save it as UTF-8")
    unfinished = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
    data = ("\n" * bool(unfinished) + text + "\n").encode()
    while data:
        data = data[file.write(data) :]
