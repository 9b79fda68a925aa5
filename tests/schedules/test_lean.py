"""The lean streaming kernels: which calls take them, and their values where they differ from the simple ones."""

import numpy as np
import pytest

import libraries
import tvmops
from helpers import assert_accurate, assert_close, assert_same, entropy, focal, loading, normal, roles, spec_of, sweep
from tvmops import lang
from tvmops.checks.suite import Case, stored
from tvmops.formats.spec import Operand
from tvmops.runtime import artifact, interpreter

pytestmark = pytest.mark.slow
narrow_types = pytest.mark.parametrize("dtype", sweep(["float32", "bfloat16", "float16"], ["float32"]))


def far_and_wide(random, dtype, *shape):
    """Logits out to where the loss underflows, among ordinary ones."""
    return stored(normal(random, *shape) * random.choice([1, 3, 20], shape), dtype)


@narrow_types
@pytest.mark.parametrize(("classes", "span"), [(80, "a_row"), (91, "two_rows"), (17, "two_rows"), (3, "any_rows")])
def test_class_labels_at_each_width(random, emulator, dtype, classes, span):
    x, labels = far_and_wide(random, dtype, 301, classes), random.integers(-2, classes + 1, 301)
    labels[::7] = -100
    for negative in ("ignore", "background"):
        options = {"reduction": "mean", "negative_labels": negative, "sample_weight": random.random(301, np.float32)}
        assert_accurate("sigmoid_focal_loss", Case((x, labels), options), dtype, "cuda")
    assert f"lean_map_in_{span}" in roles(emulator)
    # An infinity sends a trip to the whole formula. In an ignored row it must leave no trace.
    x[7], x[8, 0], labels[8] = np.inf, -np.inf, classes
    assert_accurate("sigmoid_focal_loss", Case((x, labels), options), dtype, "cuda")


def test_a_label_beyond_32_bits_names_no_class(request):
    labels = np.array([1, 2**32 + 1, -(2**32) + 1, 2**31 + 1] * 10)
    with libraries.opened("torch-emulated", request) as library:
        losses = library.get(focal(library.put(np.zeros((40, 32), np.float32)), library.put(labels)))
    assert_same(np.isnan(losses).all(1), labels != 1)


def hard_rows(random, dtype, length):
    """Rows on which a running peak does the most, or is the longest in coming."""
    rising, noise = np.linspace(0, 1, length), normal(random, length)
    rows = [1e-3 * rising, 30 * rising, -30 * rising, 1e4 + noise, np.round(3 * rising), noise * 0, noise - 1e30]
    rows += [np.where(rising < 0.9, lowest, noise) for lowest in (-np.inf, -6e4, -3e38)]
    rows += [np.where(rising == 1, last, noise) for last in (40, np.inf, np.nan)]
    return stored(np.array([*rows, noise - np.inf]), dtype)


@narrow_types
@pytest.mark.parametrize("length", [5, 203, 20_011])
def test_one_pass_finds_a_softmax(random, emulator, dtype, length):
    x = hard_rows(random, dtype, length)
    for labels in (np.full(len(x), length - 1), random.integers(0, length, len(x))):
        for options in ({}, {"label_smoothing": 0.1}, {"label_smoothing": 0.1, "weight": random.random(length)}):
            assert_accurate("softmax_cross_entropy", Case((x, labels), options), dtype, "cuda")
    assert_accurate("softmax_cross_entropy", Case((x, random.dirichlet(np.ones(length), len(x))), {}), dtype, "cuda")
    assert_accurate("softmax_focal_loss", Case((x, labels), {"gamma": 5}), dtype, "cuda")
    assert not roles(emulator) & {"reduce", "sweep"}


def test_a_head_s_statistics_move_with_the_peak(random, emulator):
    x = np.float32([[1], [1e-3], [-1], [0], [30]])
    for w in (np.linspace(-1, 1, 20_011), np.round(np.linspace(0, 2, 20_011))):
        outputs = ("log_probs", "entropy", "argmax", "mean_logits", "log_sum_sq_probs")
        case = Case((x, np.float32(w[:, None]), np.array([0, 5, 20_010, 7, 20_010])), {"outputs": outputs})
        assert_accurate("linear_token_stats", case, target="cuda")
    assert "lean_along_reduce" in roles(emulator)


