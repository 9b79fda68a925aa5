"""Every knob and every instruction set gives right, vectorised code."""

import platform
import re
from unittest import mock

import numpy as np
import pytest

from helpers import assert_accurate, knob_choices, loading, normal, run_formula, spec_of, sweep
from products import REGIMES
from tvmops.checks.suite import Case
from tvmops.compiler import llvm
from tvmops.compiler.tracing import trace
from tvmops.formats.spec import Knob
from tvmops.lang.field import where
from tvmops.lang.graph import Graph, Map
from tvmops.runtime import host
from tvmops.schedules import axes, cpu, knobs
from tvmops.schedules.cpu.machine import MACHINES

HOST = host.architectures()[-1]


def cases(random, dtype=np.float32):
    """One operator for each template, at sizes beyond the largest block."""

    def values(*shape):
        return normal(random, *shape).astype(dtype)

    for rows, classes in ((3301, 91), *((5000, narrow) for narrow in range(2, 7))):
        options = {"sample_weight": random.random(classes), "reduction": "mean"}
        yield "sigmoid_focal_loss", Case((values(rows, classes), random.integers(0, classes + 1, rows)), options)
    # A plain kernel: with rows that agree, rows that differ, and an infinity that its shortcut cannot take.
    for rows, classes in ((3301, 91), (40_000, 3), (9, 5001)):
        x, labels = values(rows, classes), np.where(np.arange(rows) % 700 < 3, np.arange(rows) % 3, classes)
        x[-2, 1], labels[-2] = np.inf, -100
        yield "sigmoid_focal_loss", Case((x, labels), {"sample_weight": 1 + (labels == 1), "reduction": "sum"})
    for shape, axis in (((300_001,), 0), ((2100, 21), 1), ((300, 2100), 0), ((90, 19, 27), 1)):
        yield "p_norm", Case((values(*shape),), {"axis": axis})
    for shape, axis in (((2101, narrow), 1) for narrow in range(2, 9)):
        yield "p_norm", Case((values(*shape),), {"axis": axis})
    for shape, axis in (((1101, 1001), 1), ((2, 300_001), 1), ((3, 19, 2101), 1), ((2101, 5), 1)):
        labels = random.integers(0, shape[axis], np.delete(shape, axis))
        yield "softmax_cross_entropy", Case((values(*shape), labels), {"axis": axis, "label_smoothing": 0.1})
    for rows, depth, columns in ((1061, 530, 37), (263, 9, 2051), (2112, 3, 2048), (1, 1, 1), *REGIMES):
        yield "mul", Case((values(rows, depth), values(depth, columns)), {})


@pytest.mark.slow
@pytest.mark.parametrize("turn", sweep(range(7), [0]))
def test_every_choice_of_every_knob(random, turn):
    def choose(spec):
        return {"knobs": knob_choices(cpu.knobs(trace(spec)[1], MACHINES[HOST]), turn)}

    with loading(choose):
        for operator, case in cases(random):
            assert_accurate(operator, case)


def test_unknown_knobs_and_values_are_refused():
    declared = (Knob("width", 2, (1, 2)),)
    with pytest.raises(ValueError, match="no knob 'height'"):
        knobs.resolve(declared, {"height": 1})
    with pytest.raises(ValueError, match="width is 3"):
        knobs.resolve(declared, {"width": 3})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sweep(["float32", "float16"], ["float32"]))
@pytest.mark.parametrize("arch", sweep(host.architectures()[:-1], ["x86-64", "x86-64-v3"]))
def test_older_instruction_sets(random, arch, dtype):
    with loading(lambda _: {"arch": arch}):
        for operator, case in cases(random, dtype):
            assert_accurate(operator, case, dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("machine", ["x86-64-v4", "aarch64"])
def test_the_loops_of_other_vector_widths(random, tmp_path, monkeypatch, machine):
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path))
    with mock.patch.dict(MACHINES, {HOST: MACHINES[machine]}), loading(lambda _: {}):
        for operator, case in cases(random):
            assert_accurate(operator, case)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads assembly in the Linux syntax")
@pytest.mark.parametrize(
    ("arch", "multiply"),
    [("x86-64-v3", r"vfmadd\d+ps.*%ymm"), ("x86-64-v4", r"vfmadd\d+ps.*%zmm"), ("aarch64", r"fmla\s+v\d+\.4s")],
)
@pytest.mark.parametrize(
    "kernel",
    [
        ("sigmoid_focal_loss", "both", "class", "float16"),
        ("p_norm", "forward", "general", "bfloat16"),
        ("mul", "forward", "general", "float32"),
    ],
    ids=lambda kernel: kernel[0],
)
def test_code_is_vectorised_and_calls_no_maths_library(arch, multiply, kernel):
    assembly = llvm.generate(spec_of(*kernel, "llvm", arch))[0].inspect_source("asm")
    assert len(re.findall(multiply, assembly)) >= 20
    called = set(re.findall(r"^\s+(?:callq|bl)\s+(\w+)", assembly, re.MULTILINE))
    assert {name for name in called if not name.startswith("tvmops_")} <= {"memcpy", "memset"}


def test_large_results_are_written_past_the_caches():
    module, _ = llvm.generate(spec_of("label_smooth", "forward", "general", "float32", "llvm", "x86-64-v3"))
    assert "vmovnt" in module.inspect_source("asm")


def test_levels_follow_the_cpu_s_flags():
    v2 = "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3"
    assert host.x86_levels("") == ["x86-64"]
    assert host.x86_levels(f"{v2} avx avx2 avx512f avx512bw avx512cd avx512dq avx512vl")[-1] == "x86-64-v2"
    assert host.x86_levels(f"{v2} avx avx2 bmi1 bmi2 f16c fma abm movbe xsave avx512f")[-1] == "x86-64-v3"


def test_fields_compare_by_value(target):
    x, y = np.float32([1, 2, np.nan, -0.0]), np.float32([1, 3, np.nan, 0])
    found = run_formula(
        lambda _, a, b: where(a != b, 2, a * 0 + 1) * where(a == 1, b, 5), "float32", x, y, target=target
    )
    assert found.tolist() == [1, 10, 10, 5]


@pytest.mark.parametrize("own", [slice(None, None, -1), slice(1, 2)], ids=["transposed", "columns"])
def test_an_array_over_other_axes_than_its_step_is_refused(own):
    graph = Graph(spec_of("label_smooth", "forward", "general", "float32", "llvm", HOST))
    both = graph.axes("rows columns")
    axes.check(Map(both, {"result": graph.array("x", both) + graph.array("y", both[:1])}))
    with pytest.raises(ValueError, match=r"reads y over .columns"):
        axes.check(Map(both, {"result": graph.array("x", both) + graph.array("y", both[own])}))
