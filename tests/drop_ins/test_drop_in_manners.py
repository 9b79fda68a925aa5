"""Beyond values, a replacement has its original's errors, spellings, warnings and strides, and traces as it does."""

import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import originals
import tvmops
from helpers import assert_close
from tvmops.torch import functional, mmcv, mmdet, transformers, vision
from variations import assert_same_layout, changes, classes, differences, floats, permuted

X, Y, Z = floats(4, 3), classes(4), floats(4, 3)
ORDERS = list(itertools.permutations(range(3)))


def with_gradient(*values, dtype=torch.float32):
    parameter = torch.zeros(len(values), dtype=dtype, requires_grad=True)
    parameter.grad = torch.tensor(values, dtype=dtype)
    return parameter


SOFTMAX = {"weight": floats(3), "reduction": "sum", "label_smoothing": 0.25}
#: A good call of each.
CALLS = {
    "binary": ("binary_cross_entropy_with_logits", {"input": X, "target": Z, "weight": Z, "reduction": "mean"}),
    "classes": ("cross_entropy", {"input": X, "target": Y, "ignore_index": 1, **SOFTMAX}),
    "probabilities": ("cross_entropy", {"input": X, "target": Z, "ignore_index": -100, **SOFTMAX}),
    "pixels": ("cross_entropy", {"input": floats(4, 3, 2), "target": classes(4, 2)}),
    "vector": ("cross_entropy", {"input": X[0], "target": Y[0]}),
    "linear": ("linear_cross_entropy", {"input": X, "linear_weight": floats(3, 3), "target": Y, **SOFTMAX}),
    "linear vector": ("linear_cross_entropy", {"input": X[0], "linear_weight": floats(3, 3), "target": Y[0]}),
    "layer": ("linear", {"input": X, "weight": floats(3, 3), "bias": floats(3)}),
    "layer without bias": ("linear", {"input": floats(4, 3, 3), "weight": floats(3, 3)}),
    "normalize": ("normalize", {"input": X, "p": 2.0, "dim": 1, "eps": 0.5}),
    "L1": ("l1_loss", {"input": X, "target": Z, "weight": Z, "reduction": "mean"}),
    "smooth L1": ("smooth_l1_loss", {"input": X, "target": Z, "beta": 0.25, "reduction": "none"}),
    "norm": ("vector_norm", {"x": X, "ord": 2.0, "dim": 1}),
}
#: The differences that the manual lists.
KNOWN = {
    "binary": changes("taken", "target", "bool int64", (4, 3)),
    "classes": {"ignore_index=None taken", *changes("taken", "weight", "bool int64", (3,))},
    "probabilities": {"ignore_index=None taken"},
    "linear": changes("refused", "target", "float32", (4, 3)) | changes("taken", "weight", "bool int64", (3,)),
    "linear vector": changes("refused", "target", "float32", (3,)),
    "L1": {"reduction='elementwise_mean' taken", "input=bool[4, 3] taken", "target=bool[4, 3] taken"},
    "layer": {"bias=float32[4, 1] refused", "bias=float32[4, 3] refused"},
}


@pytest.mark.parametrize("case", CALLS)
def test_results_and_errors_are_pytorch_s(case):
    name, good = CALLS[case]
    original = getattr(torch.linalg if name == "vector_norm" else F, name)
    assert differences(getattr(functional, name), original, **good) == KNOWN.get(case, set())


