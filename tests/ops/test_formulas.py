"""Operators that are formulas, as their users call them."""

import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tvmops
from helpers import ROOT, assert_close, assert_same, marks_of, normal
from own_operators import examples, gated, huber, register, rms_norm
from tvmops import lang
from tvmops.checks import accuracy
from tvmops.checks.suite import stored
from tvmops.runtime import kernels
from tvmops.tracing import watching

LABELS, SIGNS = torch.tensor([0, 36, 5, 5, 2, 1]), torch.tensor([1, -1, 1, -1, -1, 1])
ROWS, ROW = (6, 37), (37,)
#: For each example: the shapes of its float arrays, its further arguments, its options, and PyTorch's function.
ORIGINALS = {
    "gelu": ([ROWS], (), {}, F.gelu),
    "mish": ([ROWS], (), {}, F.mish),
    "elu": ([ROWS], (), {"alpha": 0.7}, F.elu),
    "dynamic_tanh": ([ROWS, (), ROW, ROW], (), {}, lambda x, a, w, b: w * (a * x).tanh() + b),
    "gaussian_nll": ([ROWS, ROW], (torch.full(ROWS, 0.5).double(),), {"reduction": "mean"}, F.gaussian_nll_loss),
    "layer_norm": ([(2, *ROWS), ROW, ROW], (), {}, lambda x, w, b: F.layer_norm(x, ROW, w, b)),
    "padded_softmax": (
        [ROWS],
        (LABELS + 1,),
        {},
        lambda x, n: x.masked_fill(torch.arange(37) >= n[:, None], -math.inf).softmax(-1),
    ),
    "cosine_embedding_loss": ([ROWS, ROWS], (SIGNS,), {"reduction": "sum"}, F.cosine_embedding_loss),
    "multi_margin_loss": ([ROWS], (LABELS,), {"reduction": "none"}, F.multi_margin_loss),
    "centre_distance": ([(6, 4), (2,)], (), {}, lambda b, p: ((b[:, :2] + b[:, 2:]) / 2 - p).norm(dim=-1)),
}


def assert_as_in_pytorch(ours, theirs, shapes, further=(), **options):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    got, expected = ours(*leaves, *further, **options), theirs(*leaves, *further, **options)
    upstream = torch.randn_like(expected)
    pairs = zip(*((one, *torch.autograd.grad(one, leaves, upstream)) for one in (got, expected)), strict=True)
    for mine, original in pairs:
        torch.testing.assert_close(mine, original, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("name", ORIGINALS)
def test_an_example_is_short_and_agrees_with_pytorch(name):
    shapes, further, options, original = ORIGINALS[name]
    assert_as_in_pytorch(getattr(examples, name), original, shapes, further, **options)
    (source,) = [
        part for part in (ROOT / "examples/more_operators.py").read_text().split("\n\n\n") if f"def {name}(" in part
    ]
    assert len(source.splitlines()) <= 15


def plain_norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (5,)],
        [(3, 1, 40), (4, 40)],
        [(2, 3, 4, 5, 6), (2, 1, 4, 1, 6)],
        [(7, 33), (7, 1)],
        [(7, 33), ()],
        [(2, 150, 21), (1, 1, 21)],
        [(257, 5000), (5000,)],
        [(300, 3), (3,)],
        [(1, 300_001), (300_001,)],
        [(0, 5), (5,)],
    ],
    ids=str,
)
def test_rows_broadcast_and_gradients_are_summed_back(shapes):
    assert_as_in_pytorch(rms_norm, plain_norm, shapes)


@pytest.mark.parametrize(
    "shapes", [[(), ()], [(5, 1), (1, 7)], [(), (3, 4)], [(2, 1, 3, 1, 2), (4, 1, 5, 1)], [(3, 0), (1,)]], ids=str
)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_elements_broadcast(shapes, reduction):
    def original(x, y, reduction):
        return F.huber_loss(*torch.broadcast_tensors(x, y), reduction=reduction)

    assert_as_in_pytorch(huber, original, shapes, reduction=reduction)


