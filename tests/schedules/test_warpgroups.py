"""The product by warpgroups of sm_90: on the emulator, and on such a GPU where there is one."""

from dataclasses import replace

import numpy as np
import pytest

import tvmops
from emulator.driver import Emulator
from helpers import loading, require_program, roles, spec_of, sweep
from products import assert_a_head_skips_rows, assert_exact, plant, whole_numbers
from tvmops.aot import build
from tvmops.checks.suite import real, stored
from tvmops.formats.artifact import Artifact
from tvmops.system import LINUX

pytestmark = pytest.mark.slow
LARGE = (("group_columns", 256), ("matmul_large_from", 1))
OTHER_KNOBS = [(("group_columns", 128),), (("group_overlap", 0),), (("group_columns", 128), ("group_overlap", 0))]


@pytest.fixture
def emulator():
    require_program("g++")
    with Emulator((9, 0)).installed() as installed:
        yield installed


@pytest.fixture(params=["emulator", "real_gpu"])
def hopper(request):
    found = request.getfixturevalue(request.param)
    if getattr(found, "arch", "sm_90") != "sm_90":
        pytest.skip("needs an sm_90 GPU")
    return found


@pytest.mark.parametrize("dtype", sweep(["bfloat16", "float16"], ["bfloat16"]))
@pytest.mark.parametrize("knobs", sweep([(), *OTHER_KNOBS], [()]), ids=str)
def test_every_order(random, hopper, dtype, knobs):
    with loading(lambda _: {"knobs": (*dict((*LARGE, *knobs)).items(),)}):
        for shape, expected in {
            (136, 328, 264): {"large_groups"},
            (72, 1096, 80): {"large_groups", "join"},
        }.items():
            assert_exact(random, dtype, *shape)
            assert not isinstance(hopper, Emulator) or roles(hopper) == expected


@pytest.mark.exhaustive
def test_a_head_s_skipped_rows_are_left_out(random, hopper):
    assert_a_head_skips_rows(random, LARGE)
    assert not isinstance(hopper, Emulator) or "large_groups" in roles(hopper)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"await_products\(1\);", "await_products(2);"),
        (r"(publish_copies\(\);\s*)__syncthreads\(\);", r"\1"),
        (r"\(8192 >> 4\)", "(4096 >> 4)"),
    ],
    ids=["a short wait", "no barrier", "a wrong descriptor"],
)
def test_a_planted_fault_is_caught(random, emulator, monkeypatch, old, new):
    x, y = whole_numbers(random, "bfloat16", 72, 456), whole_numbers(random, "bfloat16", 456, 72)
    plant(monkeypatch, emulator, old, new)
    with loading(lambda _: {"knobs": LARGE}):
        assert not np.array_equal(tvmops.mul(x, y, target="cuda"), stored(real(x) @ real(y), "bfloat16"))
    assert roles(emulator) == {"large_groups"}


def test_a_bundle_s_ptx_has_nothing_that_later_gpus_lack():
    spec = replace(spec_of("mul", "forward", "general", "bfloat16", "cuda", "sm_90"), knobs=LARGE)
    compiled = {spec: build.compile_kernel(spec, LINUX)}
    files = build.assemble("cuda", LINUX, {"sm_90": {spec.form: [((), spec)]}}, compiled)
    (ptx,) = (Artifact.from_bytes(content).binary for name, content in files.items() if name.startswith("compute_90"))
    assert ".target sm_90a\n" in Artifact.from_bytes(compiled[spec]).ptx
    assert b".target sm_90\n" in ptx
    assert b"mma.sync" in ptx
