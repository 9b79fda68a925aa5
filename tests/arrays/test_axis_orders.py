"""A dense array with its axes in another order is read where it lies, and any other is copied by a kernel."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvmops
from helpers import assert_close, assert_same, entropy, focal, normal
from tvmops import dtypes
from tvmops.arrays import array, copying, ndarray
from tvmops.arrays.array import Array
from tvmops.arrays.device import DeviceArray

SHAPE = (3, 7, 1, 5, 4)
CHANNELS_LAST = (0, 2, 3, 4, 1)
ORDERS = [order for order in itertools.permutations(range(5)) if order[2] == 2] + [CHANNELS_LAST]


def laid_out(values, order):
    """The same values, contiguous with the axes in `order`."""
    return np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))


@pytest.fixture
def copies(monkeypatch):
    """The size of each array that is copied into another layout."""
    sizes = []
    for kind in (Array, DeviceArray):
        monkeypatch.setattr(kind, "assign", lambda a, b, assign=kind.assign: sizes.append(a.size) or assign(a, b))
    return sizes


def calls(random):
    """Functions of the logits and of a way to lay out other arrays, and whether channels-last must cost no copy."""
    z, labels = random.random(SHAPE, np.float32), random.integers(0, 7, (3, 1, 5, 4))
    weights = {"pos_weight": z[0, :, :, :1, :1].copy(), "sample_weight": z[0, 0, 0].copy()}
    yield (lambda x, lay: entropy(x, lay(z), reduction="mean", **weights)), True
    yield (lambda x, lay: entropy(x, lay(z), **weights)), False
    yield (lambda x, lay: focal(x, lay(z), sample_weight=lay(z * z), reduction="sum")), True
    yield (lambda x, _: focal(x, z, reduction="sum")), False
    yield (lambda x, _: tvmops.softmax_cross_entropy(x, labels, axis=1, sample_weight=z[:, 0].copy())), True
    yield (lambda x, lay: tvmops.softmax_cross_entropy(x, lay(z), axis=1, reduction="mean")), True
    for axis in (None, 1, (3, 4), (0, 4)):
        yield (lambda x, _, axis=axis: tvmops.p_norm(x, axis=axis)), axis != (0, 4)
    yield (lambda x, _: tvmops.p_norm(x, math.inf, axis=(0, 1), keepdims=True, ties="split")), True
    yield (lambda x, _: tvmops.global_norm([x])), True
    yield (lambda x, _: tvmops.normalize(x, axis=1)), False


def result_and_gradient(function, x, order):
    leaf = torch.from_numpy(laid_out(x, order)).requires_grad_()
    result = function(leaf, lambda values: laid_out(values, order))
    upstream = torch.arange(1.0, result.numel() + 1).reshape(result.shape)
    return result, torch.autograd.grad(result, leaf, upstream)[0], leaf


def test_every_order_gives_the_contiguous_result(random, default_target):
    x = normal(random, *SHAPE)
    for function, _ in calls(random):
        expected, slope, _ = result_and_gradient(function, x, range(5))
        for order in ORDERS:
            result, gradient, _ = result_and_gradient(function, x, order)
            assert result.is_contiguous()
            assert_close(result, expected, 2e-6)
            # A gradient may be a difference of terms, whose rounding follows the order of a sum.
            assert (gradient - slope).abs().max() <= 2e-6 * slope.abs().max()


def test_channels_last_costs_no_copy_and_its_gradient_has_its_strides(random, copies):
    x = normal(random, *SHAPE)
    for function, is_in_place in calls(random):
        copies.clear()
        _, gradient, leaf = result_and_gradient(function, x, CHANNELS_LAST)
        assert (x.size not in copies) == is_in_place
        assert gradient.squeeze().stride() == leaf.squeeze().stride() or not is_in_place


def test_a_transposed_array_gives_the_bits_of_its_memory(random, default_target):
    x, z, labels = normal(random, 37, 91), random.random((37, 91), np.float32), random.integers(0, 37, 91)
    assert_same(tvmops.p_norm(x.T), tvmops.p_norm(x))
    assert_same(tvmops.p_norm(x.T, axis=0), tvmops.p_norm(x, axis=1))
    assert_same(tvmops.p_norm_grad(z[0], x.T, axis=1), tvmops.p_norm_grad(z[0], x, axis=0).T)
    assert_same(focal(x.T, z.T, reduction="mean"), focal(x, z, reduction="mean"))
    for turned, plain in zip(
        tvmops.softmax_cross_entropy_and_grad(x.T, labels),
        tvmops.softmax_cross_entropy_and_grad(x, labels, axis=0),
        strict=True,
    ):
        assert turned.flags.c_contiguous
        assert_same(turned, plain.T)


def test_out_is_written_in_place_in_the_order_of_the_input(random, copies):
    x, z = normal(random, 37, 91).T, random.random((37, 91), np.float32).T
    expected = entropy(x.copy(), z.copy())
    assert entropy(x, z, out=x) is x
    assert not copies
    assert_same(x, expected)
    square = normal(random, 9, 9)
    expected = entropy(square.T.copy(), np.ones((9, 9), np.float32))
    assert_same(entropy(square.T, np.ones((9, 9), np.float32).T, out=square), expected)


def test_clipping_scales_channels_last_gradients_where_they_lie(random, copies):
    x = normal(random, *SHAPE)
    gradients = [torch.from_numpy(laid_out(x, order)) for order in ORDERS[1:5]]
    norm = tvmops.clip_by_global_norm_(gradients, np.linalg.norm(x))
    assert_close(norm, 2 * np.linalg.norm(x))
    assert x.size not in copies
    for gradient in gradients:
        assert_close(gradient, x / 2)


def test_backward_takes_an_input_that_a_hook_has_laid_out_anew(random):
    x = normal(random, *SHAPE)
    for function, _ in calls(random):
        expected = result_and_gradient(function, x, CHANNELS_LAST)[1]
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            gradient = result_and_gradient(function, x, CHANNELS_LAST)[1]
        assert (gradient - expected).abs().max() <= 2e-6 * expected.abs().max()


@st.composite
def view_of(draw, shape, dtype):
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    sizes = [length * abs(step) for length, step in zip(shape, steps, strict=True)]
    memory = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 100, [sizes[axis] for axis in order])
    memory = memory.astype(dtypes.NUMPY[dtype])
    return memory, lambda values: values.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "float64"])
@given(st.data())
def test_the_copy_kernel_writes_its_destination_and_nothing_else(dtype, data):
    shapes = st.lists(st.sampled_from([1, 2, 3, 16, 17, 50]), max_size=3) | st.sampled_from(
        [[300, 270], [2, 40000], [2] * 8]
    )
    shape = data.draw(shapes.filter(len))
    (first, source), (memory, destination) = (data.draw(view_of(shape, dtype)) for _ in range(2))
    expected = memory.copy()
    destination(expected)[...] = source(first)
    with mock.patch.object(array, "_FEWEST_FOR_A_KERNEL", 1), mock.patch("numpy.copyto", None):
        ndarray.wrap(destination(memory)).assign(ndarray.wrap(source(first)))
    assert memory.tobytes() == expected.tobytes()


def test_a_large_strided_input_is_copied_by_the_kernel(random):
    x = normal(random, 400, 400)
    with mock.patch.object(copying, "run", wraps=copying.run) as run:
        assert_same(tvmops.normalize(x.T), tvmops.normalize(x.T.copy()))
    assert run.call_count == 1
