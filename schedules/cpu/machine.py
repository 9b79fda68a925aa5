"""The vector registers of each instruction set."""

from __future__ import annotations

from typing import NamedTuple

from tvmops import dtypes
from tvmops.errors import BadValueError

CACHE_LINE = 64


class Machine(NamedTuple):
    """What the templates need to know of a CPU."""

    vector_bytes: int
    registers: int
    #: LLVM's name for its dot product of bfloat16 pairs, for vectors of some ``{bits}``.
    pair_intrinsic: str = ""

    def lanes(self, dtype: str) -> int:
        """The elements in one register."""
        return self.vector_bytes // dtypes.ITEMSIZE[dtype]


MACHINES = {
    "x86-64": Machine(16, 16),
    "x86-64-v2": Machine(16, 16),
    "x86-64-v3": Machine(32, 16),
    "x86-64-v4": Machine(64, 32),
    "x86-64-v4-bf16": Machine(64, 32, "llvm.x86.avx512bf16.dpbf16ps.{bits}"),
    "aarch64": Machine(16, 32),
    "aarch64-bf16": Machine(16, 32, "llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
}


def machine_of(arch: str) -> Machine:
    """The machine that an architecture's name stands for."""
    if arch not in MACHINES:
        raise BadValueError(f"the architecture is {arch!r}; expected one of {', '.join(MACHINES)} for llvm")
    return MACHINES[arch]
