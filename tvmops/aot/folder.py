"""Put a bundle in its folder, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from tvmops import system
from tvmops.errors import BadValueError
from tvmops.formats import manifest
from tvmops.formats.files import replacing


def _bundled_files(folder: Path) -> set[Path]:
    """What an earlier build put there. Its files may be damaged, since building again is how that is mended."""
    with contextlib.suppress(BadValueError, TypeError, KeyError):
        return {Path(name) for name in (manifest.NAME, *manifest.unchecked(folder)["files"])}
    return set()


def check(folder: Path) -> None:
    """Raise unless a bundle can take the place of `folder` with nothing else lost."""
    if folder.exists():
        if not folder.is_dir():
            raise BadValueError(f"{folder} is a file; expected a new or empty folder, or an earlier bundle")
        own = _bundled_files(folder)
        own |= {parent for path in own for parent in path.parents}
        for path in folder.rglob("*"):
            if (name := path.relative_to(folder)) not in own:
                raise BadValueError(
                    f"{folder} holds {name}, which is not part of a readable bundle; "
                    "expected a new or empty folder, or an earlier bundle and nothing else"
                )
        if os.path.ismount(folder) or folder == Path.cwd():
            what = "a mount point" if os.path.ismount(folder) else "the current folder"
            raise BadValueError(f"{folder} is {what}, which cannot be replaced in one step; name a folder inside it")
    parent = next(path for path in folder.parents if path.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise BadValueError(f"cannot write {folder}: {parent} is not a folder that can be written")


def _exchange(new: Path, folder: Path) -> None:
    """Swap two folders: in one step where the system can."""
    if system.exchange(new, folder):
        return
    aside = new.with_suffix(".earlier")
    with system.uninterrupted():
        try:
            folder.rename(aside)
        except PermissionError as error:
            raise BadValueError(
                f"cannot replace {folder} ({error.strerror}); end the programs that use it, or name another folder"
            ) from None
        try:
            new.rename(folder)
        except BaseException:
            aside.rename(folder)
            raise
        aside.rename(new)


def replace(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make `folder` hold these files, by their paths within it."""
    new = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.partial")
    try:
        for name, content in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(new / name) as file:
                file.write(content)
        check(folder)
        if folder.exists():
            shutil.copymode(folder, new)
            _exchange(new, folder)
        else:
            new.rename(folder)
    finally:
        shutil.rmtree(new, ignore_errors=True)
