"""Each replacement has the signature, the result type and the values of its original."""

import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import originals
import tvmops
from helpers import assert_close, python
from tvmops.torch import functional, mmcv, mmdet, transformers, vision

types = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])
reductions = st.sampled_from(["none", "sum", "mean"])
sizes = st.sampled_from([1, 2, 3, 7, 17, 40])
shapes = st.lists(sizes, max_size=3).map(tuple)
gammas, alphas = st.sampled_from([2, 2.0, 1.5, 0.0]), st.sampled_from([0.25, 0.5, 0.9])
powers = st.sampled_from([2, 2.0, 1, 3, 2.5, math.inf])


class Draws:
    """Tensors for one example."""

    def __init__(self, data):
        self.draw = data.draw
        torch.manual_seed(data.draw(st.integers(0, 999)))

    def pick(self, *choices):
        return choices[self.draw(st.integers(0, len(choices) - 1))]

    def logits(self, shape, dtype):
        """Perhaps with the second axis last in memory, as channels-last is."""
        x = (2 * torch.randn(shape)).to(dtype)
        return (x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 1 and self.pick(0, 1) else x).requires_grad_()

    def dense(self, shape, dtype):
        return self.pick(torch.rand(shape), torch.rand(shape).round()).to(dtype)

    def weight(self, dtype, *shapes):
        shape = self.pick(None, *shapes)
        return None if shape is None else (0.5 + torch.rand(shape)).to(dtype)

    def classes(self, shape, count, *others):
        """The first label is always a class."""
        choices = torch.tensor([*range(count), *others])
        labels = choices[torch.randint(len(choices), shape)]
        labels.view(-1)[0] = 0
        return labels


def _exact(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def assert_near(got, expected, *computed_in):
    """Within the bound and the roundings of these types, relative to the largest element."""
    bound = max(1e-12 if dtype == torch.float64 else 1e-5 + torch.finfo(dtype).eps for dtype in computed_in)
    smallest = max(torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps for dtype in computed_in)
    assert got.shape == expected.shape
    assert (got.double() - expected).abs().max() <= bound * expected.abs().max() + smallest


def assert_replaces(ours, theirs, *arguments, autocast=False, gradient_scale=0, **options):
    """The type comes from the original on these arguments, and the values from it in float64.

    Where the terms of a gradient cancel, `gradient_scale` is their size for an upstream gradient of 1.
    """
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        got, typical = ours(*arguments, **options), theirs(*arguments, **options)
    assert (got.dtype, got.shape, got.requires_grad) == (typical.dtype, typical.shape, typical.requires_grad)
    exact = [*map(_exact, arguments), *map(_exact, options.values())]
    expected = theirs(*exact[: len(arguments)], **dict(zip(options, exact[len(arguments) :], strict=True)))
    assume(expected.abs().max() < torch.finfo(got.dtype).max)
    assert_near(got, expected.double(), got.dtype, torch.promote_types(arguments[0].dtype, torch.float32))
    upstream = (0.5 + torch.rand(got.shape)).to(got.dtype)
    leaves = [[one for one in given if getattr(one, "requires_grad", 0)] for given in (arguments, exact)]
    leaves[0] += [one for one in options.values() if getattr(one, "requires_grad", 0)]
    found = torch.autograd.grad(got, leaves[0], upstream)
    for mine, wanted in zip(found, torch.autograd.grad(expected, leaves[1], upstream.to(expected.dtype)), strict=True):
        scale = torch.tensor([gradient_scale], dtype=torch.float64)
        mine, wanted = (torch.cat([one.double().flatten(), scale]) for one in (mine, wanted))
        assert_near(mine, wanted, got.dtype, arguments[0].dtype)


ORIGINALS = {
    functional.binary_cross_entropy_with_logits: F.binary_cross_entropy_with_logits,
    functional.cross_entropy: F.cross_entropy,
    functional.linear_cross_entropy: F.linear_cross_entropy,
    functional.normalize: F.normalize,
    functional.clip_grad_norm_: torch.nn.utils.clip_grad_norm_,
    vision.sigmoid_focal_loss: originals.vision_focal,
    mmcv.sigmoid_focal_loss: originals.mmcv_sigmoid_focal,
    mmcv.softmax_focal_loss: originals.mmcv_softmax_focal,
}


@pytest.mark.parametrize(("ours", "theirs"), ORIGINALS.items())
def test_signature(ours, theirs):
    mine, wanted = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)
    )
    assert mine == wanted