def test_a_user_s_logsumexp_takes_one_pass(random, emulator):
    @tvmops.rowwise
    def soft_maximum(x):
        return lang.logsumexp(x)

    x = hard_rows(random, "float32", 5003)
    with np.errstate(invalid="ignore"):
        assert_close(soft_maximum(x, target="cuda"), np.logaddexp.reduce(x.astype(float), 1), 2e-6)
    assert roles(emulator) == {"lean_along_reduce"}


@narrow_types
def test_alignment_changes_no_bit(random, request, emulator, dtype):
    x, z, labels = normal(random, 37, 203), random.random((37, 203)), random.integers(0, 203, 37)
    calls = [
        lambda x, z, _, out: entropy(x, z, reduction="mean"),
        lambda x, _, labels, out: focal(x, labels, reduction="sum"),
        lambda x, _, labels, out: tvmops.sigmoid_focal_loss_grad(1.0, x, labels, reduction="sum", out=out),
        lambda x, _, labels, out: tvmops.softmax_cross_entropy(x, labels, reduction="sum"),
        lambda x, _, labels, out: tvmops.softmax_cross_entropy_grad(1.0, x, labels, out=out),
        lambda x, z, _, out: tvmops.global_norm([x, z]),
    ]
    with libraries.opened("torch-emulated", request) as library:

        def moved(values, by):
            flat = library.put(np.concatenate([np.zeros(by, np.float32), np.float32(values).ravel()]))
            return flat.to(getattr(libraries.torch, dtype))[by:].view(values.shape)

        for call in calls:
            found = [call(moved(x, by), moved(z, 2 * by), library.put(labels), moved(x, by)).float() for by in (0, 1)]
            assert_same(*map(library.get, found))
    assert roles(emulator) >= {"lean_map", "lean_map_in_two_rows", "lean_along_reduce", "lean_piece"}


def test_unaligned_boxes_change_no_bit(random, request, emulator):
    corners = np.float32(random.random((2, 71, 4)) + np.array([0, 0, 1, 1])).reshape(2, -1)
    with libraries.opened("torch-emulated", request) as library:
        found = []
        for by in (0, 1):
            boxes = [library.put(np.pad(one, (by, 0)))[by:].view(71, 4) for one in corners]
            loss, (gradient, _) = tvmops.box_iou_loss_and_grad(*boxes, reduction="sum")
            found.append([library.get(loss), library.get(gradient)])
    for pair in zip(*found, strict=True):
        assert_same(*pair)
    assert roles(emulator) == {"lean_map", "scalars"}


def test_other_calls_and_the_knob_take_the_simple_kernels(random, emulator):
    x, z = normal(random, 30, 40), random.random((30, 40), np.float32)
    lean = entropy(x, z, reduction="sum", target="cuda")
    assert roles(emulator) == {"lean_map", "scalars"}
    for others in ({"labels": z > 0.5}, {"labels": z, "sample_weight": z}, {"labels": z, "pos_weight": z[0]}):
        entropy(x, **others, reduction="sum", target="cuda")
        assert roles(emulator) == {"map", "scalars"}
    with loading(lambda _: {"knobs": (("simple", 1),)}):
        assert_close(entropy(x, z, reduction="sum", target="cuda"), lean)
    assert roles(emulator) == {"map", "scalars"}


@pytest.mark.parametrize(("size", "role"), [(2**31, "lean_map"), (2**31 + 1, "tvmops_map")])
def test_32_bit_indices_end_at_their_limit(size, role):
    spec = spec_of("label_smooth", "gradient", "general", "float32", "cuda", "sm_80")
    sizer = interpreter.Sizer(spec.entry, artifact.fetch(spec).plan, lambda _: 2**31 - 1)
    (grid,) = sizer((size, 0.1, *Operand(1, tvmops.dtypes.CODE["float32"], 0.0, 1, 1, size, 1), 1))[2]
    assert role in grid.launch.kernel