@pytest.mark.parametrize(
    ("kind", "text", "call"),
    [
        (RuntimeError, "holds torch.int64; expected float", lambda: functional.cross_entropy(X, classes(4, 3) % 2)),
        (RuntimeError, "ignore_index is 0, while", lambda: functional.cross_entropy(X, Z, ignore_index=0)),
        (RuntimeError, "integers from -100 to 0", lambda: vision.sigmoid_focal_loss(X[0], torch.tensor([0, -100, 0]))),
        (ValueError, "logits holds int64", lambda: vision.sigmoid_focal_loss(X.long(), Y % 2)),
        (RuntimeError, "integers from 0 to 2", lambda: functional.binary_cross_entropy_with_logits(X, classes(4, 3))),
        (RuntimeError, "dtype is torch.float16", lambda: functional.vector_norm(X, dtype=torch.float16)),
        (RuntimeError, "holds torch.complex64", lambda: functional.vector_norm(X * 1j, dtype=torch.float32)),
        (TypeError, "dtype is 'cpu'", lambda: functional.vector_norm(X, dtype="cpu")),
        (TypeError, "axis was given with dim", lambda: functional.vector_norm(X, dim=0, axis=1)),
        (RuntimeError, "out holds torch.float64", lambda: functional.vector_norm(X, out=torch.empty(()).double())),
        (RuntimeError, "out holds torch.int64", lambda: functional.normalize(X, out=X.long())),
        (IndexError, "axis is 2", lambda: functional.normalize(X.T, dim=2)),
        (ValueError, "norm_type is 'fro'", lambda: functional.clip_grad_norm_([X], 1, "fro")),
        (TypeError, "max_norm is None", lambda: functional.clip_grad_norm_([X], None)),
        (TypeError, "parameters is a Linear", lambda: functional.clip_grad_norm_(torch.nn.Linear(1, 1), 1)),
        (AttributeError, "parameters holds a dict", lambda: functional.clip_grad_norm_([{"params": [X]}], 1)),
        (AssertionError, r"input has shape \(1, 4, 3\)", lambda: mmcv.sigmoid_focal_loss(X[None], Y[None])),
        (AssertionError, r"input has shape \(3,\)", lambda: mmcv.softmax_focal_loss(X[0], Y[0])),
        (AssertionError, r"weight has shape \(4,\)", lambda: mmcv.SigmoidFocalLoss(2, 0.25, floats(4))(X, Y)),
        (AssertionError, "labels holds float32", lambda: mmcv.softmax_focal_loss(X, Y.float())),
        (AssertionError, "reduction is 'avg'", lambda: mmcv.sigmoid_focal_loss(X, Y, reduction="avg")),
        (AssertionError, "use_sigmoid is False", lambda: mmdet.FocalLoss(False)),
        (AssertionError, "use_mask was given with", lambda: mmdet.CrossEntropyLoss(True, True)),
        (TypeError, "loss_weight is None", lambda: mmdet.FocalLoss(loss_weight=None)(X, Y)),
        (RuntimeError, "labels holds torch.bool", lambda: transformers.ForCausalLMLoss(X, Y > 0, 3)),
        (RuntimeError, "vocab_size is 5", lambda: transformers.ForCausalLMLoss(X, Y, 5)),
        (RuntimeError, "torch.jit.script cannot compile", lambda: torch.jit.script(functional.vector_norm)),
    ],
)
def test_an_error_has_the_original_s_class_and_keeps_it_in_a_pickle(kind, text, call):
    with pytest.raises(tvmops.Error, match=text) as caught:
        call()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(caught.value, kind)
    assert (type(copy), copy.args) == (type(caught.value), caught.value.args)


def test_an_error_keeps_the_operator_s_class():
    with pytest.raises(ValueError, match="w has shape"):
        functional.linear_cross_entropy(X, floats(3, 2), Y)
    with pytest.raises(TypeError, match="logits holds int64"):
        functional.cross_entropy(X.long(), Y)


def test_a_call_that_does_not_fit_the_signature_has_python_s_error():
    with pytest.raises(TypeError, match=r"^normalize\(\) got an unexpected keyword argument 'axis'"):
        functional.normalize(X, axis=1)


@pytest.mark.parametrize(
    "options",
    [
        {"input": X, "axis": 1, "keepdims": True},
        {"a": X, "ord": True},
        {"x1": X, "dim": torch.Size([0]), "keepdims": False},
        {"x": X, "dtype": float},
    ],
    ids=["input", "a", "x1", "x"],
)
def test_spellings_of_a_norm(options):
    got, expected = functional.vector_norm(**options), torch.linalg.vector_norm(**options)
    assert got.dtype == expected.dtype
    assert_close(got, expected)


