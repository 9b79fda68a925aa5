"""The bundles that this process takes kernels from."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import io
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from tvmops import system
from tvmops.errors import BadTypeError, BadValueError, SetupError
from tvmops.formats import jsonl, manifest
from tvmops.formats.buckets import PRODUCT, Bucket
from tvmops.formats.spec import Form
from tvmops.runtime import host, paths


class Code(Protocol):
    """A kernel that was built elsewhere."""

    def artifact(self) -> bytes:
        """For a GPU: the bytes of its `Artifact`."""

    def function(self) -> tuple[Callable[[bytes], int], ctypes.CDLL]:
        """For a CPU: the function that runs its plan, and a library with the launcher for it."""


def _checksum(path: Path, file: io.BufferedReader) -> str:
    """In a text file, git or an editor may have changed the white space at the ends of the lines."""
    if path.suffix in (".h", ".pc"):
        lines = jsonl.read_text(path, manifest.LARGEST).rstrip().split("\n")
        return hashlib.sha256("".join(f"{line.rstrip()}\n" for line in lines).encode()).hexdigest()
    return hashlib.file_digest(file, "sha256").hexdigest()


#: The checksum of each library that has been loaded, by the name that the loader knows.
_linked: dict[Path, str] = {}


class Bundle:
    """A folder that ``tvmops compile`` built, whose files match its manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, manifest.read(folder)
        self.libraries: dict[str, ctypes.CDLL] = {}
        for name in self.manifest.files:
            self.open(name).close()

    def open(self, name: str) -> IO[bytes]:
        """One of its files, checked."""
        path = self.folder / name
        try:
            # A pipe or a device would never end.
            if not stat.S_ISREG(path.stat().st_mode):
                raise BadValueError(f"{path} is not a regular file, and its bundle needs it")
            file = path.open("rb")
        except OSError as error:
            raise BadValueError(f"{path} cannot be read ({error.strerror}), and its bundle needs it") from None
        if _checksum(path, file) != self.manifest.files.get(name):
            file.close()
            raise BadValueError(f"{path} is truncated or altered, as it does not match the checksum in its manifest")
        file.seek(0)
        return file

    def best_for_cpu(self) -> str:
        """The architecture that this CPU uses, of an llvm bundle."""
        runs, held = host.architectures()[::-1], self.manifest.kernels
        if self.manifest.system != system.OWN.key:
            raise SetupError(
                f"{self.folder} was built for {system.name_of(self.manifest.system)}, and this is {system.OWN.name}; "
                f"build it again with --system {system.OWN.name.lower()}"
            )
        if not (arch := next((arch for arch in runs if arch in held), None)):
            raise SetupError(
                f"{self.folder} holds code for {', '.join(held)}, and this CPU runs only {', '.join(runs)}; "
                f"build it again with --arch {runs[0]}"
            )
        return arch

    def choices(self, form: Form, arch: str) -> list[tuple[Bucket, Code]]:
        """The code of each bucket of a kernel. There is none if the bundle lacks it, or has another signature."""
        choices = self.manifest.kernels.get(arch, {}).get(form.name, []) if _fits(self, form) else []
        if not {each.size for choice in choices for each in choice.bucket} <= {PRODUCT, *form.entry.sizes}:
            path = self.folder / manifest.NAME
            raise BadValueError(f"{path}: a bucket of {form.name} names a size that the kernel lacks")
        return [(choice.bucket, _Bundled(self, choice)) for choice in choices]

    def link(self) -> None:
        """Load an llvm bundle's library, which then outlasts any change to the folder."""
        kernels = self.manifest.kernels[self.best_for_cpu()]
        for name in {choice.file for choices in kernels.values() for choice in choices}:
            with self.open(name) as file:
                # The loader answers a name that it has seen with the library of that time.
                own, checksum = system.lasting_name(file) or self.folder / name, self.manifest.files[name]
                if _linked.get(own, checksum) != checksum:
                    raise SetupError(f"{own} has changed since this process loaded it; use a folder of another name")
                try:
                    self.libraries[name] = ctypes.CDLL(str(own))
                except OSError as error:
                    cause = str(error).replace(f"{own}: ", "").replace(str(own), name)
                    raise SetupError(f"{self.folder / name} cannot be loaded here: {cause}") from None
                _linked[own] = checksum


class _Bundled(NamedTuple):
    bundle: Bundle
    choice: manifest.Choice

    def artifact(self) -> bytes:
        with self.bundle.open(self.choice.file) as file:
            return file.read()

    def function(self) -> tuple[Callable[[bytes], int], ctypes.CDLL]:
        library = self.bundle.libraries[self.choice.file]
        try:
            return library[self.choice.symbol], library
        except AttributeError:
            path = self.bundle.folder / self.choice.file
            raise BadValueError(f"{path} lacks {self.choice.symbol!r}, which its manifest names") from None


def load(path: str | os.PathLike[str]) -> Bundle:
    """The bundle at `path`, ready to run. Calls do not take kernels from it until it is added."""
    bundle = Bundle(Path(path).expanduser().absolute())
    if bundle.manifest.target == "llvm":
        bundle.link()
    return bundle


_added: list[Bundle] = []


@functools.cache
def _named(folders: tuple[Path, ...]) -> list[Bundle]:
    try:
        return [*map(load, folders)]
    except (BadValueError, SetupError) as error:
        raise type(error)(f"TVMOPS_BUNDLE: {error}") from None


def add(path: str | os.PathLike[str]) -> None:
    """Put a bundle ahead of the others. It replaces an earlier one from the same folder."""
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"load_bundle: path is {type(path).__name__} {path!r:.40}; expected the name of a folder")
    bundle = load(path)
    _added[:] = [bundle, *(other for other in _added if other.folder != bundle.folder)]


def active() -> list[Bundle]:
    """Those from `add`, and then those that ``TVMOPS_BUNDLE`` lists."""
    return [*_added, *_named(paths.several("TVMOPS_BUNDLE", os.environ.get("TVMOPS_BUNDLE", "")))]


def _fits(bundle: Bundle, form: Form) -> bool:
    return bundle.manifest.entries.get(form.entry.name) == manifest.signature(form.entry)


def find(form: Form, target: str, archs: Sequence[str]) -> list[tuple[Bucket, Code]]:
    """The choices of the first bundle that has the kernel for one of `archs`, for the best of those."""
    for bundle in active():
        for arch in archs if bundle.manifest.target == target else ():
            if choices := bundle.choices(form, arch):
                return choices
    return []


def summary(form: Form, target: str) -> str:
    """Why `find` gave nothing."""
    reasons = []
    for bundle in active():
        archs = [arch for arch, kernels in bundle.manifest.kernels.items() if form.name in kernels]
        if bundle.manifest.target != target:
            reasons.append(f"{bundle.folder} is for {bundle.manifest.target}")
        elif archs and not _fits(bundle, form):
            has_formula = form.entry.formula or manifest.BEFORE_FORMULA in bundle.manifest.entries.get(
                form.entry.name, ""
            )
            other = "another formula" if has_formula else f"the signature of tvmops {bundle.manifest.tvmops}"
            reasons.append(f"{bundle.folder} has it with {other}")
        else:
            reasons.append(f"{bundle.folder} " + (f"has it only for {', '.join(archs)}" if archs else "lacks it"))
    return ", ".join(reasons) or "no bundle is loaded"
