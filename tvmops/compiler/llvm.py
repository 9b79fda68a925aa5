"""Build a CPU kernel library from its spec."""

from __future__ import annotations

import platform
from typing import Any

import tvm

from tvmops.compiler import entry, toolchain
from tvmops.compiler.tracing import trace
from tvmops.errors import BadValueError
from tvmops.runtime.plan import Plan
from tvmops.runtime.spec import KernelSpec
from tvmops.schedules import cpu
from tvmops.schedules.cpu.machine import MACHINES


def _target(arch: str) -> Any:
    system = "apple-darwin" if platform.system() == "Darwin" else "linux-gnu"
    if arch == "aarch64":
        machine: dict[str, Any] = {"mtriple": f"aarch64-{system}", "mattr": ["+neon"]}
    else:
        machine = {"mtriple": f"x86_64-{system}", "mcpu": arch}
    # The loops come vectorised and unrolled, so level 3 only takes longer.
    return tvm.target.Target({"kind": "llvm", "opt-level": 2, **machine})


def schedule(spec: KernelSpec) -> tuple[dict[str, Any], Plan]:
    """The TIR functions of `spec` by name, and the plan that launches them."""
    if spec.arch not in MACHINES:
        raise BadValueError(f"the architecture is {spec.arch!r}; expected one of {', '.join(MACHINES)} for llvm")
    return cpu.schedule(*trace(spec), MACHINES[spec.arch], dict(spec.knobs))


def generate(spec: KernelSpec) -> tuple[Any, Plan]:
    """TVM's LLVM module for `spec`, and the plan that launches its functions.

    The schedules emit flat, vectorised TIR, so only intrinsics are left to lower. TVM's standard pipelines are
    avoided on purpose: they simplify floats as if they were real numbers, and narrow indices to 32 bits.
    """
    functions, plan = schedule(spec)
    target = _target(spec.arch)
    # A context of our own keeps the settings and instruments of other TVM code in this process out.
    with tvm.transform.PassContext():
        module = tvm.IRModule({name: function.with_attr("target", target) for name, function in functions.items()})
        return tvm.target.codegen.build_module(tvm.tirx.transform.LowerIntrin()(module), target), plan


def build(spec: KernelSpec) -> bytes:
    """The shared library for `spec`."""
    module, plan = generate(spec)
    return toolchain.link(entry.render(plan), module.write_to_file)
