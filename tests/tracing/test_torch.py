"""PyTorch tensors and autograd."""

import contextlib
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tvmops
from helpers import assert_close, assert_same, call_with, entropy, every_function, focal, on_every_target
from traced_calls import DIFFERENTIABLE

CLASSES, DENSE = torch.tensor([0, 5, -100, 2, 4]), torch.linspace(0, 1, 25).reshape(5, 5)
FUNCTIONS = {name: lambda x, call=call: call(x, x.T, torch.arange(5)) for name, call in DIFFERENTIABLE.items()}
every = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape or (5, 5)).to(dtype).requires_grad_()


def freed_view():
    view = torch.ones(100)[50:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        lambda values: torch.tensor(np.asfortranarray(values).T).permute(*range(values.ndim)[::-1]),
        lambda values: torch.tensor(-values)._neg_view(),
    ],
    ids=["plain", "transposed", "negative bit"],
)
def test_tensors_give_the_bits_of_arrays(random, convert, copying_all):
    for call in every_function(random):
        for got, expected in zip(call_with(convert, *call), call_with(np.copy, *call), strict=True):
            assert_same(got.numpy(), expected)


@every
def test_gradients_match_finite_differences(function, default_target):
    assert torch.autograd.gradcheck(function, leaf(dtype=torch.float64))


@every
@on_every_target("float32", "float16", "bfloat16")
def test_backward_twice(function, dtype, default_target):
    x = leaf(dtype=getattr(torch, dtype))
    result = function(x)
    upstream = torch.randn_like(result)
    (first,) = torch.autograd.grad(result, x, upstream, retain_graph=True)
    kept = first.clone()
    first.zero_()
    (doubled,) = torch.autograd.grad(result, x, 2 * upstream, retain_graph=True)
    (again,) = torch.autograd.grad(result, x, upstream)
    assert kept.any()
    assert kept.dtype == x.dtype
    assert torch.equal(again, kept)
    normal = kept.abs() >= torch.finfo(x.dtype).tiny
    assert torch.equal(doubled[normal], 2 * kept[normal])


@pytest.mark.parametrize("scale", [1, -0.37, 0, 1e-20, 1e30, math.inf, math.nan])
def test_any_upstream_gradient_of_a_reduced_loss(scale):
    x = (torch.randn(5, 5) - torch.eye(5) * 35).requires_grad_()
    (got,) = torch.autograd.grad(focal(x, CLASSES, reduction="mean"), x, torch.tensor(float(scale)))
    expected = tvmops.sigmoid_focal_loss_grad(float(scale), x.detach(), CLASSES, reduction="mean")
    assert_close(got, expected, 1e-6)
    assert not got[2].any()


def test_a_float16_mean_keeps_its_gradient_under_a_loss_scale():
    x, z = torch.full((2**20,), -4.0, dtype=torch.float16, requires_grad=True), torch.zeros(2**20)
    (entropy(x, z, reduction="mean") * 65536).backward()
    assert_close(x.grad, torch.full((2**20,), 1 / 16 / (1 + math.exp(4))), 2**-10)


def test_values_and_gradients_match_pytorch(default_target):
    x, y, z, w = leaf(6, 7), leaf(7, 3), torch.randint(2, (6, 7)).float(), torch.rand(7)
    pairs = [
        (
            lambda: entropy(x, z, pos_weight=w),
            lambda a, _: F.binary_cross_entropy_with_logits(a, z, None, reduction="none", pos_weight=w),
        ),
        (lambda: tvmops.p_norm(x, -1.5, axis=1), lambda a, _: torch.linalg.vector_norm(a, -1.5, 1)),
        (lambda: tvmops.mul(x.abs(), y.abs()), lambda a, b: a.abs() @ b.abs()),
    ]
    z, w = z.double(), w.double()
    for ours, theirs in pairs:
        got, expected = ours(), theirs(x.double(), y.double())
        upstream = torch.rand_like(got)
        assert_close(got, expected)
        for mine, reference in zip(
            torch.autograd.grad(got, (x, y), upstream, materialize_grads=True),
            torch.autograd.grad(expected, (x, y), upstream.double(), materialize_grads=True),
            strict=True,
        ):
            assert_close(mine, reference)


