"""Relative paths in environment variables. Each is resolved once, so that a later change of folder changes nothing."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path


def _here() -> str:
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        # The folder was deleted, which must not keep absolute paths from working.
        return ""


#: The current folder when tvmops was imported.
AT_IMPORT = _here()
#: For each variable: its value, and the current folder when that value was first seen.
_origins = {
    name: (os.environ.get(name, ""), AT_IMPORT)
    for name in ("CC", "TVMOPS_BUNDLE", "TVMOPS_CACHE_DIR", "TVMOPS_RECORD", "TVMOPS_TUNING_LOGS")
}


def _origin(variable: str, value: str) -> str:
    if _origins[variable][0] != value:
        _origins[variable] = value, _here()
    return _origins[variable][1]


def _resolved(folder: str, text: str) -> Path:
    # Unlike `Path.expanduser`, this leaves the ~name of an unknown user as it is.
    return Path(folder, os.path.expanduser(text.strip()))  # noqa: PTH111


def one(variable: str, value: str) -> Path | None:
    """The path that `variable` names by its present `value`, or None if that is blank."""
    folder = _origin(variable, value)
    return _resolved(folder, value) if value.strip() else None


def several(variable: str, value: str) -> tuple[Path, ...]:
    """The same for a variable that lists paths."""
    folder = _origin(variable, value)
    return tuple(_resolved(folder, text) for text in value.split(os.pathsep) if text.strip())


def command(variable: str) -> list[str]:
    """The words of the command in `variable`. A program without a slash in its name is left for ``PATH`` to find."""
    value = os.environ.get(variable, "")
    folder, words = _origin(variable, value), shlex.split(value)
    return [str(_resolved(folder, words[0])), *words[1:]] if words and os.sep in words[0] else words


def origins() -> dict[str, tuple[str, str]]:
    """What a worker process must `inherit` to resolve the variables as this one does."""
    values = {name: os.environ.get(name, "") for name in _origins}
    return {name: (value, _origin(name, value)) for name, value in values.items()}


def inherit(given: Mapping[str, Sequence[str]]) -> None:
    """Take over the `origins` of the process that started this one."""
    _origins.update({name: (value, folder) for name, (value, folder) in given.items()})
