"""A plan: what an entry does with its kernels, as plain data that any target can compile or interpret."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

#: A constant, the name of a slot, or ``(operation, *operands)``. The operations are ``+ - * / min max``,
#: ``< > && ||`` and the choice ``?``, all on 64-bit integers that are not negative. A GPU's plan also has ``<<``,
#: the length in ``bits``, and ``==``, which may compare a number. An address counts as 1 there, unless it is 0.
Size: TypeAlias = "int | str | tuple[Size, ...]"

#: Slots that the launcher fills, ahead of the entry's parameters.
HEADER = ("launcher", "threads", "workspace")

#: In a GPU's plan: with this after its name, an address counts as its distance past a multiple of 16.
MISALIGNMENT = ".misalignment"

#: A derived slot that starts as 0. A kernel that sets it ends the plan, and the entry returns its value.
STATUS = "status"


@dataclass(frozen=True)
class Launch:
    """Run `kernel` once for each task, in any order."""

    kernel: str
    #: 0 skips the launch, which is how a plan picks a regime.
    tasks: Size
    #: The bytes of private memory that a task needs. On a GPU that is shared memory, beyond what the kernel declares.
    scratch: int = 0
    #: On a CPU: whether subnormal results may become 0, which spares some a slow path.
    flush_subnormals: bool = False
    #: On a GPU, a task is a block of this many threads.
    threads: int = 1
    #: On a GPU, the slots that the kernel takes, after the number of the launch's first task. An address takes two
    #: arguments: a pointer that is aligned to 16 bytes, and an offset in bytes that is -1 for the address 0.
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """Kernels read a frame of 8-byte slots: the header, the entry's parameters, then the derived sizes."""

    slots: tuple[str, ...]
    derived: tuple[tuple[str, Size], ...]
    #: Bytes shared by all launches of one call.
    workspace: Size
    launches: tuple[Launch, ...]
