"""Write tuning logs: append to one, merge several, and prune one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from tvmops.errors import BadValueError
from tvmops.runtime import jsonl, records
from tvmops.runtime.records import Record
from tvmops.tuning import files


def now() -> str:
    """The date of a record that is made now."""
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _is_torn(text: str) -> bool:
    """Whether a line is the beginning of a record, and no more."""
    begins = f'{{"format": {records.FORMAT}, "date"'
    return begins.startswith(text) or (text.startswith(begins) and text.count("{") > text.count("}"))


def scan_log(path: Path) -> dict[str, Record | None]:
    """The record of each distinct line. Raises if the file holds something else, which writing to it would damage."""
    scanned = dict(records.scan(path))
    if not (any('"outcome"' in text.lower() for text in scanned) or all(map(_is_torn, scanned))):
        raise BadValueError(f"{path} holds something other than tuning records; expected a log, or a new file")
    return scanned


def read_logs(paths: Iterable[Path]) -> list[Record]:
    """The records of files that must be logs, the oldest first."""
    return sorted((record for path in paths for record in scan_log(path).values() if record), key=lambda r: r.time)


def open_log(path: Path) -> list[Record]:
    """The records of a log that is about to be written, which is created if need be."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise BadValueError(f"{path} cannot be written: {error.strerror}") from error
    return read_logs([path])


def append(path: Path, lines: Sequence[str]) -> None:
    """Add lines, which are on disk when this returns."""
    if lines:
        with jsonl.locked(path) as file:
            jsonl.append(file, "\n".join(lines))
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())


def merge(sources: Iterable[Path], into: Path) -> int:
    """Append the records that `into` lacks, and count them."""
    found: dict[str, str] = {}
    for source in sources:
        found |= {record.line(): text for text, record in scan_log(source).items() if record}
    present = {record.line() for record in open_log(into)}
    new = [text for line, text in found.items() if line not in present]
    append(into, new)
    return len(new)


def winners(found: Iterable[Record]) -> list[Record]:
    """For each device, kernel and bucket: the record that calls use, or else the latest verdict."""
    ordered = sorted(found, key=lambda record: (record.outcome == "adopted", record.time))
    return list({(r.device, r.kernel, r.bucket): r for r in ordered if r.outcome in records.VERDICTS}.values())


def prune(path: Path, fits: Callable[[Record], bool]) -> tuple[int, int]:
    """Drop the records that are not `winners`, and count those kept and dropped.

    Torn records go too. Other lines that are not records stay, and so do verdicts that do not fit this release.
    """
    if not path.is_file():
        raise BadValueError(f"{path} is not a file; expected a tuning log")
    with jsonl.locked(path):
        scanned = scan_log(path)
        if any(len(text) > jsonl.LONGEST_LINE for text in scanned):
            raise BadValueError(f"{path} has a line that is too long to be copied; delete that line first")
        verdicts = {text: r for text, r in scanned.items() if r and r.outcome in records.VERDICTS}
        fitting = {text: record for text, record in verdicts.items() if fits(record)}
        best = {id(record) for record in winners(fitting.values())}
        keep = {text for text, record in verdicts.items() if text not in fitting or id(record) in best}
        # A lone brace begins a record that an editor has spread over several lines.
        drop = {text for text, record in scanned.items() if record or (_is_torn(text) and text != "{")} - keep
        dropped = 0
        with files.replacing(path.resolve()) as file:
            for text in filter(None, jsonl.every_line(path)):
                if text in drop:
                    dropped += 1
                else:
                    file.write(f"{text}\n".encode())
    return len(keep), dropped
