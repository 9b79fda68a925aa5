"""Arrays that live on a device are used in place, in any layout."""

import math

import numpy as np
import pytest
import torch

import libraries
import tvmops
from helpers import (
    as_last_out,
    assert_close,
    assert_same,
    assert_same_unless_lean,
    call_with,
    entropy,
    every_function,
    focal,
    normal,
    sweep,
)

pytestmark = pytest.mark.slow

NAMES = ["pyopencl", "torch-emulated", "cupy-emulated", "dlpack-emulated", "torch", "cupy"]
LAYOUTS = {
    "contiguous": np.copy,
    "transposed": np.asfortranarray,
    "sliced": lambda values: np.repeat(values, 2, -1)[..., ::2],
    "reversed": lambda values: np.flip(np.flip(values).copy()),
    "misaligned": lambda values: np.concatenate([values.ravel()[:1], values.ravel()])[1:].reshape(values.shape),
}


@pytest.fixture(params=NAMES)
def library(request):
    with libraries.opened(request.param, request) as opened:
        opened.target = "opencl" if request.param == "pyopencl" else "cuda"
        yield opened


def beside_the_host(library, arrange, function, arguments, options):
    """Each result, with that for contiguous host arrays, which the tests of accuracy use."""
    expected = call_with(lambda v: arrange(v).copy(), function, arguments, {**options, "target": library.target})
    results = call_with(lambda values: library.put(arrange(values)), function, arguments, options)
    return [(library.get(got), wanted) for got, wanted in zip(results, expected, strict=True)]


def assert_as_from_the_host(library, arrange, *call):
    for got, wanted in beside_the_host(library, arrange, *call):
        assert_same(got, wanted)


def assert_strides_are_followed(random, library, arrange):
    """For layouts that kernels read in place."""
    calls = every_function(random)
    assert_same_unless_lean(lambda: [pair for call in calls for pair in beside_the_host(library, arrange, *call)])


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "transposed"])
@pytest.mark.parametrize("library", sweep(NAMES, NAMES[1:]), indirect=True)
def test_layout(random, library, layout):
    for call in every_function(random):
        assert_as_from_the_host(library, LAYOUTS[layout], *call)


@pytest.mark.parametrize("library", sweep(NAMES, NAMES[1:]), indirect=True)
def test_transposed(random, library):
    assert_strides_are_followed(random, library, np.asfortranarray)


@pytest.mark.parametrize("library", sweep(NAMES, NAMES[1:]), indirect=True)
def test_zero_strides(random, library):
    assert_strides_are_followed(random, library, lambda values: np.broadcast_to(values[:1], values.shape))


@pytest.mark.parametrize("dtype", sweep([np.float16, np.float64], [np.float16]))
@pytest.mark.parametrize("library", sweep(NAMES, NAMES[1:]), indirect=True)
def test_other_types_and_options(random, library, dtype):
    x, classes = np.round(normal(random, 6, 5, 8)).astype(dtype), random.integers(0, 9, (6, 5), np.uint8)
    for call in [
        (focal, (x, classes), {"weight": np.arange(8), "normalizer": np.array([3]), "sample_weight": x[:, :1] > 0}),
        (tvmops.p_norm, (x,), {"axis": (0, 2), "p": 1.0}),
        (tvmops.p_norm_grad, (x[0, :, 0], x), {"axis": (0, 2), "p": math.inf, "ties": "split"}),
        (tvmops.mul_grad, (x[0, 0], x, x[0].T @ x[0]), {"x_num_col_dims": 2}),
    ]:
        for layout in ("misaligned", "transposed"):
            assert_as_from_the_host(library, LAYOUTS[layout], *call)


