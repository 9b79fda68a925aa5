"""Get a GPU kernel's artifact from the cache or the compiler."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from tvmops.formats.artifact import SUFFIX, Artifact
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import cache, jit


def build(spec: KernelSpec) -> bytes:
    """Compile `spec`."""
    from tvmops.compiler import gpu

    return gpu.build(spec).to_bytes()


def fetch(spec: KernelSpec) -> Artifact:
    """The artifact for `spec`: from the cache, or else newly built."""
    return Artifact.from_bytes(jit.fetch(spec.name, spec, lambda: build(spec), Path.read_bytes, SUFFIX))


def for_later_gpus(spec: KernelSpec, built: Artifact) -> Artifact:
    """`built`, or if it uses the warpgroups that only sm_90 has, the same kernel without them."""
    if "wgmma" not in built.ptx:
        return built
    knobs = tuple(sorted((dict(spec.knobs) | {"group_columns": 0}).items()))
    return Artifact.from_bytes(
        cache.fetch(
            spec.name, (spec, "PTX"), lambda: build(dataclasses.replace(spec, knobs=knobs)), Path.read_bytes, SUFFIX
        )
    )
