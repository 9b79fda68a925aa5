"""Compares a replacement with its original, on a good call in which one argument at a time is changed."""

import warnings

import numpy as np
import torch

import tvmops

SHAPES = [(), (1,), (3,), (4,), (12,), (4, 1), (1, 3), (4, 3), (3, 4), (3, 3), (4, 2), (4, 3, 2), (4, 3, 3), (1, 4, 3)]
REDUCTIONS = ["none", "sum", "mean", "elementwise_mean", "avg", "", None]
_generator = torch.Generator().manual_seed(0)


def floats(*shape):
    return 0.1 + 0.8 * torch.rand(shape, generator=_generator)


def classes(*shape):
    """From 0 to 2, and the first is 2."""
    return (2 + torch.arange(int(np.prod(shape)))).remainder(3).reshape(shape)


def permuted(order, shape=(2, 3, 4)):
    """A tensor whose axes lie in memory in this order."""
    return torch.empty_permuted(shape, order).copy_(floats(*shape))


def _others(name, value):
    if isinstance(value, torch.Tensor):
        of_shapes = [make(*shape) for shape in SHAPES for make in (floats, classes)]
        of_types = [value.to(dtype) for dtype in (torch.float32, torch.int64, torch.bool)]
        return [*of_shapes, *of_types, value + 7 * (value.dtype == torch.int64), None, "text"]
    if name.startswith("reduction"):
        return REDUCTIONS
    return [None, "text", [1, 1], 1, type(value)(1), np.array(value)[()], torch.tensor(value)]


def _outcome(function, arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            return function(**arguments), {one.category for one in caught}
        except Exception as error:
            return error, None


def _difference(ours, theirs, arguments):
    (got, warned), (expected, warns) = _outcome(ours, arguments), _outcome(theirs, arguments)
    if isinstance(expected, Exception):
        if not isinstance(got, Exception):
            return "taken"
        return None if isinstance(got, tvmops.Error) and isinstance(got, type(expected)) else f"{got!r}, {expected!r}"
    if isinstance(got, Exception):
        return "refused" if isinstance(got, tvmops.Error) else repr(got)
    is_alike = (got.shape, got.dtype, warned) == (expected.shape, expected.dtype, warns)
    # A mean of nothing is 0 here.
    return None if is_alike and torch.allclose(got, expected.nan_to_num(), rtol=1e-5, atol=0) else "another result"


def _described(value):
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)


def changes(outcome, name, dtypes, *shapes):
    """How `differences` names these tensors for the argument `name`, which only our side has taken or refused."""
    return {f"{name}={dtype}{list(shape)} {outcome}" for dtype in dtypes.split() for shape in shapes}


def differences(ours, theirs, **good):
    """Each change after which the two give neither the same result nor an error of the same class."""
    _generator.manual_seed(1)
    assert _difference(ours, theirs, good) is None
    assert isinstance(ours(**good), torch.Tensor)
    return {
        f"{name}={_described(other)} {found}"
        for name, value in good.items()
        for other in _others(name, value)
        if (found := _difference(ours, theirs, {**good, name: other}))
    }


def assert_same_layout(ours, theirs, logits, *arguments, **options):
    """The strides and values of the result, and the gradient for an upstream gradient in the default order."""
    logits = logits.detach().requires_grad_()
    got, expected = (function(logits, *arguments, **options) for function in (ours, theirs))
    assert got.stride() == expected.stride()
    upstream = floats(*got.shape)
    gradients = [torch.autograd.grad(result, logits, upstream)[0] for result in (got, expected)]
    for mine, wanted in ((got, expected), gradients):
        assert (mine - wanted).abs().max() <= 1e-5 * wanted.abs().max()