@given(st.data(), shapes, types, reductions, st.booleans())
def test_binary_cross_entropy_with_logits(data, shape, dtype, reduction, autocast):
    draws = Draws(data)
    x, z = draws.logits(shape, dtype), draws.dense(shape, draws.pick(dtype, torch.float32))
    weight, positive = draws.weight(z.dtype, shape, shape[-1:]), draws.weight(z.dtype, shape[-1:])
    assert_replaces(
        functional.binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
        *(x, z, weight, None, None, reduction, positive),
        autocast=autocast and dtype != torch.float64,
    )


@given(st.data(), shapes, sizes, sizes, types)
def test_linear(data, rows, features, outputs, dtype):
    draws = Draws(data)
    x, w = (
        draws.logits(shape, dtype).detach().abs().requires_grad_() for shape in ((*rows, features), (outputs, features))
    )
    bias = draws.weight(dtype, (outputs,), (), (1,))
    assert_replaces(functional.linear, F.linear, x, w, bias if bias is None else bias.requires_grad_())


def test_linear_under_autocast_trains_as_pytorch_s_does():
    given = [torch.rand(shape, requires_grad=True) for shape in ((2, 50, 70), (90, 70), (90,))]
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = functional.linear(*given), F.linear(*given)
    assert got.dtype == expected.dtype == torch.bfloat16
    assert got.grad_fn.name() == "TvmopsFunctionBackward"
    assert_near(got, expected.double(), torch.bfloat16)
    for mine, wanted in zip(*(torch.autograd.grad(one.sum(), given) for one in (got, expected)), strict=True):
        assert (mine.dtype, mine.stride()) == (wanted.dtype, wanted.stride())
        assert_near(mine, wanted.double(), torch.bfloat16)


@given(st.data(), shapes, sizes, types, reductions, st.sampled_from([0.0, 0.1]), st.booleans())
def test_cross_entropy(data, rows, classes, dtype, reduction, smoothing, autocast):
    draws, shape = Draws(data), (*rows[:1], classes + 1, *rows[1:])
    ignored = draws.pick(-100, -1, 255)
    probabilities = torch.rand(shape).softmax(min(len(rows), 1)).to(draws.pick(dtype, torch.float32))
    labels = draws.pick(draws.classes(rows, classes + 1, ignored), probabilities)
    options = {} if labels is probabilities else {"ignore_index": ignored}
    assert_replaces(
        functional.cross_entropy,
        F.cross_entropy,
        *(draws.logits(shape, dtype), labels, draws.weight(dtype, classes + 1)),
        **options,
        reduction=reduction,
        label_smoothing=smoothing,
        autocast=autocast and dtype != torch.float64,
    )


@given(st.data(), st.lists(sizes, max_size=1), sizes, sizes, types, reductions, st.sampled_from([0.0, 0.1]))
def test_linear_cross_entropy(data, rows, features, classes, dtype, reduction, smoothing):
    draws, classes = Draws(data), classes + 1
    x, w = draws.logits((*rows, features), dtype), (torch.randn(classes, features) / features).to(dtype)
    ignored = draws.pick(None, -1)
    assert_replaces(
        functional.linear_cross_entropy,
        F.linear_cross_entropy,
        *(x, w.requires_grad_(draws.pick(True, False)), draws.classes(rows, classes, ignored or -100)),
        linear_bias=draws.pick(None, draws.logits(classes, dtype)),
        weight=draws.weight(dtype, classes),
        reduction=reduction,
        ignore_index=ignored,
        label_smoothing=smoothing,
    )


