"""Benchmarks that call the drop-ins of ``tvmops.torch.functional``: small calls, lists, layouts and ignored labels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmops.checks.heads import head
from tvmops.checks.p_norm import embeddings
from tvmops.checks.sigmoid_losses import masks
from tvmops.checks.softmax_losses import scores
from tvmops.checks.suite import Benchmark, DropIn, Random, Values

_case = functools.partial(Benchmark, targets=("llvm",))


def _small_gradients(random: Random, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """As many arrays as the first axis says, of between a half and the whole of the second."""
    count, longest = shape
    return ([random.standard_normal(size, np.float32) for size in random.integers(longest // 2, longest, count)],)


def _filters(random: Random, shape: tuple[int, ...]) -> tuple[Any, ...]:
    return ([random.standard_normal(shape[1:], np.float32) for _ in range(shape[0])],)


def _clipping(layout: Callable[[Any, Any], Sequence[Any]]) -> DropIn:
    def parameters(torch: Any, values: Any) -> list[Any]:
        found = []
        for gradient in layout(torch, values):
            found.append(torch.empty_like(gradient, requires_grad=True))
            found[-1].grad = gradient
        return [found]

    return DropIn("clip_grad_norm_", lambda torch: torch.nn.utils.clip_grad_norm_, parameters, is_compiled=False)


def _mostly_ignored(random: Random, shape: tuple[int, ...], classes: int) -> tuple[Values, ...]:
    x, w, labels = head(random, shape, classes)
    labels[random.permutation(len(labels))[math.ceil(0.15 * len(labels)) :]] = -100
    return x, w, labels


def _gathering_head(torch: Any) -> Callable[..., Any]:
    def loss(x: Any, w: Any, labels: Any, reduction: str) -> Any:
        is_kept = labels != -100
        return torch.nn.functional.cross_entropy(x[is_kept] @ w.T, labels[is_kept], reduction=reduction)

    return loss


_SOFTMAX = DropIn("cross_entropy", lambda torch: torch.nn.functional.cross_entropy)
_SIGMOID = DropIn(
    "binary_cross_entropy_with_logits", lambda torch: torch.nn.functional.binary_cross_entropy_with_logits
)
_TRANSPOSED = DropIn("vector_norm", lambda torch: torch.linalg.vector_norm, lambda torch, x: [x.T])
_SEPARATE = _clipping(lambda torch, arrays: arrays)
_CHANNELS_LAST = _clipping(lambda torch, arrays: [one.contiguous(memory_format=torch.channels_last) for one in arrays])
_COLUMNS = _clipping(lambda torch, matrix: matrix.unbind(1))
# The limit is the 1e-6 that clip_grad_norm_ adds to the norm. So the factor stays below 1, and every call has to write.
_ALWAYS = {"max_norm": 1e-6, "foreach": True}

#: By the operator behind the drop-in.
BENCHMARKS = {
    "clip_by_global_norm_": (
        _case("clip_grad_norm_, 160 small tensors", (160, 4096), _small_gradients, 1.3, 3, _ALWAYS, drop_in=_SEPARATE),
        _case(
            "clip_grad_norm_, channels-last", (8, 256, 256, 3, 3), _filters, 0.9, 1.3, _ALWAYS, drop_in=_CHANNELS_LAST
        ),
        _case("clip_grad_norm_, interleaved columns", (64, 200), embeddings, 0.9, 1.3, _ALWAYS, drop_in=_COLUMNS),
    ),
    "linear_cross_entropy": (
        _case(
            "linear_cross_entropy, 49152 classes, 85% ignored",
            (512, 576),
            functools.partial(_mostly_ignored, classes=49_152),
            1.2,
            2,
            {"reduction": "mean"},
            quick_rows=16,
            drop_in=DropIn("linear_cross_entropy", _gathering_head),
        ),
    ),
    "p_norm": (_case("vector_norm, transposed", (4096, 4096), embeddings, 0.9, 1.3, drop_in=_TRANSPOSED),),
    "sigmoid_cross_entropy_with_logits": (
        _case("binary_cross_entropy_with_logits", (56, 80), masks, 1, 1.3, drop_in=_SIGMOID),
    ),
    "softmax_cross_entropy": (
        _case("cross_entropy", (32, 10), scores, 0.7, 1, drop_in=_SOFTMAX),
        _case("cross_entropy", (128, 100), scores, 0.9, 1.3, drop_in=_SOFTMAX),
    ),
}
