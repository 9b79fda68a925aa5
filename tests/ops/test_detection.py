"""The losses of detectors: the manual's bounds against plain formulas in float64, and the edges."""

import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tvmops
from calls import FORMULAS, OPERATORS
from helpers import assert_close, assert_same, python
from tvmops.checks.suite import stored

BOUND, FLOOR = 1e-5, 1e-25
KINDS = ("iou", "giou", "diou", "ciou")


def assert_within(operator, reference, arrays, magnitudes, **options):
    """`magnitudes` gives what the errors of the loss and of the first gradient are relative to, from those two."""
    arrays = [torch.as_tensor(one, dtype=torch.float32) for one in arrays]
    mine, exact = arrays[0].clone().requires_grad_(), arrays[0].double().requires_grad_()
    got, expected = operator(mine, *arrays[1:], **options), reference(exact, *(one.double() for one in arrays[1:]))
    upstream = 1 + torch.rand(got.shape, generator=torch.Generator().manual_seed(0))
    (slope,), (exact_slope,) = torch.autograd.grad(got, mine, upstream), torch.autograd.grad(expected, exact, upstream)
    for value, wanted, size in zip(
        (got, slope), (expected, exact_slope), magnitudes(expected, exact_slope), strict=True
    ):
        assert wanted.abs().max() > 0
        assert ((value - wanted).abs() <= BOUND * size + FLOOR).all()


def own_sizes(loss, slope):
    return loss.abs(), slope.abs()


def logits(random, *shape):
    """From moderate to saturated."""
    return np.float32(random.standard_normal(shape) * random.choice([1, 5, 30], shape))


def sigmoids(x):
    """σ(x) and σ(-x), whose slopes autograd does not round to 0."""
    return F.logsigmoid(x).exp(), F.logsigmoid(-x).exp()


def entropy(x, z):
    return -z * F.logsigmoid(x) - (1 - z) * F.logsigmoid(-x)


def focal(x, z, exponent):
    p, q = sigmoids(x)
    return ((1 - z) * p - z * q).abs() ** exponent * entropy(x, z)


@pytest.mark.parametrize("beta", [0, 0.11, 1])
def test_smooth_l1(random, beta):
    arrays = random.standard_normal((2, 500)) * 10 ** random.uniform(-8, 8, 500)

    def reference(x, y):
        return F.smooth_l1_loss(x, y, reduction="none", beta=beta)

    assert_within(tvmops.smooth_l1_loss, reference, arrays, own_sizes, beta=beta)


@pytest.mark.parametrize("beta", [2, 0, 0.5, 1, 1.5, 8])
def test_quality_focal_with_hard_labels(random, beta):
    arrays = logits(random, 40, 91), random.integers(0, 2, (40, 91))
    assert_within(tvmops.quality_focal_loss, lambda x, z: focal(x, z, beta), arrays, own_sizes, beta=beta)


@pytest.mark.parametrize("beta", [2, 1, 1.5, 8])
def test_quality_focal_with_classes(random, beta):
    x, labels, quality = logits(random, 900, 3), random.integers(-1, 5, 900), np.float32(random.random(900))
    z, (p, q) = (
        torch.tensor((labels[:, None] == range(3)) * quality[:, None]).double(),
        sigmoids(torch.tensor(x).double()),
    )
    terms, cross = (1 - z) * p + z * q, entropy(torch.tensor(x).double(), z)
    sizes = terms**beta * cross, 2 * (terms ** (beta + 1) + beta * terms ** (beta - 1) * p * q * cross)
    arrays = x, labels, quality
    assert_within(tvmops.quality_focal_loss, lambda x, *_: focal(x, z, beta), arrays, lambda *_: sizes, beta=beta)


@pytest.mark.parametrize(("gamma", "iou_weighted"), [(2, True), (0.5, True), (1.5, False)])
def test_varifocal(random, gamma, iou_weighted):
    x, z = logits(random, 4000), np.float32(random.choice([0, 1, 0.5], 4000) ** random.uniform(0.1, 9, 4000))

    def reference(x, z):
        return torch.where(
            z > 0, (z if iou_weighted else 1) * entropy(x, z), 0.4 * sigmoids(x)[0] ** gamma * entropy(x, z)
        )

    def magnitudes(loss, slope):
        (p, q), label = sigmoids(torch.tensor(x).double()), torch.tensor(z).double()
        return loss, torch.where(label > 0, 2 * ((1 - label) * p + label * q) * label**iou_weighted, slope.abs())

    assert_within(
        tvmops.varifocal_loss, reference, (x, z), magnitudes, alpha=0.4, gamma=gamma, iou_weighted=iou_weighted
    )


