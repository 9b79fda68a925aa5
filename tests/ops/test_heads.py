"""The language-model head: against PyTorch in float64, and its promises on skipped rows, bits, types and memory."""

import contextlib
import itertools
import math
import tracemalloc
from unittest import mock

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import libraries
import tvmops
from against_pytorch import assert_as_pytorch, leaves
from calls import HEADS, STATS, bits
from helpers import assert_accurate, assert_close, assert_same, knob_choices, loading, normal, on_every_target, sweep
from tvmops import dtypes, nested
from tvmops.checks import accuracy, suites
from tvmops.checks.suite import stored
from tvmops.ops.families.head import chunks
from tvmops.runtime import pool, tuned
from tvmops.tracing import watching

reductions, budgets = st.sampled_from(["none", "sum", "mean"]), st.sampled_from([1, 2000, 10**6])
caps = st.sampled_from([None, 3.0])


def in_chunks_of(size):
    return mock.patch.multiple(chunks, CHUNK_BYTES=size, SMALL_CHUNK_BYTES=size)


def capped(logits, softcap):
    return softcap * torch.tanh(logits / softcap) if softcap else logits


@given(st.booleans(), caps, st.booleans(), st.sampled_from([0, 0.2]), reductions, budgets)
def test_linear_cross_entropy_has_pytorch_s_values(biased, softcap, weighted, smoothing, reduction, budget):
    random = np.random.default_rng(0)
    inputs = x, w, *bias = leaves(random, (3, 7, 5), (31, 5), *[(31,)] * biased)
    labels, logits = torch.tensor(random.integers(-1, 31, (3, 7))), capped(0.8 * F.linear(x, w, *bias), softcap)
    weight = torch.tensor(random.uniform(0.5, 2, 31)) if weighted else None
    options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction, "ignore_index": -1}
    with in_chunks_of(budget):
        ours = tvmops.linear_cross_entropy(
            x, w, labels, bias=next(iter(bias), None), logit_scale=0.8, softcap=softcap, **options
        )
        assert_as_pytorch(ours, F.cross_entropy(logits.transpose(1, 2), labels, **options), inputs, random)


@given(reductions, budgets)
def test_z_loss_and_sample_weights(reduction, budget):
    random = np.random.default_rng(0)
    inputs = x, w = leaves(random, (3, 7, 5), (31, 5))
    labels, logits = torch.tensor(random.integers(0, 31, (3, 7))), F.linear(x, w)
    labels[1, :3], weights = -100, torch.tensor([0, 1, 2.5, 0, -1, 1, 1]).double()
    each = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    each = weights * (each + 0.1 * logits.logsumexp(-1) ** 2 * (labels >= 0))
    theirs = {"none": each, "sum": each.sum(), "mean": each.sum() / 18}[reduction]
    with in_chunks_of(budget):
        criterion = tvmops.torch.LinearCrossEntropyLoss(z_loss=0.1, reduction=reduction)
        assert_as_pytorch(criterion(x, w, labels, sample_weight=weights), theirs, inputs, random)


@given(caps, st.sampled_from(STATS), budgets)
def test_token_stats_have_pytorch_s_values(softcap, name, budget):
    random = np.random.default_rng(0)
    inputs = x, w, bias = leaves(random, (3, 7, 5), (31, 5), (31,))
    labels, z = torch.tensor(random.integers(0, 31, (3, 7))), capped(0.8 * F.linear(x, w, bias), softcap) / 0.6
    logs, labels[1, :3] = z.log_softmax(-1), -100
    theirs = {
        "log_probs": logs.gather(-1, labels.clamp(min=0)[..., None])[..., 0],
        "entropy": -(logs.exp() * logs).sum(-1),
        "logsumexp": z.logsumexp(-1),
        "argmax": z.argmax(-1),
        "mean_logits": z.mean(-1).detach(),
        "log_sum_sq_probs": (2 * logs).logsumexp(-1).detach(),
    }[name].masked_fill(labels < 0, -100 * (name == "argmax"))
    options = {"bias": bias, "logit_scale": 0.8, "softcap": softcap, "temperature": 0.6}
    with in_chunks_of(budget):
        found = tvmops.linear_token_stats(x, w, labels, outputs=STATS[::-1], **options)
        assert (tuple(found), found[name].requires_grad) == (STATS[::-1], theirs.requires_grad)
        assert torch.equal(tvmops.linear_token_stats(x, w, labels, outputs=[name], **options)[name], found[name])
        torch.testing.assert_close(found[name], theirs, rtol=1e-11, atol=0)
        if theirs.requires_grad:
            assert_as_pytorch(found[name], theirs, inputs, random)


