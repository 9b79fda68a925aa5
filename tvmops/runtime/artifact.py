"""What the cache holds for one GPU kernel."""

from __future__ import annotations

import base64
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from tvmops.runtime import cache
from tvmops.runtime.plan import Launch, Plan
from tvmops.runtime.spec import KernelSpec


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


class Artifact(NamedTuple):
    """A plan and the code of its kernels."""

    plan: Plan
    source: str
    #: For CUDA: the cubin, and what the assembler said of it.
    binary: bytes = b""
    report: str = ""

    def to_bytes(self) -> bytes:
        fields = [dataclasses.astuple(self.plan), self.source, base64.b64encode(self.binary).decode(), self.report]
        return json.dumps(fields).encode()

    @staticmethod
    def read(path: Path) -> Artifact:
        (slots, derived, workspace, launches), source, binary, report = _frozen(json.loads(path.read_bytes()))
        plan = Plan(slots, derived, workspace, tuple(Launch(*launch) for launch in launches))
        return Artifact(plan, source, base64.b64decode(binary), report)


def fetch(spec: KernelSpec) -> Artifact:
    """The artifact for `spec`: from the cache, or else newly built."""

    def build() -> bytes:
        from tvmops.compiler import gpu

        return gpu.build(spec).to_bytes()

    return cache.fetch(spec.name, spec, build, Artifact.read, ".json")
