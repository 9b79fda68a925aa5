"""Write tuning logs: append to one, merge several, and prune one."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from tvmops import system
from tvmops.errors import BadValueError
from tvmops.formats import files, jsonl, records
from tvmops.formats.records import Record


def now() -> str:
    """The date of a record that is made now."""
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def open_log(path: Path) -> list[Record]:
    """The records of a log that is about to be written, which is created if need be."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise BadValueError(f"{path} cannot be written: {error.strerror}") from error
    found = (record for _, record in records.scan(path, may_be_torn=True) if record)
    return sorted(records.distinct(found), key=lambda record: record.time)


def append(path: Path, lines: Sequence[str]) -> None:
    """Add lines, which are on disk when this returns."""
    if lines:
        with system.appending(path) as file:
            jsonl.append(file, "\n".join(lines))
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())


def merge(sources: Iterable[Path], into: Path) -> int:
    """Append the records that `into` lacks, and count them."""
    found: dict[str, str] = {}
    for source in sources:
        found |= {record.key(): text for text, record in records.scan(source) if record}
    present = {record.key() for record in open_log(into)}
    new = [text for key, text in found.items() if key not in present]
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
        raise BadValueError(f"{path} {'is not a file' if path.exists() else 'does not exist'}; expected a tuning log")
    with system.locked(path):
        scanned = records.scan(path, may_be_torn=True)
        if any(len(text) > jsonl.LONGEST_LINE for text, _ in scanned):
            raise BadValueError(f"{path} has a line that is too long to be copied; delete that line first")
        verdicts = records.distinct(r for _, r in scanned if r and r.outcome in records.VERDICTS)
        fitting = {record.key(): record for record in verdicts if fits(record)}
        keep = {record.key() for record in verdicts} - set(fitting) | {r.key() for r in winners(fitting.values())}
        # The line of each record that stays. Of its repeats, that is the last.
        staying = {key: number for number, (_, r) in enumerate(scanned) if r and (key := r.key()) in keep}
        drop = {number for number, (_, record) in enumerate(scanned) if record} - set(staying.values())
        # A record that an editor has spread over several lines begins as a torn one does, and goes on with a key.
        following = [*(text for text, _ in scanned[1:]), ""]
        drop |= {
            n for n, (text, r) in enumerate(scanned) if not r and records.is_torn(text) and following[n][:1] != '"'
        }
        numbers = itertools.count()
        with files.replacing(path.resolve()) as file:
            for text in filter(None, jsonl.every_line(path)):
                if not (jsonl.is_data(text) and next(numbers) in drop):
                    file.write(f"{text}\n".encode())
    return len(keep), len(drop)