@given(st.sampled_from([0, 0.01, 0.5, 1]), caps, caps, reductions, budgets)
def test_the_divergence_has_pytorch_s_values(beta, softcap, teacher_softcap, reduction, budget):
    random = np.random.default_rng(0)
    inputs = x, w, bias = leaves(random, (3, 7, 5), (31, 5), (31,))
    teacher = [one.detach() for one in leaves(random, (3, 7, 9), (31, 9), (31,))]
    s = (capped(0.8 * F.linear(x, w, bias), softcap) / 2).softmax(-1)
    t, weights = (capped(1.1 * F.linear(*teacher), teacher_softcap) / 2).softmax(-1), torch.arange(7) % 3

    def kl(p, q):
        return (p * (p / q).log()).sum(-1)

    m = beta * t + (1 - beta) * s
    each = weights * (kl(t, s) if beta == 0 else kl(s, t) if beta == 1 else beta * kl(t, m) + (1 - beta) * kl(s, m))
    options = {"beta": beta, "temperature": 2, "bias": bias, "logit_scale": 0.8, "softcap": softcap}
    options |= {"teacher_bias": teacher[2], "teacher_logit_scale": 1.1, "teacher_softcap": teacher_softcap}
    with in_chunks_of(budget):
        loss, entropy = tvmops.linear_divergence(
            x, w, *teacher[:2], sample_weight=weights, reduction=reduction, return_entropy=True, **options
        )
        assert_as_pytorch(loss, {"none": each, "sum": each.sum(), "mean": each.mean()}[reduction], inputs, random)
    assert not entropy.requires_grad
    assert_close(entropy, (-(s * s.log()).sum(-1) * (weights > 0)).detach(), 1e-11)


@pytest.mark.parametrize("beta", [0, 1e-4, 0.5, 1 - 1e-9, 1])
@pytest.mark.parametrize(("distance", "lead"), [(1e-6, 0), (1e-3, 0), (1e-3, 30), (0.7, 0), (40, 0)])
def test_the_divergence_keeps_its_digits(random, beta, distance, lead, default_target):
    """With one feature that is 1, the logits are exact."""
    z = normal(random, 50) + np.float32(lead) * (np.arange(50) == 7)
    teacher_z, one = z + np.float32(distance) * normal(random, 50), np.ones(1, np.float32)
    loss, (_, dz, _) = tvmops.linear_divergence_and_grad(one, z[:, None], one, teacher_z[:, None], beta=beta)
    with mpmath.workdps(120):
        s, t = (np.array([mpmath.exp(float(logit)) for logit in logits]) for logits in (z, teacher_z))
        s, t, log, share = s / s.sum(), t / t.sum(), np.vectorize(mpmath.log), mpmath.mpf(beta)
        m, factor = t * share + s * (1 - share), 1 - share or 1
        own = (s * log(s / m)).sum()
        exact = float((t * log(t / s)).sum() if beta == 0 else share * (t * log(t / m)).sum() + factor * own)
        slope = (s - t if beta == 0 else s * (log(s / m) - own) * factor).astype(float)
    assert_close(loss, exact)
    assert np.abs(dz[:, 0] - slope).sum() < 1e-5 * np.abs(slope).sum()


