"""The host's side of a call on CUDA: prepared calls, and capture in a graph."""

import contextlib

import numpy as np
import pytest
import torch

import libraries
import tvmops
from budget import idle_gpu
from calls import CHECKED_IN_CI, calls_of, cases
from emulator import driver
from helpers import assert_same, focal, normal, roles
from tvmops.nested import each, listed, present
from tvmops.runtime import interpreter, kernels
from tvmops.tracing.prepared import SIGHTINGS

pytestmark = pytest.mark.slow


def allowed(tensor):
    storage = tensor.untyped_storage()
    driver.allow(storage, storage.data_ptr(), storage.nbytes())
    return tensor


def put(values):
    return allowed(torch.from_numpy(values).clone())


def get(tensor):
    return torch.Tensor.numpy(tensor.detach()).copy()


@contextlib.contextmanager
def on_gpu(emulator, stream=libraries.STREAM, note=allowed):
    """Plain tensors count as on the emulated GPU, whose context is current."""
    emulator.streams[stream] = libraries.DEVICE
    context = tvmops.runtime.cuda.gpu(libraries.DEVICE)._context
    emulator.contexts.append(context)
    try:
        with idle_gpu.claimed_tensors(libraries.DEVICE, stream, note):
            yield
    finally:
        emulator.contexts.pop()


@pytest.fixture
def long_way(monkeypatch):
    """It grows with each entry that is not run by a prepared call."""
    found, call = [], interpreter.Interpreter.__call__
    monkeypatch.setattr(interpreter.Interpreter, "__call__", lambda *given: found.append(1) or call(*given))
    return found


@pytest.mark.parametrize("loss_of", [focal, tvmops.softmax_cross_entropy])
def test_a_prepared_step_has_the_bits_of_the_first(random, emulator, long_way, loss_of):
    def step(x, labels):
        x = put(x).requires_grad_()
        loss = loss_of(x, put(labels), reduction="mean")
        return get(loss), get(torch.autograd.grad(loss, x, put(np.array(3, np.float32)))[0])

    batches = [(normal(random, 9, 40), random.integers(0, 40, 9)) for _ in range(2)]
    with on_gpu(emulator):
        expected = [step(*batch) for batch in batches]
        for _ in range(3 * SIGHTINGS):
            step(*batches[0])
        long_way.clear()
        emulator.calls.clear()
        for got, first in zip(step(*batches[1]), expected[1], strict=True):
            assert_same(got, first)
    assert not long_way
    assert [call for call in emulator.calls if "Ctx" not in call[0]] == [("cuLaunchKernel", libraries.STREAM)] * 3


def test_a_prepared_call_notices_alignment_and_the_context(random, emulator, long_way):
    def multiply(x):
        long_way.clear()
        roles(emulator)
        assert torch.equal(tvmops.mul(x, y), x @ y)
        return roles(emulator), len(long_way)

    with on_gpu(emulator):
        flat, y = (allowed(put(np.float32(random.integers(-4, 5, shape))).bfloat16()) for shape in (65, (8, 8)))
        aligned, unaligned = flat[:64].view(8, 8), flat[1:].view(8, 8)
        for _ in range(3 * SIGHTINGS):
            multiply(aligned)
        assert multiply(aligned) == ({"small_pipeline"}, 0)
        assert multiply(unaligned) == ({"small_tiles"}, 1)
        emulator.contexts.append(emulator.contexts[-1] - 1)
        assert multiply(aligned) == ({"small_pipeline"}, 1)
        emulator.contexts.pop()


def test_a_prepared_call_follows_the_current_stream(random, emulator, long_way, monkeypatch):
    current, x = [libraries.STREAM], put(normal(random, 5))
    with on_gpu(emulator), monkeypatch.context() as patch:
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: current[0])
        for _ in range(3 * SIGHTINGS):
            tvmops.p_norm(x)
        current[0], emulator.streams[2**40] = 2**40, libraries.DEVICE
        long_way.clear()
        tvmops.p_norm(x)
    assert (emulator.calls[-1], long_way) == (("cuLaunchKernel", 2**40), [])


def test_a_known_list_is_clipped_where_it_now_lies(random, emulator):
    def clipped(values):
        arrays = [*map(put, values)]
        return get(tvmops.clip_by_global_norm_(arrays, 0.5)), *map(get, arrays)

    lists = [[normal(random, size) for size in (5, 300, 1, 77)] for _ in range(2)]
    with on_gpu(emulator):
        expected = clipped(lists[1])
        for _ in range(3 * SIGHTINGS):
            clipped(lists[0])
        assert any(memo.replays for key, memo in kernels.prepared.items() if key[0] == "list")
        for got, first in zip(clipped(lists[1]), expected, strict=True):
            assert_same(got, first)


@pytest.mark.parametrize("operator", CHECKED_IN_CI)
def test_a_graph_captures_every_function(random, emulator, operator):
    """A graph keeps the memory of its capture, and its replay reads the inputs as they then are."""
    case = next(case for name, case in cases(random, 9, 20, weight_type="float32") if name == operator)
    kept = []
    with on_gpu(emulator, note=lambda tensor: kept.append(tensor) or allowed(tensor)):
        for call in calls_of(random, operator, case):
            expected = each(get, present(listed(call.run(lambda values: put(np.array(values, order="C"))))))
            given = []

            def blank(values, given=given):
                given.append((put(np.zeros(values.shape, values.dtype)), values))
                return given[-1][0]

            with emulator.capturing(libraries.STREAM) as replay:
                results = present(listed(call.run(blank)))
            for tensor, values in given:
                torch.Tensor.numpy(tensor)[...] = values
            replay()
            for got, first in zip(results, expected, strict=True):
                assert_same(get(got), first)


def test_a_capture_refuses_a_copy_from_the_host(emulator):
    with on_gpu(emulator), emulator.capturing(libraries.STREAM), pytest.raises(tvmops.Error, match="STREAM_CAPTURE"):
        focal(put(np.zeros((2, 3), np.float32)), [0, 1])
