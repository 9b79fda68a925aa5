"""Sharded heads, norms and clipping, and patched models under DDP and FSDP2, in real processes over gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, require_module

pytestmark = pytest.mark.slow

HEADS = "cross_entropy token_stats ties_masked_shards_and_confident_rows companions_a_plain_bias_and_two_axes"
LISTS = "norms clipping fsdp2_clipping"


def assert_passes_in_each_rank(folder, count, checks):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, Path(__file__).with_name("in_each_rank.py"), folder]
    ranks = [subprocess.Popen([*command, str(rank), str(count), *checks], env=environment) for rank in range(count)]
    try:
        for rank in ranks:
            rank.wait(600)
    finally:
        for rank in ranks:
            rank.kill()
    outcomes = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    assert outcomes == [dict.fromkeys(checks, "")] * count, "\n".join(t for one in outcomes for t in one.values() if t)


@pytest.mark.parametrize("count", [2, 3])
def test_operators_with_uneven_and_empty_shards(tmp_path, count):
    assert_passes_in_each_rank(tmp_path, count, f"{HEADS} {LISTS} bad_input_on_one_rank".split())


def test_a_patched_model(tmp_path):
    require_module("transformers", imported=False)
    assert_passes_in_each_rank(tmp_path, 2, ["patched_ddp", "patched_fsdp2"])
