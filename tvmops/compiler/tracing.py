"""Run a compute."""

from __future__ import annotations

from tvmops.formats.spec import KernelSpec, Knob, Usage
from tvmops.lang import dialect
from tvmops.lang.graph import Graph, Step
from tvmops.runtime import host
from tvmops.schedules import axes, cpu, gpu
from tvmops.schedules.cpu import machine as cpu_machine
from tvmops.schedules.gpu import machine as gpu_machine


def trace(spec: KernelSpec, usage: Usage | None = None) -> tuple[Graph, list[Step]]:
    """Run the entry's compute, which gives its tensor expressions, grouped by loop pattern.

    With a `usage`, they are for the lean kernels of that.
    """
    graph, is_lean = Graph(spec, usage), usage is not None
    has_bfloat16 = spec.target == "llvm" and host.base(spec.arch) != spec.arch
    with dialect.speaking(dialect.Dialect(is_lean, is_lean and spec.target == "cuda", has_bfloat16)):
        steps = list(spec.entry.compute(graph))
    for step in steps:
        axes.check(step)
    return graph, steps


def knobs(spec: KernelSpec) -> tuple[Knob, ...]:
    """The knobs of the templates that the kernel is made of."""
    _, steps = trace(spec)
    if spec.target == "llvm":
        return cpu.knobs(steps, cpu_machine.machine_of(spec.arch))
    return gpu.knobs(steps, gpu_machine.machine_of(spec.target, spec.arch), spec.form.usages)