def test_masked_classes_in_a_divergence(default_target):
    def divergence(z, teacher_z, beta):
        zeros, options = np.zeros((3, 1), np.float32), {"bias": np.float32(z), "teacher_bias": np.float32(teacher_z)}
        return tvmops.linear_divergence(zeros[0], zeros, zeros[0], zeros, beta=beta, **options)

    whole, half = [0, 0, -np.inf], [0, -np.inf, -np.inf]
    found = [divergence(*pair, beta) for pair in ((whole, half), (half, whole), (half, half)) for beta in (0, 0.5, 1)]
    mixture = 0.75 * math.log(4 / 3)
    assert_close(found, [math.log(2), mixture, np.inf, np.inf, mixture, math.log(2), 0, 0, 0])


def test_token_stats_at_the_edges(default_target):
    bias = np.float32([[20, 0, -np.inf], [1, 3, 3], [-np.inf] * 3, [1, np.nan, np.nan], [0, np.inf, 0]])
    zeros, tiny = np.zeros((3, 1), np.float32), math.exp(-20)
    found = [tvmops.linear_token_stats(zeros[0], zeros, 0, bias=row, outputs=STATS) for row in bias]
    assert [int(row["argmax"]) for row in found] == [0, 1, 0, 1, 1]
    assert_close(
        [found[0][name] for name in ("log_probs", "entropy", "log_sum_sq_probs")], [-tiny, 21 * tiny, -2 * tiny]
    )
    assert np.isnan([row[name] for row in found[2:] for name in STATS[:3]]).all()
    gradient = tvmops.linear_token_stats_grad({"entropy": 1}, zeros[0], zeros, 0, bias=bias[0])[2]
    assert_close(gradient, [-20 * tiny, 20 * tiny, 0])


def each_head(x, w, labels, **options):
    """Every unreduced result of the three operators, with the rows skipped whose label is negative."""
    teacher = [(one * 0.5)[..., ::2] for one in (x, w)]
    return [
        tvmops.linear_cross_entropy(x, w, labels, label_smoothing=0.1, z_loss=0.01, **options),
        *tvmops.linear_token_stats(x, w, labels, outputs=STATS, **options).values(),
        *tvmops.linear_divergence(x, w, *teacher, beta=0.3, sample_weight=labels >= 0, return_entropy=True, **options),
    ]


