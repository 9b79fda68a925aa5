"""A prepared call gives the bits of the long way, skips that way, and notices whatever would change its course."""

import contextlib
import gc
import math
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import tvmops
from calls import HEADS, bits, every_call
from helpers import assert_same
from own_operators import huber
from traced_calls import DIFFERENTIABLE
from tvmops.arrays import adapters
from tvmops.runtime import kernels, pool
from tvmops.tracing import prepared

#: They take a list or a strided slice, keep more than arrays for backward, or take one array twice.
NEVER_PREPARED = {"boxes", "global norm", "focal", "mul", "softmax"}
NEVER_PREPARED |= {"linear", "linear by row", "token stats", "divergence", "divergence and entropy"}


def warm(call):
    for _ in range(4 * prepared.SIGHTINGS + 1):
        call()


@contextlib.contextmanager
def counting_long_ways():
    with mock.patch.object(adapters, "wrap", wraps=adapters.wrap) as wrap, mock.patch.dict(adapters._adapters):
        counted = []
        for kind, adapter in list(adapters._adapters.items()):
            adapters._adapters[kind] = lambda value, adapter=adapter: counted.append(wrap) or adapter(value)
        yield counted


@pytest.mark.parametrize("convert", [np.copy, torch.tensor], ids=["numpy", "torch"])
def test_every_function_gives_the_same_bits_on_other_values(random, convert):
    for first, second in zip(every_call(random, 5, 7), every_call(random, 5, 7), strict=True):
        kernels.prepared.clear()
        expected = tvmops.nested.each(np.asarray, second.run(convert))
        warm(lambda call=first: call.run(convert))
        with counting_long_ways() as counted:
            assert bits(tvmops.nested.each(np.asarray, second.run(convert))) == bits(expected), second
        # NumPy converts class weights of another type, and lists have a memo of their own. A head's launches
        # depend on its labels.
        is_never = "weight" in second.options or second.function.__name__.startswith(HEADS)
        assert not counted or is_never or isinstance(second.arguments[0], list), second


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_autograd_gives_the_same_bits_on_other_values(name):
    def step(seed, scale=1.0):
        torch.manual_seed(seed)
        x, w = torch.randn(7, 5, requires_grad=True), torch.randn(5, 5, requires_grad=True)
        result = DIFFERENTIABLE[name](x, w, torch.randint(5, (7,)))
        upstream = torch.rand_like(result) * scale
        once, again = (torch.autograd.grad(result, (x, w), upstream, True, allow_unused=True) for _ in range(2))
        return result, once, again

    expected = step(1), step(2, 1e-20)
    warm(lambda: step(0))
    with counting_long_ways() as counted:
        torch.testing.assert_close(step(1), expected[0], rtol=0, atol=0)
    torch.testing.assert_close(step(2, 1e-20), expected[1], rtol=0, atol=0)
    assert len(counted) <= 3 or name in NEVER_PREPARED


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["contiguous", "transposed"])
def test_a_large_step_takes_its_results_from_the_pool_and_gives_them_back(order):
    def step(seed):
        x = torch.randn(1100, 1000, generator=torch.manual_seed(seed)).permute(order).requires_grad_()
        results = tvmops.p_norm(x), tvmops.sigmoid_cross_entropy_with_logits(x, x.detach().sigmoid(), reduction="sum")
        return [torch.autograd.grad(one, x, torch.tensor(seed + 0.5))[0] for one in results]

    expected = [(one.clone(), one.stride()) for one in step(1)]
    warm(lambda: step(0))
    pool.clear()
    with counting_long_ways() as counted:
        results = step(1)
    assert not counted
    assert all(torch.equal(a, b) and a.stride() == strides for a, (b, strides) in zip(results, expected, strict=True))
    assert not pool.kept()
    del results
    assert pool.kept() == 2 * 4_400_000


def test_a_large_call_on_numpy_is_prepared_unless_it_needs_a_large_temporary(random):
    x = random.standard_normal((2, 600_000, 2), np.float32)
    expected = tvmops.label_smooth(x).copy()
    warm(lambda: (tvmops.label_smooth(-x), tvmops.p_norm_grad(1.0, x, axis=2)))
    pool.clear()
    with counting_long_ways() as counted:
        assert_same(tvmops.label_smooth(x), expected)
        assert (counted, pool.kept()) == ([], x.nbytes)
        tvmops.p_norm_grad(1.0, x, axis=2)
        assert counted