@pytest.mark.parametrize("length", [7, 3000, 70_001])
@pytest.mark.parametrize(("smooth", "squared"), [(1, False), (0, False), (1e-3, True)])
def test_dice(random, length, smooth, squared):
    """The rows are: any, nearly perfect, of an empty mask, and all wrong."""
    z = np.float64(random.random((4, length)) < [[0.3], [0.3], [0], [0.5]])
    z[[0, 1, 3], 0], x = 1, logits(random, 4, length)
    x[1], x[3] = (2 * z[1] - 1) * random.uniform(12, 20, length), (1 - 2 * z[3]) * random.uniform(12, 20, length)

    def parts(x, z):
        p, q = sigmoids(x)
        misses = ((p * (1 - z) + q * z) ** (1 + squared)).sum(-1)
        return misses, 2 * (p * z).sum(-1) + smooth

    def reference(x, z):
        misses, hits = parts(x, z)
        # Either form is exact in value. Each has a slope that float64 rounds away at one end.
        return torch.where(misses < hits, misses / (misses + hits), 1 - hits / (misses + hits))

    def magnitudes(loss, _):
        (p, q), (misses, hits) = sigmoids(wide := torch.tensor(x).double()), parts(wide, torch.tensor(z))
        total = (misses + hits)[:, None]
        return loss, 2 * (2 * torch.tensor(z) + (2 * p if squared else 1) * hits[:, None] / total) / total * p * q

    assert_within(tvmops.dice_loss, reference, (x, z), magnitudes, smooth=smooth, squared=squared)


@pytest.mark.parametrize("bins", [2, 17, 300])
def test_distribution_focal(random, bins):
    x, positions = logits(random, 600, bins), np.float32(random.uniform(0, bins - 1, 600))
    positions[:200], positions[200:300] = x[:200].argmax(1), 10 ** random.uniform(-12, 0, 100)
    weights = (1 - (torch.arange(bins) - torch.tensor(positions).double()[:, None]).abs()).clamp(min=0)
    weights[200:300, 1] = torch.tensor(positions[200:300])

    def reference(x, _):
        others = (x[:, None, :] - x[:, :, None]).masked_fill(torch.eye(bins, dtype=bool), -math.inf)
        return (weights * -F.logsigmoid(-others.logsumexp(-1))).sum(-1)

    def magnitudes(loss, slope):
        return loss, torch.where(weights == 1, slope.abs(), 2 * (torch.tensor(x).double().softmax(-1) + weights))

    assert_within(tvmops.distribution_focal_loss, reference, (x, positions), magnitudes)


