"""Results do not depend on the threads, and no caller or fork can hang them."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import tvmops
from helpers import assert_same, call_with, every_function, python
from tvmops.runtime import host


@pytest.mark.parametrize("shape", [(1500, 301), (50_000, 3)])
def test_the_same_bits_on_any_number_of_threads(random, shape):
    for call in every_function(random, *shape):
        results = []
        for threads in (1, 2, 7):
            with mock.patch.object(host, "requested_threads", lambda threads=threads: threads):
                results.append(call_with(np.copy, *call))
        for first, *others in zip(*results, strict=True):
            for other in others:
                assert_same(other, first)


def test_the_thread_count_follows_pytorch():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert host.thread_count() == 3
    finally:
        torch.set_num_threads(before)


def test_concurrent_callers_on_pytorch_s_threads(random):
    calls = every_function(random, 700, 301)
    expected = [call_with(np.copy, *call)[-1] for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(
            pool.map(lambda call: call_with(np.copy, *call)[-1], calls * 4), expected * 4, strict=True
        ):
            assert_same(got, wanted)


PRELUDE = """
import os, numpy as np
x = np.ones((1024, 1024), np.float32)
def threads(): return len(os.listdir("/proc/self/task"))
"""


def test_the_own_pool_serves_concurrent_callers_and_survives_a_fork():
    source = """
import tvmops
from concurrent.futures import ThreadPoolExecutor
tvmops.p_norm(x[0])
before, affinity = threads(), os.sched_getaffinity(0)
assert tvmops.p_norm(x) == 1024 and threads() == before + 2 and os.sched_getaffinity(0) == affinity
with ThreadPoolExecutor(4) as pool:
    assert set(pool.map(lambda _: float(tvmops.p_norm(x)), range(400))) == {1024}
if not (child := os.fork()):
    os._exit(int(tvmops.p_norm(x) != 1024))
assert os.waitpid(child, 0)[1] == 0
"""
    python(PRELUDE + source, TVMOPS_NUM_THREADS=3)


def test_no_thread_is_added_to_pytorch_s():
    source = """
import torch, tvmops
torch.set_num_threads(3)
tvmops.p_norm(x[0]), torch.from_numpy(x).sum()
before = threads()
assert tvmops.p_norm(x) == 1024 and threads() == before
"""
    python(PRELUDE + source)


@pytest.mark.parametrize("in_parent", ["import tvmops; tvmops.p_norm(x)", ""], ids=["used before", "imported after"])
def test_a_forked_data_loader_worker(in_parent):
    source = f"""
import torch
torch.from_numpy(x).sum()
{in_parent}
def norm(_):
    import tvmops
    return float(tvmops.p_norm(torch.from_numpy(x)))
options = dict(num_workers=2, collate_fn=norm, multiprocessing_context="fork", timeout=200)
assert list(torch.utils.data.DataLoader(range(4), **options)) == [1024] * 4
"""
    python(PRELUDE + source, TVMOPS_NUM_THREADS=2)


def test_the_caller_s_floating_point_mode_neither_matters_nor_changes(random):
    tiny = np.float32([3e-42, 4e-42])
    calls = [*every_function(random), (tvmops.p_norm, (tiny,), {})]
    expected = [call_with(np.copy, *call)[-1] for call in calls]
    assert (tiny * 1).all()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormal numbers")
    try:
        got = [call_with(np.copy, *call)[-1] for call in calls]
        assert not (tiny * np.float32(1.5)).view(np.uint32).any()
    finally:
        torch.set_flush_denormal(False)
    for mine, wanted in zip(got, expected, strict=True):
        assert_same(mine, wanted)