@pytest.fixture
def step():
    x, labels = torch.randn(4, 6, requires_grad=True), torch.tensor([0, 1, 5, 2])

    def step(x=x, labels=labels, **options):
        return tvmops.softmax_cross_entropy(x, labels, **{"reduction": "mean", **options})

    warm(lambda: step().backward())
    with counting_long_ways() as counted:
        step().backward()
    assert not counted
    step.x, step.labels = x, labels
    return step


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_bad_values_and_options_are_still_refused(step):
    freed = torch.randn(8, 6)[4:].requires_grad_()
    freed.untyped_storage().resize_(0)
    warm(lambda: step(axis=1))
    for options, text in (
        ({"labels": torch.tensor([0, 1, 6, 2])}, r"labels\[2\] is 6"),
        ({"axis": True}, "axis is bool"),
        ({"axis": 1.0}, "axis is float"),
        ({"x": freed}, "no memory"),
        ({"x": torch.nested.nested_tensor([torch.ones(6)] * 4)}, "nested"),
    ):
        with pytest.raises(tvmops.Error, match=text):
            step(), step(**options)
    with forward_ad.dual_level(), pytest.raises(tvmops.Error, match="tangent"):
        step(forward_ad.make_dual(step.x, torch.ones(4, 6)))


def test_other_layouts_types_and_modes_are_noticed(step):
    x, expected = step.x.detach(), step()
    for other in (x.T.contiguous().T, torch._neg_view(-x), x.double(), torch.nn.Parameter(x)):
        torch.testing.assert_close(step(other).float(), expected)
    with torch.no_grad():
        assert not step().requires_grad
    with FlopCounterMode(display=False):
        assert "softmax_cross_entropy" in step().grad_fn.name()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: one * 0 if one.is_floating_point() else one, lambda one: one
    ):
        (gradient,) = torch.autograd.grad(step(), step.x)
    torch.testing.assert_close(gradient, (1 / 6 - torch.eye(6)[step.labels]) / 4)


def test_a_saved_tensor_that_changes_is_noticed(step):
    loss = step()
    step.x.data = step.x.data.double()
    with pytest.raises(tvmops.Error, match="has changed its shape, type"):
        loss.backward()


def test_the_sign_of_zero_and_a_changed_list_are_other_options():
    divided, x, axes = tvmops.elementwise(lambda x, *, by: x / by), np.ones((2, 2)), [0]
    warm(lambda: (divided(x, by=0.0), tvmops.p_norm(x * [1, 2], 1, axis=axes)))
    axes[0] = 1
    assert (divided(x, by=-0.0)[0, 0], tvmops.p_norm(x * [1, 2], 1, axis=axes).tolist()) == (-math.inf, [3, 3])


def test_one_array_given_twice_teaches_nothing_about_two():
    x, y = np.float32([1, 2]), np.float32([1, 5])
    warm(lambda: huber(x, x))
    assert_same(huber(x, y), np.float32([0, 2.5]))


def test_the_memo_is_bounded_and_holds_no_array(step):
    alive = weakref.ref(step.x)
    del step.x, step.labels
    step.__defaults__ = None
    gc.collect()
    assert alive() is None
    for size in range(2, 2 * prepared.MOST_CALLS + 100):
        tvmops.label_smooth(np.ones(size // 2, np.float32))
    assert 0 < len(kernels.prepared) < 100


def test_changing_shapes_mostly_pass_the_memo_by_until_one_stays():
    for size in range(1, 1000):
        tvmops.label_smooth(np.ones(size, np.float32))
    assert len(kernels.prepared) < 200
    warm(lambda: tvmops.label_smooth(np.ones((2, 2), np.float32)))
    with counting_long_ways() as counted:
        tvmops.label_smooth(np.ones((2, 2), np.float32))
    assert not counted


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_a_known_list_follows_its_arrays(random, convert):
    def arrays(memory):
        return [convert(one) for one in (memory[:40], memory[40:100].reshape(6, 10).T, memory[100::3])]

    warm(lambda: tvmops.clip_by_global_norm_(arrays(np.ones(130, np.float32)), 1.0))
    memory = random.standard_normal(130, np.float32)
    before, given = memory.copy(), arrays(memory)
    norm = np.linalg.norm(np.concatenate([before[:100], before[100::3]]).astype(float))
    with counting_long_ways() as counted:
        assert tvmops.clip_by_global_norm_(given, norm / 2) == pytest.approx(norm)
    assert len(counted) == 1
    before[:100] /= 2
    before[100::3] /= 2
    np.testing.assert_allclose(memory, before, rtol=1e-6)
    assert convert is np.asarray or [one._version for one in given] == [1, 1, 1]
    with pytest.raises(tvmops.Error, match="shares memory"):
        tvmops.clip_by_global_norm_([convert(memory[20:60]), *given[1:]], 1.0)
