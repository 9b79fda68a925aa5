"""What the GPU templates generate: at every knob and limit, and as NVIDIA's assembler sees it."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from calls import CHECKED_IN_CI
from helpers import assert_accurate, knob_choices, loading, normal, require_opencl, spec_of, sweep
from tvmops import dtypes, ops
from tvmops.arrays import copying
from tvmops.checks.suite import Case, stored
from tvmops.compiler import gpu, tracing
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import artifact

pytestmark = pytest.mark.slow

ENTRIES = [*(entry for name in CHECKED_IN_CI for entry in ops.catalogue()[name].own_entries), *copying.ENTRIES]
SAMPLES = {
    "map": ("label_smooth", "forward", "general"),
    "map with sums": ("sigmoid_focal_loss", "both", "class"),
    "reduction": ("p_norm", "forward", "2"),
    "product": ("mul", "forward", "general"),
}


def cases(random, dtype):
    """One operator for each template, at sizes that reach each regime."""

    def values(*shape):
        return stored(normal(random, *shape), dtype)

    for rows, classes in ((1701, 91), (5000, 3)):
        options = {"sample_weight": random.random(classes), "reduction": "mean"}
        yield "sigmoid_focal_loss", Case((values(rows, classes), random.integers(0, classes + 1, rows)), options), dtype
    for shape, axis in (((300_001,), 0), ((70, 771), 1), ((2100, 3), 1), ((3000, 70), 0), ((9, 190, 5), 1)):
        yield "p_norm", Case((values(*shape),), {"axis": axis}), dtype
    yield "p_norm", Case((values(70_001, 2) * stored(1e30 if dtype == "float32" else 1, dtype),), {"axis": 0}), dtype
    for shape, axis in (((37, 771), 1), ((2, 70_001), 1), ((3, 19, 301), 1)):
        labels = random.integers(0, shape[axis], np.delete(shape, axis))
        yield "softmax_cross_entropy", Case((values(*shape), labels), {"axis": axis, "label_smoothing": 0.1}), dtype
    for classes in (91, 80):
        yield (
            "sigmoid_focal_loss",
            Case((values(701, classes), random.integers(0, classes + 1, 701)), {"reduction": "mean"}),
            dtype,
        )
    for rows, depth, columns in ((1160, 200, 136), (133, 9, 259), (1, 1, 1), (16, 1200, 8)):
        yield "mul", Case((values(rows, depth), values(depth, columns)), {}), dtype


def assert_no_spills(report):
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert set(frames) == {("0", "0", "0")}, report


@pytest.mark.parametrize("turn", sweep(range(5), []))
@pytest.mark.parametrize("is_simple", [0, 1])
def test_every_choice_of_every_knob(random, device_target, turn, is_simple):
    def choose(spec):
        declared = tracing.knobs(spec)
        assert all(len(knob.choices) <= 5 for knob in declared)
        return {
            "knobs": tuple(
                (
                    {name: is_simple if name == "simple" else value for name, value in knob_choices(declared, turn)}
                ).items()
            )
        }

    with loading(choose):
        for case in cases(random, ("float32", "float16")[turn % 2]):
            assert_accurate(*case, device_target)


@pytest.mark.parametrize("dtype", sweep(dtypes.FLOATS, ["float32", "float16"]))
def test_large_tiles_in_every_order(random, device_target, dtype):
    x, y = stored(normal(random, 137, 72), dtype), stored(normal(random, 72, 136), dtype)
    with loading(lambda _: {"knobs": (("matmul_large_from", 1),)}):
        assert_accurate("mul", Case((x, y), {}), dtype, device_target)
        assert_accurate("mul", Case((np.asfortranarray(x), np.asfortranarray(y)), {}), dtype, device_target)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "choice",
    sweep(
        itertools.product(
            ("group16", "group32-nofp64"), ("sigmoid_focal_loss", "p_norm", "softmax_cross_entropy", "mul")
        ),
        [("group32-nofp64", "p_norm")],
    ),
    ids="-".join,
)
def test_small_work_groups(random, choice):
    require_opencl()
    arch, operator = choice
    with loading(lambda _: {"arch": arch}):
        for case in [case for case in cases(random, "float16") if case[0] == operator]:
            assert_accurate(*case, "opencl")


@pytest.mark.parametrize("dtype", sweep(dtypes.FLOATS, ["float32"]))
def test_every_kernel_compiles_for_sm_80_without_spills(dtype):
    forms = [form for entry in ENTRIES for form in entry.forms("cuda") if form.dtype == dtype]
    assert forms
    for form in forms:
        built = artifact.fetch(KernelSpec(*form, "cuda", "sm_80"))
        assert built.binary.startswith(b"\x7fELF"), form.name
        assert_no_spills(built.report)
        assert "atomic" not in built.source


@pytest.mark.parametrize(
    "choice",
    sweep(
        itertools.product(SAMPLES, ("float32", *dtypes.HALVES), ("sm_75", "sm_80", "sm_90")),
        [
            *itertools.product(SAMPLES, ["float32"], ["sm_80"]),
            ("product", "bfloat16", "sm_90"),
            *itertools.product(["product"], dtypes.HALVES, ["sm_75"]),
        ],
    ),
    ids="-".join,
)
def test_the_ptx_of_each_simple_pattern(choice):
    pattern, dtype, arch = choice
    built = artifact.fetch(replace(spec_of(*SAMPLES[pattern], dtype, "cuda", arch), knobs=(("simple", 1),)))
    assert_no_spills(built.report)
    ptx = built.ptx
    streaming = [text for text in ptx.split(".entry ")[1:] if re.match(r"tvmops_(map|reduce|sweep|\w+_tiles)", text)]
    assert streaming
    assert all(re.search(r"ld\.global\.ca\.v4\.[ub]32", text) for text in streaming)
    assert (
        pattern == "reduction" or (pattern, dtype, arch) == ("product", "bfloat16", "sm_75") or "st.global.wb.v4" in ptx
    )
    assert not re.search(r"\.approx|\.ftz|tf32|atom\.|\bred\.|cp\.async|ldmatrix", ptx)
    on_tensor_cores = pattern == "product" and (dtype == "float16" or (dtype == "bfloat16" and arch != "sm_75"))
    products = set(re.findall(r"wmma\.mma\.sync\S*m16n16k16\.(\S+)", ptx))
    assert products == ({{"float16": "f32.f32", "bfloat16": "f32.bf16.bf16.f32"}[dtype]} if on_tensor_cores else set())


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("sample", [*SAMPLES.values(), ("softmax_cross_entropy", "both", "class")], ids="-".join)
def test_opencl_kernels_fit_the_least_that_the_standard_promises(sample, dtype):
    source, _ = gpu.generate(spec_of(*sample, dtype, "opencl", "group256"))
    sizes = {"float": 4, "uint": 4, "double": 8, "ulong": 8}
    kernels = re.findall(r"^__kernel void \w+\(([^)]*)\) \{\n(.*?)^\}", source, re.MULTILINE | re.DOTALL)
    assert kernels
    assert "cl_khr_fp16 :" not in source
    # These promise only the alignment of a word, where the kernels rely on that of a vector.
    assert not re.search(r"v(load|store)4\(", source)
    assert not re.search(r"__local \w+ \w+\[\d+\];", source)
    for parameters, body in kernels:
        assert 8 * len(parameters.split(",")) <= 1024
        assert sum(sizes[kind] * int(count) for kind, count in re.findall(r"__local (\w+) \w+\[(\d+)\]", body)) <= 32768