def test_many_axes(random, library):
    x = normal(random, 2, 3, 2, 2, 3, 2, 2, 3)
    assert_as_from_the_host(library, np.asfortranarray, tvmops.label_smooth, (x, x[:, :1, :, :1, :, :1, :, :1]), {})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out(random, library, layout):
    x, z = library.put(normal(random, 37, 91)), library.put(random.random((37, 91), np.float32))
    out = library.put(LAYOUTS[layout](np.zeros((37, 91), np.float32)))
    assert focal(x, z, out=out) is out
    assert_same(library.get(out), library.get(focal(x, z)))


@pytest.mark.parametrize("library", sweep(NAMES, NAMES[1:]), indirect=True)
def test_out_may_be_an_input(random, library):
    for function, arguments, options in every_function(random, 91, 91):
        expected = library.get(call_with(library.put, function, arguments, options)[-1])
        for number, values in enumerate(arguments):
            if (values.shape, values.dtype) == (expected.shape, expected.dtype):
                given = [library.put(one) for one in arguments]
                function(*given, **options, out=as_last_out(function, given[number]))
                assert_same(library.get(given[number]), expected)


def test_empty_results_and_inputs(library):
    x = library.put(np.ones((3, 2), np.float32))
    none = tvmops.mul(x, np.ones((2, 0), np.float32))
    assert library.get(tvmops.label_smooth(none)).shape == (3, 0)
    assert_same(library.get(entropy(none, none, reduction="mean")), np.zeros((), np.float32))
    assert_same(library.get(tvmops.p_norm(none, axis=1)), np.zeros(3, np.float32))
    assert_same(library.get(tvmops.mul(none, np.ones((0, 2), np.float32))), np.zeros((3, 2), np.float32))


@pytest.mark.parametrize("wrong", [-1, 4, 2**32, -(2**40)])
def test_a_label_out_of_range_makes_its_row_nan(library, wrong):
    x, labels = library.put(np.zeros((3, 3), np.float32)), library.put(np.array([0, wrong, 3]))
    for both, options in (
        (tvmops.sigmoid_focal_loss_and_grad, {"weight": [0, 1, 2]}),
        (tvmops.sigmoid_cross_entropy_with_logits_and_grad, {"sample_weight": 0}),
    ):
        for result in both(x, labels, **options):
            assert np.isnan(library.get(result)).tolist() == [[False] * 3, [True] * 3, [False] * 3]
        assert np.isnan(library.get(both(x, labels, reduction="mean", **options)[0]))
    with pytest.raises(ValueError, match=rf"labels\[1\] is {wrong}"):
        focal(x, [0, wrong, 3])


def test_nothing_changes_its_place_silently(library):
    values = np.ones((2, 2), np.float32)
    x = library.put(values)
    for text, call in [
        ("target is 'llvm'; expected None or", lambda: tvmops.p_norm(x, target="llvm")),
        ("y is on .*; expected it on the host", lambda: tvmops.mul(values, x)),
        ("out is on the host", lambda: tvmops.label_smooth(x, out=values)),
        ("out is on .*; expected it on the host", lambda: tvmops.label_smooth(values, out=x)),
    ]:
        with pytest.raises(ValueError, match=text):
            call()


@pytest.mark.parametrize("name", ["torch-emulated", "torch"])
def test_autograd(random, request, name):
    x, y, labels = normal(random, 6, 5), normal(random, 5, 5), np.array([0, 5, -100, 2, 4, 4])

    def gradients(put, **target):
        leaves, classes = [put(values).requires_grad_() for values in (x, y)], put(labels)
        logits = tvmops.mul(*leaves, **target)
        results = (
            focal(logits, classes, reduction="mean", **target),
            tvmops.p_norm(tvmops.label_smooth(leaves[0], **target), axis=0, **target),
        )
        upstream = put(np.float32([1.5])).reshape(()), put(y[0])
        return torch.autograd.grad(results, leaves, upstream, retain_graph=True)

    with libraries.opened(name, request) as library:
        for got, expected in zip(gradients(library.put), gradients(torch.tensor, target="cuda"), strict=True):
            assert_close(library.get(got), expected)
