"""Arrays of more than 2³¹ elements, where a 32-bit position would wrap."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import tvmops
from helpers import normal
from tvmops.checks import accuracy, suites

pytestmark = pytest.mark.slow

#: Position 2³¹ lies inside a row.
COLUMNS = 1021
MIDDLE = 2**31 // COLUMNS
ROWS = MIDDLE + 3000
#: The rows that hold values. All others are 0.
MARKED = np.array([0, 1, MIDDLE // 2, MIDDLE - 1, MIDDLE, MIDDLE + 1, ROWS - 1])


def available_bytes():
    limits = []
    with contextlib.suppress(OSError):
        limits.append(int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10)
    with contextlib.suppress(OSError, ValueError):
        most, used = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("max", "current"))
        limits.append(most - used)
    return min(limits, default=0)


@pytest.fixture
def x(random):
    # Untouched pages of zeros take no memory, so this is one result and a margin.
    if available_bytes() < 7 << 30:
        pytest.skip("needs 7 GiB of free memory")
    values = np.zeros((ROWS, COLUMNS), np.float16)
    values[MARKED] = normal(random, len(MARKED), COLUMNS)
    return values


def assert_within_bound(got, exact):
    assert accuracy.deviation(got, exact, "float16").share <= 1


def assert_the_rest_repeats(result, row):
    """Every row that is not marked is `row`, which shows one that was skipped, or written in another's place."""
    result[MARKED] = row
    expected = result[0].view(np.uint16)
    for start in range(0, ROWS, 4096):
        assert (result[start : start + 4096].view(np.uint16) == expected).all(), start


def test_label_smooth(x, random):
    prior, reference = random.random(COLUMNS), suites.load("label_smooth").reference
    result = tvmops.label_smooth(x, prior)
    assert_within_bound(result[[*MARKED, 2]], reference(x[[*MARKED, 2]], prior))
    assert_the_rest_repeats(result, result[2])


@pytest.mark.parametrize("operator", ["sigmoid_focal_loss", "softmax_cross_entropy"])
def test_a_loss_and_its_gradient(x, random, operator):
    tests, labels = suites.load(operator), np.full(ROWS, 5)
    labels[MARKED] = random.integers(0, COLUMNS, len(MARKED))
    rows = [*MARKED, 2]
    few = x[rows], labels[rows]

    loss = getattr(tvmops, operator)(x, labels)
    assert_within_bound(loss[rows], tests.reference(*few))
    assert_the_rest_repeats(loss.reshape(ROWS, -1), loss[2])
    del loss

    # The marked rows weigh enough to show in the sum.
    weight = np.ones(ROWS, np.float32)
    weight[MARKED] = 10_000
    total, gradient = getattr(tvmops, f"{operator}_and_grad")(x, labels, sample_weight=weight, reduction="sum")
    counts = np.append(weight[MARKED], ROWS - len(MARKED))
    assert_within_bound(total, tests.reference(*few, sample_weight=counts, reduction="sum"))
    assert_within_bound(gradient[rows], *tests.reference_gradients(np.ones(()), *few, sample_weight=weight[rows]))
    assert_the_rest_repeats(gradient, gradient[2])


@pytest.mark.parametrize(("p", "axis"), [(2, None), (1, 0), (np.inf, 1)])
def test_a_norm_and_its_gradient(x, random, p, axis):
    tests, rows = suites.load("p_norm"), [*MARKED, 2]
    norm = tvmops.p_norm(x, p, axis=axis)
    upstream = random.uniform(1, 2, norm.shape)
    own = rows if axis == 1 else ...
    assert_within_bound(norm[own], tests.reference(x[rows], p, axis))
    gradient = tvmops.p_norm_grad(upstream, x, p, axis=axis)
    assert_within_bound(gradient[rows], *tests.reference_gradients(np.asarray(upstream)[own], x[rows], p, axis))
    assert_the_rest_repeats(gradient, gradient[2])
