"""Make a kit compress well. Its kernels are much alike, which its own compression sees only if each is left plain."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tvmops.formats import manifest

#: The kit's test of the driver's own compiler needs the PTX of these kernels, and no others.
_WITH_PTX = ("mul.", "softmax_cross_entropy.", "layout.")


def _plain(content: bytes) -> bytes:
    """A ZIP file, with nothing in it compressed at any depth."""
    if not content.startswith(b"PK"):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(stored := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), _plain(old.read(name)))
    return stored.getvalue()


def _relist(bundle: Path, old: manifest.Manifest) -> None:
    kernels = {
        arch: {name: one for name, one in named.items() if not arch.startswith("compute") or name.startswith(_WITH_PTX)}
        for arch, named in old.kernels.items()
    }
    kept = {choice.file for named in kernels.values() for choices in named.values() for choice in choices}
    for name in old.files.keys() - kept:
        (bundle / name).unlink()
    files = {name: hashlib.sha256((bundle / name).read_bytes()).hexdigest() for name in sorted(kept)}
    (bundle / manifest.NAME).write_text(dataclasses.replace(old, kernels=kernels, files=files).text())


def prepare(kit: Path, targets: Sequence[str]) -> None:
    """Rewrite the bundles and the batches of a kit that is filled."""
    manifests = {target: manifest.read(kit / target) for target in targets}
    for path in kit.rglob("*.zip"):
        path.write_bytes(_plain(path.read_bytes()))
    for target, old in manifests.items():
        _relist(kit / target, old)
