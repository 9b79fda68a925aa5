"""Build a CPU kernel library from its spec."""

from __future__ import annotations

from typing import Any

import tvm

from tvmops.compiler import entry, toolchain, windows
from tvmops.compiler.tracing import trace
from tvmops.formats.plan import Plan
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import cache, host
from tvmops.schedules import cpu
from tvmops.schedules.cpu.machine import machine_of
from tvmops.system import LINUX, MACOS, OWN, WINDOWS, System

_TRIPLES = {LINUX: "{}-linux-gnu", MACOS: f"{{}}-apple-macosx{toolchain.MACOS_RELEASE}", WINDOWS: windows.TRIPLE}


def _target(arch: str, system: System) -> Any:
    triple = _TRIPLES[system].format(host.family(arch).replace("-", "_"))
    has_pairs = host.base(arch) != arch
    if host.family(arch) == "aarch64":
        machine: dict[str, Any] = {"mtriple": triple, "mattr": ["+neon", *["+bf16"] * has_pairs]}
    else:
        machine = {"mtriple": triple, "mcpu": host.base(arch), "mattr": ["+avx512bf16"] * has_pairs}
    # The loops come vectorised and unrolled, so level 3 only takes longer.
    return tvm.target.Target({"kind": "llvm", "opt-level": 2, **machine})


def schedule(spec: KernelSpec, prefix: str = "tvmops") -> tuple[dict[str, Any], Plan]:
    """The TIR functions of `spec` by name, and the plan that launches them."""
    return cpu.schedule(*trace(spec), machine_of(spec.arch), dict(spec.knobs), prefix)


def generate(spec: KernelSpec, prefix: str = "tvmops", system: System = OWN) -> tuple[Any, Plan]:
    """TVM's LLVM module for `spec`, and the plan that launches its functions.

    The schedules emit flat, vectorised TIR, so only intrinsics are left to lower. TVM's standard pipelines are
    avoided on purpose: they simplify floats as if they were real numbers, and narrow indices to 32 bits.
    """
    functions, plan = schedule(spec, prefix)
    target = _target(spec.arch, system)
    # A context of our own keeps the settings and instruments of other TVM code in this process out.
    with tvm.transform.PassContext():
        module = tvm.IRModule({name: function.with_attr("target", target) for name, function in functions.items()})
        return tvm.target.codegen.build_module(tvm.tirx.transform.LowerIntrin()(module), target), plan


def parts(spec: KernelSpec, prefix: str = "tvmops", system: System = OWN) -> tuple[str, bytes]:
    """The C source of the plan, less `entry.PREAMBLE`, and the object file. Their symbols begin with `prefix`."""
    module, plan = generate(spec, prefix, system)
    with cache.scratch() as folder:
        path = folder / "kernels.o"
        module.write_to_file(str(path))
        kernels = path.read_bytes()
    return entry.render(plan, prefix), windows.without_exports(kernels) if system == WINDOWS else kernels


def build(spec: KernelSpec) -> bytes:
    """The shared library for `spec`."""
    source, kernels = parts(spec)
    return toolchain.link({"main.c": entry.PREAMBLE + source, "kernels.o": kernels}, host.family(spec.arch))
