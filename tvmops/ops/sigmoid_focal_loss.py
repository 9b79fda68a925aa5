"""The sigmoid focal loss of Lin et al., "Focal Loss for Dense Object Detection" (2017)."""

from __future__ import annotations

import sys
from typing import Any

from tvmops import frameworks
from tvmops.frameworks.array import Slots
from tvmops.frameworks.public import public
from tvmops.ops import checks
from tvmops.ops.sigmoid_loss import SigmoidLoss, entries
from tvmops.runtime.spec import Domain, Kind, params

#: A power multiplies the error of its base by gamma. Above this, float32 arithmetic would miss the bound.
_LARGEST_NARROW_GAMMA = 8
#: Above this, its product with log₂ e would overflow, and no result changes any more.
_LARGEST_GAMMA = 1e300


def _domain(precision: str, variant: str) -> Domain:
    largest = _LARGEST_GAMMA if precision == "float64" else _LARGEST_NARROW_GAMMA
    gamma = (2, 2) if variant.endswith("square") else (0, largest)
    return {"gamma": (gamma,), "alpha_positive": ((0, 1),), "alpha_negative": ((0, 1),)}


ENTRIES = entries(
    "sigmoid_focal_loss",
    (
        *params(Kind.NUMBER, "gamma alpha_positive alpha_negative"),
        *params(Kind.ARRAY, "weight"),
        *params(Kind.INTEGER, "weight_size"),
    ),
    variants=("class-square", "dense-square", "class", "dense"),
    wide=("dense-square", "class", "dense"),
    own_domain=_domain,
)


class _Focal(SigmoidLoss):
    operator, entries, rescale = "sigmoid_focal_loss", ENTRIES, ENTRIES.rescale
    inputs = ("logits", "labels", "sample_weight", "normalizer", "weight")

    def prepare(
        self, name: str, logits: Any, labels: Any, gamma: Any, alpha: Any, weight: Any, *shared: Any
    ) -> list[Any]:
        inputs = self.check(name, logits, labels, *shared)
        self.gamma = checks.number(name, "gamma", gamma, 0, sys.float_info.max)
        positive = 1.0 if alpha is None else checks.number(name, "alpha", alpha, 0, 1)
        self.alphas = (positive, 1.0 if alpha is None else 1 - positive)
        if self.gamma == 2:
            self.variant += "-square"
        elif self.gamma > _LARGEST_NARROW_GAMMA:
            self.precision = "float64"

        weight = None if weight is None else frameworks.wrap(name, "weight", weight)
        if weight is None or weight.size == 0:
            return [*inputs, None]
        if self.dense:
            raise checks.bad_value(name, "weight", "was given with dense labels", "class labels, or sample_weight")
        classes = self.shape[-1]
        if weight.shape not in ((classes,), (classes + 1,)):
            raise checks.bad_value(name, "weight", f"has shape {weight.shape}", f"({classes},) or ({classes + 1},)")
        return [*inputs, weight]

    def own_slots(self, own: Any) -> tuple[Slots, Slots]:
        table = (0, 0) if own is None else (own.contiguous(self.precision), own.size)
        return (min(self.gamma, _LARGEST_GAMMA), *self.alphas, *table), ()


@public
def sigmoid_focal_loss(
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The focal loss of each logit, or their sum or mean.

    *Class labels* have the shape ``logits.shape[:-1]`` and lie in ``[0, C]``, where C is background. With ``s = -x``
    and ``a = alpha`` for the labelled class, and ``s = x`` and ``a = 1 - alpha`` for the others, the loss is
    ``a · σ(s)^γ · softplus(s)``. `weight`, of length C or C + 1, scales a whole row by ``weight[label]``.

    *Dense labels* z have the shape of the logits and lie in ``[0, 1]``. The loss is
    ``(alpha·z + (1-alpha)(1-z)) · (z·σ(-x) + (1-z)·σ(x))^γ · (z·softplus(-x) + (1-z)·softplus(x))``.

    ``alpha=None`` makes the first factor 1. `sample_weight` is per row if it has the shape of class labels, and else
    broadcasts to the logits. The mean divides by the labels that are not `ignore_index`, or by `normalizer`.

    >>> logits = np.array([[2.0, -1.0], [0.5, 0.5]], np.float32)
    >>> sigmoid_focal_loss(logits, [0, 2]).round(4)
    array([[0.0005, 0.017 ],
           [0.2831, 0.2831]], dtype=float32)
    """
    call = _Focal()
    inputs = call.prepare(
        "sigmoid_focal_loss",
        logits,
        labels,
        gamma,
        alpha,
        weight,
        sample_weight,
        ignore_index,
        negative_labels,
        label_kind,
        reduction,
        normalizer,
        target,
    )
    return frameworks.run(call, inputs, out)


@public
def sigmoid_focal_loss_grad(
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
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `sigmoid_focal_loss` by the logits, in their shape and type.

    `grad_output` is a number, or broadcasts to the loss. With class labels, the loss's derivative by s is
    ``a · σ(s)^γ · (σ(s) + γ · σ(-s) · softplus(s))``.

    >>> sigmoid_focal_loss_grad(1.0, np.array([[2.0, -1.0]]), [0], reduction="sum").round(4)
    array([[-0.0012,  0.0394]])
    """
    call = _Focal()
    inputs = call.prepare(
        "sigmoid_focal_loss_grad",
        logits,
        labels,
        gamma,
        alpha,
        weight,
        sample_weight,
        ignore_index,
        negative_labels,
        label_kind,
        reduction,
        normalizer,
        target,
    )
    return call.gradient(grad_output, inputs, out)


@public
def sigmoid_focal_loss_and_grad(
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
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """`sigmoid_focal_loss`, and `grad_scale` times the gradient of its sum, in one pass over the logits.

    The scale applies before the gradient is rounded. `out` receives the gradient.

    >>> loss, dlogits = sigmoid_focal_loss_and_grad(np.array([[2.0, -1.0]]), [0], reduction="sum", grad_scale=10)
    >>> round(float(loss), 4), dlogits.round(3)
    (0.0174, array([[-0.012,  0.394]]))
    """
    call = _Focal()
    inputs = call.prepare(
        "sigmoid_focal_loss_and_grad",
        logits,
        labels,
        gamma,
        alpha,
        weight,
        sample_weight,
        ignore_index,
        negative_labels,
        label_kind,
        reduction,
        normalizer,
        target,
    )
    return call.both(grad_scale, inputs, out)
