"""Compare results and gradients with those of PyTorch's own formula."""

import torch


def leaves(random, *shapes, dtype=torch.float64):
    return [torch.tensor(random.standard_normal(shape), dtype=dtype, requires_grad=True) for shape in shapes]


def assert_as_pytorch(ours, theirs, inputs, random):
    """The values, and the gradients for a random upstream one. PyTorch's own rounding is relative to the largest."""
    upstream = torch.tensor(random.uniform(0.5, 2, theirs.shape))
    for got, expected in zip(
        *([one, *torch.autograd.grad(one, inputs, upstream)] for one in (ours, theirs)), strict=True
    ):
        torch.testing.assert_close(got, expected, rtol=1e-11, atol=1e-13 * expected.abs().max().item())