def plain_box_loss(boxes, targets, kind, eps=1e-7):
    low, high, target_low, target_high = boxes[:, :2], boxes[:, 2:], targets[:, :2], targets[:, 2:]
    overlap = (high.minimum(target_high) - low.maximum(target_low)).relu().prod(-1)
    union = (high - low).prod(-1) + (target_high - target_low).prod(-1) - overlap
    outer, loss = high.maximum(target_high) - low.minimum(target_low), 1 - overlap / (union + eps)
    distance = ((low + high - target_low - target_high) / 2).square().sum(-1) / (outer.square().sum(-1) + eps)
    v = 4 / math.pi**2 * (torch.atan2(*(high - low).T) - torch.atan2(*(target_high - target_low).T)) ** 2
    return (
        loss
        + {
            "iou": 0,
            "giou": (outer.prod(-1) - union) / (outer.prod(-1) + eps),
            "diou": distance,
            "ciou": distance + (v / (loss + v + eps)).detach() * v,
        }[kind]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_boxes(random, kind):
    """Of any size and shape, far from the origin too, and from nearly identical to far apart."""
    sizes = 10 ** random.uniform(-2, 3, (3000, 1)) * 10 ** random.uniform(-1, 1, (3000, 2))
    low = sizes * random.choice([1, 1000], (3000, 1)) * random.standard_normal((3000, 2))
    moves = np.tile(sizes, 2) * 10 ** random.uniform(-5, -0.4, (3000, 1)) * random.uniform(-1, 1, (3000, 4))
    targets = np.hstack([low, low + sizes])
    boxes = np.float32(targets + moves + np.tile(sizes * random.choice([0, 0, 0.7, 50], (3000, 2)), 2))
    shorter = torch.tensor(boxes[:, 2:] - boxes[:, :2]).amin(-1, keepdim=True)
    reference = lambda *arrays: plain_box_loss(*arrays, kind)  # noqa: E731
    assert_within(tvmops.box_iou_loss, reference, (boxes, targets), lambda *_: (1, 1 / shorter), kind=kind)


def test_a_distant_box_is_still_pulled_to_its_target():
    box, target = torch.tensor([[5000.0, 7000, 5002, 7001]]), torch.tensor([[0.0, 0, 1, 2]])
    (expected,) = torch.autograd.grad(
        plain_box_loss(wide := box.double().requires_grad_(), target.double(), "giou"), wide
    )
    assert_close(tvmops.box_iou_loss_grad(1.0, box, target)[0], expected)


@pytest.mark.parametrize("eps", [1e-7, 0])
@pytest.mark.parametrize("kind", KINDS)
def test_points_lines_and_identical_boxes(kind, eps):
    square, point, flat, upright = [0, 0, 2, 2], [1, 1, 1, 1], [0, 1, 2, 1], [1, 0, 1, 2]
    boxes, targets = np.float32([square, point, flat, upright, point]), np.float32([*[square] * 4, point])
    loss, gradients = tvmops.box_iou_loss.and_grad(boxes, targets, kind=kind, eps=eps)
    # Each of the three is an eighth of a turn from the square, so CIoU's v is a quarter.
    np.testing.assert_allclose(loss, [0, *[1.05 if kind == "ciou" else 1] * 3, 1], atol=1e-6)
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize("kind", ["giou", "ciou"])
def test_large_coordinates_in_float16(kind):
    boxes, targets = np.float16([[[100, 200, 60_000, 50_000]], [[4000, 100, 40_000, 60_000]]])
    expected = plain_box_loss(torch.tensor(boxes).double(), torch.tensor(targets).double(), kind)
    assert_close(tvmops.box_iou_loss(boxes, targets, kind=kind, reduction="sum"), expected[0])
    assert_same(tvmops.box_iou_loss(boxes, targets, kind=kind), np.float16(expected))


@pytest.mark.parametrize("exponent", [2, 0.5, 0])
def test_infinite_logits_give_the_limit(exponent):
    x, z, inf = np.float32([np.inf, -np.inf, np.inf, -np.inf, np.inf]), np.float32([1, 0, 0, 1, 0.5]), np.inf
    loss, (dx, *_) = tvmops.quality_focal_loss_and_grad(x, z, beta=exponent)
    assert loss.tolist() == [0, 0, inf, inf, inf]
    assert_close(dx, [0, 0, 1, -1, 0.5 ** (exponent + 1)])
    loss, (dx, _) = tvmops.varifocal_loss_and_grad(x, z, gamma=exponent)
    assert (loss.tolist(), dx.tolist()) == ([0, 0, inf, inf, inf], [0, 0, 0.75, -1, 0.25])


@pytest.mark.parametrize("beta", [0, 0.01, 2])
def test_slopes_stay_finite_where_the_sigmoid_underflows(beta, target):
    x = np.append(np.linspace(-105, -80, 5000, dtype=np.float32), np.float32([-np.inf] * (beta > 0)))
    assert np.isfinite(tvmops.quality_focal_loss_grad(1.0, x, np.zeros_like(x), beta=beta, target=target)[:2]).all()


def test_infinite_logits_in_a_row():
    loss, (dx, _) = tvmops.dice_loss_and_grad(np.float32([np.inf, -np.inf, np.inf]), [1, 0, 0])
    assert (loss, dx.tolist()) == (0.25, [0, 0, 0])
    x = np.float32([[0, 0, -np.inf], [0, np.inf, 5], [0, 0, -np.inf]])
    loss, (dx, _) = tvmops.distribution_focal_loss_and_grad(x, [0.25, 1, 1.5])
    assert_close(loss, [math.log(2), 0, np.inf])
    assert dx.tolist() == [[-0.25, 0.25, 0], [0, 0, 0], [0.5, 0, -0.5]]


def test_an_exact_prediction_and_an_empty_mask():
    assert_same(tvmops.quality_focal_loss_grad(1.0, np.float32([0]), 0.5, beta=0.5)[0], np.float32([0]))
    loss, (dx, _) = tvmops.dice_loss_and_grad(np.float32([-200, -np.inf]), [0, 0], smooth=0)
    assert (loss, dx.tolist()) == (0, [0, 0])


def test_a_position_outside_the_bins_gives_nan():
    loss, (dx, _) = tvmops.distribution_focal_loss_and_grad(np.zeros((4, 3), np.float32), [-0.01, 2.01, np.nan, 2])
    assert np.isnan(loss).tolist() == np.isnan(dx).all(1).tolist() == [True, True, True, False]


BOXES, ROWS = np.float32([[0, 0, 2, 3], [1, 1, 4, 2]]), np.float32([0.25, 1])
#: An operator's arrays with two rows, and whether its loss has a value for each element.
CALLS = {
    "smooth_l1_loss": ((BOXES, BOXES[::-1]), True),
    "box_iou_loss": ((BOXES, BOXES[::-1]), False),
    "dice_loss": ((BOXES, BOXES / 4), False),
    "quality_focal_loss": ((BOXES, np.array([1, 2]), ROWS), True),
    "varifocal_loss": ((BOXES, BOXES / 4), True),
    "distribution_focal_loss": ((BOXES, ROWS), False),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CALLS)
def test_nan_reaches_the_results_unless_its_weight_is_0(name, dtype):
    (arrays, is_dense), both = CALLS[name], getattr(tvmops, name).and_grad
    arrays = [stored(one, dtype) if one.dtype.kind == "f" else one for one in arrays]
    weight = np.float32([[2], [0]] if is_dense else [2, 0])
    expected, gradients = both(*arrays, sample_weight=weight, reduction="mean")
    for at in (at for at, one in enumerate(gradients) if one is not None):
        spoilt = [one.copy() for one in arrays]
        spoilt[at][1] = np.nan
        loss, found = both(*spoilt, sample_weight=weight, reduction="mean")
        assert loss == expected > 0
        assert all(np.array_equal(one, other) for one, other in zip(found, gradients, strict=True))
        assert np.isnan(both(*spoilt, reduction="mean")[0])


@pytest.mark.parametrize("name", CALLS)
def test_no_rows(name):
    arrays = [torch.tensor(one[:0].copy()) for one in CALLS[name][0]]
    loss = getattr(tvmops, name)(arrays[0].requires_grad_(), *arrays[1:], reduction="mean")
    assert (loss, torch.autograd.grad(loss, arrays[0])[0].shape) == (0, (0, 4))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: tvmops.box_iou_loss(np.ones((2, 5)), BOXES), r"boxes has shape \(2, 5\); expected a last axis of 4"),
        (lambda: tvmops.box_iou_loss(BOXES, 1.0), r"targets has shape \(\); expected a last axis of 4"),
        (lambda: tvmops.box_iou_loss(BOXES, BOXES, kind="eiou"), "kind is 'eiou'; expected one of 'iou', 'giou'"),
        (lambda: tvmops.box_iou_loss(BOXES, BOXES, eps=-1), "eps is -1.0; expected a number, finite and ≥ 0"),
        (lambda: tvmops.smooth_l1_loss(BOXES, 0, beta=math.nan), "beta is nan"),
        (lambda: tvmops.smooth_l1_loss(BOXES, 0, beta=None), "beta is None"),
        (lambda: tvmops.smooth_l1_loss(BOXES, None), "y is None"),
        (lambda: tvmops.distribution_focal_loss(0.0, ROWS), "logits has no axes"),
        (lambda: tvmops.dice_loss(BOXES, BOXES, squared="no"), "squared is str 'no'; expected True or False"),
        (lambda: tvmops.quality_focal_loss(BOXES, BOXES, ROWS), r"labels has shape \(2, 4\)"),
        (lambda: tvmops.quality_focal_loss(BOXES, [1, 2]), r"labels has shape \(2,\)"),
        (lambda: tvmops.distribution_focal_loss(BOXES[:, :0], ROWS), "a last axis of 1 or more"),
    ],
)
def test_bad_input_is_refused_by_name(call, text):
    with pytest.raises(tvmops.Error, match=text):
        call()


def test_a_new_process_finds_the_entries_that_it_is_sent():
    """As the workers of ``compile`` and ``tune`` must."""
    entries = [entry for name in FORMULAS for entry in OPERATORS[name].entries]
    done = python(f"import pickle, tvmops; print(*(entry.name for entry in pickle.loads({pickle.dumps(entries)!r})))")
    assert done.stdout.split() == [entry.name for entry in entries]
