"""Compile the kernels of a bundle, and assemble its files."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tvmops.aot.contents import Contents, prefix
from tvmops.formats import manifest
from tvmops.formats.artifact import SUFFIX, Artifact
from tvmops.formats.buckets import Bucket
from tvmops.formats.manifest import Choice, Manifest
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import artifact, cache, host, llvm
from tvmops.system import WINDOWS, System
from tvmops.version import VERSION

_PKG_CONFIG = """\
Name: tvmops
Description: Training operators compiled by TVM
Version: {version}
Cflags: -I${{pcfiledir}}/..
Libs: -L${{pcfiledir}} -ltvmops{search}
"""


def library_name(system: System) -> str:
    """The file of a bundle's C library."""
    return f"{'lib' * (system != WINDOWS)}tvmops{system.suffix}"


def _object(spec: KernelSpec, system: System) -> bytes:
    from tvmops.compiler import llvm

    source, kernels = llvm.parts(spec, prefix(spec), system)
    return source.encode() + b"\0" + kernels


def _place(spec: KernelSpec, system: System) -> tuple[str, object, str]:
    """The name, the identity and the suffix of a kernel in the cache."""
    return (f"{spec.name}.object", (spec, system.key), ".bin") if spec.target == "llvm" else (spec.name, spec, SUFFIX)


def compile_kernel(spec: KernelSpec, system: System) -> bytes:
    """A GPU kernel's artifact, or a CPU kernel's C source and object file with a null between them.

    It goes through the cache, so a build that was interrupted goes on where it stopped.
    """

    def build() -> bytes:
        return _object(spec, system) if spec.target == "llvm" else artifact.build(spec)

    name, identity, suffix = _place(spec, system)
    return cache.fetch(name, identity, build, Path.read_bytes, suffix)


def cached_kernel(spec: KernelSpec, system: System) -> bytes | None:
    """What `compile_kernel` gives, if the cache has it."""
    name, identity, suffix = _place(spec, system)
    return cache.find(name, identity, Path.read_bytes, suffix)


def _library(
    family: str, system: System, contents: Contents, compiled: Mapping[KernelSpec, bytes], header: str
) -> dict[str, bytes]:
    """The C library for one family of CPUs, and what a program needs to link it, by their names."""
    from tvmops.aot import c_library
    from tvmops.compiler import entry, toolchain, windows

    own = {arch: kernels for arch, kernels in contents.items() if host.family(arch) == family}
    parts = {prefix(spec): code.split(b"\0", 1) for spec, code in compiled.items() if host.family(spec.arch) == family}
    plans = entry.PREAMBLE + "".join(source.decode() for source, _ in parts.values())
    launcher = llvm.LAUNCHER_SOURCE.read_text()
    files: dict[str, str | bytes] = {"tvmops.h": header, "launcher.c": launcher}
    files["library.c"] = c_library.source(own, plans)
    files |= {f"{name}.o": kernels for name, (_, kernels) in parts.items()}
    name, exports = library_name(system), c_library.exports(own, header, launcher)
    # Windows looks for a DLL beside the program and on PATH.
    search = "" if system == WINDOWS else " -Wl,-rpath,${pcfiledir}"
    built = {
        name: toolchain.link(files, family, True, system, toolchain.Interface(name, exports)),
        "tvmops.pc": _PKG_CONFIG.format(version=VERSION, search=search).encode(),
    }
    return built | ({"tvmops.lib": windows.import_library(name, tuple(exports))} if system == WINDOWS else {})


def _for_cpus(system: System, contents: Contents, compiled: Mapping[KernelSpec, bytes]) -> dict[str, bytes]:
    from tvmops.aot import c_header

    header = c_header.render(dict.fromkeys(form for kernels in contents.values() for form in kernels))
    libraries = {
        f"{family}/{name}": content
        for family in dict.fromkeys(map(host.family, contents))
        for name, content in _library(family, system, contents, compiled, header).items()
    }
    return {"tvmops.h": header.encode(), **libraries}


def assemble(target: str, system: System, contents: Contents, compiled: Mapping[KernelSpec, bytes]) -> dict[str, bytes]:
    """The files of the bundle by their paths, given what `compile_kernel` made of each spec."""
    files = _for_cpus(system, contents, compiled) if target == "llvm" else {}
    if target == "cuda":
        newest = max(contents, key=lambda arch: int(arch.removeprefix("sm_")))
        contents = {**contents, newest.replace("sm_", "compute_"): contents[newest]}

    def choice(arch: str, bucket: Bucket, spec: KernelSpec) -> Choice:
        if target == "llvm":
            library = f"{host.family(arch)}/{library_name(system)}"
            return Choice(bucket, dict(spec.knobs), library, f"{prefix(spec)}_run")
        tuned = f".{prefix(spec)[-8:]}" if spec.knobs else ""
        name = f"{arch}/{spec.form.name}{tuned}{SUFFIX}"
        built, as_ptx = Artifact.from_bytes(compiled[spec]), arch.startswith("compute")
        files[name] = (artifact.for_later_gpus(spec, built) if as_ptx else built).shipped(as_ptx).to_bytes()
        return Choice(bucket, dict(spec.knobs), name)

    kernels = {
        arch: {form.name: [choice(arch, *each) for each in specs] for form, specs in forms.items()}
        for arch, forms in contents.items()
    }
    entries = {form.entry.name: manifest.signature(form.entry) for forms in contents.values() for form in forms}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    described = Manifest(VERSION, target, system.key if target == "llvm" else "", entries, kernels, checksums)
    return {**files, manifest.NAME: described.text().encode()}
