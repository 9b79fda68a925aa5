"""The corners of each operator's definition, with values worked out by hand."""

import math

import ml_dtypes
import numpy as np
import pytest

import tvmops
from helpers import assert_close, assert_same, assert_same_unless_lean, entropy, focal, normal

pytestmark = pytest.mark.usefixtures("default_target")

INF, NAN, LN2 = math.inf, math.nan, math.log(2)
LOSSES = [
    (focal, tvmops.sigmoid_focal_loss_and_grad),
    (entropy, tvmops.sigmoid_cross_entropy_with_logits_and_grad),
]


def test_the_mean_counts_rows_for_classes_and_elements_for_dense_labels():
    x = np.zeros((3, 4), np.float32)
    assert_close(entropy(x, [0, -100, 4], reduction="mean"), 4 * LN2)
    assert_close(entropy(x, np.float32([[0, 1, -100, 1]] * 3), reduction="mean"), LN2)
    assert_close(entropy(x, [0, -100, 4], normalize=True), [[LN2 / 2] * 4, [0] * 4, [LN2 / 2] * 4])
    assert_close(entropy(x, [0, -100, 4], reduction="mean", normalizer=16), LN2 / 2)


@pytest.mark.parametrize(("loss", "both"), LOSSES)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([-100], {}),
        (np.float32([[-100] * 3]), {}),
        ([1], {"normalizer": 0}),
        (np.float32([[0, 1, 1]]), {"normalizer": np.zeros(1)}),
    ],
)
def test_nothing_left_gives_zeros_whatever_the_logits(loss, both, reduction, labels, options):
    x = np.float32([[NAN, INF, -1]])
    for result in (loss(x, labels, reduction=reduction, **options), *both(x, labels, reduction=reduction, **options)):
        assert_same(result, np.zeros_like(result))


@pytest.mark.parametrize(("loss", "both"), LOSSES)
@pytest.mark.parametrize(("shape", "labels"), [((0, 3), (0,)), ((0, 3), (0, 3)), ((2, 0), (2,)), ((0,), (0,))])
def test_empty_losses(loss, both, shape, labels):
    x, labels = np.zeros(shape, np.float32), np.zeros(labels, int)
    assert_same(loss(x, labels), x)
    value, gradient = both(x, labels, reduction="mean")
    assert_same(value, np.zeros((), np.float32))
    assert_same(gradient, x)


def test_other_empty_inputs():
    x = np.zeros((3, 0), np.float32)
    assert_same(tvmops.label_smooth(x), x)
    assert_same(tvmops.p_norm(x, axis=1), np.zeros(3, np.float32))
    assert_same(tvmops.p_norm(x, -1, axis=0), np.zeros(0, np.float32))
    assert_same(tvmops.p_norm_grad(1.0, x, INF, axis=1, ties="split"), x)
    assert_same(tvmops.mul(x, x.T), np.zeros((3, 3), np.float32))


def test_infinite_logits_give_limits_and_zero_weights_win():
    x = np.float32([[INF, -INF, NAN], [-INF, INF, 0]])
    assert_close(focal(x, [0, 0]), [[0, 0, NAN], [INF, INF, 0.75 * 0.25 * LN2]])
    assert_close(focal(x, [0, 0], sample_weight=0), [[0, 0, NAN], [0, 0, 0]])
    assert_close(tvmops.sigmoid_focal_loss_grad(1, x[:, :2], [0, 0], gamma=0.5), [[0, 0], [-0.25, 0.75]])
    assert_close(entropy(np.float32([-INF]), np.float32([1]), pos_weight=0), [0.0])


def test_a_zero_coefficient_wins_over_an_infinite_upstream_gradient_or_weight():
    x, zeros = np.float32([0, 1, 3]), np.zeros(3, np.float32)
    for p in (0, 1, 2, 3, 2.5, INF):
        assert_close(tvmops.p_norm_grad(INF, zeros, p), zeros)
    assert_close(tvmops.p_norm_grad(-INF, x, INF), [0, 0, -INF])
    assert_close(tvmops.sigmoid_focal_loss_grad(INF, x, zeros, sample_weight=x), [0, INF, INF])
    assert_close(entropy(zeros, np.float32([0, 1, 0]), pos_weight=INF), [LN2, INF, LN2])