@pytest.mark.parametrize(
    ("operator", "dtype", "target"),
    [
        pytest.param(operator, dtype, target, marks=marks, id=f"{operator.__name__}-{dtype}-{target}")
        for operator in (huber, rms_norm, gated, examples.multi_margin_loss, examples.centre_distance)
        for dtype in tvmops.dtypes.FLOATS
        for target in ("llvm", "opencl", "cuda-emulated", "cuda")
        for marks in [
            marks_of(target, dtype)
            if (operator, dtype) in ((huber, "float32"), (rms_norm, "float32"))
            or (operator, dtype, target) == (rms_norm, "bfloat16", "llvm")
            else pytest.mark.exhaustive
        ]
    ],
    indirect=["target"],
)
def test_every_kernel_is_within_its_bound(operator, dtype, target):
    report = accuracy.verify(register(operator), dtype, 0, target)
    assert report.passed, report


def test_each_result_has_its_own_type(random):
    x, w = stored(normal(random, 300, 40), "bfloat16"), normal(random, 40).astype(np.float64)
    dx, dw = rms_norm.grad(np.float32(1), x, w)
    assert [one.dtype.name for one in (rms_norm(x, w), dx, dw)] == ["bfloat16", "bfloat16", "float64"]
    exact = plain_norm(torch.from_numpy(x.astype(float)), 1).sum(0)
    np.testing.assert_allclose(dw, exact, atol=1e-4)
    assert huber(np.arange(3), 0.5).dtype == np.float32
    assert huber.grad(1.0, np.arange(3), np.float32([1]))[0] is None
    assert huber(2.0, np.float32([1])).dtype == np.float32


def test_options_and_weights_of_a_loss():
    x, weight = np.float32([[0.5, 3], [math.nan, math.inf]]), np.float32([[2], [0]])
    assert_same(huber(x, 0.0, sample_weight=weight), np.float32([[0.25, 5], [0, 0]]))
    loss, (dx, dy) = huber.and_grad(x, np.float32(0), sample_weight=weight, reduction="mean", grad_scale=8)
    assert (loss, dx.tolist(), dy) == (5.25 / 4, [[2, 4], [0, 0]], -6)
    assert huber(x[0], 0.0, delta=4, reduction="sum", normalizer=np.int64(2)) == (0.125 + 4.5) / 2
    loss, (dx, _) = huber.and_grad(x, 0.0, reduction="mean", normalizer=0)
    assert (loss, dx.any(), huber(x[:0], 0.0, reduction="mean")) == (0, False, 0)


def test_a_new_number_or_shape_needs_no_new_kernel_and_an_unneeded_gradient_is_left_out(random):
    x, forms = torch.randn(4, 5, requires_grad=True), []
    with watching.launches(lambda form, _: forms.append(form.name)):
        for delta, rows in ((1, 4), (0.25, 3)):
            huber(x[:rows], x.detach()[0], delta=delta).sum().backward()
    assert forms == ["huber.forward.general.float32", "huber.gradient.10.float32"] * 2


def test_the_branch_that_where_leaves_adds_nothing():
    @tvmops.rowwise
    def guarded(x):
        return lang.where(x > 0, lang.sqrt(x) * lang.log(lang.sum(x)), 0)

    (dx,) = guarded.grad(1.0, np.array([[-1.0, 0, -4], [4, 0, -3]]))
    assert dx.tolist() == [[0, 0, 0], [2, 2, 2]]


def test_slopes_at_kinks_and_in_the_tails():
    def formula(m, x, y):
        return abs(x) + 2 * m.maximum(x, y) + 4 * m.minimum(x, y) + 8 * x**y + 16 * m.sigmoid(x - 50 * y)

    x, y = (torch.tensor(one, dtype=torch.float64, requires_grad=True) for one in ([0, 0, 1, -2.0], [0, 2, 1, 3.0]))
    ours = tvmops.elementwise(lambda x, y: formula(lang, x, y))
    got, expected = (torch.autograd.grad(one.sum(), (x, y)) for one in (ours(x, y), formula(torch, x, y)))
    torch.testing.assert_close(got, expected, equal_nan=True)
    assert_close(tvmops.elementwise(lambda x: lang.sigmoid(x)).grad(1.0, np.float32([40]))[0], [math.exp(-40)])


