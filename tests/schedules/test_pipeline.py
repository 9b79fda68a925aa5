"""The pipelined product, and the emulator's models of its instructions."""

import ctypes
import importlib.util
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import libraries
import tvmops
from emulator import module
from emulator.driver import device_bytes
from helpers import assert_accurate, assert_same, loading, normal, require_program, roles, spec_of, sweep
from products import assert_a_head_skips_rows, assert_exact, plant, whole_numbers
from tvmops.checks.suite import Case, real, stored
from tvmops.runtime import artifact

pytestmark = pytest.mark.slow
LARGE = (("matmul_large_from", 1),)


OTHER_KNOBS = [
    (("pipeline_stages", 2), ("pipeline_warps", 8)),
    (("pipeline_stages", 6), ("pipeline_terms", 64)),
    (("pipeline_stages", 5),),
]


@pytest.mark.parametrize("dtype", sweep(["bfloat16", "float16"], ["bfloat16"]))
@pytest.mark.parametrize("knobs", sweep([(), *OTHER_KNOBS], [()]), ids=str)
def test_every_order_in_each_tile(random, emulator, dtype, knobs):
    with loading(lambda _: {"knobs": (*LARGE, *knobs)}):
        for shape, expected in {
            (136, 264, 144): {"large_pipeline"},
            (8, 8, 72): {"small_pipeline"},
            (72, 1096, 80): {"large_pipeline", "join"},
            (71, 1101, 81): {"large_tiles", "join"},
        }.items():
            assert_exact(random, dtype, *shape)
            assert roles(emulator) == expected


def test_an_unaligned_factor_takes_the_other_kernel_to_the_same_bits(random, request, emulator):
    with libraries.opened("torch-emulated", request) as library:
        flat = library.put(normal(random, 24 * 1096 + 8)).bfloat16()
        unaligned = flat[1:-7].view(24, 1096)
        aligned = unaligned.clone()
        found = []
        for x, role in ((aligned, "small_pipeline"), (unaligned, "small_tiles")):
            found.append(library.get(tvmops.mul(x, aligned.T).float()))
            assert roles(emulator) == {role, "join"}
    assert_same(*found)


@pytest.mark.parametrize("dtype", sweep(["bfloat16", "float16"], ["float16"]))
def test_every_product_of_a_head_is_on_tensor_cores(random, emulator, monkeypatch, dtype):
    x, w, labels = (*(stored(normal(random, count, 24), dtype) for count in (21, 40)), random.integers(0, 40, 21))
    labels[::3], sources, edit = -100, [], emulator.edit
    monkeypatch.setattr(emulator, "edit", lambda source: sources.append(source) or edit(source))
    with loading(lambda _: {}):
        assert_accurate("linear_cross_entropy", Case((x, w, labels), {"reduction": "mean"}), dtype, "cuda")
    products = [source for source in sources if "small_tiles" in source]
    assert len(products) == 2
    assert all("mma_sync" in source for source in products)


@pytest.mark.exhaustive
def test_large_tiles_leave_out_the_rows_that_a_head_skips(random, emulator):
    assert_a_head_skips_rows(random, LARGE)
    assert {role for role in roles(emulator) if role.startswith(("small", "large"))} == {"large_pipeline"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"await_copies\(2\);", ""),
        (r"await_copies\(2\);", "await_copies(3);"),
        (r"(await_copies\(2\);\s*)__syncthreads\(\);", r"\1"),
        (r"x4\.trans\.", "x4."),
        (r"\{%4, %5, %6, %7\}", "{%4, %6, %5, %7}"),
    ],
    ids=["no wait", "a short wait", "no barrier", "no transposition", "a wrong layout"],
)
def test_a_planted_fault_is_caught(random, emulator, monkeypatch, old, new):
    x = whole_numbers(random, "bfloat16", 72, 72)
    plant(monkeypatch, emulator, old, new)
    with loading(lambda _: {}):
        assert not np.array_equal(tvmops.mul(x, x, target="cuda"), stored(real(x) @ real(x), "bfloat16"))
    assert roles(emulator) == {"small_pipeline"}


def test_fragments_of_bfloat16_are_loaded_as_nvidia_s_header_does_but_from_shared_memory():
    spec = spec_of("mul", "forward", "general", "bfloat16", "cuda", "sm_90")
    ours, theirs = (
        [*map(str.split, re.findall(r"wmma\.load\S+", artifact.fetch(replace(spec, knobs=knobs)).ptx))]
        for knobs in ((), (("simple", 1),))
    )
    assert all(".shared." in word for (word,) in ours)
    assert [word.replace(".shared", "") for (word,) in ours] == [word for (word,) in theirs] != []


def cute_layout(header, owner, name):
    """From a lane and the number of one of its values to an offset, by a table of CUTLASS's that comes with TVM."""
    folder = Path(importlib.util.find_spec("tvm").origin).parent / "3rdparty/cutlass/include/cute/atom"
    text = (folder / header).read_text()
    definition = re.search(rf"using {name} *= Layout<(.*?);", text[text.index(owner) :], re.DOTALL)[1]
    numbers = [*map(int, re.findall(r"_(\d+)", definition))]
    lengths, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    return lambda lane, value: int(np.dot(np.unravel_index(lane + 32 * value, lengths, order="F"), strides))


PROBE = """
extern __shared__ unsigned char memory[];
#define uchar unsigned char
extern "C" __global__ void probe(int64_t first_task, int* places) {
  int lane = threadIdx.x, *own = places + 32 * lane;
  for (int i = 0; i < 8; i++) ((unsigned short *)memory)[8 * lane + i] = 8 * lane + i;
  for (int i = 0; i < 8; i++) own[i] = ptx::in_a(lane, i).row + 16 * ptx::in_a(lane, i).column;
  for (int i = 0; i < 4; i++) own[8 + i] = ptx::in_b(lane, i).column + 8 * ptx::in_b(lane, i).row;
  for (int i = 0; i < 4; i++) own[12 + i] = ptx::in_c(lane, i).row + 16 * ptx::in_c(lane, i).column;
  unsigned w[8];
  __syncthreads();
  ptx::ldmatrix_sync_aligned_m8n8_x4_shared_b16(w[0], w[1], w[2], w[3], 16 * lane);
  ptx::ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(w[4], w[5], w[6], w[7], 16 * lane);
  for (int i = 0; i < 16; i++) own[16 + i] = w[i / 2] >> i % 2 * 16 & 0xffff;
}
"""


def test_the_models_have_the_layouts_of_cutlass_s_tables():
    require_program("g++")
    places = device_bytes(32 * 32 * 4).view(np.int32).reshape(32, 32)
    probe = module.load(f"typedef long int64_t;{PROBE}", "sm_80")["probe"]
    assert probe.run(bytes((ctypes.c_int64 * 2)(0, places.ctypes.data)), 1, 32, 512) == 0
    products, copies, shape = "mma_traits_sm80.hpp", "copy_traits_sm75.hpp", "<SM80_16x8x16_F16F16F16F16_TN>"
    tables = [(cute_layout(products, shape, "ALayout"), 8), (cute_layout(products, shape, "BLayout"), 4)]
    tables.append((cute_layout(products, "", "SM80_16x8_Row"), 4))
    for owner in ("<SM75_U32x4_LDSM_N>", "<SM75_U16x8_LDSM_T>"):
        # These count bits.
        tables.append((lambda lane, i, bits=cute_layout(copies, owner, "DstLayout"): bits(lane, 16 * i) // 16, 8))  # noqa: B008
    assert places.tolist() == [[table(lane, i) for table, count in tables for i in range(count)] for lane in range(32)]