def test_an_infinite_element_that_the_norm_ignores_gets_the_limit_of_its_gradient():
    upstream, x = np.float32([3, 1]), np.float32([INF, 2])
    for p in (-1.0, -INF):
        assert_close(tvmops.normalize_grad(upstream, x, p), [1.5, -INF])


@pytest.mark.parametrize("absent", [INF, -INF, NAN])
def test_the_weight_of_an_absent_class_has_no_effect(absent):
    x, options = np.zeros((1, 2), np.float32), {"weight": np.float32([2, absent]), "reduction": "sum"}
    for labels in ([0], np.float32([[1, 0]])):
        loss, dlogits = tvmops.softmax_cross_entropy_and_grad(x, labels, **options)
        assert_close([loss, *dlogits[0]], [2 * LN2, -1, 1])
    loss, (dx, *_) = tvmops.linear_cross_entropy_and_grad(x, np.eye(2, dtype=np.float32), [0], **options)
    assert_close([loss, *dx[0]], [2 * LN2, -1, 1])
    assert_close(tvmops.softmax_focal_loss(x, [0], gamma=0, alpha=None, **options), 2 * LN2)


@pytest.mark.parametrize(
    ("both", "options"),
    [
        (tvmops.softmax_cross_entropy_and_grad, {"weight": [INF, 1], "sample_weight": 0}),
        (tvmops.softmax_focal_loss_and_grad, {"weight": [INF, 1], "sample_weight": 0}),
        (tvmops.softmax_focal_loss_and_grad, {"weight": [INF, 1], "alpha": 0}),
        (tvmops.softmax_focal_loss_and_grad, {"weight": [0, 1], "sample_weight": INF}),
        (tvmops.softmax_cross_entropy_and_grad, {"weight": [0, 1], "sample_weight": INF}),
        (tvmops.sigmoid_focal_loss_and_grad, {"weight": [INF, 1], "sample_weight": [0]}),
        (tvmops.sigmoid_focal_loss_and_grad, {"weight": [INF, 1], "sample_weight": [[0, 0]]}),
        (tvmops.sigmoid_focal_loss_and_grad, {"weight": [0, 1], "sample_weight": [[INF, INF]]}),
        (tvmops.sigmoid_focal_loss_and_grad, {"alpha": 0, "sample_weight": [[INF, 0]]}),
        (tvmops.sigmoid_cross_entropy_with_logits_and_grad, {"pos_weight": INF, "sample_weight": 0}),
        (tvmops.sigmoid_cross_entropy_with_logits_and_grad, {"pos_weight": [0, 1], "sample_weight": [[INF, 0]]}),
    ],
)
def test_a_term_that_is_switched_off_is_zero_beside_an_infinite_weight(both, options):
    for result in both(np.float32([[0.5, -1]]), [0], **options):
        assert_close(result, np.zeros(result.shape))


@pytest.mark.parametrize("label", [2**64 - 100, 2**64 - 1, 2**63])
@pytest.mark.parametrize("options", [{}, {"negative_labels": "ignore"}, {"ignore_index": 2**63 - 1}])
@pytest.mark.parametrize("loss", [focal, tvmops.softmax_cross_entropy])
def test_a_huge_unsigned_label_is_out_of_range(loss, options, label):
    with pytest.raises(IndexError, match=f"labels.1. is {label}"):
        loss(np.zeros((2, 3), np.float32), np.array([0, label], np.uint64), **options)


