"""The names by which users ask for an architecture."""

from __future__ import annotations

import difflib

import tvm
from tvm.target import codegen

from tvmops.errors import BadValueError
from tvmops.runtime import host
from tvmops.schedules.cpu.machine import MACHINES
from tvmops.schedules.gpu.machine import machine_of

_ALIASES = {"amd64": "x86-64", "arm64": "aarch64", "x86-64-v1": "x86-64"}
#: LLVM's names for the flags of `host.x86_levels`, where they differ from those of Linux.
_FLAGS = {
    "sahf": "lahf_lm",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avx512bf16": "avx512_bf16",
}


def _instruction_set(given: str) -> str:
    """The best instruction set that a CPU runs, by its name in LLVM. The loader can check those, and nothing finer."""
    if given == "native":
        return host.architectures()[-1]
    name = given.replace("x86_64", "x86-64")
    if (name := _ALIASES.get(name, name)) in MACHINES:
        return name
    x86, arm = ({"kind": "llvm", "mtriple": f"{machine}-linux-gnu"} for machine in ("x86_64", "aarch64"))
    x86_names, arm_names = ([*map(str, codegen.llvm_get_cpu_archlist(tvm.target.Target(one)))] for one in (x86, arm))
    if name in x86_names:
        features = codegen.llvm_get_cpu_features(tvm.target.Target({**x86, "mcpu": name}))
        return host.x86_levels(" ".join(_FLAGS.get(str(feature), str(feature)) for feature in features))[-1]
    if name in arm_names:
        features = codegen.llvm_get_cpu_features(tvm.target.Target({**arm, "mcpu": name}))
        return host.arm_levels(" ".join(map(str, features)))[-1]
    close = "".join(f", such as {one}" for one in difflib.get_close_matches(name, x86_names + arm_names, 1))
    expected = f"{', '.join(MACHINES)}, native or LLVM's name of a CPU{close}"
    raise BadValueError(f"the architecture is {given!r}; expected {expected}")


def architecture(target: str, given: str) -> str:
    """The architecture that a user's name stands for."""
    name = given.strip().lower()
    if target == "llvm":
        return _instruction_set(name)
    machine_of(target, name)
    return name