@pytest.mark.parametrize("turn", [None, *sweep(range(6), [])])
@pytest.mark.parametrize(("classes", "softcap"), [(3, None), (203, 4.0), (40_001, None)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_has_the_same_bits_in_any_batch_and_under_any_knobs(random, dtype, classes, softcap, turn):
    x, w = (stored(0.3 * normal(random, rows, 37), dtype) for rows in (150, classes))
    labels = random.integers(0, classes, 150)
    whole = each_head(x, w, labels, softcap=softcap)
    knobs = loading(lambda spec: {"knobs": knob_choices(tuned.declared_now(spec), turn)})
    with contextlib.nullcontext() if turn is None else knobs:
        for rows, budget in ((np.array([77]), 10**8), (np.arange(3), 10**8), (random.permutation(150)[:41], 10**5)):
            is_kept = np.arange(len(rows)) % 3 != 1
            with in_chunks_of(budget):
                found = each_head(x[rows], w, np.where(is_kept, labels[rows], -100), softcap=softcap)
            assert bits([one[is_kept] for one in found]) == bits([one[rows][is_kept] for one in whole])


@contextlib.contextmanager
def multiplications():
    """Afterwards, the list holds the work of each product."""
    found = []

    def note(form, slots):
        if "depth" in form.entry.sizes:
            found.append(math.prod(slots[:3]))

    with watching.launches(note):
        yield found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("reduction", "frozen", "budget", "products"),
    [("mean", False, 1, 3), ("mean", True, 1, 2), ("none", False, 10**6, 3), ("none", False, 1, 4 - 1 / 4)],
)
def test_only_the_kept_rows_are_multiplied(random, dtype, reduction, frozen, budget, products):
    x, w = leaves(random, (9, 4), (5, 4), dtype=dtype)
    options = {"sample_weight": [0, 0, 0, 1, 1, 1, 1, 1, 1], "reduction": reduction}
    with multiplications() as found, in_chunks_of(budget):
        loss = tvmops.linear_cross_entropy(x, w.requires_grad_(not frozen), [1] * 7 + [-100] * 2, **options)
        (3 * loss.sum()).backward()
    assert sum(found) == products * 4 * 4 * 5


@pytest.mark.parametrize("kept", [0, 1, 5])
def test_what_a_skipped_row_holds_reaches_no_result(random, kept, default_target):
    x, w, labels = normal(random, 40, 6), normal(random, 17, 6), np.full(40, -100)
    labels[random.permutation(40)[:kept]] = 3
    spoilt, upstream = (np.where(labels[:, None] < 0, np.float32(np.nan), one) for one in (x, x[:, :1]))
    options, weights = {"bias": w[:, 0].copy(), "softcap": 3.0}, labels >= 0

    def results(x, upstream):
        return [
            each_head(x, w, labels, **options),
            tvmops.linear_cross_entropy_grad(upstream, x, w, abs(labels) % 17, sample_weight=weights, **options),
            tvmops.linear_token_stats_grad(dict.fromkeys(STATS[:3], upstream), x, w, labels, **options),
            tvmops.linear_divergence_grad(upstream, x, w, -x, w, sample_weight=weights, **options),
        ]

    with in_chunks_of(1000):
        clean, found = results(x, x[:, 0]), results(spoilt, upstream[:, 0])
    assert bits(found) == bits(clean)
    for dx, dw, dbias in found[1:]:
        assert (dx.any(1).tolist(), dw.any(), dbias.any()) == (weights.tolist(), kept > 0, kept > 0)


@pytest.mark.slow
def test_a_device_skips_rows_without_being_waited_for(random, request, emulator):
    x, w, labels = normal(random, 200, 8), normal(random, 70, 8), np.where(np.arange(200) % 20, -100, 5)
    with libraries.opened("torch-emulated", request) as library, in_chunks_of(20_000):
        given = [*map(library.put, (x, w, labels))]
        tvmops.linear_cross_entropy_and_grad(*given)
        emulator.calls.clear()
        _, (_, dw, _) = tvmops.linear_cross_entropy_and_grad(*given)
        assert {name for name, _ in emulator.calls if "Ctx" not in name} == {"cuLaunchKernel"}
        np.testing.assert_allclose(library.get(dw), tvmops.linear_cross_entropy_grad(1, x, w, labels)[1], atol=1e-5)


@pytest.mark.parametrize("operator", HEADS)
@on_every_target("float32", "bfloat16")
def test_chunks_of_rows_on_every_target(random, operator, target, dtype):
    with in_chunks_of(20_000):
        for case in list(suites.load(operator).cases(random, dtype))[:3]:
            assert_accurate(operator, case, dtype, target)
            assert all(
                found.share <= 1 for _, found in accuracy.through_autograd(operator, case, dtype, random, target)
            )


@pytest.mark.parametrize(("x_type", "w_type"), itertools.permutations(dtypes.FLOATS, 2))
def test_mixed_types(random, x_type, w_type, default_target):
    x, w, bias = (
        stored(normal(random, *shape), own) for shape, own in (((9, 4), x_type), ((4, 7), w_type), ((7,), w_type))
    )
    wide = [one.astype(np.float64) for one in (x, w.T, bias)]
    labels, real = random.integers(0, 7, 9), dtypes.PRECISION[x_type]
    for function, types, further in (
        (tvmops.linear_cross_entropy_and_grad, [x_type], lambda x, w: (labels,)),
        (tvmops.linear_divergence_and_grad, [real], lambda x, w: (w[[0] * 9], x[:7])),
    ):
        found = nested.listed(function(x, w.T, *further(x, w.T), bias=bias))
        assert [one.dtype.name for one in found] == [*types, x_type, w_type, w_type]
        for got, exact in zip(
            found, nested.listed(function(*wide[:2], *further(*wide[:2]), bias=wide[2])), strict=True
        ):
            np.testing.assert_allclose(got.astype(float), exact, rtol=2**-7 if got.itemsize == 2 else 0, atol=1e-5)
    assert tvmops.linear_token_stats(x, w.T, labels)["log_probs"].dtype == real


def test_a_float16_mean_keeps_its_gradient_under_a_loss_scale_and_gives_it_twice(random):
    x, w = ((0.02 * one).detach().requires_grad_() for one in leaves(random, (3000, 8), (2000, 8), dtype=torch.float16))
    labels, wide = torch.zeros(3000, dtype=torch.int64), [one.detach().double().requires_grad_() for one in (x, w)]
    loss = 65536 * tvmops.linear_cross_entropy(x, w, labels, reduction="mean")
    first, second = (torch.autograd.grad(loss, (x, w), retain_graph=True) for _ in range(2))
    expected = torch.autograd.grad(65536 * F.cross_entropy(F.linear(*wide), labels), wide)
    for got, again, exact in zip(first, second, expected, strict=True):
        assert torch.equal(got, again)
        assert_close(got[exact.abs() > 1e-4], exact[exact.abs() > 1e-4], 1e-3)
    assert (expected[1][1:] / 65536).half().count_nonzero() < expected[1][1:].numel() * 0.9


def test_linear_cross_entropy_under_autocast(random):
    x, w = leaves(random, (9, 4), (5, 4), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        loss = tvmops.linear_cross_entropy(x, w, [1] * 9)
    loss.sum().backward()
    assert (loss.dtype, w.grad.dtype) == (torch.float32, torch.float32)
    logits = F.linear(*(one.bfloat16().double() for one in (x, w)))
    assert_close(loss, F.cross_entropy(logits, torch.ones(9).long(), reduction="none"))


def test_labels_that_change_before_the_backward_pass(random):
    (x, w), labels = leaves(random, (9, 4), (5, 4)), np.array([1] + [-100] * 8)
    loss = tvmops.linear_cross_entropy(x, w, labels).sum()
    labels[:] = 2
    assert_same(torch.autograd.grad(loss, w)[0], tvmops.linear_cross_entropy_grad(1, x.detach(), w.detach(), labels)[1])


@pytest.mark.parametrize("operator", HEADS)
@pytest.mark.parametrize(
    ("rows", "classes", "features", "dtype"), [(2000, 3000, 4, "float32"), (9, 9000, 200, "bfloat16")]
)
def test_one_chunk_is_all_that_is_held_and_a_frozen_w_has_no_memory(
    random, monkeypatch, operator, rows, classes, features, dtype
):
    x, w = (stored(normal(random, count, features), dtype) for count in (rows, classes))
    further = (x, w) if operator == "linear_divergence" else (np.zeros(rows, int),)
    upstream = {"entropy": 1.0} if operator == "linear_token_stats" else 1.0
    monkeypatch.setattr(pool, "SMALLEST", math.inf)
    with in_chunks_of(1 << 20):
        for is_traced in (False, True):
            tracemalloc.start() if is_traced else None
            getattr(tvmops, f"{operator}_grad")(upstream, x, w, *further, needs=(True, False, False))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1.4 * 2**20


def test_out_by_name_and_as_a_pair(random, default_target):
    x, w, labels = normal(random, 5, 3), normal(random, 4, 3), np.arange(5) % 4
    expected = tvmops.linear_token_stats(x, w, labels, outputs=STATS)
    out = {"argmax": (own := labels.copy()), "entropy": np.zeros((5, 2), np.float32)[:, 0]}
    found = tvmops.linear_token_stats(x, w, own, outputs=STATS, out=out)
    assert all(found[name] is out[name] for name in out)
    assert bits(found) == bits(expected)
    pair = tvmops.linear_divergence(x, w, -x, w, return_entropy=True, out=(None, out["entropy"]))
    assert pair[1] is out["entropy"]
    assert_close(pair[1], expected["entropy"])


X, W, Y, TWO = np.ones((2, 3)), np.ones((4, 3)), [0, 1], np.zeros(2)
stats, divergence = tvmops.linear_token_stats, tvmops.linear_divergence


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: tvmops.linear_cross_entropy(X, W, [0, 4]), r"labels\[1\] is 4; expected a class from 0 to 3"),
        (lambda: tvmops.linear_cross_entropy(X, W.T, Y), r"w has shape \(3, 4\); expected \(classes, 3\)"),
        (lambda: tvmops.linear_cross_entropy(X, W, Y, bias=np.ones(4, "i")), "bias holds int32; expected float32"),
        (lambda: tvmops.linear_cross_entropy(X, W, Y, softcap=0), "softcap is 0.0"),
        (lambda: tvmops.linear_cross_entropy(X, W, Y, z_loss=-1), "z_loss is -1.0"),
        (lambda: tvmops.linear_cross_entropy(X, W, Y, sample_weight=X), r"sample_weight has shape \(2, 3\)"),
        (lambda: tvmops.linear_cross_entropy_grad(1, X, W, Y, needs=(1, 1)), "expected a triple"),
        (lambda: stats(X, W, [0, -1], out={"log_probs": TWO}), r"labels\[1\] is -1"),
        (lambda: stats(X, W, Y, temperature=0), "temperature is 0.0"),
        (lambda: stats(X, W, Y, outputs=["logits"]), "a name in outputs is 'logits'; expected one of 'log_probs'"),
        (lambda: stats(X, W, Y, outputs=()), "outputs is empty"),
        (lambda: stats(X, W, Y, outputs=3), "outputs is int 3; expected a tuple of names"),
        (lambda: stats(X, W, Y, out=TWO), "out is a ndarray; expected a dict"),
        (lambda: stats(X, W, Y, out={"entropy": TWO}), "a name in out is 'entropy'; expected one of 'log_probs'$"),
        (lambda: stats(X, W, Y, outputs=STATS, out=dict.fromkeys(STATS[:2], TWO)), "two arrays that overlap"),
        (lambda: stats(X, W, Y, outputs=STATS, out={"argmax": TWO}), "out holds float64; expected int64"),
        (lambda: tvmops.linear_token_stats_grad(1.0, X, W, Y), "grad_output is a float; expected a dict"),
        (lambda: tvmops.linear_token_stats_grad({"argmax": 1}, X, W, Y), "a name in grad_output is 'argmax'"),
        (lambda: divergence(X, W, X[:1], W), r"teacher_x has shape \(1, 3\); expected \(2, features\), as x has"),
        (lambda: divergence(X, W, X, W[:3]), r"teacher_w has shape \(3, 3\); expected \(4, features\), as w has"),
        (lambda: divergence(X, W, X[:, :2], W), r"expected \(classes, 2\) .* as teacher_x has"),
        (lambda: divergence(X, W, X, W, teacher_bias=TWO), r"teacher_bias has shape \(2,\)"),
        (lambda: divergence(X, W, X, W, beta=1.5), "beta is 1.5"),
        (lambda: divergence(X, W, X, W, return_entropy=True, out=TWO), "a pair, for the loss and the entropy"),
        (lambda: divergence(X, W, X, torch.ones(4, 3, requires_grad=True)), "teacher_w requires a gradient"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(call, text, default_target):
    with pytest.raises(tvmops.Error, match=text):
        call()
    assert not TWO.any()
