"""Compile the kernels of a bundle, and assemble its files."""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvmops.aot.contents import Contents, prefix
from tvmops.formats import manifest
from tvmops.formats.artifact import SUFFIX, Artifact
from tvmops.formats.buckets import Bucket
from tvmops.formats.manifest import Choice, Manifest
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import artifact, cache, host, llvm
from tvmops.version import VERSION

LIBRARY = "libtvmops.dylib" if platform.system() == "Darwin" else "libtvmops.so"


def _object(spec: KernelSpec) -> bytes:
    from tvmops.compiler import llvm

    source, kernels = llvm.parts(spec, prefix(spec))
    return source.encode() + b"\0" + kernels


def _place(spec: KernelSpec) -> tuple[str, str]:
    """The name and the suffix of a kernel in the cache."""
    return (f"{spec.name}.object", ".bin") if spec.target == "llvm" else (spec.name, SUFFIX)


def compile_kernel(spec: KernelSpec) -> bytes:
    """A GPU kernel's artifact, or a CPU kernel's C source and object file with a null between them.

    It goes through the cache, so a build that was interrupted goes on where it stopped.
    """
    (name, suffix), build = _place(spec), _object if spec.target == "llvm" else artifact.build
    return cache.fetch(name, spec, lambda: build(spec), Path.read_bytes, suffix)


def cached_kernel(spec: KernelSpec) -> bytes | None:
    """What `compile_kernel` gives, if the cache has it."""
    name, suffix = _place(spec)
    return cache.find(name, spec, Path.read_bytes, suffix)


def _link_flags(exports: Sequence[str], listing: Path) -> list[str]:
    """Flags that hide every symbol but `exports`, which they read from `listing`.

    TVM's objects define helpers such as ``__truncsfhf2``, which would else replace those of the program's own libgcc.
    """
    if platform.system() == "Darwin":
        listing.write_text("".join(f"_{name}\n" for name in exports))
        flags = ["-install_name", f"@rpath/{LIBRARY}", "-exported_symbols_list", str(listing)]
    else:
        listing.write_text(f"{{ global: {' '.join(f'{name};' for name in exports)} local: *; }};\n")
        # The library's threads outlive a call, so dlclose must leave its code in place.
        flags = ["-soname", LIBRARY, "-z", "nodelete", "-Bsymbolic", "--version-script", str(listing)]
    return [word for flag in flags for word in ("-Xlinker", flag)]


def _library(family: str, contents: Contents, compiled: Mapping[KernelSpec, bytes], header: str) -> bytes:
    from tvmops.aot import c_library
    from tvmops.compiler import entry, toolchain

    own = {arch: kernels for arch, kernels in contents.items() if host.family(arch) == family}
    parts = {prefix(spec): code.split(b"\0", 1) for spec, code in compiled.items() if host.family(spec.arch) == family}
    plans = entry.PREAMBLE + "".join(source.decode() for source, _ in parts.values())
    launcher = llvm.LAUNCHER_SOURCE.read_text()
    files: dict[str, str | bytes] = {"tvmops.h": header, "launcher.c": launcher}
    files["library.c"] = c_library.source(own, plans)
    files |= {f"{name}.o": kernels for name, (_, kernels) in parts.items()}
    with cache.scratch() as folder:
        flags = _link_flags(c_library.exports(own, header, launcher), folder / "exports")
        return toolchain.link(files, family, portable=True, flags=flags)


def _for_cpus(contents: Contents, compiled: Mapping[KernelSpec, bytes]) -> dict[str, bytes]:
    from tvmops.aot import c_header

    header = c_header.render(dict.fromkeys(form for kernels in contents.values() for form in kernels))
    libraries = {
        f"{family}/{LIBRARY}": _library(family, contents, compiled, header)
        for family in dict.fromkeys(map(host.family, contents))
    }
    return {"tvmops.h": header.encode(), **libraries}


def assemble(target: str, contents: Contents, compiled: Mapping[KernelSpec, bytes]) -> dict[str, bytes]:
    """The files of the bundle by their paths, given what `compile_kernel` made of each spec."""
    files = _for_cpus(contents, compiled) if target == "llvm" else {}
    if target == "cuda":
        newest = max(contents, key=lambda arch: int(arch.removeprefix("sm_")))
        contents = {**contents, newest.replace("sm_", "compute_"): contents[newest]}

    def choice(arch: str, bucket: Bucket, spec: KernelSpec) -> Choice:
        if target == "llvm":
            return Choice(bucket, dict(spec.knobs), f"{host.family(arch)}/{LIBRARY}", f"{prefix(spec)}_run")
        tuned = f".{prefix(spec)[-8:]}" if spec.knobs else ""
        name = f"{arch}/{spec.form.name}{tuned}{SUFFIX}"
        files[name] = Artifact.from_bytes(compiled[spec]).shipped(arch.startswith("compute")).to_bytes()
        return Choice(bucket, dict(spec.knobs), name)

    kernels = {
        arch: {form.name: [choice(arch, *each) for each in specs] for form, specs in forms.items()}
        for arch, forms in contents.items()
    }
    entries = {form.entry.name: manifest.signature(form.entry) for forms in contents.values() for form in forms}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    system = platform.system() if target == "llvm" else ""
    described = Manifest(VERSION, target, system, entries, kernels, checksums)
    return {**files, manifest.NAME: described.text().encode()}