def test_an_empty_array_takes_no_time_however_long_its_other_axes():
    for shape in ((2**44, 0), (0, 2**44), (2**22, 0, 2**22)):
        x = np.empty(shape, np.float32)
        for axis in range(len(shape)):
            assert tvmops.normalize(x, axis=axis).shape == tvmops.normalize_grad(x, x, 3, axis=axis).shape == shape
        assert tvmops.label_smooth(x).shape == entropy(x, x).shape == tvmops.p_norm_grad(1.0, x).shape == shape
        assert tvmops.p_norm(x) == tvmops.clip_by_global_norm_([x], 1) == 0
    tall = np.empty((2**44, 0), np.float32)
    assert tvmops.mul(tall, tall[:0]).shape == tall.shape
    assert [one.shape for one in tvmops.mul_grad(1.0, tall.T, tall)] == [tall.T.shape, tall.shape]
    assert tvmops.p_norm_grad(1.0, tall, axis=1).shape == tall.shape
    assert tvmops.p_norm(np.empty((2**22, 2, 2**22, 0), np.float32), axis=(1, 3, 0, 2)) == 0
    assert tvmops.p_norm(np.empty((2**22, 0, 2, 2**22), np.float32), axis=(0, 1, 3)).tolist() == [0, 0]
    assert tvmops.softmax_cross_entropy(tall, tall, axis=0, reduction="sum") == 0
    assert tvmops.linear_cross_entropy_and_grad(tall.T, tall.T, np.empty(0, int), reduction="sum")[0] == 0


@pytest.mark.parametrize("kind", [float, np.float32, np.array])
def test_a_number_upstream_of_a_product_is_not_rounded_to_a_half_type(kind):
    x = np.float16([[2**-10, 0]])
    assert_same(tvmops.mul_grad(kind(65536), x, x.T)[0], np.float16([[64, 0]]))
    assert_same(tvmops.mul_grad(kind(2.0**-30), x * 2**10 * 2**10, x.T)[1], np.float16([[2**-20], [0]]))


def test_class_weights_scale_the_whole_row():
    x, plain = np.zeros((3, 2), np.float32), np.full((3, 2), LN2)
    options = {"gamma": 0, "alpha": None}
    assert_close(focal(x, [0, 1, 2], weight=[2, 3], **options), plain * [[2], [3], [1]])
    assert_close(focal(x, [0, 1, 2], weight=[2, 3, 5], **options), plain * [[2], [3], [5]])
    assert_close(focal(x, [0, 1, 2], weight=[], **options), plain)


def test_sample_weight_of_a_square_batch_is_per_row_for_classes_only():
    x = np.zeros((2, 2), np.float32)
    assert_close(entropy(x, [0, 1], sample_weight=[1, 3]), LN2 * np.array([[1, 1], [3, 3]]))
    assert_close(entropy(x, x, sample_weight=[1, 3]), LN2 * np.array([[1, 3], [1, 3]]))


def test_class_0_is_foreground_with_a_single_class():
    x = np.float32([[5], [5]])
    assert_same_unless_lean(lambda: [(entropy(x, [0, 1], label_kind="class"), entropy(x, [[1], [0]]))])


def test_ignore_index_is_compared_exactly():
    x = np.zeros(2, np.float32)
    assert_close(entropy(x, np.uint8([156, 1])), [LN2, LN2])
    assert_close(entropy(x, np.int64([2**24 + 1, 2**24]), ignore_index=2**24 + 1), [0, LN2])
    assert_close(entropy(x, np.float64([1 - 1e-12, 1]), ignore_index=1), [LN2, 0])
    assert_close(entropy(x, np.float32([-100, 0]), ignore_index=None), [LN2, LN2])


def test_half_types_neither_narrow_labels_nor_overflow_sums():
    confident = np.array([100], ml_dtypes.bfloat16)
    assert_close(entropy(confident, np.float32([0.999]), reduction="sum"), 100 * (1 - float(np.float32(0.999))))
    total = entropy(np.full(100_000, 30, np.float16), np.zeros(100_000, bool), reduction="sum")
    assert total.dtype == np.float32
    assert_close(total, 3e6)


