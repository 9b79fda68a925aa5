"""Results do not depend on the threads, and no caller or fork can hang them."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import tvmops
from calls import bits, every_call
from helpers import ROOT, assert_same, call_with, every_function, python
from tvmops import dtypes
from tvmops.nested import listed
from tvmops.runtime import host


@pytest.mark.parametrize(
    ("shape", "dtype", "rare"),
    [
        ((1500, 301), "float32", False),
        ((50_000, 3), "float32", False),
        ((3, 100_001), "float32", False),
        pytest.param((700, 301), "float32", True, marks=pytest.mark.slow),
        *(pytest.param((700, 301), dtype, True, marks=pytest.mark.exhaustive) for dtype in dtypes.FLOATS[1:]),
    ],
)
def test_the_same_bits_on_any_number_of_threads(random, shape, dtype, rare):
    for call in every_call(random, *shape, dtype, rare):
        results = set()
        for threads in (1, 2, 5):
            with mock.patch.object(host, "requested_threads", lambda threads=threads: threads):
                results.add(tuple(bits(call.run())))
        assert len(results) == 1, str(call)


def test_the_thread_count_follows_pytorch():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert host.thread_count() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("convert", [np.copy, torch.tensor])
def test_eight_callers_on_pytorch_s_threads(random, convert):
    def run(call):
        return bits([None if one is None else np.asarray(one) for one in listed(call.run(convert))])

    # The last results are large enough to be recycled.
    calls = [*every_call(random, 700, 301), *every_call(random, 4100, 256)[:2]]
    expected = [*map(run, calls)]
    with ThreadPoolExecutor(8) as pool:
        assert all(got == wanted for got, wanted in zip(pool.map(run, calls * 4), expected * 4, strict=True))


@pytest.mark.slow
def test_eight_callers_on_a_cold_cache_compile_each_kernel_once(tmp_path):
    # One kernel is ready, so some threads keep calling while another imports TVM, and PyTorch with it.
    source = f"""
    import os, sys, threading, numpy as np, tvmops
    from concurrent.futures import ThreadPoolExecutor
    sys.path.insert(0, {str(ROOT / "tests")!r})
    from calls import bits, every_call
    calls = [call for call in every_call(np.random.default_rng(0), 700, 301) if "norm" in call.function.__name__]
    x, done, start, built = np.ones(2**20), threading.Event(), threading.Barrier(8), []
    tvmops.p_norm(x)
    assert "tvm" not in sys.modules
    os.environ["TVMOPS_CACHE_DIR"] = {str(tmp_path)!r}
    fetch = tvmops.runtime.cache.fetch
    tvmops.runtime.cache.fetch = lambda name, identity, build, *rest: fetch(
        name, identity, lambda: built.append((name, identity)) or build(), *rest
    )
    def warm():
        while not done.wait(0.01):
            assert tvmops.p_norm(x) == 1024
    def cold(number):
        start.wait()
        first = number // 2 * 3
        results = [bits(call.run()) for call in calls[first:] + calls[:first]]
        return results[-first:] + results[:-first]
    with ThreadPoolExecutor(9) as pool:
        bystander = pool.submit(warm)
        try:
            results = list(pool.map(cold, range(8)))
        finally:
            done.set()
        bystander.result()
    assert results == [[bits(call.run()) for call in calls]] * 8
    assert len(built) == len(set(built)) > 4
    """
    tvmops.p_norm(np.ones(2**20))
    assert not python(source).stderr


FORK = """
import os, signal, sys, threading, warnings, numpy as np, tvmops
from concurrent.futures import ThreadPoolExecutor
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
paused, forking, forked, held = threading.Event(), threading.Event(), threading.Event(), threading.Lock()
os.register_at_fork(before=forking.set, after_in_parent=forked.set)
def pause(frame, event, _):
    # The lock stands for those that TVM and LLVM hold while they work.
    if event == "call" and ({moment}):
        sys.setprofile(None)
        with held:
            paused.set()
            forking.wait()
            forked.wait(0.5)
def smooth(dtype):
    return tvmops.label_smooth_grad(np.array([2], dtype), epsilon=0.5) == 1
def compile_with_a_pause():
    sys.setprofile(pause)
    return smooth("float32")
# A deadlock must not end by itself before the alarm.
tvmops.runtime.kernels._FORK_SECONDS = 600
signal.alarm(200)
with ThreadPoolExecutor(1) as pool:
    compiled = pool.submit(compile_with_a_pause)
    paused.wait()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(100)
        os.close(writer)
        # The parent must finish while this process lives, with whatever it has inherited.
        os.read(reader, 1)
        results = []
        thread = threading.Thread(target=lambda: results.extend([smooth("float32"), smooth("float16")]))
        thread.start(), thread.join()
        os._exit(0 if results == [True, True] and not held.locked() else 1)
    assert compiled.result()
assert smooth("float64")
os.close(writer)
assert os.waitpid(child, 0)[1] == 0
"""
MOMENTS = {
    "importing TVM": "frame.f_globals.get('__name__') == 'tvm'",
    "generating code": "frame.f_code.co_name == 'build_module'",
    "starting the linker": "frame.f_code.co_name == '_execute_child' and 'kernels.o' in frame.f_locals['args']",
}


@pytest.mark.parametrize(
    "moment", [pytest.param(name, marks=[pytest.mark.slow] * (name != "generating code")) for name in MOMENTS]
)
def test_a_fork_in_the_middle_of_another_thread_s_compile(tmp_path, moment):
    # TVM imports PyTorch where it can. That takes seconds, and matters only if the fork comes before it.
    prelude = "" if moment == "importing TVM" else "import sys; sys.modules['torch'] = None"
    assert not python(prelude + FORK.format(moment=MOMENTS[moment]), TVMOPS_CACHE_DIR=tmp_path).stderr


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


def test_pytorch_works_in_a_child_after_calls_have_started_its_team():
    source = """
import signal, torch, tvmops
torch.set_num_threads(3)
for given in (x, torch.from_numpy(x)):
    assert tvmops.p_norm(given) == 1024
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(int(torch.from_numpy(x).mul(2).sum() != 2**21 or tvmops.p_norm(given) != 1024))
    assert os.waitpid(child, 0)[1] == 0
assert torch.from_numpy(x).sum() == 2**20 and torch.get_num_threads() == 3
"""
    python(PRELUDE + source)


def test_no_thread_is_started_again_when_the_two_counts_differ():
    source = """
import torch, tvmops
for count in (4, 3, 2):
    torch.set_num_threads(count)
    seen = []
    for _ in range(6):
        for call in (torch.exp, tvmops.p_norm):
            call(torch.from_numpy(x))
            seen.append(set(os.listdir("/proc/self/task")))
    assert set().union(*seen[2:]) <= seen[0] | seen[1], count
"""
    python(PRELUDE + source, TVMOPS_NUM_THREADS=3)


def test_the_thread_count_keeps_to_the_container_s_quota(monkeypatch):
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda _: 1)
    assert host.usable_cpus.__wrapped__() == 1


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