@every
def test_a_second_derivative_is_an_error(function):
    x = leaf()
    (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    with pytest.raises(tvmops.Error, match="second derivative"):
        (gradient.sum() + x.sum()).backward()


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("labels requires a gradient", lambda: entropy(leaf(), leaf())),
        ("sample_weight requires a gradient", lambda: focal(DENSE, CLASSES, sample_weight=leaf())),
        ("weight requires a gradient", lambda: focal(leaf(), CLASSES, weight=leaf(5))),
        ("normalizer requires a gradient", lambda: focal(leaf(), CLASSES, normalizer=leaf(1))),
        ("pos_weight requires a gradient", lambda: entropy(leaf(), DENSE, pos_weight=leaf(5))),
        ("prior_dist requires a gradient", lambda: tvmops.label_smooth(DENSE, leaf(5))),
        ("logits requires a gradient", lambda: tvmops.sigmoid_focal_loss_and_grad(leaf(), CLASSES)),
        ("x is not a tensor", lambda: tvmops.mul(DENSE.numpy(), leaf())),
        ("out was given", lambda: tvmops.label_smooth(leaf(), out=torch.empty(5, 5))),
        ("out requires a gradient", lambda: tvmops.label_smooth(DENSE, out=leaf())),
        ("x is a torch.sparse_coo tensor", lambda: tvmops.p_norm(DENSE.to_sparse())),
        ("y is on meta; expected it on cpu", lambda: tvmops.mul(DENSE, DENSE.to("meta"))),
        ("x holds torch.complex64", lambda: tvmops.p_norm(DENSE.to(torch.complex64))),
        ("x is being traced", lambda: torch.jit.trace(lambda x: tvmops.p_norm(x), DENSE)),
        ("x has no memory behind it", lambda: tvmops.p_norm(freed_view())),
        ("gamma is Tensor", lambda: focal(DENSE, CLASSES, gamma=leaf(1)[0].abs())),
        ("x has no memory of its own", lambda: torch.func.vmap(tvmops.p_norm)(DENSE)),
    ],
)
def test_refusal(text, call):
    with pytest.raises(tvmops.Error, match=text):
        call()


def test_a_sharded_tensor_is_refused_by_name():
    from torch.distributed import HashStore, destroy_process_group, init_process_group
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed import fake_pg  # noqa: F401, registers the backend

    init_process_group("fake", store=HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(TypeError, match="p_norm: x is a DTensor"):
            tvmops.p_norm(DTensor.from_local(DENSE, init_device_mesh("cpu", (1,))))
    finally:
        destroy_process_group()


def test_an_input_converted_before_backward_is_noticed():
    x = leaf()
    norm = tvmops.p_norm(x)
    x.data = x.data.half()
    with pytest.raises(ValueError, match="p_norm: x has changed its shape, type or device"):
        norm.backward()


@every
def test_an_upstream_gradient_that_stands_for_zeros(function):
    x = leaf()
    assert not torch.autograd.grad(torch.sgn(function(x)).sum(), x)[0].any()


def test_a_sparse_upstream_gradient():
    x = leaf(3)
    torch.gather(tvmops.label_smooth(x, epsilon=0.5), 0, torch.tensor([1]), sparse_grad=True).sum().backward()
    assert x.grad.tolist() == [0, 0.5, 0]


def test_options_may_be_arrays_without_axes():
    got = focal(DENSE, CLASSES, gamma=np.array(1.5), alpha=torch.tensor(0.5), ignore_index=torch.tensor(-100))
    assert torch.equal(got, focal(DENSE, CLASSES, gamma=1.5, alpha=0.5))


def test_only_the_needed_gradient_of_mul_is_computed():
    x, y = leaf(), torch.randn(5, 5)
    for product in (tvmops.mul(x, y), tvmops.mul(x, y.numpy())):
        assert [value is None for value in product.grad_fn.apply(torch.ones(5, 5))] == [True, False, True]


def test_an_input_changed_before_backward_is_noticed():
    x = leaf() * 1
    loss = focal(x, CLASSES, reduction="sum")
    with torch.no_grad():
        tvmops.label_smooth(DENSE, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("rows", [4, 4096])
def test_a_result_is_an_ordinary_tensor(rows):
    x = leaf(rows, 512)
    result = tvmops.label_smooth(x, epsilon=0.5)
    result.mul_(4).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))
    assert torch.equal(pickle.loads(pickle.dumps(result.detach())), result)
    assert torch.equal(result.detach().clone(), result.detach().share_memory_())


def test_a_norm_changed_in_place_keeps_its_gradient():
    x = torch.tensor([3.0, 4.0], requires_grad=True)
    tvmops.p_norm(x).mul_(2).backward()
    assert_close(x.grad, [1.2, 1.6])


@every
def test_backward_frees_the_inputs(function):
    x = leaf() * 1
    alive, result = weakref.ref(x), function(x).sum()
    del x
    result.backward()
    assert alive() is None


@every
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(function, use_reentrant):
    def step(x):
        return function(x * 2).square().sum()

    x = leaf()
    checkpoint(step, x, use_reentrant=use_reentrant).backward()
    assert torch.equal(x.grad, torch.autograd.grad(step(x), x)[0])


