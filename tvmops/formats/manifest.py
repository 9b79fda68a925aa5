"""The manifest of a bundle. The manual describes its format."""

from __future__ import annotations

import hashlib
import json
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tvmops.errors import BadValueError
from tvmops.formats import jsonl
from tvmops.formats.buckets import Bucket, Range
from tvmops.formats.spec import Entry

NAME, FORMAT = "manifest.json", 1
KIND = "tvmops bundle"
BEFORE_FORMULA = " | "
LARGEST = 16 << 20
#: What names consist of. They are printed, opened and looked up in libraries.
_WORD = r"[A-Za-z0-9_+!][A-Za-z0-9_+!.-]{0,199}"
_PATH, _KERNEL = rf"{_WORD}(/{_WORD}){{0,7}}", rf"(?=[^.]+(\.[^.]+){{3}}){_WORD}"


class Choice(NamedTuple):
    """The code of one kernel for one bucket."""

    bucket: Bucket
    knobs: dict[str, int]
    file: str
    #: For llvm: the function in that library.
    symbol: str = ""


def signature(entry: Entry) -> str:
    """The slots that an entry's kernels take, and for a user's operator its formula."""
    slots = " ".join(f"{name}:{letter}" for name, letter in entry.slots().items())
    return f"{slots}{BEFORE_FORMULA}{entry.formula}" if entry.formula else slots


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


def _malformed(what: str, value: Any) -> BadValueError:
    return BadValueError(f"{what} cannot be {value!r:.60}; build the bundle again")


def _typed(what: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise _malformed(what, value)
    return value


def _text(what: str, value: Any, pattern: str = _WORD) -> str:
    if not re.fullmatch(pattern, _typed(what, value, str)):
        raise _malformed(what, value)
    return str(value)


def _range(given: Any) -> Range:
    if [*map(type, _typed("a range", given, list))] not in ([str, int, int], [str, int, type(None)]):
        raise _malformed("a range", given)
    return Range(*given)


def _choice(given: Any, files: dict[str, str]) -> Choice:
    if (file := _typed('"file"', _typed("a choice", given, dict).get("file"), str)) not in files:
        raise BadValueError(f'a kernel is in {file!r:.60}, which "files" lacks; build the bundle again')
    bucket = tuple(map(_range, _typed('"bucket"', given.get("bucket"), list)))
    knobs, symbol = _typed('"knobs"', given.get("knobs"), dict), _text('"symbol"', given.get("symbol"), f"({_WORD})?")
    return Choice(bucket, knobs, file, symbol)


def _kernels(given: Any, files: dict[str, str]) -> dict[str, list[Choice]]:
    found = {}
    for name, listed in _typed("an architecture's kernels", given, dict).items():
        choices = [_choice(each, files) for each in _typed(_text("a kernel's name", name, _KERNEL), listed, list)]
        if not choices or choices[-1].bucket:
            raise BadValueError(f"{name} lacks a last choice that takes every shape; build the bundle again")
        found[name] = choices
    return found


def _manifest(fields: dict[str, Any]) -> Manifest:
    jsonl.check_format(fields.get("format"), FORMAT)
    if fields.pop("checksum", None) != _checksum(fields):
        raise BadValueError("was altered, as it does not match its checksum; build the bundle again")
    entries, kernels, files = (_typed(f'"{key}"', fields.get(key), dict) for key in ("entries", "kernels", "files"))
    for name in files:
        if not re.fullmatch(_PATH, name):
            raise BadValueError(f"names a file outside its folder, or one that no bundle has: {name!r:.60}")
    return Manifest(
        _text('"tvmops"', fields.get("tvmops")),
        _text('"target"', fields.get("target")),
        _text('"system"', fields.get("system"), f"({_WORD})?"),
        entries,
        {_text("an architecture", arch): _kernels(named, files) for arch, named in kernels.items()},
        files,
    )


def _locate(folder: Path) -> Path:
    """The manifest's file."""
    path = folder / NAME
    try:
        if not stat.S_ISDIR(folder.stat().st_mode):
            hint = "the folder that holds it" if folder.name == NAME else "the folder that tvmops compile built"
            raise BadValueError(f"{folder} is a file and not a folder; expected {hint}")
        if not path.exists():
            raise BadValueError(f"{folder} is not a bundle: it has no {NAME}")
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadValueError(f"{path} is not a regular file, and its bundle needs it")
    except FileNotFoundError:
        raise BadValueError(f"{folder} does not exist; expected the folder of a bundle") from None
    except OSError as error:
        raise BadValueError(f"{error.filename} cannot be read: {error.strerror}") from None
    return path


def unchecked(folder: Path) -> dict[str, Any]:
    """The JSON of the manifest in `folder`, of any format."""
    path = _locate(folder)
    text = jsonl.read_text(path, LARGEST)
    try:
        fields = jsonl.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadValueError(
            f"{path}:{error.lineno}: is truncated or is not JSON ({cause}); delete the bundle and build it again"
        ) from None
    except BadValueError as error:
        raise BadValueError(f"{path}: {error}") from None
    if not isinstance(fields, dict) or fields.get("kind") != KIND:
        raise BadValueError(f'{path}: is not the manifest of a tvmops bundle, as it lacks "kind": "{KIND}"')
    return fields


def read(folder: Path) -> Manifest:
    """The manifest of the bundle in `folder`."""
    fields = unchecked(folder)
    try:
        return _manifest(fields)
    except BadValueError as error:
        raise BadValueError(f"{folder / NAME}: {error}") from None
