"""The manifest of a bundle. The manual describes its format."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tvmops.errors import BadValueError
from tvmops.runtime import jsonl
from tvmops.runtime.buckets import Bucket, Range
from tvmops.runtime.spec import Entry

NAME, FORMAT = "manifest.json", 1
KIND = "tvmops bundle"


class Choice(NamedTuple):
    """The code of one kernel for one bucket."""

    bucket: Bucket
    knobs: dict[str, int]
    file: str
    #: For llvm: the function in that library.
    symbol: str = ""


def signature(entry: Entry) -> str:
    """The slots that an entry's kernels take."""
    return " ".join(f"{name}:{letter}" for name, letter in entry.slots().items())


def _checksum(fields: dict[str, Any]) -> str:
    """Of the content, so that line endings and indentation do not matter."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@dataclass(frozen=True)
class Manifest:
    """What a bundle holds."""

    #: The release that built it.
    tvmops: str
    target: str
    #: The operating system of an llvm bundle's libraries.
    system: str
    #: The signature of each entry, by its name.
    entries: dict[str, str]
    #: By architecture and then by kernel: the choices, of which the first whose bucket holds is run.
    kernels: dict[str, dict[str, list[Choice]]]
    #: The SHA-256 of each file, by its path within the bundle.
    files: dict[str, str]

    def text(self) -> str:
        kernels = {
            arch: {name: [choice._asdict() for choice in choices] for name, choices in named.items()}
            for arch, named in self.kernels.items()
        }
        fields = {"kind": KIND, "format": FORMAT, **vars(self), "kernels": kernels}
        return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1) + "\n"


def _choice(fields: dict[str, Any]) -> Choice:
    return Choice(tuple(Range(*each) for each in fields["bucket"]), fields["knobs"], fields["file"], fields["symbol"])


def _parse(text: str) -> Manifest:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadValueError(
            f"is truncated or is not JSON ({str(error)[:80]}); delete the bundle and build it again"
        ) from None
    if not isinstance(fields, dict) or fields.get("kind") != KIND:
        raise BadValueError("is not the manifest of a tvmops bundle")
    jsonl.check_format(fields.get("format"), FORMAT)
    if fields.pop("checksum", None) != _checksum(fields):
        raise BadValueError("was altered, as it does not match its checksum; build the bundle again")
    try:
        kernels = {
            arch: {name: [*map(_choice, choices)] for name, choices in named.items()}
            for arch, named in fields["kernels"].items()
        }
        files = dict(fields["files"])
        if any(path.is_absolute() or ".." in path.parts for path in map(PurePosixPath, files)):
            raise BadValueError("names a file outside its folder")
        return Manifest(fields["tvmops"], fields["target"], fields["system"], dict(fields["entries"]), kernels, files)
    except (KeyError, TypeError, AttributeError) as error:
        raise BadValueError(f"lacks a part of its format ({error}); build the bundle again") from None


def read(folder: Path) -> Manifest:
    """The manifest of the bundle in `folder`."""
    path = folder / NAME
    if not path.is_file():
        hint = "; expected the folder that holds it" if folder.name == NAME else ""
        raise BadValueError(f"{folder} is not a bundle: it has no {NAME}{hint}")
    text = jsonl.read_text(path)
    try:
        return _parse(text)
    except BadValueError as error:
        raise BadValueError(f"{path}: {error}") from None
