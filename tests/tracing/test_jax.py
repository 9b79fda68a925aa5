"""JAX's transformations, against the same calls on PyTorch's tensors."""

import types

import numpy as np
import pytest
import torch

import tvmops
from emulator import driver
from helpers import assert_close, assert_same, normal, require_module
from own_operators import huber
from traced_calls import COMPANIONS, DIFFERENTIABLE
from tvmops.tracing.staging import Staged

jax = require_module("jax")
jnp = jax.numpy
every = pytest.mark.parametrize("name", DIFFERENTIABLE)


@pytest.fixture
def arrays(random):
    return normal(random, 7, 5), normal(random, 5, 5), random.integers(0, 5, 7, np.int32)


@pytest.mark.parametrize("name", DIFFERENTIABLE | COMPANIONS)
def test_jit_and_eager_calls_give_the_bits_of_numpy(name, arrays):
    function = (DIFFERENTIABLE | COMPANIONS)[name]
    expected, structure = jax.tree.flatten(function(*arrays))
    for run in (function, jax.jit(function)):
        for got, wanted in zip(structure.flatten_up_to(run(*map(jnp.asarray, arrays))), expected, strict=True):
            assert isinstance(got, jax.Array)
            assert_same(np.asarray(got), wanted)


@every
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients(name, dtype, arrays, random):
    function = DIFFERENTIABLE[name]
    leaves = [torch.tensor(values).to(getattr(torch, dtype)).requires_grad_() for values in arrays[:2]]
    result = function(*leaves, torch.tensor(arrays[2]))
    upstream = torch.tensor(random.standard_normal(result.shape)).to(result.dtype)
    expected = torch.autograd.grad(result, leaves, upstream, materialize_grads=True)

    def loss(*given):
        return jnp.sum(function(*given).astype("float32") * upstream.float().numpy())

    given = (*(jnp.asarray(values, dtype) for values in arrays[:2]), jnp.asarray(arrays[2]))
    for gradient in (jax.grad(loss, (0, 1)), jax.jit(jax.grad(loss, (0, 1))), jax.grad(jax.jit(loss), (0, 1))):
        for got, wanted in zip(gradient(*given), expected, strict=True):
            assert got.dtype == dtype
            assert_close(np.asarray(got, np.float64), wanted, 1e-6 if dtype == "float32" else 2**-7)


def test_a_custom_call_and_no_callback(arrays):
    text = jax.jit(jax.grad(DIFFERENTIABLE["linear"])).lower(*arrays).as_text()
    assert text.count("custom_call @tvmops") == 2
    assert "callback" not in text


def test_a_frozen_head_has_no_gradient_computed(arrays):
    text = jax.jit(jax.grad(DIFFERENTIABLE["linear"])).lower(*arrays).as_text()
    assert not [line for line in text.splitlines() if "@tvmops" in line and "5x5" in line.partition("->")[2]]


def test_vmap_scan_and_remat(arrays):
    (x, w, y), function = arrays, DIFFERENTIABLE["linear"]
    batch = jnp.stack([x, 2 * x])
    expected = [jax.grad(function)(one, w, y) for one in batch]
    assert_close(jax.vmap(jax.grad(function), (0, None, None))(batch, w, y), expected, 0)

    def total(batch):
        return jax.lax.scan(lambda sum_, one: (sum_ + jax.checkpoint(function)(one, w, y), None), 0.0, batch)[0]

    assert_close(jax.grad(total)(batch), expected, 0)


def test_float64_and_empty_arrays():
    with jax.enable_x64():
        assert_close(jax.jit(jax.grad(tvmops.p_norm))(jnp.array([3e200, 4e200])), [0.6, 0.8], 1e-12)
    loss, gradient = jax.jit(jax.value_and_grad(DIFFERENTIABLE["softmax focal"]))(jnp.ones((0, 5)), 0, jnp.ones(0, int))
    assert (loss, gradient.shape) == (0, (0, 5))


def test_a_label_out_of_range_gives_a_row_of_nan(arrays):
    losses = jax.jit(tvmops.softmax_cross_entropy)(arrays[0][:3], jnp.array([0, 9, 1]))
    assert np.isnan(losses).tolist() == [False, True, False]


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("text", "transformed"),
    [
        ("labels requires a gradient", jax.grad(lambda z: tvmops.softmax_cross_entropy(X, z, reduction="sum"))),
        ("x requires a gradient", jax.grad(lambda x: tvmops.p_norm_grad(1.0, x).sum())),
        ("second derivative", jax.grad(lambda x: jax.grad(tvmops.p_norm)(x).sum())),
        ("axis is 2", jax.jit(lambda x: tvmops.p_norm(x, axis=2))),
        ("expected a number", jax.jit(lambda x: tvmops.p_norm(x, x[0, 0]))),
        ("huber: delta .* expected a number", jax.jit(lambda x: huber(x, x, delta=x[0, 0]))),
        ("x holds complex64", jax.jit(lambda x: tvmops.p_norm(x * 1j))),
        ("arrays would be written", jax.jit(lambda x: tvmops.clip_by_global_norm_([x], 1.0))),
        ("out would be written", jax.jit(lambda x: tvmops.normalize(x, out=x))),
        ("is read-only", lambda x: tvmops.clip_by_global_norm_([x], 1.0)),
    ],
)
def test_refusal(text, transformed):
    with pytest.raises(tvmops.Error, match=text):
        transformed(jnp.asarray(X))


@pytest.mark.slow
def test_the_handler_for_gpus_on_the_emulator(emulator, monkeypatch):
    from tvmops.tracing import functions, jax_calls

    x, norm = (driver.device_bytes(size).view(np.float32) for size in (8, 4))
    x[:], gpu = (3, 4), jax_calls.tvm_ffi.device("cuda", 0)
    buffers = [types.SimpleNamespace(device=gpu, data_ptr=lambda one=one: one.ctypes.data) for one in (x, norm)]
    monkeypatch.setitem(jax_calls._calls, 0, (Staged(functions.of(tvmops.p_norm), {}, ["x"]), [((2,), "float32")]))
    jax_calls.handle(True, 0, *buffers)
    assert norm == 5
