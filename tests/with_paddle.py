"""The tests of Paddle. They have a process of their own, as its OpenMP runtime does not mix with PyTorch's."""

import math

import numpy as np
import paddle
import pytest

import tvmops

random = np.random.default_rng(0)


def values(*shape):
    return random.standard_normal(shape, np.float32)


def assert_agrees(theirs, ours, ours_grad, *arrays):
    """The result, and the gradients for a random upstream one."""
    leaves = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    expected, detached = theirs(*leaves), [leaf.detach() for leaf in leaves]
    upstream = paddle.to_tensor(np.asarray(values(*expected.shape)))
    gradients = ours_grad(upstream, *detached)
    found = [ours(*detached), *(gradients if isinstance(gradients, tuple) else [gradients])]
    for got, wanted in zip(found, [expected, *paddle.grad(expected, leaves, upstream)], strict=True):
        assert isinstance(got, paddle.Tensor)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert abs(got - wanted).max() <= 1e-5 * abs(wanted).max()


@pytest.mark.parametrize("normalize", [False, True])
def test_sigmoid_cross_entropy_with_logits(normalize):
    labels = paddle.to_tensor(np.where(random.random((9, 7)) < 0.2, -100, random.random((9, 7))).astype(np.float32))
    assert_agrees(
        lambda x: paddle._C_ops.sigmoid_cross_entropy_with_logits(x, labels, None, normalize, -100),
        lambda x: tvmops.sigmoid_cross_entropy_with_logits(x, labels, normalize=normalize),
        lambda up, x: tvmops.sigmoid_cross_entropy_with_logits_grad(up, x, labels, normalize=normalize),
        values(9, 7),
    )


@pytest.mark.parametrize("with_prior", [False, True])
def test_label_smooth(with_prior):
    prior = paddle.to_tensor(random.random((1, 7), np.float32)) if with_prior else None
    assert_agrees(
        lambda x: paddle.nn.functional.label_smooth(x, prior, 0.2),
        lambda x: tvmops.label_smooth(x, prior, epsilon=0.2),
        lambda up, x: tvmops.label_smooth_grad(up, epsilon=0.2),
        random.random((9, 7), np.float32),
    )


@pytest.mark.parametrize("porder", [1, 2, 3, 2.5, math.inf, -math.inf])
@pytest.mark.parametrize(("axis", "keepdim", "asvector"), [(1, False, False), (0, True, False), (-1, False, True)])
def test_p_norm(porder, axis, keepdim, asvector):
    options = {"axis": None if asvector else axis, "keepdims": keepdim}
    assert_agrees(
        lambda x: paddle._C_ops.p_norm(x, porder, axis, 1e-12, keepdim, asvector),
        lambda x: tvmops.p_norm(x, porder, **options),
        lambda up, x: tvmops.p_norm_grad(up, x, porder, **options),
        np.round(values(4, 9, 7), 1) + np.float32(0.05),
    )


@pytest.mark.parametrize(("x", "y", "a", "b"), [((5, 3, 4), (12, 6), 1, 1), ((2, 5, 12), (3, 4, 6, 2), 2, 2)])
def test_mul(x, y, a, b):
    assert_agrees(
        lambda x, y: paddle._legacy_C_ops.mul(x, y, "x_num_col_dims", a, "y_num_col_dims", b),
        lambda x, y: tvmops.mul(x, y, x_num_col_dims=a, y_num_col_dims=b),
        lambda up, x, y: tvmops.mul_grad(up, x, y, x_num_col_dims=a, y_num_col_dims=b),
        values(*x),
        values(*y),
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_tensors_come_and_go_without_a_copy(dtype):
    x, launches = paddle.to_tensor([[3.0, 4.0]]).astype(dtype), []

    def supply(form, device):
        return lambda *slots: launches.append(slots) or tvmops.runtime.kernels.usual(form, device)(*slots)

    with tvmops.runtime.kernels.intercepted(supply):
        result = tvmops.label_smooth(x, epsilon=0.5)
    assert {x.data_ptr(), result.data_ptr()} <= set(launches[0])
    assert (result.dtype, result.astype("float32").tolist()) == (x.dtype, [[1.75, 2.25]])
    assert tvmops.label_smooth(x, epsilon=0.5, out=x) is x
    assert x.astype("float32").tolist() == [[1.75, 2.25]]


def test_a_tensor_that_requires_a_gradient_is_refused():
    x = paddle.to_tensor([3.0, 4.0], stop_gradient=False)
    with pytest.raises(tvmops.Error, match=r"p_norm: x is a Paddle tensor that requires a gradient.*_grad function"):
        tvmops.p_norm(x)
    with paddle.no_grad():
        assert tvmops.p_norm(x).item() == 5
