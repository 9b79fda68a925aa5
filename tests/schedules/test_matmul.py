"""The matrix product's regimes, its tasks, its steady form and its mixed types."""

import itertools
import struct
from types import SimpleNamespace

import numpy as np
import pytest

import tvmops
from helpers import assert_same, knob_choices, normal, on_every_target, spec_of, sweep
from products import REGIMES, in_every_order, slots, whole_numbers
from tvmops import dtypes
from tvmops.arrays import device, ndarray
from tvmops.arrays.output import Output
from tvmops.checks.suite import real, stored
from tvmops.compiler import llvm as compiler
from tvmops.formats.spec import Entry, KernelSpec, Kind, params
from tvmops.lang.graph import Matmul
from tvmops.ops.families import products
from tvmops.ops.linear import linear
from tvmops.runtime import interpreter, llvm, places, tuned

HOST = llvm.CPU.arch


@pytest.mark.parametrize("dtype", sweep(dtypes.FLOATS, ["float32", "bfloat16"]))
def test_every_regime_in_every_order_is_exact_and_rounds_once(random, dtype):
    for rows, depth, columns in REGIMES:
        x, y = whole_numbers(random, dtype, rows, depth), whole_numbers(random, dtype, depth, columns)
        bias, exact = stored(random.integers(-99, 99, columns) / 4, dtype), real(x) @ real(y)
        for left, right in in_every_order(x, y):
            assert_same(tvmops.mul(left, right), stored(exact, dtype))
            assert_same(linear(left, right.T, bias), stored(exact + real(bias), dtype))