def test_columns_labels_and_ties():
    @tvmops.rowwise
    def mixed(x, pair, labels: lang.PerRow):
        return lang.max(x) + 10 * lang.take(x, labels) + pair[0] * pair[-1] + x[1]

    x, pair = np.array([[3.0, 3, 1], [0, 1, 2], [0, -math.nan, 2]]), np.array([2.0, 7, 7, 7, 5])
    assert_same(mixed(x, pair, [2, 3, 0]), np.array([26, math.nan, math.nan]))
    dx, dpair, dlabels = mixed.grad(1.0, x[:1], pair, [2])
    assert (dx.tolist(), dpair.tolist(), dlabels) == ([[0.5, 1.5, 10]], [5, 0, 0, 0, 2], None)


@pytest.mark.parametrize("rows", [(), (1,), (37,), (3, 1500)], ids=str)
def test_columns_of_fixed_widths(rows):
    def formula(a, b, c, d, e, scale):
        return (a * e + b * b * d - c) * scale

    @tvmops.rowwise
    def cells(three, two, scale: lang.PerRow):
        return formula(*lang.columns(three, 3), lang.columns(two, 2)[0], two[-1], scale)

    def original(three, two, scale):
        return formula(*three.unbind(-1), *two.unbind(-1), scale)

    assert_as_in_pytorch(cells, original, [(*rows, 3), (*rows[1:], 2), rows])


def test_columns_beside_a_whole_row():
    @tvmops.rowwise
    def affine(x, pair):
        scale, shift = lang.columns(pair, 2)
        return x * scale + shift

    assert_as_in_pytorch(affine, lambda x, pair: x * pair[:, :1] + pair[:, 1:], [(5, 7), (5, 2)])
    with pytest.raises(tvmops.Error, match=r"pair has shape \(3,\); expected a last axis of 2"):
        affine(np.ones(7), np.ones(3))


@pytest.mark.parametrize("shape", [(300, 3), (40, 500), (2, 70_001), (1, 300_001)], ids=str)
def test_what_a_pass_keeps_for_the_next(shape):
    @tvmops.rowwise
    def shares(x, w):
        return lang.softplus(x + w) / lang.sum(lang.softplus(x + w))

    assert_as_in_pytorch(shares, lambda x, w: F.normalize(F.softplus(x + w), 1, -1), [shape, shape[1:]])


@pytest.mark.parametrize("powers", [(2, 2), (2, 3), (0.5, 2)], ids=str)
def test_an_exponent_of_2_and_any_other_share_a_kernel(powers):
    def formula(x, *, a=1.0, b=1.0):
        return abs(x) ** a + a * x**b

    ours, forms, options = tvmops.elementwise(formula, loss=True), set(), dict(zip("ab", powers, strict=True))
    with watching.launches(lambda form, _: forms.add(form.name)):
        assert_as_in_pytorch(
            lambda x: ours(x, **options, reduction="sum"), lambda x: formula(x, **options).sum(), [(70_001,)]
        )
    assert "formula.both.1.float64" in forms


def test_an_option_s_range_is_checked_and_its_words_are_built():
    @tvmops.elementwise(ranges={"by": (0, 1), "kind": ("up", "down")})
    def moved(x, *, by=0.5, kind="up"):
        return x + by if kind == "up" else x - by

    assert len(tvmops.ops.catalogue()["moved"].definition.formulas()) == 2
    for options, text in (({"by": 2}, "by is 2.0; expected a number from 0 to 1"), ({"kind": "x"}, "'up', 'down'")):
        with pytest.raises(tvmops.Error, match=text):
            moved([1.0], **options)
    for ranges in ({"by": (1, 2)}, {"by": ("a",)}, {"by": range(2)}):
        with pytest.raises(tvmops.Error, match="with the default in them"):
            tvmops.elementwise(lambda x, *, by=0.5: x + by, ranges=ranges)


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        (lambda x: lang.columns(2 * x, 2)[0], "lang.columns takes one of the formula's arrays as it came"),
        (lambda x: lang.columns(x, 2)[0] + lang.columns(x, 3)[0], "one positive integer"),
        (lambda x, y: lang.sum(x) + lang.per_row(-y), "lang.per_row takes one of the formula's arrays"),
        (lambda x, y: lang.sum(y) + lang.per_row(y), "lang.sum needs a row"),
    ],
)
def test_a_wrong_declaration_in_a_formula(formula, text):
    with pytest.raises(tvmops.Error, match=text):
        tvmops.rowwise(formula)