def test_other_spellings():
    assert_close(functional.normalize(X, "fro"), F.normalize(X))
    assert_close(functional.normalize(X, out=torch.empty(4, 3).double()), F.normalize(X))
    assert_close(functional.cross_entropy(X, Y, label_smoothing=False), F.cross_entropy(X, Y))
    alpha, gamma = torch.tensor([-1]), torch.tensor([2])
    assert_close(vision.sigmoid_focal_loss(X, Z, alpha, gamma), originals.vision_focal(X, Z, -1))
    assert_close(mmcv.sigmoid_focal_loss(X, Y, "2", torch.tensor([0.5])), originals.mmcv_sigmoid_focal(X, Y, 2, 0.5))
    assert functional.clip_grad_norm_(with_gradient(3, -4), torch.tensor([1]), "inf") == 4
    assert transformers.ForCausalLMLoss(torch.ones(2, 0, 3), classes(2, 0), 3) == 0


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("empty generator", lambda: functional.clip_grad_norm_(torch.nn.ReLU().parameters(), 1)),
        ("use reduction='sum'", lambda: functional.cross_entropy(X, Y, size_average=False)),
        ("use reduction='none'", lambda: functional.binary_cross_entropy_with_logits(X, Z, reduce=False)),
        ("use reduction='mean'", lambda: functional.linear_cross_entropy(X, X, Y, reduction="elementwise_mean")),
        (r"out was resized from \(2,\) to \(4, 3\)", lambda: functional.normalize(X, out=torch.empty(2))),
        (r"out was resized from \(2,\) to \(\)", lambda: functional.vector_norm(X, out=torch.empty(2))),
        ("have different shapes", lambda: functional.l1_loss(X, Z[0])),
        ("avg_non_ignore=True", lambda: mmdet.CrossEntropyLoss(ignore_index=255)),
    ],
)
def test_a_warning_points_at_the_caller(text, call):
    with pytest.warns(UserWarning, match=text) as caught:
        call()
    assert [one.filename for one in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_no_warning_where_the_original_has_none():
    assert functional.clip_grad_norm_([], 1) == functional.clip_grad_norm_((one for one in [X]), 1) == 0
    assert functional.normalize(X, out=torch.empty(0)).shape == (4, 3)
    assert mmdet.CrossEntropyLoss(ignore_index=255, avg_non_ignore=True).ignore_index == 255


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 6e4), (torch.bfloat16, 2.406e38), (torch.float32, 3e38)])
def test_a_norm_that_overflows_its_type_is_an_error_before_any_write(dtype, value):
    parameter = with_gradient(value, value, dtype=dtype)
    before = parameter.grad.clone()
    with pytest.raises(RuntimeError, match="non-finite"):
        functional.clip_grad_norm_(parameter, 1, error_if_nonfinite=True)
    assert torch.equal(parameter.grad, before)


def test_a_half_norm_that_fits_still_clips():
    parameter = with_gradient(3e3, 4e3, dtype=torch.float16)
    assert functional.clip_grad_norm_(parameter, 5, error_if_nonfinite=True) == 5e3
    assert parameter.grad.tolist() == [3, 4]


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_strides_of_a_sigmoid_loss(reduction):
    for first, second, third in itertools.product(ORDERS[::2], ORDERS, ORDERS[::5]):
        x, z, weight = permuted(first), permuted(second), permuted(third)
        for weights in ({}, {"weight": weight, "pos_weight": floats(3, 1)}, {"weight": weight[0]}):
            pair = functional.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits
            assert_same_layout(*pair, x, z, **weights, reduction=reduction)
        for target in (z, z[:1].expand_as(z), z[:, :1].expand_as(z), permuted(second, (2, 3, 8))[..., ::2]):
            assert_same_layout(vision.sigmoid_focal_loss, originals.vision_focal, x, target, reduction=reduction)


def test_strides_of_a_softmax_loss():
    for first, second in itertools.product(ORDERS, ORDERS):
        for target in (permuted(second), classes(4, 2).T):
            assert_same_layout(functional.cross_entropy, F.cross_entropy, permuted(first), target, reduction="none")


@pytest.mark.parametrize("dim", [0, 1, -1, (0, 1), (1, 2), None])
def test_strides_of_a_norm(dim):
    for order in itertools.permutations(range(4)):
        x = permuted(order, (2, 3, 4, 5))
        assert_same_layout(functional.normalize, F.normalize, x, dim=dim)
        assert_same_layout(functional.vector_norm, torch.linalg.vector_norm, x, dim=dim)
        assert functional.normalize(x, dim=dim, out=torch.empty(0)).stride() == x.stride()


def test_a_weight_that_does_not_fit_permuted_logits_is_named_as_it_came():
    with pytest.raises(ValueError, match=r"has shape \(4,\); expected one that broadcasts to \(4, 3\)"):
        functional.binary_cross_entropy_with_logits(*[permuted((1, 0), (4, 3))] * 2, floats(4))


def channels_last(rows):
    return permuted((0, 2, 3, 1), (rows, 3, 4, 5))