@given(st.data(), shapes, types, powers, st.sampled_from([1e-12, 4.0]))
def test_normalize(data, shape, dtype, p, eps):
    draws = Draws(data)
    dim, x = draws.pick(-1, 0, *range(len(shape)), tuple(range(len(shape)))[-2:]), draws.logits(shape, dtype)
    smallest = float(torch.linalg.vector_norm(x.detach().double(), p, dim).min().clamp_min(eps))
    assume(smallest > 1e-3)
    assert_replaces(functional.normalize, F.normalize, x, p, dim, eps, gradient_scale=1 / smallest)


@given(st.data(), shapes, types, powers | st.sampled_from([-math.inf, -1.5, 0.5]), st.booleans())
def test_vector_norm(data, shape, dtype, p, keepdim):
    draws = Draws(data)
    dim = draws.pick(None, (), -1, 0, [*range(len(shape))][::2])
    x = (torch.randint(1, 9, shape) * (2 * torch.randint(2, shape) - 1)).to(dtype).requires_grad_()
    assert_replaces(functional.vector_norm, torch.linalg.vector_norm, x, p, dim, keepdim)
    wide = functional.vector_norm(x, p, dim, keepdim, dtype=torch.float64)
    assert_close(wide, torch.linalg.vector_norm(x, p, dim, keepdim, dtype=torch.float64), 1e-12)


