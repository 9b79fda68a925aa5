"""Measure what each drop-in adds to the call that it wraps. It fails if one adds more than 10 µs."""

import functools
import statistics
import sys
import time
from unittest import mock

import torch

import tvmops
from tvmops.torch import functional, mmcv, mmdet, transformers, vision

LIMIT, TURNS, CALLS = 10e-6, 201, 20


def drop_ins(dtype):
    """Small calls, whose time is all overhead."""
    x, w = (torch.randn(8, 8, dtype=dtype, requires_grad=True) for _ in range(2))
    z, y, weight, x.grad = torch.rand(8, 8, dtype=dtype), torch.arange(8), torch.rand(8), torch.rand(8, 8, dtype=dtype)
    return {
        "binary_cross_entropy_with_logits": (functional.binary_cross_entropy_with_logits, x, z),
        "cross_entropy": (functional.cross_entropy, x, y),
        "linear_cross_entropy": (functional.linear_cross_entropy, x, w, y),
        "normalize": (functional.normalize, x),
        "vector_norm": (functional.vector_norm, x),
        "clip_grad_norm_": (functional.clip_grad_norm_, [x], 1.0),
        "mmcv.sigmoid_focal_loss": (mmcv.sigmoid_focal_loss, x, y),
        "mmcv.SoftmaxFocalLoss": (mmcv.SoftmaxFocalLoss(2.0, 0.25), x, y),
        "mmdet.FocalLoss": (mmdet.FocalLoss(), x, y, weight, 3),
        "mmdet.FocalLoss, tensor avg_factor": (mmdet.FocalLoss(loss_weight=2.0), x, y, weight, torch.tensor(3.0)),
        "mmdet.CrossEntropyLoss": (mmdet.CrossEntropyLoss(), x, y, weight, 3),
        "mmdet.CrossEntropyLoss, sigmoid": (mmdet.CrossEntropyLoss(use_sigmoid=True), x, y, weight, 3),
        "vision.sigmoid_focal_loss": (vision.sigmoid_focal_loss, x, z),
        "transformers.ForCausalLMLoss": (transformers.ForCausalLMLoss, x[None], y[None], 8),
    }


def wrapped_call(call):
    """The call of an operator that `call` makes."""
    spies = {name: mock.Mock(wraps=getattr(tvmops, name)) for name in tvmops.__all__}
    with mock.patch.multiple(tvmops, **spies):
        call()
    ((name, made),) = ((name, spy.call_args) for name, spy in spies.items() if spy.called)
    return functools.partial(getattr(tvmops, name), *made.args, **made.kwargs)


def seconds(call):
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def added(function, *arguments):
    """The median difference of turns that alternate."""
    outer = functools.partial(function, *arguments)
    inner = wrapped_call(outer)
    return statistics.median(seconds(outer) - seconds(inner) for _ in range(TURNS))


if __name__ == "__main__":
    tables, worst = [drop_ins(dtype) for dtype in (torch.float32, torch.bfloat16)], 0
    print(f"{'µs added':36} float32 bfloat16")
    for name in tables[0]:
        figures = [added(*table[name]) for table in tables]
        worst = max(worst, *figures)
        print(f"{name:36}", *(f"{figure * 1e6:7.1f} " for figure in figures))
    sys.exit(worst > LIMIT)
