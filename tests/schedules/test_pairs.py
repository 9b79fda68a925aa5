"""The instructions for bfloat16: their assembly, their logic through a stand-in, and Arm's under QEMU."""

import platform
import re
import subprocess
from unittest import mock

import numpy as np
import pytest

import tvmops
from bundle_helpers import command_here, qemu
from helpers import assert_accurate, assert_same, knob_choices, loading, normal, spec_of, sweep
from products import REGIMES, in_every_order, slots, whole_numbers
from tvmops.aot import selection
from tvmops.checks.suite import Case, real, stored
from tvmops.compiler import llvm as compiler
from tvmops.compiler import toolchain
from tvmops.formats import manifest
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import host, llvm, tuned
from tvmops.schedules.cpu.machine import MACHINES
from tvmops.schedules.cpu.matmul import pairs

X86, ARM, HOST = "x86-64-v4-bf16", "aarch64-bf16", host.architectures()[-1]
on_linux = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux's assembly syntax or QEMU")


def assembly(arch, operator="mul", step="forward", dtype="bfloat16", **knobs):
    form = spec_of(operator, step, "general", dtype, "llvm", arch).form
    return compiler.generate(KernelSpec(*form, "llvm", arch, tuple(knobs.items())))[0].inspect_source("asm")


@on_linux
@pytest.mark.parametrize(
    ("arch", "instruction", "stack"), [(X86, r"vdpbf16ps.*%zmm", "%rsp"), (ARM, r"bfdot\s", "[sp")]
)
def test_the_inner_loop_is_the_instruction_with_its_sums_in_registers(arch, instruction, stack):
    blocks = re.split(r"^\.LBB\w+:", assembly(arch), flags=re.MULTILINE)
    loop = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    lines = re.split(r"^\s+(?:j\w+|b\.\w+|cbn?z)\s", loop, flags=re.MULTILINE)[0].strip().splitlines()
    lines = [line for line in lines if not line.strip().startswith(".")]
    assert sum(bool(re.search(instruction, line)) for line in lines) == 6 * 4 * 4 > len(lines) / 2
    assert not [line for line in lines if stack in line]


@pytest.mark.slow
def test_only_two_bfloat16_factors_take_the_instruction_and_a_knob_turns_it_off():
    assert "dpbf16" in assembly(X86, "linear_cross_entropy", "project")
    assert "dpbf16" in assembly(X86, "linear_cross_entropy", "accumulate_rounded")
    assert "dpbf16" not in assembly(X86, "linear_cross_entropy", "accumulate")
    assert "dpbf16" not in assembly(X86, dtype="float16")
    assert "dpbf16" not in assembly(X86, matmul_pairs=0)
    assert "vdpbf16ps" in assembly(X86, vector_bytes=32)


@pytest.mark.parametrize(("arch", "instruction"), [(X86, "vcvtne"), (ARM, "bfcvt")])
def test_a_loss_rounds_with_the_instruction_and_a_bundle_holds_that_kernel(arch, instruction):
    loss = spec_of("sigmoid_cross_entropy_with_logits", "gradient", "dense-plain", "bfloat16", "llvm", arch)
    text = compiler.generate(loss)[0].inspect_source("asm")
    assert instruction in text
    assert "truncsfbf2" not in text
    plain = spec_of("label_smooth", "gradient", "general", "bfloat16", "llvm", arch)
    shipped = [selection.specs(one.form, None, "llvm", arch)[-1][1].arch for one in (loss, plain)]
    assert shipped == [arch, host.base(arch)]


def test_other_operators_keep_subnormal_results():
    upstream = stored(np.full(100, 2.0**-130), "bfloat16")
    assert (real(tvmops.label_smooth_grad(upstream, epsilon=0.5)) == 2.0**-131).all()


def test_the_levels_follow_the_flags():
    v4 = "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3 avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"
    assert host.x86_levels(f"{v4} avx512_bf16")[-1] == "x86-64-v3"
    v4 += " avx512f avx512bw avx512cd avx512dq avx512vl"
    assert [host.x86_levels(flags)[-1] for flags in (v4, f"{v4} avx512_bf16")] == ["x86-64-v4", X86]
    assert [host.arm_levels(flags)[-1] for flags in ("fp asimd svebf16", "fp asimd bf16")] == ["aarch64", ARM]


def stand_in(machine, name, lanes):
    """VDPBF16PS as Intel's manual defines it: the high halves first, and subnormal numbers taken for zero."""
    floats, words = f"<{lanes} x float>", f"<{lanes} x i32>"

    def flushed(result, bits):
        return f"""
            %{result}.e = and {words} %{bits}, splat (i32 {0x7F800000})
            %{result}.z = icmp eq {words} %{result}.e, zeroinitializer
            %{result}.s = and {words} %{bits}, splat (i32 {-(2**31)})
            %{result}.w = select <{lanes} x i1> %{result}.z, {words} %{result}.s, {words} %{bits}
            %{result} = bitcast {words} %{result}.w to {floats}"""

    body = f"%t0.b = bitcast {floats} %sums to {words}" + flushed("t0", "t0.b")
    for n, (operation, constant) in enumerate((("and", -(2**16)), ("shl", 16))):
        for factor in "ab":
            body += f"\n%{factor}{n}.b = {operation} {words} %{factor}, splat (i32 {constant})"
            body += flushed(f"{factor}{n}", f"{factor}{n}.b")
        body += f"\n%s{n} = call {floats} @llvm.fma.v{lanes}f32({floats} %a{n}, {floats} %b{n}, {floats} %t{n})"
        body += f"\n%s{n}.b = bitcast {floats} %s{n} to {words}" + flushed(f"t{n + 1}", f"s{n}.b")
    return (
        f"define linkonce_odr {floats} @{name}({floats} %sums, {words} %a, {words} %b) {{\n{body}\nret {floats} %t2\n}}"
    )


