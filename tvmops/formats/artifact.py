"""What the cache or a bundle holds for one GPU kernel."""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
from typing import Any, NamedTuple

from tvmops.formats.plan import Launch, Plan

SUFFIX = ".zip"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _fields(given: dict[str, Any]) -> dict[str, Any]:
    return {name: _frozen(value) for name, value in given.items()}


class Artifact(NamedTuple):
    """A plan and the code of its kernels. It is stored as a ZIP file with a member for each field."""

    plan: Plan
    source: str
    #: For CUDA: what the driver loads, what the assembler said of it, and the PTX that it came from.
    binary: bytes = b""
    report: str = ""
    ptx: str = ""

    def shipped(self, as_ptx: bool = False) -> Artifact:
        """With no more than a device needs: the cubin, the PTX in its place, or OpenCL's source."""
        binary = self.ptx.encode() + b"\0" if as_ptx else self.binary
        return Artifact(self.plan, "" if binary else self.source, binary)

    def to_bytes(self) -> bytes:
        stored = io.BytesIO()
        with zipfile.ZipFile(stored, "w") as archive:
            for name, content in (self._asdict() | {"plan": json.dumps(dataclasses.asdict(self.plan))}).items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return stored.getvalue()

    @staticmethod
    def from_bytes(stored: bytes) -> Artifact:
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:
            fields, source, binary, report, ptx = map(archive.read, ("plan", "source", "binary", "report", "ptx"))
        plan = _fields(json.loads(fields))
        launches = tuple(Launch(**_fields(launch)) for launch in plan.pop("launches"))
        return Artifact(Plan(**plan, launches=launches), source.decode(), binary, report.decode(), ptx.decode())
