"""Write a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def folder_fault(path: Path) -> str:
    """Why no file can be made at `path`, or "" if one can."""
    if not path.parent.is_dir():
        return f"{path.parent} {'is not a folder' if path.parent.exists() else 'does not exist'}"
    return "" if os.access(path.parent, os.W_OK) else f"{path.parent} is read-only"


@contextlib.contextmanager
def replacing(path: Path, is_durable: bool = True) -> Iterator[IO[bytes]]:
    """A new file, which takes the place and the permissions of `path` if the block ends without an error.

    One that `is_durable` has reached the disk by then.
    """
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