def test_grad_scale_applies_before_rounding():
    x = np.full(2**20, -4, np.float16)
    both = tvmops.sigmoid_cross_entropy_with_logits_and_grad
    assert not both(x, x == 0, reduction="mean")[1].any()
    assert_close(both(x, x == 0, reduction="mean", grad_scale=65536)[1][-1], 1 / 16 / (1 + math.exp(4)), 2**-10)


def test_a_mean_is_finite_where_its_sum_overflows():
    assert_close(entropy(np.full(1000, 3e38, np.float32), np.zeros(1000, bool), reduction="mean"), 3e38)


def test_ties_of_the_extreme_norms():
    x = np.float32([3, -3, 1, -1])
    assert_same(tvmops.p_norm_grad(1.0, x, INF), np.float32([1, -1, 0, 0]))
    assert_same(tvmops.p_norm_grad(1.0, x, -INF, ties="split"), np.float32([0, 0, 0.5, -0.5]))


@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, 2.5, -1.0, INF, -INF])
@pytest.mark.parametrize("position", [0, 500, 999])
def test_a_nan_anywhere_reaches_the_norm(p, position):
    x = np.ones(1000, np.float32)
    x[position] = NAN
    assert np.isnan(tvmops.p_norm(x, p))


def test_the_gradient_is_right_where_the_norm_is_out_of_range():
    for x in (np.float32([3e38, 3e38]), np.float32([1e-45, 1e-45]), np.float16([60000, 60000])):
        norm, bound = tvmops.p_norm(x), 1e-5 if x.dtype == np.float32 else 2**-10
        assert_close(tvmops.p_norm_grad(1.0, x, norm=norm), [0.5**0.5] * 2, bound)


@pytest.mark.parametrize("p", [2, 3])
def test_one_row_out_of_range_leaves_the_norms_of_the_others_as_they_were(random, p):
    x = random.standard_normal((3000, 3), np.float32)
    expected = tvmops.p_norm(x, p, axis=1)
    for row, size in ((0, 2.0**100), (1500, 2.0**-100), (2999, 2.0**100)):
        x[row], expected[row] = (0, size, 0), size
    assert_same(tvmops.p_norm(x, p, axis=1), expected)


def test_a_given_norm_is_used_unless_it_is_of_a_half_type():
    assert_close(tvmops.p_norm_grad(1.0, np.float32([3, 4]), norm=np.float32(10)), [0.3, 0.4])
    assert_close(tvmops.p_norm_grad(1.0, np.float16([3, 4]), norm=np.float16(10)), [0.6, 0.8], 2**-10)


def test_a_gradient_that_is_not_needed_is_none(random):
    up, x, y = normal(random, 2, 4), normal(random, 2, 3), normal(random, 3, 4)
    dx, dy = tvmops.mul_grad(up, x, y, needs=(False, True))
    assert dx is None
    assert_same(dy, tvmops.mul_grad(up, x, y)[1])
    assert tvmops.mul_grad(up, x, y, needs=(False, False)) == (None, None)


def test_a_nan_in_a_product_stays_in_its_row():
    x = np.ones((7, 5), np.float32)
    x[3, 4] = NAN
    assert_close(tvmops.mul(x, np.ones((5, 3), np.float32)), np.where(np.arange(7)[:, None] == 3, NAN, [5] * 3))


def test_upstream_gradients_broadcast(random):
    x, z, up = normal(random, 4, 5), random.random((4, 5), np.float32), normal(random, 5)
    full, y = np.tile(up, (4, 1)), normal(random, 5, 5)
    assert_same_unless_lean(lambda: [[tvmops.sigmoid_focal_loss_grad(one, x, z) for one in (up, full)]])
    assert_same(tvmops.mul_grad(up, x, y)[1], tvmops.mul_grad(full, x, y)[1])
    cube = normal(random, 4, 3, 5)
    assert_same(tvmops.p_norm_grad(up, cube, axis=1), tvmops.p_norm_grad(full, cube, axis=1))
