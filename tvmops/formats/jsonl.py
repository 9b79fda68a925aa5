"""JSON Lines files that people edit and that several processes append to."""

from __future__ import annotations

import collections
import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tvmops.errors import BadValueError

LARGEST_FILE, LONGEST_LINE = 256 << 20, 1 << 20
#: Far less than would exhaust the stack of whatever prints or writes a value.
DEEPEST = 32


def printable(text: str) -> str:
    """Text from a file, with escapes for what a terminal would obey or could not encode."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _too_large(path: Path, limit: int) -> BadValueError:
    return BadValueError(f"{path} is too large; expected at most {limit >> 20} MiB")


@contextlib.contextmanager
def _opened(path: Path, limit: int) -> Iterator[IO[str]]:
    """Bytes that are no text become U+FFFD, and every kind of line ending a newline."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise _too_large(path, limit)
            with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace") as text:
                yield text
    except OSError as error:
        raise BadValueError(f"{path} cannot be read: {error.strerror}") from error


def read_text(path: Path, limit: int) -> str:
    """The text of a regular file of at most `limit` bytes."""
    with _opened(path, limit) as file:
        return file.read(limit)


def every_line(path: Path) -> Iterator[str]:
    """Each line, stripped. Of one that is too long, only as much as `parse` needs to refuse it."""
    with _opened(path, LARGEST_FILE) as file:
        total, is_rest = 0, False
        while piece := file.readline(LONGEST_LINE + 1):
            # A pipe has no size to check beforehand.
            if (total := total + len(piece)) > LARGEST_FILE:
                raise _too_large(path, LARGEST_FILE)
            is_cut = len(piece) > LONGEST_LINE and not piece.endswith("\n")
            if not is_rest:
                # Files that were joined have a byte-order mark where each began.
                yield piece if is_cut else piece.lstrip("\ufeff").strip()
            is_rest = is_cut


def is_data(text: str) -> bool:
    """Whether a line is neither blank nor a ``#`` comment."""
    return bool(text) and not text.startswith("#")


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """The place, for messages, and the text of each line that `is_data`."""
    return ((f"{path}:{number}", text) for number, text in enumerate(every_line(path), start=1) if is_data(text))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {key.strip().lower(): value for key, value in pairs}
    if len(found) < len(pairs):
        ((key, _),) = collections.Counter(key.strip().lower() for key, _ in pairs).most_common(1)
        raise BadValueError(f"{key!r:.40} is given twice")
    return found


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        nested = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [item for items in nested for item in items]
    return bool(level)


def loads(text: str, lower_keys: bool = False) -> Any:
    """`json.loads`, which raises only `json.JSONDecodeError` and `BadValueError`."""
    try:
        value = json.loads(text, object_pairs_hook=_object if lower_keys else None)
        # Counting spares nearly every line the walk.
        if text.count("[") + text.count("{") < DEEPEST or not _is_too_deep(value):
            return value
    except (BadValueError, json.JSONDecodeError):
        raise
    except ValueError:
        raise BadValueError("a number has thousands of digits; expected a smaller one") from None
    except RecursionError:
        pass
    raise BadValueError(f"its brackets are nested too deeply; expected at most {DEEPEST} levels")


def canonical(value: Any) -> str:
    """One text for all ways to write a value: with its keys in any order, and with 2 for 2.0 as jq has it."""

    def number(text: str) -> float:
        return int(parsed) if (parsed := float(text)).is_integer() else parsed

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def _advice(text: str, error: json.JSONDecodeError) -> str:
    if text in ("{", "[") or text.startswith("[{"):
        return "expected each object whole on a line of its own, and no list around them"
    if text[: error.pos + 1].rstrip("}] \t").endswith(",") and text[error.pos + 1 :].strip(" \t")[:1] in "}]":
        return "expected no comma after the last item, or at the end of the line"
    if text.startswith("{") and not text.endswith("}"):
        return "expected the line to end with its closing brace: it may have been cut short"
    return "expected one object on each line"


def parse(text: str) -> dict[str, Any]:
    """The object on a line, with its keys in lower case. The errors leave out the place, which the caller adds."""
    if len(text) > LONGEST_LINE:
        raise BadValueError(f"the line is too long; expected at most {LONGEST_LINE:,} characters")
    try:
        value = loads(text, lower_keys=True)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadValueError(f"this is not JSON ({cause}); {_advice(text, error)}") from None
    if not isinstance(value, dict):
        raise BadValueError(f"the line holds {value!r:.40}; expected an object in braces")
    return value


def check_format(given: Any, known: int) -> None:
    """Raise unless `given` is a format version that this release reads."""
    if type(given) is not int or given < 1:
        raise BadValueError(f'"format" is {given!r:.40}; expected a whole number from 1 to {known}')
    if given > known:
        raise BadValueError(f"format {given!s:.20} is newer than this tvmops reads ({known}); upgrade tvmops")


def append(file: IO[bytes], text: str) -> None:
    """Add lines to a file of `system.appending`, all or none. A last line that was cut short stays apart from them."""
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    if not json.detect_encoding(file.read(4)).startswith("utf-8"):
        raise BadValueError(f"{file.name} is not UTF-8, so nothing can be added to it; save it as UTF-8")
    file.seek(max(size - 1, 0))
    unfinished = size and file.read(1) != b"\n"
    data = ("\n" * bool(unfinished) + text + "\n").encode()
    if size + len(data) > LARGEST_FILE:
        raise BadValueError(
            f"{file.name} is full, as a file may have at most {LARGEST_FILE >> 20} MiB; "
            "use another, or shorten a log with tvmops logs prune"
        )
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        with contextlib.suppress(OSError):
            file.truncate(size)
        raise BadValueError(f"{file.name} cannot be written: {error.strerror}") from error
