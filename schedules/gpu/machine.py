"""What the templates need to know of a GPU."""

from __future__ import annotations

import re
from typing import NamedTuple

from tvmops import dtypes
from tvmops.errors import BadValueError
from tvmops.formats.spec import Knob

#: The bytes that a thread moves at once.
VECTOR_BYTES = 16


class Machine(NamedTuple):
    """The features of a device that change the code."""

    #: The most threads in a block.
    threads: int
    #: The threads that can exchange registers, which is 1 where the language has no way to.
    warp: int
    #: Without it, the few float64 values of a narrower kernel are computed with integers.
    float64: bool
    #: The types that tensor cores multiply.
    tensor_types: tuple[str, ...]
    #: Whether it has ``wgmma``.
    has_warpgroups: bool = False

    @property
    def has_shuffles(self) -> bool:
        return self.warp > 1

    @property
    def has_pipeline(self) -> bool:
        """Whether it has ``cp.async``, which came together with bfloat16."""
        return "bfloat16" in self.tensor_types

    def threads_knob(self, name: str, most: int = 512) -> Knob:
        """A choice of the threads in a block."""
        choices = tuple(count for count in (64, 128, 256, 512) if count <= min(most, self.threads)) or (self.threads,)
        return Knob(name, min(256, self.threads), choices)


def machine_of(target: str, arch: str) -> Machine:
    """The machine that an architecture's name stands for."""
    if target == "cuda" and (match := re.fullmatch(r"sm_([0-9]{2,3})", arch)) and int(match[1]) >= 75:
        return Machine(1024, 32, True, dtypes.HALVES if int(match[1]) >= 80 else ("float16",), arch == "sm_90")
    if target == "opencl" and (match := re.fullmatch(r"group(16|32|64|128|256)(-nofp64)?", arch)):
        return Machine(int(match[1]), 1, not match[2], ())
    expected = "sm_75 or later" if target == "cuda" else "group16, group32, ... group256, with or without -nofp64"
    raise BadValueError(f"the architecture is {arch!r}; expected {expected} for {target}")
