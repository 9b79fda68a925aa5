"""The kernels of a bundle, and their names in its library."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from tvmops.formats.buckets import Bucket
from tvmops.formats.spec import Form, KernelSpec

#: By architecture and form: the kernel of each bucket.
Contents = Mapping[str, Mapping[Form, list[tuple[Bucket, KernelSpec]]]]


def prefix(spec: KernelSpec) -> str:
    """What the symbols of a CPU kernel begin with, so that many kernels fit one library."""
    return f"tvmops_k{hashlib.sha256(repr((spec.name, spec.knobs)).encode()).hexdigest()[:12]}"
