"""Large results are recycled safely, contiguous input is never copied, and calls leak nothing."""

import _thread
import collections
import json
import operator
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import tvmops
from helpers import ROOT, call_with, every_function, python, sweep
from tvmops.runtime import pool

LARGE = np.ones(2**21, np.float32)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_block_is_reused_only_after_its_last_view(convert):
    def smoothed(epsilon):
        result = tvmops.label_smooth_grad(convert(LARGE), epsilon=epsilon)
        return result[5:], np.asarray(result).ctypes.data

    pool.clear()
    view, address = smoothed(0.5)
    other, second = smoothed(0.25)
    assert second != address
    assert (view == 0.5).all()
    del view
    assert smoothed(0)[1] == address
    assert (other == 0.75).all()


@pytest.mark.parametrize(("megabytes", "kept"), [(0, 0), (20, 16)])
def test_the_pool_keeps_to_its_limit(megabytes, kept):
    source = """
    import numpy as np, tvmops
    results = [tvmops.label_smooth(np.ones(2**21, np.float32)) for _ in range(5)]
    del results
    print(tvmops.runtime.pool.kept() >> 20)
    """
    assert int(python(source, TVMOPS_POOL_MB=megabytes).stdout) == kept


def test_by_default_the_pool_has_room_for_two_of_the_largest_results():
    pool.clear()
    blocks = [pool.empty(2**30) for _ in range(3)]
    del blocks
    assert pool.kept() == 2 * 2**30
    pool.clear()


def test_the_linear_loss_leaves_no_idle_memory():
    x, w = torch.ones(300, 300), torch.ones(4000, 600)[:, ::2].requires_grad_()
    pool.clear()
    for reduction in ("mean", "none"):
        torch.autograd.grad(tvmops.linear_cross_entropy(x, w, [0] * 300, reduction=reduction).sum(), w)
    assert pool.kept() == 0


def test_sizes_that_never_come_again_do_not_pile_up():
    pool.clear()
    for megabytes in (40, 55, 70, 90, 115, 145):
        pool.empty(megabytes << 20)
    assert pool.kept() <= (145 + 64) << 20
    pool.clear()


@pytest.mark.parametrize("setting", ["", "1000"])
def test_idle_blocks_make_way_under_a_limit_on_memory(setting):
    source = """
    import os, resource, numpy as np, tvmops
    x = np.zeros(60 << 18, np.float32)
    tvmops.label_smooth(x[:9])
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (80 << 20),) * 2)
    for megabytes in (30, 45, 60):
        assert tvmops.label_smooth(x[: megabytes << 18], 1.0)[-1] == np.float32(0.1)
    assert os.environ["TVMOPS_POOL_MB"] or np.empty(70 << 20, np.uint8).size
    """
    tvmops.label_smooth(LARGE[:9])
    python(source, TVMOPS_NUM_THREADS=1, TVMOPS_POOL_MB=setting)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_ctrl_c_survives_the_release_of_a_large_result(convert):
    held = [tvmops.label_smooth(convert(LARGE))]
    with pytest.raises(KeyboardInterrupt):
        # No bytecode runs between the signal and the release, as when PyTorch frees a gradient.
        collections.deque(map(operator.call, [_thread.interrupt_main, held.clear]))
    assert not held
    assert pool.kept() >= LARGE.nbytes


def test_a_large_tensor_can_be_shared_saved_and_changed_in_place():
    result = tvmops.label_smooth_grad(torch.from_numpy(LARGE), epsilon=0.5)
    assert torch.equal(pickle.loads(pickle.dumps(result.mul_(2))), torch.from_numpy(LARGE))
    assert result.share_memory_().is_shared()
    assert (result == 1).all()


def test_autograd_adds_to_a_large_gradient_in_place():
    tied, tokens, addresses = torch.randn(8000, 256, requires_grad=True), torch.arange(8), []
    assert tied.nbytes >= pool.SMALLEST
    loss = tvmops.linear_cross_entropy(torch.nn.functional.embedding(tokens, tied), tied, tokens, reduction="mean")
    loss.grad_fn.register_hook(lambda gradients, _: addresses.append(gradients[1].data_ptr()))
    loss.backward()
    assert addresses == [tied.grad.data_ptr()]


def test_without_the_pool_a_large_tensor_has_pytorch_s_own_storage(monkeypatch):
    monkeypatch.setattr(pool, "_chosen", lambda: 0)
    result = tvmops.label_smooth_grad(torch.from_numpy(LARGE), epsilon=0.5)
    assert (result.resize_(2 * len(LARGE))[: len(LARGE)] == 0.5).all()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_contiguous_input_is_not_copied(random, convert):
    calls = every_function(random, 1500, 500)
    x = calls[0][1][0]
    for call in [*calls, (tvmops.mul, (x.T, x), {})]:
        results = call_with(convert, *call)
        tracemalloc.start()
        call_with(convert, *call)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < sum(values.nbytes for values in results if isinstance(values, np.ndarray)) + x.nbytes / 20


LEAKS = """
import functools, gc, itertools, json, os, sys, numpy as np, tvmops
sys.path.insert(0, os.environ["TESTS"])
from calls import every_call
random = np.random.default_rng(0)

def measure():
    # These remember a bounded number of blocks and shapes.
    tvmops.runtime.pool.clear()
    tvmops.runtime.kernels.forget()
    for value in gc.get_objects():
        if type(value) is type(functools.cache(id)) and value.cache_info().maxsize:
            value.cache_clear()
    gc.collect()
    with open("/proc/self/statm") as sizes, open("/proc/self/maps") as maps:
        found = dict(bytes=int(sizes.read().split()[1]) * os.sysconf("SC_PAGESIZE"), mappings=len(maps.readlines()))
    files, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
    return dict(found, objects=sys.getallocatedblocks(), files=files, threads=threads)

def run(call):
    call.run()

if os.environ["FRAMEWORK"] == "torch":
    import torch
    def tensor(values):
        return torch.tensor(values.astype(np.float32) if values.dtype.name == "bfloat16" else values)
    def run(call):
        if call.function.__name__.endswith("_grad") or "global" in call.function.__name__:
            return call.run(tensor)
        x = torch.tensor(call.arguments[0], requires_grad=True)
        result, *_ = tvmops.nested.listed(call._replace(arguments=(x, *call.arguments[1:])).run(tensor))
        result.backward(torch.ones_like(result))
        assert x.grad is not None

def calls():
    for turn in itertools.count():
        # Now and then, results are large enough to be recycled.
        least = 1030 if turn % 500 == 0 else 1
        yield from every_call(random, *random.integers(least, least + 70, 2))

stream = calls()
for count in (20_000, int(os.environ["CALLS"])):
    for call in itertools.islice(stream, count):
        run(call)
    print(json.dumps(measure()))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("framework", sweep(["numpy", "torch"], ["torch"]))
@pytest.mark.parametrize("calls", sweep([20_000, 100_000], [20_000]))
def test_many_calls_leak_nothing(framework, calls):
    # A fixed threshold makes malloc return large blocks at once, so that only memory in use is resident.
    done = python(
        LEAKS, FRAMEWORK=framework, CALLS=calls, TESTS=ROOT / "tests", MALLOC_MMAP_THRESHOLD_=1 << 17, OMP_NUM_THREADS=1
    )
    before, after = map(json.loads, done.stdout.splitlines())
    growth = {name: after[name] - before[name] for name in before}
    assert growth["files"] == growth["threads"] == 0
    assert growth["mappings"] < 20
    assert growth["objects"] < 1000
    assert growth["bytes"] < 4 << 20