def test_a_number_beside_a_row_s_one_value_makes_no_row():
    @tvmops.rowwise
    def tempered(x, temperature):
        return lang.sum(x) / temperature

    assert tempered(np.ones((2, 3)), 2.0).tolist() == [1.5, 1.5]
    with pytest.raises(tvmops.Error, match=r"x has shape \(2, 1\), and is reduced along rows of 3"):
        tempered(np.ones((2, 1)), np.ones(3))


def test_a_manual_gradient_that_is_not_linear_is_not_taken_early():
    @tvmops.elementwise(loss=True)
    def clipped(x):
        return x

    @clipped.gradient
    def _(grad_output, x):
        return lang.minimum(grad_output, 2)

    x = torch.ones(3, requires_grad=True)
    (5 * clipped(x, reduction="sum")).backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_an_array_without_a_manual_gradient_gets_none():
    gate, up = torch.ones(2, 3, requires_grad=True).unbind()
    assert torch.autograd.grad(gated(gate, up).sum(), (gate, up), allow_unused=True)[1] is None


def test_autocast_widens_an_unreduced_loss_alone():
    x = torch.ones(4, 3, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert (huber(x, 0.0).dtype, rms_norm(x, torch.ones(3)).dtype) == (torch.float32, torch.bfloat16)


def test_out_may_be_an_input_or_strided(random):
    x, w = normal(random, 9, 30), normal(random, 30)
    expected, gradients, out = rms_norm(x, w), rms_norm.grad(x, x, w), np.zeros((30, 9), np.float32).T
    assert rms_norm.grad(x, x, w, out=(out, None))[0] is out
    assert_same(out, gradients[0])
    assert rms_norm(x, w, out=x) is x
    assert_same(x, expected)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: huber(np.ones(3), np.ones(4)), r"huber: y has shape \(4,\); expected one that broadcasts with \(3,\)"),
        (lambda: rms_norm(np.ones((2, 3)), np.ones(2)), "w has shape .*lang.PerRow"),
        (lambda: rms_norm(np.ones((2, 3)), np.ones((4, 3))), "rows that broadcast"),
        (lambda: examples.multi_margin_loss(np.ones((2, 3)), [[0], [1]]), r"each row, such as \(2,\)"),
        (lambda: rms_norm(np.float32(1), 1.0), "x has no axes"),
        (lambda: examples.centre_distance(np.ones(3), np.ones(2)), "boxes has shape .*4 or more"),
        (lambda: huber(np.ones(3), 0.0, delta=np.ones(3)), "delta is an array"),
        (lambda: huber(np.ones(3), 0.0, delta=[1]), "delta is list"),
        (lambda: huber(np.ones(3), None), "None is used as a number"),
        (lambda: huber(np.ones(3), "a"), "y is str"),
        (lambda: huber(np.ones(3), 0.0, reduction="batch"), "reduction is 'batch'"),
        (lambda: huber(np.ones(3), 0.0, sample_weight=np.ones(2)), "sample_weight has shape"),
        (lambda: huber.grad(1.0, np.ones(3), 0.0, needs=(True,)), "needs is tuple"),
        (lambda: huber.grad(1.0, torch.ones(3, requires_grad=True), 0.0), "x requires a gradient"),
        (lambda: huber(np.ones(3), torch.ones(3, requires_grad=True)), "x is not a tensor"),
        (
            lambda: examples.multi_margin_loss(np.broadcast_to(np.float32(0), 2**24 + 1), 0),
            "at most 16,777,216 columns",
        ),
    ],
)
def test_bad_input_is_refused_by_name(call, text):
    with pytest.raises(tvmops.Error, match=text), kernels.intercepted(lambda *_: pytest.fail("a kernel ran")):
        call()


def test_rows_without_elements_read_no_operand(device_target):
    dx, dw = rms_norm.grad(1.0, np.ones((3, 0), np.float32), np.ones(0, np.float32), target=device_target)
    assert (dx.shape, dw.shape) == ((3, 0), (0,))


def test_an_array_may_be_named_target_and_two_operators_may_share_a_name():
    def shifted(by):
        return tvmops.elementwise(lambda x, target: x - target + by)

    first, second = shifted(1), shifted(2)
    assert (first([5.0], [1.0], target="llvm"), second([5.0], [1.0]), first([5.0], 0.0)) == (5, 6, 6)


def test_an_operator_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps((rms_norm, rms_norm.grad))) == (rms_norm, rms_norm.grad)