@every
@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)], ids=["plain", "mode"]
)
def test_backward_sees_only_what_a_hook_gives_back(function, mode):
    x = (leaf() * 20).detach().requires_grad_()
    seen = x.detach().round()

    def pack(saved):
        is_x = saved.untyped_storage().data_ptr() == x.data_ptr()
        return seen.as_strided(saved.shape, saved.stride(), saved.storage_offset()) if is_x else saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved), mode():
        result = function(x)
    upstream = torch.randn_like(result)
    expected = torch.autograd.grad(function(seen.requires_grad_()), seen, upstream)[0]
    for _ in range(2):
        assert_close(torch.autograd.grad(result, x, upstream, retain_graph=True)[0], expected)


@every
def test_a_checkpoint_that_recomputes_other_values(function):
    x, scales = leaf(), iter([1.0, 30.0])
    result = checkpoint(lambda x: function(x + x.detach() * next(scales)), x, use_reentrant=False)
    upstream = torch.randn_like(result)
    expected = torch.autograd.grad(function(x + x.detach() * 30.0), x, upstream)[0]
    assert_close(torch.autograd.grad(result, x, upstream)[0], expected)


def test_a_mean_divides_by_the_labels_that_a_hook_gives_back():
    x, ignoring = leaf(), torch.tensor([0, -100, -100, 1, 2])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t if t.is_floating_point() else ignoring, lambda t: t):
        loss = tvmops.softmax_cross_entropy(x, torch.tensor([0, 1, 1, 1, 2]), reduction="mean")
    assert_close(*(torch.autograd.grad(one, x)[0] for one in (loss, F.cross_entropy(x.double(), ignoring))))


@every
def test_backward_frees_all_that_the_node_kept(function):
    result = function(leaf())
    nodes, calls = [result.grad_fn], []
    while nodes:
        node = nodes.pop()
        calls += [weakref.ref(node.kept[0])] if getattr(node, "kept", None) and node.saved_tensors else []
        nodes += [parent for parent, _ in node.next_functions if parent]
    result.backward(torch.ones_like(result), retain_graph=True)
    assert all(call() for call in calls)
    result.backward(torch.ones_like(result))
    assert not any(call() for call in calls)
    assert calls or function is FUNCTIONS["label_smooth"]


def test_backward_frees_a_numpy_argument():
    labels = np.zeros((5, 5), np.float32)
    alive, loss = weakref.ref(labels), entropy(leaf(), labels, reduction="sum")
    del labels
    assert alive() is not None
    loss.backward()
    assert alive() is None
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_checkpointed_loss_holds_no_gradient():
    x, z = leaf(2048, 1024), torch.ones(2048, 1024)
    tvmops.runtime.pool.clear()
    loss = checkpoint(lambda x: entropy(x, z, reduction="sum"), x, use_reentrant=False)
    assert loss.requires_grad
    assert tvmops.runtime.pool.kept() == x.nbytes


def test_many_operators_and_backward_inside_one_compiled_function():
    def step(x):
        return torch.autograd.grad(sum(function(x * 2).sum() for function in FUNCTIONS.values()), x)[0]

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    for x in (leaf(), leaf(), leaf(dtype=torch.float64)):
        assert torch.equal(compiled(x), step(x))


def test_autocast_follows_pytorch():
    x, half = leaf(), leaf(dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        product, loss = tvmops.mul(x, half), entropy(half, DENSE)
        assert product.dtype == (x @ half).dtype
        assert loss.dtype == F.binary_cross_entropy_with_logits(half, DENSE, reduction="none").dtype
        assert tvmops.sigmoid_focal_loss_and_grad(half.detach(), DENSE)[1].dtype == half.dtype
        assert tvmops.p_norm(half).dtype == torch.linalg.vector_norm(half).dtype
    (product.sum() + loss.sum()).backward()
    assert (x.grad.dtype, half.grad.dtype) == (torch.float32, torch.bfloat16)


def test_no_grad_and_inference_mode():
    x = leaf()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = entropy(x, x.sigmoid(), out=torch.empty(5, 5))
        assert not result.requires_grad
        assert torch.equal(result, entropy(x.detach(), x.detach().sigmoid()))


@every
def test_meta_tensors_give_meta_results_and_gradients(function):
    x = torch.empty(5, 5, device="meta", requires_grad=True)
    result, expected = function(x), function(leaf())
    (gradient,) = torch.autograd.grad(result, x, torch.ones_like(result))
    assert result.is_meta
    assert gradient.is_meta
    assert (result.shape, result.dtype, gradient.shape) == (expected.shape, expected.dtype, x.shape)
