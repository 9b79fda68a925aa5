"""The focal loss of a softmax."""

from __future__ import annotations

import sys
from typing import Any

from tvmops import frameworks
from tvmops.frameworks.array import Array, Slots
from tvmops.frameworks.public import public
from tvmops.ops import checks
from tvmops.ops.softmax_loss import GRADIENT, SoftmaxLoss, entry
from tvmops.runtime.spec import Domain, Kind, params

#: A power multiplies the error of its base by gamma. Above the first, float32 arithmetic would miss the bound.
_LARGEST_GAMMA = {"float32": 5.0, "float64": 1e300}


def _domain(precision: str, _: str) -> Domain:
    return {"gamma": ((0, _LARGEST_GAMMA[precision]),), "alpha": ((0, 1),)}


ENTRIES = entry("softmax_focal_loss", params(Kind.NUMBER, "gamma alpha"), ("class",), ("class",), _domain), GRADIENT


class _Focal(SoftmaxLoss):
    operator, entry = "softmax_focal_loss", ENTRIES[0]

    def prepare(self, name: str, logits: Any, labels: Any, gamma: Any, alpha: Any, *shared: Any) -> list[Any]:
        inputs = self.check(name, logits, labels, -1, *shared)
        self.gamma = min(checks.number(name, "gamma", gamma, 0, sys.float_info.max), _LARGEST_GAMMA["float64"])
        self.alpha = 1.0 if alpha is None else checks.number(name, "alpha", alpha, 0, 1)
        if self.gamma > _LARGEST_GAMMA["float32"]:
            self.precision = "float64"
        return inputs

    def own_slots(self, labels: Array) -> Slots:
        return self.gamma, self.alpha


@public
def softmax_focal_loss(
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``-alpha · weight[label] · (1-p)^γ · log p`` for each row, where p is the softmax of its label.

    The classes are the last axis, and labels lie in ``[0, C)``. The mean divides by the rows that are not ignored.

    >>> softmax_focal_loss(np.zeros((1, 2)), [0]).round(4)
    array([0.0433])
    """
    call, options = (
        _Focal(),
        (gamma, alpha, weight, sample_weight, ignore_index, negative_labels, reduction, normalizer, target),
    )
    inputs = call.prepare("softmax_focal_loss", logits, labels, *options)
    return frameworks.run(call, inputs, out)


@public
def softmax_focal_loss_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `softmax_focal_loss` by the logits. `grad_output` is a number, or broadcasts to the loss.

    >>> softmax_focal_loss_grad(1.0, np.zeros((1, 2)), [0]).round(4)
    array([[-0.0746,  0.0746]])
    """
    call, options = (
        _Focal(),
        (gamma, alpha, weight, sample_weight, ignore_index, negative_labels, reduction, normalizer, target),
    )
    inputs = call.prepare("softmax_focal_loss_grad", logits, labels, *options)
    return call.gradient(grad_output, inputs, out)


@public
def softmax_focal_loss_and_grad(
    logits: Any,
    labels: Any,
    *,
    grad_scale: Any = 1.0,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """`softmax_focal_loss`, and `grad_scale` times the gradient of its sum, while each row is in cache.

    >>> loss, dlogits = softmax_focal_loss_and_grad(np.zeros((1, 2)), [0], gamma=0, alpha=None, reduction="sum")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([[-0.5,  0.5]]))
    """
    call, options = (
        _Focal(),
        (gamma, alpha, weight, sample_weight, ignore_index, negative_labels, reduction, normalizer, target),
    )
    inputs = call.prepare("softmax_focal_loss_and_grad", logits, labels, *options)
    return call.both(grad_scale, inputs, out)
