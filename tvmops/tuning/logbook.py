"""Write tuning logs: append to one, merge several, and prune one."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from tvmops.errors import BadValueError
from tvmops.runtime import jsonl, records
from tvmops.runtime.records import Record


def now() -> str:
    """The date of a record that is made now."""
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _is_torn(text: str) -> bool:
    """Whether a line is the beginning of a record, and no more."""
    begins = f'{{"format": {records.FORMAT}, "date"'
    return begins.startswith(text) or (text.startswith(begins) and text.count("{") > text.count("}"))


def require_log(path: Path) -> None:
    """Raise if the file holds something else, which writing to it would damage."""
    texts = [text for _, text in jsonl.lines(path)]
    if not (any('"outcome"' in text.lower() for text in texts) or all(map(_is_torn, texts))):
        raise BadValueError(f"{path} holds something other than tuning records; expected a log, or a new file")


def open_log(path: Path) -> list[Record]:
    """The records of a log that is about to be written, which is created if need be."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise BadValueError(f"{path} cannot be written: {error.strerror}") from error
    require_log(path)
    return records.read([path])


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
        require_log(source)
        found |= {record.line(): text for text, record in records.scan(source) if record}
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
    require_log(path)
    path = path.resolve()
    with jsonl.locked(path):
        scanned = dict(records.scan(path))
        found = {text: record for text, record in scanned.items() if record}
        verdicts = {id(record): record for record in found.values() if record.outcome in records.VERDICTS}
        unfit = {key for key, record in verdicts.items() if not fits(record)}
        keep = unfit | {id(record) for record in winners(verdicts[key] for key in verdicts if key not in unfit)}
        kept, dropped = [], 0
        for line in jsonl.read_text(path).splitlines():
            record = found.get(text := line.lstrip("\ufeff").strip())
            if id(record) not in keep if record else text in scanned and _is_torn(text):
                dropped += 1
            elif line.strip():
                kept.append(line)
        partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in kept)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return len(keep), dropped