@given(st.data(), st.lists(shapes, min_size=1, max_size=4), types, powers, st.sampled_from([0.5, 1e6, math.inf]))
def test_clip_grad_norm(data, each, dtype, p, max_norm):
    draws = Draws(data)
    gradients = [draws.logits(shape, draws.pick(dtype, dtype, torch.float32)).detach() / 64 for shape in each]

    def clipped(clip, convert):
        parameters = [torch.zeros_like(convert(gradient), requires_grad=True) for gradient in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = convert(gradient).clone()
        return clip(iter([*parameters, torch.ones(2)]), max_norm / 64, p), *(one.grad for one in parameters)

    got, typical = (clipped(clip, torch.clone) for clip in (functional.clip_grad_norm_, torch.nn.utils.clip_grad_norm_))
    assert got[0].dtype == typical[0].dtype
    for mine, expected in zip(got, clipped(torch.nn.utils.clip_grad_norm_, torch.Tensor.double), strict=True):
        assert_near(mine, expected, mine.dtype, *{torch.promote_types(one.dtype, torch.float32) for one in gradients})


@given(st.data(), shapes, types, alphas | st.just(-1), gammas, reductions, st.booleans())
def test_torchvision(data, shape, dtype, alpha, gamma, reduction, autocast):
    draws = Draws(data)
    arguments = draws.logits(shape, dtype), draws.dense(shape, draws.pick(dtype, torch.float32))
    autocast = autocast and dtype != torch.float64
    assert_replaces(
        vision.sigmoid_focal_loss, originals.vision_focal, *arguments, alpha, gamma, reduction, autocast=autocast
    )


@given(st.data(), sizes, sizes, types, gammas, alphas, reductions)
def test_mmcv(data, rows, classes, dtype, gamma, alpha, reduction):
    draws = Draws(data)
    for function, module, original, count in (
        (mmcv.sigmoid_focal_loss, mmcv.SigmoidFocalLoss, originals.mmcv_sigmoid_focal, classes),
        (mmcv.softmax_focal_loss, mmcv.SoftmaxFocalLoss, originals.mmcv_softmax_focal, classes + 1),
    ):
        x, weight = draws.logits((rows, count), dtype), draws.weight(dtype, count)
        # With a weight, mmcv reads out of bounds at any label that is not a class.
        labels = draws.classes((rows,), count, *((-1, -100, classes) if weight is None else ()))
        assert_replaces(function, original, x, labels, gamma, alpha, weight, reduction)
        as_module = module(gamma, alpha, weight, reduction)(x, labels)
        assert torch.equal(as_module, function(x, labels, gamma, alpha, weight, reduction))


def _reducing(draws, reduction):
    """The arguments `avg_factor` and `reduction_override`."""
    override = draws.pick(None, "none", "mean")
    factors = (None,) if (override or reduction) == "sum" else (None, 3, 2.5, torch.tensor(7), torch.tensor([1.5]))
    return draws.pick(*factors), override


@given(st.data(), sizes, sizes, types, gammas, alphas, reductions, st.sampled_from([1.0, 0.4, 0]))
def test_mmdet_focal_loss(data, rows, classes, dtype, gamma, alpha, reduction, loss_weight):
    draws, shape = Draws(data), (rows, classes)
    options = {"gamma": gamma, "alpha": alpha, "reduction": reduction, "loss_weight": loss_weight}
    labels = draws.pick(draws.classes((rows,), classes + 1), draws.dense(shape, dtype))
    weight = draws.weight(draws.pick(dtype, torch.float32), rows, shape, (rows, 1), rows * classes)
    arguments = draws.logits(shape, dtype), labels, weight, *_reducing(draws, reduction)
    assume(dtype != torch.float64 or not isinstance(arguments[3], torch.Tensor))
    assert_replaces(mmdet.FocalLoss(**options), originals.mmdet_focal(**options), *arguments)


@pytest.mark.filterwarnings("ignore:CrossEntropyLoss")
@given(st.data(), sizes, sizes, types, reductions, st.booleans(), st.booleans(), st.sampled_from([1.0, 0.4]))
def test_mmdet_cross_entropy(data, rows, classes, dtype, reduction, use_sigmoid, avg_non_ignore, loss_weight):
    draws, ignored = Draws(data), data.draw(st.sampled_from([None, 255]))
    dtype = torch.float32 if dtype == torch.float64 else dtype
    if use_sigmoid:
        shape, others = (rows, classes), (-1, -3, ignored or -100)
        labels = draws.pick(draws.classes((rows,), classes + 1, *others), draws.classes(shape, 2, *others))
    else:
        shape = draws.pick((rows, classes + 1), (rows, classes + 1, 3, 2))
        labels = draws.classes((rows, *shape[2:]), classes + 1, ignored or -100)
    options = {"use_sigmoid": use_sigmoid, "reduction": reduction, "ignore_index": ignored, "loss_weight": loss_weight}
    options |= {"class_weight": draws.pick(None, [1 + n % 3 / 2 for n in range(shape[1])])}
    options |= {"avg_non_ignore": avg_non_ignore}
    weight = draws.weight(torch.float32, labels.shape)
    theirs = originals.mmdet_cross_entropy(**options)
    arguments = draws.logits(shape, dtype), labels, weight, *_reducing(draws, reduction)
    assert_replaces(mmdet.CrossEntropyLoss(**options), theirs, *arguments)


def test_mmdet_masks():
    x, masks, classes = torch.randn(3, 4, 5, 5), torch.rand(3, 5, 5).round(), torch.tensor([3, 0, 3])
    expected = F.binary_cross_entropy_with_logits(torch.stack([x[0, 3], x[1, 0], x[2, 3]]), masks)
    assert_close(mmdet.CrossEntropyLoss(use_mask=True, loss_weight=2)(x, masks, classes), 2 * expected[None])


def test_negative_labels_are_background_in_mmdet_s_focal_loss():
    x, loss = torch.randn(3, 4), mmdet.FocalLoss(reduction="none")
    assert torch.equal(loss(x, torch.tensor([-1, 2, -100])), loss(x, torch.tensor([4, 2, 4])))


@given(st.data(), sizes, sizes, sizes, types)
def test_transformers(data, batch, length, vocabulary, dtype):
    draws, shape, ignored = Draws(data), (batch, length + 1), data.draw(st.sampled_from([-100, -1]))
    labels = draws.classes(shape, vocabulary + 1, ignored)
    labels[0, 1] = 1
    assert_replaces(
        transformers.ForCausalLMLoss,
        originals.causal_lm,
        *(draws.logits((*shape, vocabulary + 1), dtype).detach().contiguous().requires_grad_(), labels, vocabulary + 1),
        num_items_in_batch=draws.pick(None, 11, torch.tensor(5), torch.tensor([9])),
        ignore_index=ignored,
        shift_labels=draws.pick(None, labels, labels.flatten()),
        use_cache=False,
    )


def test_transformers_makes_no_float32_copy_of_the_logits():
    x, labels = torch.randn(2, 50, 1000, dtype=torch.bfloat16, requires_grad=True), torch.randint(1000, (2, 50))
    with torch.profiler.profile(profile_memory=True) as profile:
        transformers.ForCausalLMLoss(x, labels, 1000).backward()
    assert max(event.cpu_memory_usage for event in profile.events()) in range(x.nbytes, x.nbytes * 3 // 2)


def test_where_they_differ_on_purpose():
    x, nothing = torch.zeros(2, 3, requires_grad=True), torch.tensor([-100, -100])
    assert F.cross_entropy(x, nothing).isnan()
    assert functional.cross_entropy(x, nothing) == 0
    assert transformers.ForCausalLMLoss(x[None], nothing[None], 3, num_items_in_batch=0) == 0
    assert functional.vector_norm(torch.tensor([3e20, 4e20])) == torch.tensor(5e20)
    assert not functional.normalize(torch.zeros(2, 3, dtype=torch.float16)).any()
    assert functional.binary_cross_entropy_with_logits(torch.tensor(math.inf), torch.tensor(1.0)) == 0
    saturated = torch.tensor([30.0], requires_grad=True)
    assert_close(
        torch.autograd.grad(vision.sigmoid_focal_loss(saturated, torch.ones(1), -1, 0.5), saturated)[0],
        [-1.5 * math.exp(-45)],
    )
    assert_close(mmcv.sigmoid_focal_loss(torch.tensor([[200.0]]), torch.tensor([1]), 2.0, 0.25), 150.0)
    x.grad = torch.tensor([[1, math.inf, 2]] * 2)
    assert functional.clip_grad_norm_(x, 1) == math.inf
    assert x.grad[0, 0] == 1


def test_rare_arguments_of_pytorch():
    x, label = torch.randn(4), torch.tensor([2])
    assert_close(functional.cross_entropy(x, label), F.cross_entropy(x, label))
    with pytest.warns(UserWarning, match="size_average"):
        assert functional.cross_entropy(x[None], label, reduce=False).shape == (1,)
    for ours, theirs in ((functional.vector_norm, torch.linalg.vector_norm), (functional.normalize, F.normalize)):
        out = torch.empty(0)
        assert ours(x, dim=0, out=out) is out
        assert_close(out, theirs(x, dim=0))
    assert torch.equal(functional.clip_grad_norm_([x], 1, "inf"), torch.tensor(0.0))


X, LABELS = torch.zeros(2, 3), torch.tensor([0, 1])


def _with_gradient(value):
    parameter = torch.zeros(2, requires_grad=True)
    parameter.grad = torch.full((2,), value)
    return parameter


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("use_sigmoid is False", lambda: mmdet.FocalLoss(use_sigmoid=False)),
        ("avg_factor was given with", lambda: mmdet.FocalLoss(reduction="sum")(X, LABELS, avg_factor=2)),
        (r"weight has shape \(3,\)", lambda: mmdet.FocalLoss()(X, LABELS, torch.ones(3))),
        (r"weight has shape \(3,\)", lambda: mmdet.FocalLoss()(X, X, torch.ones(3))),
        ("reduction is 'avg'", lambda: mmdet.CrossEntropyLoss()(X, LABELS, reduction_override="avg")),
        ("use_mask is True", lambda: mmdet.CrossEntropyLoss(use_mask=True)(X, X, LABELS, avg_factor=2)),
        (r"labels\[1\] is 4", lambda: mmcv.sigmoid_focal_loss(X, torch.tensor([-5, 4]))),
        (r"labels\[1\] is 3", lambda: mmcv.softmax_focal_loss(X, torch.tensor([-5, 3]))),
        ("alpha is -0.5", lambda: vision.sigmoid_focal_loss(X, X, -0.5)),
        ("labels requires a gradient", lambda: functional.cross_entropy(X, X.clone().requires_grad_())),
        ("target holds torch.float32", lambda: functional.linear_cross_entropy(X, X, torch.rand(2, 2))),
        ("w has shape", lambda: functional.linear_cross_entropy(X, torch.zeros(4, 5, 3), torch.zeros(2, 5).long())),
        ("several that are adjacent", lambda: functional.normalize(torch.ones(2, 2, 2), dim=(0, 2))),
        ("holds torch.complex64", lambda: functional.vector_norm(X.to(torch.complex64))),
        ("norm_type is 0", lambda: functional.clip_grad_norm_(X, 1, 0)),
        ("is non-finite", lambda: functional.clip_grad_norm_(_with_gradient(math.nan), 1, error_if_nonfinite=True)),
        ("negative_labels is 'background'", lambda: tvmops.sigmoid_focal_loss(X, X, negative_labels="background")),
    ],
)
def test_what_is_not_supported_is_an_error(text, call):
    with pytest.raises(tvmops.Error, match=text):
        call()


