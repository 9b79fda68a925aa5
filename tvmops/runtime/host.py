"""What this machine's CPU can run, and how many threads a call may use."""

from __future__ import annotations

import functools
import os
import platform
import sys

from tvmops import system
from tvmops.errors import BadValueError, SetupError

MAX_THREADS = 1024

# The levels of the x86-64 psABI, with the flags that each adds, as Linux names them.
_X86_LEVELS = {
    "x86-64-v2": "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
    "x86-64-v4-bf16": "avx512_bf16",
}
#: Ends the name of an architecture that adds a dot product of bfloat16 pairs to another, and nothing else.
_PAIRS = "-bf16"


def cpu_name() -> str:
    """The CPU's name, with the numbers of its design: a virtual machine may give several designs one name."""
    name = system.cpu().name or platform.processor() or platform.machine()
    design = ", ".join(f"{word} {number}" for word, number in system.cpu().design.items())
    return f"{name} ({design})" if design else name


def family(arch: str) -> str:
    """The least of the architectures that can share a library with `arch`."""
    return "x86-64" if arch.startswith("x86-64") else base(arch)


def base(arch: str) -> str:
    """`arch` without its instructions for bfloat16. Most kernels are the same for the two."""
    return arch.removesuffix(_PAIRS)


def arm_levels(flags: str) -> list[str]:
    """The 64-bit Arm levels that a CPU with these flags runs, best last."""
    return ["aarch64", f"aarch64{_PAIRS}"][: 1 + ("bf16" in flags.split())]


def x86_levels(flags: str) -> list[str]:
    """The x86-64 levels that a CPU with these flags runs, best last."""
    levels = ["x86-64"]
    for level, needed in _X86_LEVELS.items():
        if not set(needed.split()) <= set(flags.split()):
            break
        levels.append(level)
    return levels


def architectures() -> list[str]:
    """The instruction sets that this CPU runs, best last.

    They come from the CPU's flags and not from its model, because a hypervisor may switch features off.
    """
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return arm_levels(system.cpu().flags)
    if machine in ("x86_64", "amd64"):
        return x86_levels(system.cpu().flags)
    raise SetupError(f"tvmops has kernels for x86-64 and aarch64, but this machine is {machine}")


@functools.cache
def usable_cpus() -> int:
    """The CPUs that this process may use, within its affinity mask and its container's quota."""
    try:
        import loky
    except ModuleNotFoundError:
        # The manual's install of the runtime alone promises to need nothing but NumPy and ml_dtypes.
        return min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, MAX_THREADS)
    return min(int(loky.cpu_count()), MAX_THREADS)


@functools.cache
def requested_threads() -> int:
    """The value of ``TVMOPS_NUM_THREADS``, or 0 where it is not set."""
    text = os.environ.get("TVMOPS_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise BadValueError(f"TVMOPS_NUM_THREADS is {text!r}; expected a whole number from 1 to {MAX_THREADS}")
    return int(text or 0)


def torch_threads() -> int:
    """The size of PyTorch's team, or 0 until it has been imported."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", int)()
    return count if count < MAX_THREADS else MAX_THREADS


def thread_count() -> int:
    """How many threads the next call may use."""
    return requested_threads() or torch_threads() or usable_cpus()
