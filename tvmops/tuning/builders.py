"""Build candidates in parallel, in worker processes that keep the compiler loaded."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tvmops.errors import Error
from tvmops.formats.artifact import Artifact
from tvmops.formats.spec import KernelSpec, Knob
from tvmops.runtime import artifact, host, llvm, tuned
from tvmops.system import OWN, System
from tvmops.workers import Pool

_PATIENCE, _MOST_WORKERS = 300, 16


@functools.cache
def _launcher(family: str, portable: bool, system: System) -> bytes:
    from tvmops.compiler import toolchain

    return toolchain.object_file(llvm.LAUNCHER_SOURCE.read_text(), family, portable, system)


def build(spec: KernelSpec, portable: bool, system: System) -> bytes:
    """The kernel for `spec`, with all that it needs to run. Candidates stay out of the cache."""
    if spec.target != "llvm":
        return Artifact.from_bytes(artifact.build(spec)).shipped().to_bytes()
    from tvmops.compiler import entry, toolchain
    from tvmops.compiler import llvm as compiler

    (source, kernels), family = compiler.parts(spec, system=system), host.family(spec.arch)
    files = {"main.c": (entry.PREAMBLE + source).encode(), "kernels.o": kernels}
    return toolchain.link(files | {"launcher.o": _launcher(family, portable, system)}, family, portable, system)


class Builders:
    """With `portable`, what they build is for another machine."""

    def __init__(self, portable: bool, system: System = OWN) -> None:
        self.count, self._options = min(host.usable_cpus(), _MOST_WORKERS), (portable, system)
        self._pool = Pool(self.count)

    def build(self, specs: Sequence[KernelSpec]) -> list[bytes | Error]:
        """Each kernel, or what kept it from being built."""
        futures = [self._pool.submit(_PATIENCE, build, spec, *self._options) for spec in specs]
        return [error if isinstance(error := future.exception(), Error) else future.result() for future in futures]

    def knobs(self, spec: KernelSpec) -> tuple[Knob, ...]:
        """The knobs of a kernel."""
        return self._pool.submit(None, tuned.declared_now, spec).result()

    def close(self) -> None:
        self._pool.close()