@pytest.fixture
def with_pairs(tmp_path, monkeypatch):
    """Kernels have the loops of AVX512-BF16, with the real instruction where the CPU has it."""
    if HOST != X86:
        monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path))
        monkeypatch.setitem(MACHINES, HOST, MACHINES[X86])
        monkeypatch.setattr(pairs, "source", stand_in)
    with mock.patch.object(tuned, "choices", lambda *_: [((), ())]), loading(lambda _: {}):
        yield


@pytest.mark.slow
def test_values_and_subnormal_numbers(random, with_pairs):
    for rows, depth, columns in (*REGIMES, (70, 1, 70), (70, 0, 70), (70, 1025, 70), (70, 2050, 130)):
        x, y = whole_numbers(random, "bfloat16", rows, depth), whole_numbers(random, "bfloat16", depth, columns)
        # The missing half of an odd sum's last pair must not be taken from what follows it.
        x[rows // 2, :1] = y[:1, columns // 2] = np.inf
        with np.errstate(invalid="ignore"):
            exact = stored(np.einsum("ik,kj", real(x), real(y)), "bfloat16")
        for left, right in in_every_order(x, y):
            assert_same(real(tvmops.mul(left, right)), real(exact))
    x, w = (stored(normal(random, rows, 77), "bfloat16") for rows in (131, 263))
    assert_accurate("mul", Case((x, w.T), {}), "bfloat16")

    tiny, large = (stored(np.full((70, 70), value), "bfloat16") for value in (2.0**-130, 2.0**100))
    assert not tvmops.mul(tiny, large).any()
    # A few rows are multiplied in float32.
    assert (real(tvmops.mul(tiny[:1], large)) == 70 * 2.0**-30).all()


@pytest.mark.slow
@pytest.mark.parametrize("turn", sweep(range(6), [0]))
def test_a_token_s_logits_take_the_instruction_at_any_number_of_rows(random, with_pairs, turn):
    spec = spec_of("linear_cross_entropy", "logits", "general", "bfloat16", "llvm", HOST)
    choices = (), knob_choices(tuned.declared_now(spec), turn)
    x, w = (stored(normal(random, rows, 1301), "bfloat16") for rows in (600, 75))
    # The instruction drops this term, which would outweigh all others.
    x[:, 7], w[:, 7] = 2.0**-127, 2.0**127
    logits = []
    for kernel in (llvm.CPU.load(KernelSpec(*spec.form, "llvm", HOST, knobs)) for knobs in choices):
        for rows in (600, 1, 3, 17):
            logits.append(np.full((rows, 75), np.nan, np.float32))
            kernel(*slots(x[-rows:], w.T), *(one.ctypes.data for one in (x[-rows:], w, logits[-1])))
            assert logits[-1].tobytes() == logits[0][-rows:].tobytes()
    np.testing.assert_allclose(logits[0], real(x) @ real(w).T - 1, atol=1e-3)


_PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "tvmops.h"
int main(void) {
  static uint16_t x[131 * 277], y[277 * 70], result[131 * 70];
  if (!fread(x, sizeof x, 1, stdin) || !fread(y, sizeof y, 1, stdin)) return 2;
  fputs(tvmops_architecture(), stderr);
  for (int transposed = 0; transposed < 2; transposed++) {
    if (tvmops_mul_forward_bfloat16(131, 277, 70, transposed, transposed, 1, x, y, result, NULL)) return 1;
    fwrite(result, sizeof result, 1, stdout);
  }
  return 0;
}
"""


@on_linux
@pytest.mark.slow
def test_a_bundle_serves_arm_with_the_instruction_and_without(random, tmp_path):
    bundle, source, program = tmp_path / "bundle", tmp_path / "main.c", tmp_path / "main"
    command_here("compile", "mul", "--dtype", "bfloat16", "--arch", "neoverse-v1", "-o", bundle)
    held = manifest.read(bundle).kernels
    differing = [name for name in held[ARM] if held[ARM][name] != held["aarch64"][name]]
    assert (set(held), differing) == ({"aarch64", ARM}, ["mul.forward.general.bfloat16"])

    source.write_text(_PROGRAM)
    linking = f"-I{bundle}", f"-L{bundle}/aarch64", "-ltvmops", f"-Wl,-rpath,{bundle}/aarch64"
    subprocess.run([*toolchain.require("aarch64")[0], "-O2", source, *linking, "-o", program], check=True)
    x, y = whole_numbers(random, "bfloat16", 131, 277), whole_numbers(random, "bfloat16", 277, 70)
    exact = stored([real(x) @ real(y), real(x).reshape(277, 131).T @ real(y).reshape(70, 277).T], "bfloat16")
    for cpu, arch in (("max", ARM), ("cortex-a72", "aarch64")):
        command = [*qemu("aarch64"), "-cpu", cpu, program]
        done = subprocess.run(command, input=x.tobytes() + y.tobytes(), capture_output=True, check=True)
        assert done.stderr.decode() == arch
        assert_same(real(np.frombuffer(done.stdout, x.dtype).reshape(exact.shape)), real(exact))
