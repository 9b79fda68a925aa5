"""Tuning logs. The manual describes their format. A record is only ever data."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from tvmops.errors import BadValueError
from tvmops.formats import buckets, jsonl
from tvmops.formats.spec import TARGETS, entry_named

FORMAT = 1
#: What came of trying a candidate.
TRIALS = ("ok", "wrong", "crash", "hang", "invalid")
#: What came of timing the best candidates again. Calls use the knobs of the latest that was adopted.
VERDICTS = ("adopted", "kept")
_LONGEST_NAME, _MOST_SIZES = 1000, 32


class Identity(NamedTuple):
    """What a time was measured on."""

    target: str
    model: str
    arch: str
    #: Of a CPU, and else 0. The choice of knobs ignores it, so that results do not depend on the thread count.
    threads: int

    def text(self) -> str:
        threads = f", {self.threads} threads" if self.threads else ""
        return jsonl.printable(f"{self.model}, {self.target} {self.arch}{threads}")


def _timestamp(date: str) -> float:
    """A date without a zone is in UTC, so that the order of records is the same everywhere."""
    moment = datetime.fromisoformat(date.upper())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class Record(NamedTuple):
    """One line of a log."""

    date: str
    device: Identity
    #: The name of a `Form`, and the sizes of the launch that was measured.
    kernel: str
    sizes: dict[str, int]
    outcome: str
    #: The candidate's time, and that of the default knobs, taken in turns with it.
    seconds: float | None
    default_seconds: float | None
    knobs: dict[str, int]
    #: The call that made the launch, as a workload file holds it.
    workload: dict[str, Any]
    detail: str = ""

    @property
    def bucket(self) -> buckets.Bucket:
        return buckets.bucket_of(self.sizes)

    @property
    def time(self) -> float:
        """`date`, for comparing."""
        return _timestamp(self.date)

    @property
    def ratio(self) -> float:
        """The time as a share of the default's."""
        return self.seconds / self.default_seconds if self.seconds and self.default_seconds else math.inf

    def line(self) -> str:
        fields = {"format": FORMAT, **self._asdict(), "device": self.device._asdict()}
        return json.dumps({name: value for name, value in fields.items() if value not in (None, "")})

    def key(self) -> str:
        """What two records share if they are the same, however they were written."""
        return jsonl.canonical([self.time, *self[1:]])


def _get(fields: dict[str, Any], name: str, kind: type, expected: str) -> Any:
    if type(value := fields.get(name)) is not kind:
        raise BadValueError(f'"{name}" is {"missing" if value is None else repr(value)[:40]}; expected {expected}')
    return value


def _name(fields: dict[str, Any], name: str) -> str:
    if len(value := str(_get(fields, name, str, "a name")).strip()) > _LONGEST_NAME:
        raise BadValueError(f'"{name}" is {value!r:.40}; expected at most {_LONGEST_NAME} characters')
    return value


def _word(fields: dict[str, Any], name: str, choices: tuple[str, ...]) -> str:
    if (value := _name(fields, name).lower()) not in choices:
        raise BadValueError(f'"{name}" is {value!r:.40}; expected one of {", ".join(choices)}')
    return value


def _integers(fields: dict[str, Any], name: str) -> dict[str, int]:
    given = _get(fields, name, dict, "an object")
    if not all(type(value) is int and 0 <= value < 2**63 for value in given.values()):
        raise BadValueError(f'"{name}" is {given!r:.60}; expected whole numbers that are not negative')
    return dict(given)


def _in_order(kernel: str, sizes: dict[str, int]) -> dict[str, int]:
    """The sizes in the order of the kernel's parameters, in which they are shown and a search learns from them."""
    try:
        order = entry_named(kernel.rsplit(".", 2)[0]).sizes
    except KeyError:
        order = ()
    return {name: sizes[name] for name in (*order, *sorted(sizes)) if name in sizes}


def _seconds(fields: dict[str, Any], name: str) -> float | None:
    value = fields.get(name)
    if value is not None and not (type(value) in (int, float) and 1e-12 < value < 1e12):
        raise BadValueError(f'"{name}" is {value!r:.40}; expected a time above 0')
    return value


def parse(text: str) -> Record:
    """The record on a line. Keys that it does not know are ignored. The errors leave out the place."""
    fields = jsonl.parse(text)
    jsonl.check_format(fields.get("format"), FORMAT)
    device, date = _get(fields, "device", dict, "an object"), _get(fields, "date", str, "a date").strip()
    target, model, arch = _word(device, "target", TARGETS), _name(device, "model"), _name(device, "arch").lower()
    kernel, outcome = _name(fields, "kernel").lower(), _word(fields, "outcome", (*TRIALS, *VERDICTS))
    try:
        _timestamp(date)
    except (ValueError, OverflowError):
        raise BadValueError(f'"date" is {date!r:.40}; expected one such as 2026-01-31T12:00:00Z') from None
    if not 1 <= len(sizes := _integers(fields, "sizes")) <= _MOST_SIZES:
        raise BadValueError(f'"sizes" is {sizes!r:.60}; expected from 1 to {_MOST_SIZES} sizes')
    return Record(
        date,
        Identity(target, model, arch, _get(device, "threads", int, "a whole number")),
        kernel,
        _in_order(kernel, sizes),
        outcome,
        _seconds(fields, "seconds"),
        _seconds(fields, "default_seconds"),
        _integers(fields, "knobs"),
        _get(fields, "workload", dict, "an object"),
        str(fields.get("detail", "")),
    )


def is_torn(text: str) -> bool:
    """Whether a line is the beginning of a record, and no more. Its keys may be in any order."""
    begins = f'{{"format": {FORMAT}, "date"'
    own_key = rf'\{{\s*("format"\s*:\s*{FORMAT}\s*,\s*)?"({"|".join(Record._fields)})"'
    return begins.startswith(text) or (bool(re.match(own_key, text)) and text.count("{") > text.count("}"))


def scan(path: Path, may_be_torn: bool = False) -> list[tuple[str, Record | None]]:
    """Each line with its record, or with None if it is torn or malformed. One warning tells of those.

    A file that has only such lines is an error, unless they are all torn and it `may_be_torn`.
    """
    scanned: list[tuple[str, Record | None]] = []
    first, count = "", 0
    for place, text in jsonl.lines(path):
        try:
            scanned.append((text, parse(text)))
        except BadValueError as error:
            first, count = first or f"{place}: {error}", count + 1
            scanned.append((text, None))
    if count == len(scanned) > 0:
        all_torn = all(is_torn(text) for text, _ in scanned)
        if not (all_torn or any('"outcome"' in text.lower() for text, _ in scanned)):
            raise BadValueError(f"{path} holds something other than tuning records ({first})")
        if not (all_torn and may_be_torn):
            raise BadValueError(f"{path} holds no record that can be read: {first}")
    if count:
        others = f", and {count - 1} more" if count > 1 else ""
        warnings.warn(f"tvmops skips a line of a tuning log{others}: {first}", RuntimeWarning, stacklevel=2)
    return scanned


def read(paths: Iterable[Path]) -> list[Record]:
    """The records of some logs, the oldest first."""
    return sorted((record for path in paths for _, record in scan(path) if record), key=lambda record: record.time)


def distinct(found: Iterable[Record]) -> list[Record]:
    """Without repeats. The last of each stays, as that decides between records of one date."""
    return list({record.key(): record for record in reversed(list(found))}.values())[::-1]
