"""Generate the CUDA C or OpenCL C of a spec, and build its artifact."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import tvm

from tvmops.compiler.tracing import trace
from tvmops.formats.artifact import Artifact
from tvmops.formats.plan import Plan
from tvmops.formats.spec import SIMPLE, KernelSpec
from tvmops.schedules import gpu
from tvmops.schedules.gpu import warpgroups
from tvmops.schedules.gpu.machine import VECTOR_BYTES, machine_of
from tvmops.schedules.gpu.operands import HELPER

PRELUDES = Path(__file__).with_name("preludes")
_FUNCTION, _KERNEL = 0, 2  # TVM's calling conventions


def schedule(spec: KernelSpec) -> tuple[dict[str, Any], Plan]:
    """The TIR functions of `spec` by name, and the plan that launches them."""
    machine, traced = machine_of(spec.target, spec.arch), functools.partial(trace, spec)
    return gpu.schedule(traced, spec.form.usages, machine, dict(spec.knobs))


def _print(functions: dict[str, Any], spec: KernelSpec) -> str:
    """TVM's source for `functions`. No pass runs on them, for the reasons that `llvm.generate` gives."""
    # The source does not depend on the architecture, and TVM does not know the newest ones.
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"} if spec.target == "cuda" else "opencl")
    module = tvm.IRModule()
    for name, function in functions.items():
        # TVM's OpenCL generator takes nothing but kernels.
        convention = _FUNCTION if name.startswith(HELPER) and spec.target == "cuda" else _KERNEL
        module[name] = function.with_attr({"global_symbol": name, "calling_conv": convention, "target": target})
    with tvm.transform.PassContext():
        return str(tvm.target.codegen.build_module(module, target).inspect_source())


def _group_product(dtype: str, count: int) -> str:
    """``wgmma`` on `count` sums of a thread. Assembly has to name each."""
    kind, sums = {"float16": "f16", "bfloat16": "bf16"}[dtype], range(count)
    return f"""\
template <int left_turned, int right_turned>
INLINE void group_product(uint64_t left, uint64_t right, {", ".join(f"float &s{n}" for n in sums)}) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} "
               "{{{", ".join(f"%{n}" for n in sums)}}}, %{count}, %{count + 1}, 1, 1, 1, %{count + 2}, %{count + 3};"
               : {", ".join(f'"+f"(s{n})' for n in sums)}
               : "l"(left), "l"(right), "n"(left_turned), "n"(right_turned));
}}
"""


def generate(spec: KernelSpec) -> tuple[str, Plan]:
    """The source for `spec`, and the plan that launches its kernels."""
    functions, plan = schedule(spec)
    text, parts = _print(functions, spec), [(PRELUDES / f"{name}.h").read_text() for name in (spec.target, "streams")]
    # TVM has no pragma for a loop that it prints with `while`.
    text = text.replace("ROLLED();", "#pragma unroll 1" * (spec.target == "cuda"))
    if spec.target == "cuda":
        # TVM's own preamble takes ten times as long to compile as the kernels.
        text = text[text.index('extern "C" __') :].replace('extern "C" __device__', "static __device__ __noinline__")
        # TVM has no parameter that is a structure.
        text = re.sub(r"int64_t (packed_([0-9]+))", r"const __grid_constant__ Packed<\2> \1", text)
        if "multiply_" in text:
            parts.append((PRELUDES / "pipeline.h").read_text())
        if "multiply_in_group" in text:
            columns = dict(spec.knobs).get(warpgroups.COLUMNS.name, warpgroups.COLUMNS.default)
            parts += [(PRELUDES / "warpgroups.h").read_text(), _group_product(spec.dtype, columns // 2)]
        if "wmma" in text:
            parts.append("#include <cuda_bf16.h>\n#include <mma.h>\n")
        if "nv_bfloat16" in text and not dict(spec.knobs).get(SIMPLE.name):
            parts.append((PRELUDES / "fragments.h").read_text())
            text = text.replace("nvcuda::wmma::load_matrix_sync", "load_fragment")
    else:
        text = re.sub(rf"__kernel (\w+ {HELPER})", r"__attribute__((noinline)) \1", text)
        # TVM casts the result of a call to a pointer without an address space.
        text = text.replace("(uchar*)either(", "either(")
        # TVM declares shared arrays with no more than the alignment of their elements.
        text = re.sub(r"(__local \w+ \w+\[[0-9]+\]);", rf"\1 __attribute__((aligned({VECTOR_BYTES})));", text)
        if not machine_of(spec.target, spec.arch).float64:
            parts.append((PRELUDES / "float64.h").read_text())
    return "\n".join([*parts, text]), plan


def build(spec: KernelSpec) -> Artifact:
    """The artifact for `spec`. An OpenCL one holds only source, which each device's driver compiles."""
    source, plan = generate(spec)
    if spec.target == "opencl":
        return Artifact(plan, source)
    from tvmops.compiler import nvrtc

    # The suffix allows the instructions that later GPUs lack.
    arch = f"{spec.arch}a" if "wgmma" in source else spec.arch
    compiled = nvrtc.compile_source(source, arch)
    if spilling := re.findall(r"properties for (\w+)\n.*, [1-9][0-9]* bytes spill stores", compiled.report):
        # A long formula does better with fewer resident blocks than with its values in memory.
        source = re.sub(rf"(__launch_bounds__\([0-9]+), [0-9]+(\) ({'|'.join(spilling)})\()", r"\1, 1\2", source)
        compiled = nvrtc.compile_source(source, arch)
    return Artifact(plan, source, compiled.cubin, compiled.report, compiled.ptx)
