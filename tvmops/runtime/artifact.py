"""Get a GPU kernel's artifact from the cache or the compiler."""

from __future__ import annotations

from pathlib import Path

from tvmops.formats.artifact import SUFFIX, Artifact
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import jit


def build(spec: KernelSpec) -> bytes:
    """Compile `spec`."""
    from tvmops.compiler import gpu

    return gpu.build(spec).to_bytes()


def fetch(spec: KernelSpec) -> Artifact:
    """The artifact for `spec`: from the cache, or else newly built."""
    return Artifact.from_bytes(jit.fetch(spec.name, spec, lambda: build(spec), Path.read_bytes, SUFFIX))