MODULES = {
    "SigmoidFocalLoss": (tvmops.sigmoid_focal_loss, {"gamma": 1.5, "weight": [1, 2, 3.0]}),
    "SigmoidCrossEntropyLoss": (tvmops.sigmoid_cross_entropy_with_logits, {"pos_weight": [1, 2, 3.0]}),
    "SoftmaxCrossEntropyLoss": (tvmops.softmax_cross_entropy, {"label_smoothing": 0.1, "weight": [1, 2, 3.0]}),
    "SoftmaxFocalLoss": (tvmops.softmax_focal_loss, {"alpha": None, "weight": [1, 2, 3.0]}),
    "LinearCrossEntropyLoss": (tvmops.linear_cross_entropy, {"softcap": 2.0, "weight": [1, 2, 3.0]}),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_its_function(name):
    (function, options), kind = MODULES[name], getattr(tvmops.torch, name)
    module = pickle.loads(pickle.dumps(kind(**options))).double()
    inputs = (torch.randn(2, 3), *[torch.randn(3, 3)] * name.startswith("Linear"), LABELS)
    assert torch.equal(module(*inputs), function(*inputs, **options, reduction="mean"))
    module.reduction = "none"
    assert torch.equal(module(*inputs, normalizer=3), function(*inputs, **options, normalizer=3))
    assert [weight.dtype for weight in module.state_dict().values()] == [torch.float64]
    assert "reduction='none'" in repr(module)
    taken = {*inspect.signature(kind).parameters, *inspect.signature(module.forward).parameters}
    assert taken == set(inspect.signature(function).parameters) - {"target", "out"}


def test_a_module_keeps_every_digit_of_its_weights():
    x, z = torch.randn(2, 3).double(), torch.ones(2, 3)
    for weight in (0.1, [0.1, 0.2, 0.3]):
        expected = tvmops.sigmoid_cross_entropy_with_logits(x, z, pos_weight=weight, reduction="mean")
        assert tvmops.torch.SigmoidCrossEntropyLoss(pos_weight=weight)(x, z) == expected


def test_the_package_is_imported_when_it_is_asked_for():
    python("import sys, tvmops; assert 'torch' not in sys.modules; tvmops.torch.mmdet.FocalLoss()")
