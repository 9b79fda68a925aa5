"""The replacements for a detector's losses against mmdetection, torchvision and PyTorch: values and gradients."""

import functools
import inspect
import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F

import detectors
import tvmops
from helpers import require_module
from tvmops.torch import functional, mmdet, vision
from variations import assert_same_layout, changes, classes, differences, floats, permuted

pytestmark = pytest.mark.slow
require_module("mmdet", imported=False)
ROWS, WIDTH = 37, 5
BOX_LOSSES = [name for name in vision.__all__ if "box" in name]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def boxes():
    """Some are apart, some share an edge, and some only touch."""
    low, size = torch.randint(0, 6, (2, ROWS, 2)).float(), torch.randint(1, 7, (2, ROWS, 2)).float()
    size[0, ROWS // 2 :] += torch.rand(ROWS - ROWS // 2, 2)
    size[0, :, 0] += 0.5 * (size[0, :, 0] * size[1, :, 1] == size[0, :, 1] * size[1, :, 0])
    return torch.cat([low, low + size], -1).unbind()


def logits():
    return 2 * torch.randn(ROWS, WIDTH)


def scores():
    return torch.rand(ROWS, WIDTH) * (torch.rand(ROWS, WIDTH) < 0.4)


def pair():
    return torch.randint(-1, WIDTH + 2, (ROWS,)), torch.rand(ROWS)


def assert_alike(ours, theirs, pred, *arguments, **options):
    """In type, shape, value and gradient. The originals round more, so the errors are relative to the largest."""
    pred = pred.detach().requires_grad_()
    got, expected = ours(pred, *arguments, **options), theirs(pred, *arguments, **options)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    upstream = 1 + torch.rand_like(expected)
    slopes = [torch.autograd.grad(loss, pred, upstream)[0] for loss in (got, expected)]
    for mine, wanted in ((got, expected), slopes):
        assert 0 < (largest := wanted.abs().max()) < math.inf
        assert (mine - wanted).abs().max() <= (1e-5 if pred.dtype == torch.float32 else 1e-10) * largest


ELEMENTS, EACH_ROW, COORDINATES = [(ROWS, WIDTH), (ROWS, 1), (WIDTH,)], [(ROWS,)], [(ROWS,), (ROWS, 4)]
FOCAL = [(ROWS,), (ROWS, 1), (ROWS, WIDTH), (ROWS * WIDTH,)]
MASKS = (ROWS, 6, 7)
#: A class, choices of its options, what makes its first two arguments, and the shapes of its weight.
CASES = {
    "L1": ("L1Loss", [{}], lambda: (logits(), logits()), ELEMENTS),
    "squared error": ("MSELoss", [{}], lambda: (logits(), logits()), ELEMENTS),
    "smooth L1": ("SmoothL1Loss", [{}, {"beta": 1 / 9}], lambda: (logits(), logits()), ELEMENTS),
    "IoU": ("IoULoss", [{}, {"mode": "linear", "eps": 0.1}, {"mode": "square", "eps": 1e-16}], boxes, COORDINATES),
    **{kind: (f"{kind}Loss", [{}, {"eps": 0.3}, {"eps": 9}], boxes, COORDINATES) for kind in ("GIoU", "DIoU", "CIoU")},
    "Dice": (
        "DiceLoss",
        [{}, {"naive_dice": True, "eps": 1.0}],
        lambda: (torch.randn(MASKS), torch.rand(MASKS) < 0.3),
        EACH_ROW,
    ),
    "Dice of probabilities": (
        "DiceLoss",
        [{"activate": False, "eps": 2.0}, {"activate": False, "naive_dice": True, "use_sigmoid": False}],
        lambda: (torch.rand(MASKS), torch.rand(MASKS)),
        EACH_ROW,
    ),
    "quality": ("QualityFocalLoss", [{}, {"beta": 1.5}], lambda: (logits(), pair()), EACH_ROW),
    "dense quality": ("QualityFocalLoss", [{}, {"beta": 1.5}], lambda: (logits(), scores()), EACH_ROW),
    "quality of maps": ("QualityFocalLoss", [{}], lambda: (torch.randn(MASKS), torch.rand(MASKS)), [(ROWS, 7), (7,)]),
    "activated quality": ("QualityFocalLoss", [{"activated": True}], lambda: (logits().sigmoid(), pair()), EACH_ROW),
    "activated dense quality": (
        "QualityFocalLoss",
        [{"activated": True, "beta": 3}],
        lambda: (logits().sigmoid(), scores()),
        EACH_ROW,
    ),
    "activated focal": (
        "FocalLoss",
        [{"activated": True}, {"activated": True, "gamma": 1.5, "alpha": 0.6}],
        lambda: (logits().sigmoid(), torch.randint(0, WIDTH + 1, (ROWS,))),
        FOCAL,
    ),
    "activated dense focal": ("FocalLoss", [{"activated": True}], lambda: (logits().sigmoid(), scores()), FOCAL),
    "varifocal": (
        "VarifocalLoss",
        [{}, {"alpha": 0.5, "gamma": 1.5, "iou_weighted": False}],
        lambda: (logits(), scores()),
        ELEMENTS,
    ),
    "distribution": ("DistributionFocalLoss", [{}], lambda: (logits(), 3.9 * torch.rand(ROWS)), EACH_ROW),
    "distribution of maps": ("DistributionFocalLoss", [{}], lambda: (torch.randn(MASKS), torch.rand(ROWS, 7)), [(7,)]),
}
REDUCING = [
    *({"reduction_override": reduction} for reduction in (None, "none", "sum")),
    *({"avg_factor": factor} for factor in (3, torch.tensor(2.5), torch.tensor([2.5]))),
    {"avg_factor": 3, "reduction_override": "none"},
]


def both(name, **options):
    return [getattr(module, name)(**options) for module in (mmdet, detectors.mmdet_losses())]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_mmdetection_s(case):
    name, choices, make, shapes = CASES[case]
    for options, shape, reducing in itertools.product(choices, [None, *shapes], REDUCING):
        weight = shape and torch.rand(shape) * (torch.rand(shape) < 0.8)
        assert_alike(*both(name, loss_weight=1.7, **options), *make(), weight, **reducing)


@pytest.mark.parametrize("case", CASES)
def test_the_type_of_half_precision_inputs_is_mmdetection_s(case):
    name, (options, *_), make, (shape, *_) = CASES[case]
    pred, target = make()
    for dtype, has_weight in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        own = [
            one.to(dtype) if one.is_floating_point() else one for one in (target if type(target) is tuple else [target])
        ]
        given = (pred.bfloat16(), tuple(own) if own[1:] else own[0], torch.ones(shape) if has_weight else None)
        if own[1:] and dtype == torch.float32:
            # The original cannot mix these two.
            continue
        got, expected = (loss(*given) for loss in both(name, **options))
        assert got.dtype == expected.dtype
        torch.testing.assert_close(got, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_no_rows_and_no_weight_give_0(case):
    name, (options, *_), make, (shape, *_) = CASES[case]
    (pred, target), loss = make(), both(name, **options)[0]
    empty = tuple(one[:0] for one in target) if type(target) is tuple else target[:0]
    for arguments in ((pred[:0], empty), (pred * math.nan, target, torch.zeros(shape))):
        value = loss(leaf := arguments[0].requires_grad_(), *arguments[1:])
        assert value == 0
        assert not torch.autograd.grad(value, leaf)[0].any()


def test_targets_get_their_gradients():
    (pred, target), (labels, quality), x = boxes(), pair(), logits()
    for name in ("SmoothL1Loss", "GIoULoss", "CIoULoss"):
        assert_alike(*(functools.partial(loss, pred) for loss in both(name)), target)
    assert_alike(*(lambda own, loss=loss: loss(x, (labels, own)) for loss in both("QualityFocalLoss")), quality)
    assert_alike(*(functools.partial(loss, x) for loss in both("VarifocalLoss")), scores())
    assert_alike(*(functools.partial(loss, x) for loss in both("DiceLoss")), scores())
    assert_alike(*(functools.partial(loss, x) for loss in both("DistributionFocalLoss")), 3 * quality)


@pytest.mark.parametrize("name", ["FocalLoss", "QualityFocalLoss"])
def test_probabilities_of_0_and_1(name):
    for p, z in itertools.product((0.0, 1.0, 1e-30), (0.0, 1.0, 0.5)):
        if abs(p - z) > 0.1:
            assert_alike(*both(name, activated=True), torch.tensor([[p]]), torch.tensor([[z]]))
    p = torch.tensor([[0.0, 1.0]], requires_grad=True)
    loss = both(name, activated=True, **{"gamma" if name == "FocalLoss" else "beta": 0.5})[0](p, p.detach())
    assert (loss, torch.autograd.grad(loss, p)[0].tolist()) == (0, [[0, 0]])


@pytest.mark.parametrize("name", ["IoULoss", "GIoULoss", "DIoULoss", "CIoULoss"])
def test_boxes_inside_out(name):
    pred, target = boxes()
    pred[::2], target[::3] = pred[::2, [2, 1, 0, 3]], target[::3, [2, 3, 0, 1]] + 0.1
    assert_alike(*both(name, reduction="none"), pred, target)


def test_where_the_originals_break():
    box, target = torch.tensor([[0.0, 0, 300, 400]], requires_grad=True), torch.tensor([[0.0, 0, 600, 400]])
    assert [loss(box, box.detach()).isnan() for loss in both("CIoULoss")] == [False, True]
    got, broken = (loss(box.half(), target.half()) for loss in both("DIoULoss"))
    assert (broken.isnan(), got) == (True, both("DIoULoss")[1](box, target).half())
    pair = vision.complete_box_iou_loss, detectors.torchvision().ops.complete_box_iou_loss
    assert [loss(0 * box, target).isnan() for loss in pair] == [False, True]


def test_other_spellings():
    with pytest.warns(UserWarning, match="linear"):
        losses = both("IoULoss", linear=True)
    assert_alike(*losses, *boxes())
    for name in ("L1Loss", "GIoULoss"):
        assert [loss(torch.ones(0, 4), torch.ones(0), torch.ones(0)) for loss in both(name)] == [0, 0]


X, Z, WEIGHT = floats(4, 3), floats(4, 3), floats(4)
BOX = torch.cat([floats(4, 2), 1 + floats(4, 2)], 1)
LARGER = changes("refused", "weight", "float32 int64", (1, 4, 3))
WIDER = changes("refused", "weight", "float32 int64", (3, 4), (4, 1))
BROADCAST = changes("refused", "target", "float32 int64", (1, 3), (4, 1)) | changes(
    "refused", "pred", "float32 int64", (4, 1)
)
#: A good call of each, and the differences that the manual lists.
CALLS = {
    "L1Loss": ({"pred": X, "target": Z, "weight": Z}, LARGER),
    "GIoULoss": ({"pred": BOX, "target": BOX.flip(0), "weight": WEIGHT}, set()),
    "DiceLoss": ({"pred": X, "target": Z, "weight": WEIGHT}, BROADCAST),
    "QualityFocalLoss": ({"pred": X, "target": Z, "weight": WEIGHT}, WIDER),
    "VarifocalLoss": ({"pred": X, "target": Z, "weight": Z}, LARGER),
    "DistributionFocalLoss": ({"pred": X, "target": WEIGHT, "weight": WEIGHT}, WIDER),
}


def but_for_types(found):
    """Without the integers and booleans that only our side takes, and the boxes of no area that booleans make."""
    return {one for one in found if not re.fullmatch(r"\w+=(int64|bool).* taken|boxes.=bool.* another result", one)}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_errors_are_mmdetection_s(name):
    good, known = CALLS[name]
    assert but_for_types(differences(*both(name), **good, avg_factor=2.0, reduction_override=None)) == known


@pytest.mark.parametrize("name", BOX_LOSSES)
def test_values_and_gradients_are_torchvision_s(name):
    ours, theirs = getattr(vision, name), getattr(detectors.torchvision().ops, name)
    described = [
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)
    ]
    assert described[0] == described[1]
    for reduction, eps in itertools.product(("none", "mean", "sum"), (1e-7, 0.3)):
        pred, target = boxes()
        assert_alike(ours, theirs, pred, target, reduction, eps)
        assert_alike(ours, theirs, pred[:36].view(4, 9, 4), target[:36].view(4, 9, 4).long(), reduction, eps)
        assert_alike(*(functools.partial(loss, pred.long()) for loss in (ours, theirs)), target, reduction, eps)
        assert ours(pred[:0], target[:0], reduction).tolist() == theirs(pred[:0], target[:0], reduction).tolist()
    torch.testing.assert_close(ours(pred.half(), target.half()), theirs(pred.half(), target.half()))
    found = differences(ours, theirs, boxes1=BOX, boxes2=BOX.flip(0), reduction="sum", eps=0.5)
    assert but_for_types(found) == {"boxes1=float32[4] taken"}


def test_the_focal_loss_is_torchvision_s():
    for options in ({}, {"alpha": -1, "gamma": 1.5, "reduction": "mean"}):
        pair = vision.sigmoid_focal_loss, detectors.torchvision().ops.sigmoid_focal_loss
        assert_alike(*pair, logits(), scores(), **options)


@pytest.mark.filterwarnings("ignore:.*(broadcast|deprecated)")
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_values_and_gradients_are_pytorch_s(reduction):
    l1, smooth = (functional.l1_loss, F.l1_loss), (functional.smooth_l1_loss, F.smooth_l1_loss)
    for target in (logits(), logits()[0], logits()[None].expand(2, -1, -1), logits().long()):
        assert_alike(*l1, logits(), target, reduction=reduction)
        assert_alike(*l1, logits(), target, reduction=reduction, weight=scores())
        for beta in (0.0, 0.3, 1.0):
            assert_alike(*smooth, logits(), target, reduction=reduction, beta=beta)
    assert_alike(*smooth, logits(), logits(), size_average=False)


@pytest.mark.parametrize("name", ["L1Loss", "VarifocalLoss"])
def test_strides(name):
    for orders in itertools.product(itertools.permutations(range(3)), repeat=2):
        assert_same_layout(*both(name, reduction="none"), *map(permuted, orders))
        assert_same_layout(functional.l1_loss, F.l1_loss, *map(permuted, orders), reduction="none")


@pytest.mark.parametrize(
    ("kind", "text", "call"),
    [
        (
            IndexError,
            "from 0 to 3; expected positions from 0 to 2",
            lambda: mmdet.DistributionFocalLoss()(X, torch.arange(4.0)),
        ),
        (NotImplementedError, "use_sigmoid is False", lambda: mmdet.DiceLoss(use_sigmoid=False)(X, Z)),
        (AssertionError, "mode is 'cubic'", lambda: mmdet.IoULoss(mode="cubic")),
        (AssertionError, "alpha is -1", lambda: mmdet.VarifocalLoss(alpha=-1)),
        (TypeError, "target is tuple.*a pair", lambda: mmdet.QualityFocalLoss()(X, (classes(4),))),
        (TypeError, "gamma was given", lambda: mmdet.GIoULoss()(BOX, BOX, gamma=1)),
        (RuntimeError, "beta is -1", lambda: functional.smooth_l1_loss(X, Z, beta=-1)),
    ],
)
def test_an_error_has_the_original_s_class(kind, text, call):
    with pytest.raises(tvmops.Error, match=text) as caught:
        call()
    assert isinstance(caught.value, kind)