def test_a_nan_reaches_only_its_own_row_and_column(random):
    for rows, depth, columns in REGIMES:
        x, y = normal(random, rows, depth), normal(random, depth, columns)
        expected = np.zeros((rows, columns), bool)
        x[rows // 2, [0, -1]] = y[[0, -1], columns // 2] = np.nan
        expected[rows // 2] = expected[:, columns // 2] = True
        for left, right in in_every_order(x, y):
            assert_same(np.isnan(tvmops.mul(left, right)), expected)


def sizes_of(plan, shape, threads, transposed=(0, 0)):
    known = dict(zip(plan.slots[3:], (*shape, *transposed), strict=False), threads=threads)
    entry = SimpleNamespace(slots=lambda: dict.fromkeys(known, "q"))
    return interpreter.Sizer(entry, plan, lambda _: 2**62)((*known.values(),))


def tasks_of(*call):
    """By the role of each kernel that has any."""
    counts = {grid.launch.kernel: grid.blocks for grid in sizes_of(*call)[2]}
    return {name.removeprefix("tvmops_").rpartition("_")[0]: count for name, count in counts.items()}


def plan_of(arch):
    return compiler.schedule(spec_of("mul", "forward", "general", "float32", "llvm", arch))[1]


@pytest.mark.parametrize("arch", ["x86-64-v3", "x86-64-v4"])
def test_shapes_take_their_regime_and_large_ones_occupy_64_cores(arch):
    plan = plan_of(arch)
    assert {shape: set(tasks_of(plan, shape, 2)) for shape in REGIMES} == REGIMES
    assert tasks_of(plan, (64, 64, 64), 64) == {"few_rows": 1}
    sides = (1, 3, 16, 64, 100, 1000, 4096, 200_000, 30_000_000)
    for shape, transposed in itertools.product(itertools.product(sides, repeat=3), itertools.product((0, 1), repeat=2)):
        if 1 << 28 <= np.prod(shape, dtype=float) <= 1 << 42 or shape in ((1, 4096, 4096), (1, 30_000_000, 1)):
            assert max(tasks_of(plan, shape, 64, transposed).values()) >= 64, (shape, transposed)
    assert tasks_of(plan, (64, 200_000, 64), 64)["packed"] == 64


def test_two_threads_get_equal_blocks_where_the_columns_do_not_halve_into_whole_tiles():
    plan = plan_of("x86-64-v4")
    derived = sizes_of(plan, (512, 1536, 576), 2)[0]
    last = {name.rstrip("0123456789_ ."): size for (name, _), size in zip(plan.derived, derived, strict=True)}
    assert (last["height"], last["width"]) == (258, 576)


def test_the_bits_do_not_depend_on_the_threads(random):
    kernel = llvm.CPU.load(spec_of("mul", "forward", "general", "float32", "llvm", HOST))
    for rows, depth, columns in (*REGIMES, (64, 20_000, 64), (9, 2000, 3000)):
        for x, y in in_every_order(normal(random, rows, depth), normal(random, depth, columns)):
            found = set()
            for threads in (1, 2, 7, 64):
                result = np.full((rows, columns), np.nan, np.float32)
                frame = bytearray(kernel.frame(*slots(x, y), 1.0, *(one.ctypes.data for one in (x, y, result))))
                struct.pack_into("q", frame, 8, threads)
                assert kernel.run(bytes(frame)) == 0
                found.add(result.tobytes())
            assert len(found) == 1
            np.testing.assert_allclose(result, real(x) @ real(y), atol=1e-5 * depth)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sweep(["float32", "bfloat16"], ["bfloat16"]))
def test_a_token_s_logits_depend_on_neither_its_batch_nor_the_knobs(random, dtype):
    spec = spec_of("linear_cross_entropy", "logits", "general", dtype, "llvm", HOST)
    choices = [(), *(knob_choices(tuned.declared_now(spec), turn) for turn in range(6))]
    kernels = [llvm.CPU.load(KernelSpec(*spec.form, "llvm", HOST, knobs)) for knobs in choices]
    for depth, classes in ((1301, 203), (2500, 5), (40, 50)):
        x, w = stored(normal(random, 600, depth), dtype), stored(normal(random, classes, depth), dtype)
        logits = []
        for kernel, rows, y in itertools.product(kernels, (600, 1, 3, 17), (w.T, w.T.copy())):
            logits.append(np.full((rows, classes), np.nan, np.float32))
            kernel(*slots(x[-rows:], y), *(one.ctypes.data for one in (x[-rows:], y, logits[-1])))
            assert logits[-1].tobytes() == logits[0][-rows:].tobytes()
        np.testing.assert_allclose(logits[0], real(x) @ real(w).T, atol=1e-5 * depth)


def _mixed(graph):
    product = products.product(graph, *graph.variant.split("-"))
    return [Matmul("result", graph.result(product + graph.floats("bias", product.axes[1:], "float32")))]


MIXED = Entry("trial", "mixed", (*products.SHAPE, *params(Kind.ARRAY, "left right bias result")), _mixed)


@on_every_target("float32", "bfloat16")
@pytest.mark.parametrize(
    "types", sweep(["float16-bfloat16", "bfloat16-float32", "float32-float16"], ["float16-bfloat16"])
)
def test_the_factors_the_bias_and_the_result_may_differ_in_type(random, types, dtype, target, tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path))
    place = places.for_host_arrays(target)
    kernel = place.kernel(MIXED, dtype, "float32", types)
    for rows, depth, columns in REGIMES if target == "llvm" else [(67, 19, 72)]:
        shapes = (rows, depth), (depth, columns)
        x, y = (whole_numbers(random, kind, *shape) for kind, shape in zip(types.split("-"), shapes, strict=True))
        bias = np.float32(random.integers(-999, 999, columns) / 64)
        for left, right in in_every_order(x, y):
            given = [device.take(place, ndarray.wrap(one.ravel("K"))) for one in (left, right, bias)]
            result = Output("trial", given[0], (rows, columns), dtype)
            kernel(*slots(left, right), *(one.contiguous() for one in given), result.address)
            assert_same(result.deliver(), stored(real(x) @ real(y) + bias, dtype))
