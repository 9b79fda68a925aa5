"""The ways in which a call saves work give the results of the long way."""

import numpy as np
import pytest
import torch

import tvmops
from helpers import assert_accurate, assert_close, assert_same, command, entropy, normal, python
from tvmops.checks.suite import Case

SIZE = 100_003


@pytest.mark.parametrize("position", [0, 700, 40_000, SIZE - 1])
@pytest.mark.parametrize(("logit", "label"), [(np.inf, 1), (-np.inf, 0), (np.nan, -100), (2, -100), (2, 1.5)])
def test_one_unusual_element_among_usual_ones(random, position, logit, label):
    x, z = normal(random, SIZE), random.integers(0, 2, SIZE).astype(np.float32)
    x[position], z[position] = logit, label
    for reduction in ("none", "mean"):
        assert_accurate("sigmoid_cross_entropy_with_logits", Case((x, z), {"reduction": reduction}))
    if label != 1.5:
        assert_accurate("sigmoid_focal_loss", Case((x, z), {"reduction": "mean"}))
    loss, gradient = tvmops.sigmoid_cross_entropy_with_logits_and_grad(x, z, reduction="sum")
    in_place = tvmops.sigmoid_cross_entropy_with_logits_and_grad(x, z, reduction="sum", out=x)
    assert_same(in_place[0], loss)
    assert_same(x, gradient)


@pytest.mark.parametrize("ignore_index", [0, 1])
def test_a_usual_label_may_be_the_ignored_one(random, ignore_index):
    arguments = normal(random, SIZE), random.integers(0, 2, SIZE)
    assert_accurate("sigmoid_focal_loss", Case(arguments, {"ignore_index": ignore_index, "reduction": "mean"}))


@pytest.mark.parametrize("ignored", [0, 1, 5000, SIZE])
@pytest.mark.parametrize("upstream", [1, -0.3, 1e-12])
def test_an_early_gradient_is_corrected_for_ignored_labels(random, ignored, upstream):
    x, z = torch.tensor(normal(random, SIZE), requires_grad=True), torch.ones(SIZE)
    z[:ignored] = -100
    loss, upstream = entropy(x, z, reduction="mean"), torch.tensor(float(upstream))
    first, second = (torch.autograd.grad(loss, x, upstream, retain_graph=True)[0] for _ in range(2))
    assert_close(first, -torch.sigmoid(-x.double()) * (z == 1) * upstream / max(SIZE - ignored, 1))
    assert torch.equal(first, second)


def test_one_row_without_an_ordinary_norm(random):
    x = normal(random, 300, 70)
    x[3], x[100], x[200] = 0, x[100] * np.float32(5e37), x[200] * np.float32(1e-42)
    for p in (2.0, 3.0, 2.5):
        assert_accurate("p_norm", Case((x,), {"p": p, "axis": 1}))


@pytest.mark.parametrize("loss", [tvmops.softmax_cross_entropy, tvmops.softmax_focal_loss])
def test_a_softmax_s_backward_pass_launches_only_the_gradient_kernel(loss):
    x, launched = torch.randn(3, 5, requires_grad=True), []
    result = loss(x, torch.tensor([0, 4, -100]), reduction="mean")

    def supply(form, device):
        launched.append(form.entry.name)
        return tvmops.runtime.kernels.usual(form, device)

    with tvmops.runtime.kernels.intercepted(supply):
        (3 * result).backward()
    assert launched == ["softmax_cross_entropy.gradient"]


def test_the_gradient_of_a_global_norm_of_mixed_types():
    arrays = [torch.tensor([3e20], requires_grad=True), torch.tensor([0, -4e20], dtype=torch.bfloat16), torch.ones(0)]
    norm = tvmops.global_norm([array.requires_grad_() for array in arrays])
    first, second, third = torch.autograd.grad(norm, arrays, torch.tensor(2.0))
    assert_close(first, 2 * arrays[0] / norm)
    assert_close(second, 2 * arrays[1].float() / norm, 2**-8)
    assert third.shape == (0,)


STEP = """
    import torch, tvmops
    x = torch.zeros(4, 3, requires_grad=True)
    def step(x):
        losses = tvmops.sigmoid_focal_loss(x, torch.arange(4)), tvmops.global_norm([x + 1])
        return losses[0].sum() + losses[1] + tvmops.sigmoid_cross_entropy_with_logits(x, x > 0, reduction="sum")
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        print(torch.autograd.grad(run(x), x)[0].tolist())
"""


@pytest.mark.exhaustive
def test_a_bundle_of_recorded_calls_serves_a_repeated_upstream_gradient_and_a_compiled_program(tmp_path):
    expected = python(STEP, TVMOPS_RECORD=tmp_path / "calls.jsonl").stdout
    command("compile", "--workloads", tmp_path / "calls.jsonl", "--arch", "native", "-o", tmp_path / "bundle")
    settings = {"TVMOPS_BUNDLE": tmp_path / "bundle", "TVMOPS_JIT": 0, "TVMOPS_CACHE_DIR": tmp_path / "none"}
    assert python(STEP, **settings).stdout == expected
