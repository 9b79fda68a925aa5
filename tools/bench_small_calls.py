"""Time tiny steps beside eager PyTorch. Python and autograd take nearly all of their time."""

import functools
import statistics
import timeit

import torch

from tvmops.torch import functional

TURNS, CALLS = 51, 100


def cases(dtype):
    """The name of a function that both libraries have, a shape to show, and its arguments."""

    def leaf(*shape):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    yield "cross_entropy", "48×37", (leaf(48, 37), torch.randint(37, (48,)))
    yield "l1_loss", "23×4", (leaf(23, 4), torch.randn(23, 4, dtype=dtype))
    yield "linear_cross_entropy", "32×16×10", (leaf(32, 16), leaf(10, 16), torch.randint(10, (32,)))


def step(function, arguments, upstream):
    return torch.autograd.grad(function(*arguments), [one for one in arguments if one.requires_grad], upstream)


if __name__ == "__main__":
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        for name, shape, arguments in cases(dtype):
            upstream, libraries = torch.rand((), dtype=dtype) + 0.5, (functional, torch.nn.functional)
            steps = [functools.partial(step, getattr(library, name), arguments, upstream) for library in libraries]
            for ours, theirs in zip(*(one() for one in steps), strict=True):
                assert (ours - theirs).abs().sum() < 2e-2 * theirs.abs().sum(), f"{name}: the results differ"
            turns = [[timeit.timeit(one, number=CALLS) / CALLS * 1e6 for one in steps] for _ in range(TURNS)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            print(f"{name}, {shape}, {dtype}: {ours:.1f} µs; eager {theirs:.1f} µs; {theirs / ours:.2f}×")
