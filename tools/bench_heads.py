"""Time the head's operators beside TRL's own, and measure their memory at a large vocabulary.

python tools/bench_heads.py [--no-large]

It fails if a case is under its floor.
"""

import argparse
import os
import statistics
import sys
import time

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

import torch
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

import tvmops
from tvmops.bench import benchmark, memory, steal

TURNS, FEATURES = 3, 576
#: Beyond its gradients and the float32 sums of those in a half type, a call may take this many bytes.
MOST_EXTRA = 300e6


def heads(rows, classes, dtype=torch.float32):
    """A student that requires gradients, a teacher, and labels."""
    arrays = [(scale * torch.randn(count, FEATURES)).to(dtype) for count, scale in ((rows, 1), (classes, 0.05)) * 2]
    return *(one.requires_grad_() for one in arrays[:2]), *arrays[2:], torch.randint(classes, (rows,))


def beside_trl(x, w, teacher_x, teacher_w, labels):
    """For each case: its floor, the most of TRL's memory that it may take, and the results that have a gradient."""

    def stats(count):
        return (
            lambda: [*tvmops.linear_token_stats(x, w, labels, outputs=("log_probs", "entropy")).values()][:count],
            lambda: ChunkedLogProbFunction.apply(x, w, None, labels, 1.0, 32768, None, 1.0, ("entropy",))[:count],
        )

    def divergence(beta):
        return (
            lambda: tvmops.linear_divergence(x, w, teacher_x, teacher_w, beta=beta, return_entropy=True)[:1],
            lambda: ChunkedDivergenceFunction.apply(x, w, None, teacher_x, teacher_w, None, beta)[:1],
        )

    yield "linear_token_stats, entropy only logged", 2, 0.2, stats(1)
    yield "linear_token_stats, entropy in the loss", 2, 0.2, stats(2)
    yield "linear_divergence, beta 0", 1.5, 1, divergence(0.0)
    yield "linear_divergence, beta 0.5", 1.5, 1, divergence(0.5)


def step_of(forward, leaves, upstreams):
    def step():
        results = forward()
        return *results, *torch.autograd.grad(results, leaves, upstreams[: len(results)])

    return step


def seconds(step):
    benchmark.settle()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def compare_with_trl():
    """Whether every case reaches its floor."""
    arguments, upstreams, passes = heads(2048, 49_152), [*torch.rand(2, 2048) + 0.5], True
    for name, floor, share, forwards in beside_trl(*arguments):
        steps = [step_of(forward, arguments[:2], upstreams) for forward in forwards]
        for ours, theirs in zip(*(step() for step in steps), strict=True):
            assert (ours - theirs).abs().sum() < 1e-4 * theirs.abs().sum(), f"{name}: the results differ"
        start = steal.ticks()
        ours, theirs = map(statistics.median, zip(*([*map(seconds, steps)] for _ in range(TURNS)), strict=True))
        stolen, (own_bytes, their_bytes) = steal.share_since(start) or 0, map(memory.peak_extra, steps)
        print(
            f"{name}: {ours:.2f} s and {own_bytes / 1e6:.0f} MB; TRL {theirs:.2f} s and {their_bytes / 1e6:.0f} MB; "
            f"{theirs / ours:.2f}× (floor {floor}) in {own_bytes / their_bytes:.0%} of the memory; {stolen:.0%} stolen"
        )
        passes &= theirs / ours >= floor and own_bytes <= share * their_bytes
    return passes


def large_cases(x, w, teacher_x, teacher_w, labels):
    yield "linear_cross_entropy", lambda: tvmops.linear_cross_entropy(x, w, labels, reduction="mean"), (x, w)
    if x.dtype == torch.float32:
        yield "linear_token_stats", lambda: tvmops.linear_token_stats(x, w, labels)["log_probs"].sum(), (x, w)
        yield (
            "linear_divergence",
            lambda: tvmops.linear_divergence(x, w, teacher_x, teacher_w, reduction="mean"),
            (x, w),
        )
    else:
        yield "the same, frozen w", lambda: tvmops.linear_cross_entropy(x, w.detach(), labels, reduction="mean"), (x,)


def measure_large():
    """Whether the memory stays bounded, where the logits would take 10 GB."""
    passes = True
    for dtype in (torch.float32, torch.bfloat16):
        for _, forward, leaves in large_cases(*heads(8, 8, dtype)):
            torch.autograd.grad(forward(), leaves)
        for name, forward, leaves in large_cases(*heads(16_384, 151_936, dtype)):
            peak = memory.peak_extra(lambda forward=forward, leaves=leaves: torch.autograd.grad(forward(), leaves))
            gradients = sum(one.nbytes for one in leaves)
            sums = 2 * gradients * (dtype == torch.bfloat16)
            print(f"{name}, {dtype}: {peak / 1e6:.0f} MB at the peak, with gradients of {gradients / 1e6:.0f} MB")
            passes &= peak <= gradients + sums + MOST_EXTRA
    return passes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-large", action="store_true", help="leave out the case of 16,384 × 151,936")
    measures = [compare_with_trl, measure_large][: 1 if parser.parse_args().no_large else 2]
    sys.stdout.reconfigure(line_buffering=True)
    torch.manual_seed(0)
    sys.exit([measure() for measure in measures].count(False))