#: Each replacement, and its arguments for a number of rows.
TRACED = {
    "binary": (
        functional.binary_cross_entropy_with_logits,
        lambda n: (channels_last(n), channels_last(n), floats(5), None, False, "mean", floats(3, 1, 1)),
    ),
    "cross_entropy": (functional.cross_entropy, lambda n: (channels_last(n), floats(n, 3, 4, 5), floats(3))),
    "linear": (functional.linear_cross_entropy, lambda n: (floats(n, 3), X, classes(n))),
    "layer": (functional.linear, lambda n: (floats(2, n, 3), X, floats(4))),
    "layer with one bias": (functional.linear, lambda n: (floats(3, n).T, X, floats(1))),
    "normalize": (functional.normalize, lambda n: (channels_last(n), "fro", 1)),
    "normalize two axes": (functional.normalize, lambda n: (channels_last(n), 2.0, (1, 2))),
    "vector_norm": (lambda x: functional.vector_norm(input=x, axis=1, keepdims=True), lambda n: (floats(n, 3),)),
    "clip": (functional.clip_grad_norm_, lambda n: ([with_gradient(*range(n))], 0.5, "inf", True)),
    "vision": (vision.sigmoid_focal_loss, lambda n: (floats(n, 3), floats(3, n).T, -1, 2)),
    "mmcv": (mmcv.SigmoidFocalLoss(2, 0.25, floats(3)), lambda n: (floats(n, 3), classes(n))),
    "mmcv softmax": (mmcv.softmax_focal_loss, lambda n: (floats(n, 3), classes(n), 2.0, 0.5)),
    "focal": (mmdet.FocalLoss(loss_weight=2), lambda n: (floats(n, 3), floats(3, n).T, floats(n), n, "none")),
    "softmax": (mmdet.CrossEntropyLoss(class_weight=[1, 2, 3]), lambda n: (floats(n, 3), classes(n), floats(n), n)),
    "sigmoids": (mmdet.CrossEntropyLoss(True), lambda n: (floats(n, 3), classes(n), floats(n), torch.tensor(n))),
    "masks": (mmdet.CrossEntropyLoss(use_mask=True), lambda n: (channels_last(n), floats(n, 4, 5), classes(n))),
    "L1": (functional.l1_loss, lambda n: (channels_last(n), channels_last(n), None, None, "none")),
    "smooth L1": (mmdet.SmoothL1Loss(0.5), lambda n: (floats(n, 4), floats(n, 4), floats(n, 4), n)),
    "boxes": (mmdet.GIoULoss(), lambda n: (floats(n, 4), floats(n, 4), floats(n, 4), torch.tensor(n))),
    "vision boxes": (vision.complete_box_iou_loss, lambda n: (floats(n, 4), floats(n, 4))),
    "Dice": (mmdet.DiceLoss(), lambda n: (floats(n, 4, 5), floats(n, 4, 5), floats(n))),
    "quality": (mmdet.QualityFocalLoss(), lambda n: (floats(n, 3), (classes(n), floats(n)), floats(n), n)),
    "activated": (mmdet.FocalLoss(activated=True), lambda n: (floats(n, 3), classes(n), floats(n))),
    "varifocal": (mmdet.VarifocalLoss(), lambda n: (floats(n, 3), floats(n, 3))),
    "distribution": (mmdet.DistributionFocalLoss(), lambda n: (floats(n, 3), floats(n), floats(n))),
    "module": (tvmops.torch.SoftmaxFocalLoss(), lambda n: (floats(n, 3), classes(n))),
    "transformers": (transformers.ForCausalLMLoss, lambda n: (floats(2 * n, 3), classes(2, n), 3, torch.tensor(n))),
}


def _on_meta(tensor):
    moved = tensor.detach().to("meta")
    moved.grad = None if tensor.grad is None else tensor.grad.to("meta")
    return moved


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("name", TRACED)
def test_meta_tensors(name):
    function, arguments = TRACED[name]
    got, real = function(*tree_map_only(torch.Tensor, _on_meta, arguments(7))), function(*arguments(7))
    assert (got.is_meta, got.shape, got.stride(), got.dtype) == (True, real.shape, real.stride(), real.dtype)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:size_average")
def test_each_is_one_graph_for_every_shape():
    """With no reset between them, as more than eight graphs of one code object are an error."""
    torch.compiler.reset()
    for name, (function, arguments) in TRACED.items():
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        for rows in (7, 9):
            given = arguments(rows)
            expected = function(*(arguments(rows) if name == "clip" else given))
            with torch.compiler.set_stance("default" if rows == 7 else "fail_on_recompile"):
                got = compiled(*given)
            assert got.stride() == expected.stride(), name
            assert_close(got, expected)


def test_compiled_clipping_writes_the_gradients_and_can_stop():
    torch.compiler.reset()
    clip = torch.compile(functional.clip_grad_norm_, fullgraph=True, backend="aot_eager")
    first, second = with_gradient(3, 0), with_gradient(-4)
    assert clip([first, X, second], 2.5, error_if_nonfinite=True) == 5
    assert_close(torch.cat([first.grad, second.grad]), [1.5, 0, -2])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip([first, X, with_gradient(math.inf)], 2.5, error_if_nonfinite=True)


def test_the_differences_that_the_manual_lists():
    class Tagged(torch.Tensor):
        pass

    assert type(functional.normalize(X.as_subclass(Tagged))) is torch.Tensor
    with pytest.raises(torch.fx.proxy.TraceError):
        torch.fx.symbolic_trace(lambda x: functional.normalize(x))
    logits = X.clone().requires_grad_() * 1
    loss = functional.cross_entropy(logits, Y)
    logits.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
