"""The softmax losses, normalize and clipping: against PyTorch in float64, and at their edges."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import libraries
import tvmops
from against_pytorch import assert_as_pytorch, leaves
from helpers import assert_accurate, assert_close, assert_same, normal, require_opencl
from tvmops.checks import suite
from tvmops.checks.suite import Case

reductions = st.sampled_from(["none", "sum", "mean"])


@given(
    st.sampled_from([(9,), (7, 2), (5, 301), (3, 19, 4, 5)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 0.2]),
    reductions,
)
def test_softmax_cross_entropy_has_pytorch_s_values(shape, dense, weighted, smoothing, reduction):
    random, axis = np.random.default_rng(0), min(len(shape) - 1, 1)
    (x,), labels = leaves(random, shape), torch.tensor(random.integers(0, shape[axis], np.delete(shape, axis)))
    labels.view(-1)[1::3] = -100
    labels = torch.tensor(random.random(shape)) if dense else labels
    weight = torch.tensor(random.uniform(0.5, 2, shape[axis])) if weighted else None
    options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}
    ours = tvmops.softmax_cross_entropy(x, labels, axis=axis, **options)
    assert_as_pytorch(ours, F.cross_entropy(x, labels, **options), x, random)


@pytest.mark.parametrize("gamma", [0, 0.5, 2, 9])
def test_softmax_focal_loss_has_pytorch_s_values(random, gamma):
    (x,), labels = leaves(random, (11, 7)), torch.tensor([0, 6, -100, 1, 2, 3, 4, 5, 6, 0, 1])
    weight, surprise = (
        torch.tensor(random.uniform(0.5, 2, 7)),
        F.cross_entropy(x, labels, reduction="none")[labels >= 0],
    )
    theirs = (0.3 * weight[labels[labels >= 0]] * (-torch.expm1(-surprise)) ** gamma * surprise).mean()
    ours = tvmops.softmax_focal_loss(x, labels, gamma=gamma, alpha=0.3, weight=weight, reduction="mean")
    assert_as_pytorch(ours, theirs, x, random)


@pytest.mark.parametrize("p", [2, 1, 3, 1.5, -2, math.inf])
@pytest.mark.parametrize(("axis", "eps"), [(-1, 1e-12), (0, 1e-12), (1, 2.5)])
def test_normalize_has_pytorch_s_values(random, p, axis, eps):
    (x,) = leaves(random, (5, 7, 33))
    assert_as_pytorch(tvmops.normalize(x, p, axis=axis, eps=eps), F.normalize(x, p, axis, eps), x, random)


@pytest.mark.parametrize("p", [2, 1, 3.5, math.inf])
def test_clipping_has_pytorch_s_values(random, p):
    parameters = leaves(random, *[(size,) for size in random.integers(1, 999, 300)])
    ours = [parameter.detach().clone() for parameter in parameters]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    assert_close(
        tvmops.clip_by_global_norm_(iter(ours), 0.5, p, eps=1e-6),
        torch.nn.utils.clip_grad_norm_(parameters, 0.5, p),
        1e-12,
    )
    assert_close(torch.cat(ours), torch.cat([parameter.grad for parameter in parameters]), 1e-12)
    assert {one._version for one in ours} == {1}


def test_a_confident_row_and_masked_classes(default_target):
    logits = np.float32([[20, 0, -np.inf], [1, -np.inf, 1], [1, np.inf, 1], [0, -3e38, -3e38]])
    loss, dlogits = tvmops.softmax_cross_entropy_and_grad(logits, [0, 1, 0, 0])
    assert_close(loss, [math.log1p(math.exp(-20)), np.inf, np.nan, 0])
    assert_close(dlogits[:2], [[-1 / (1 + math.exp(20)), 1 / (1 + math.exp(20)), 0], [0.5, -1, 0.5]])
    assert_close(tvmops.softmax_cross_entropy(logits, [0] * 4, label_smoothing=0.3), [np.inf, np.inf, np.nan, 6e37])


@pytest.mark.parametrize("rows", [1, 33])
def test_the_most_classes(random, rows):
    case = Case((3 * normal(random, rows, 262_144), random.integers(0, 262_144, rows)), {"label_smoothing": 0.1})
    assert_accurate("softmax_cross_entropy", case)


def test_large_results_at_odd_widths_and_over_their_input(random):
    x, labels = normal(random, 4201, 1001), random.integers(0, 1001, 4201)
    assert_accurate("softmax_cross_entropy", Case((x, labels), {}))
    for call in (lambda x, **out: tvmops.softmax_cross_entropy_grad(1, x, labels, **out), tvmops.normalize):
        expected, copy = call(x), x.copy()
        assert call(copy, out=copy) is copy
        assert_same(copy, expected)


def test_a_global_norm_of_mixed_types(random, default_target):
    arrays = [suite.stored(100 * normal(random, 3000), dtype) for dtype in ("float16", "bfloat16", "float32")]
    exact = math.sqrt(sum((values.astype(float) ** 2).sum() for values in arrays))
    assert (tvmops.global_norm(arrays).dtype, tvmops.global_norm([*arrays, [0.0]]).dtype) == (np.float32, np.float64)
    assert_close(tvmops.clip_by_global_norm_(arrays, 1), exact, 2e-6)
    assert_close(tvmops.global_norm(arrays), 1, 1e-3)
    assert tvmops.global_norm([]) == tvmops.clip_by_global_norm_([], 1) == 0


def test_clipping_by_a_factor_that_float32_cannot_hold(default_target):
    values = np.float32([3e37, 4e37])
    tvmops.clip_by_global_norm_([values], 5e-10)
    assert_close(values, [3e-10, 4e-10])


@pytest.mark.parametrize(
    ("values", "max_norm"), [([3, 4], 5), ([3, 4], math.inf), ([1, math.nan], 1), ([3e38, 3e38], 1)]
)
def test_clipping_that_writes_nothing(values, max_norm):
    tensor = torch.tensor(values, dtype=torch.float32)
    tvmops.clip_by_global_norm_(tensor, max_norm)
    assert_same(tensor.numpy(), np.float32(values))
    assert tensor._version == 0


def test_zeros_stay_zeros_beside_infinities(default_target):
    x, w = np.float32([[1, 2], [np.inf, 0]]), np.float32([[1, 0], [0, 1]])
    assert_close(tvmops.softmax_cross_entropy(x, [0, -100], sample_weight=[1, np.inf], reduction="mean"), 1.3132617)
    assert not tvmops.softmax_cross_entropy_grad(np.inf, x[:1], [0], weight=[0, 1]).any()
    loss, (dx, dw, _) = tvmops.linear_cross_entropy_and_grad(x, w, [0, 1], normalizer=0)
    assert not (loss.any() or dx.any() or dw.any())
    assert tvmops.softmax_cross_entropy(x[:0, :0], [], reduction="mean") == 0


def test_normalize_at_the_ends_of_float32(default_target):
    assert_close(tvmops.normalize(np.float32([3e38, 3e38]), 1), [0.5, 0.5])
    assert_close(tvmops.normalize(np.float32([[0, 0], [3e-45, 0]]), eps=1e-300), [[0, 0], [1, 0]])


def test_clipping_interleaved_views_on_a_device():
    require_opencl()
    whole = libraries.OpenCl().put(np.ones((4, 6), np.float32))
    tvmops.clip_by_global_norm_([whole[:, :2], whole[:, 2:4]], 1)
    assert_close(whole.get(), [[0.25] * 4 + [1] * 2] * 4)
    with pytest.raises(ValueError, match="shares memory"):
        tvmops.clip_by_global_norm_([whole[:, :3], whole[:, 2:4]], 1)


X, BOTH = np.ones((2, 3)), np.ones(6)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: tvmops.softmax_cross_entropy(X, [0, -4]), r"labels\[1\] is -4; expected a class from 0 to 2"),
        (lambda: tvmops.softmax_cross_entropy_grad(1, X, [3, 0]), r"labels\[0\] is 3"),
        (lambda: tvmops.softmax_cross_entropy(X, [0, 1], axis=0), r"expected \(3,\) for class labels, or \(2, 3\)"),
        (lambda: tvmops.softmax_cross_entropy(X, [0.0, 1.0]), "labels holds float64; expected integers"),
        (lambda: tvmops.softmax_cross_entropy(X, [0, 1], weight=[1, 1]), r"weight has shape \(2,\); expected \(3,\)"),
        (lambda: tvmops.softmax_cross_entropy(X, [0, 1], sample_weight=X), "sample_weight has shape"),
        (lambda: tvmops.softmax_cross_entropy(X[:, :0], [0, 1]), "has no classes"),
        (lambda: tvmops.softmax_focal_loss(X, X), r"expected \(2,\) for class labels$"),
        (lambda: tvmops.normalize(np.ones((2, 3, 4)), axis=(0, 2)), "several that are adjacent"),
        (lambda: tvmops.global_norm([X, [1]]), r"arrays\[1\] holds int64"),
        (lambda: tvmops.global_norm([X, None]), r"arrays\[1\] is NoneType"),
        (lambda: tvmops.clip_by_global_norm_([torch.ones(1, requires_grad=True)], 1), "requires a gradient"),
        (lambda: tvmops.clip_by_global_norm_([X, [1.0]], 1), r"arrays\[1\] is a list"),
        (lambda: tvmops.clip_by_global_norm_([X, np.broadcast_to(1.0, 2)], 1), r"arrays\[1\] is read-only"),
        (
            lambda: tvmops.clip_by_global_norm_([BOTH[:4], X, BOTH[3:]], 1),
            r"arrays\[2\] shares memory with arrays\[0\]",
        ),
        (lambda: tvmops.clip_by_global_norm_([X], -1), "max_norm is -1.0"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(call, text, default_target):
    with pytest.raises(tvmops.Error, match=text):
        call()
    assert (X == 1).all()
