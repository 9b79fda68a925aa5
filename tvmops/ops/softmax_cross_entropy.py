"""Softmax cross-entropy."""

from __future__ import annotations

from typing import Any

from tvmops.arrays.array import Array, Inputs, Slots
from tvmops.formats.spec import Domain, Kind, params
from tvmops.ops.declaration import (
    Floats,
    Fraction,
    Values,
    declare,
)
from tvmops.ops.families.cross_entropy_steps import terms
from tvmops.ops.families.early import rescaling
from tvmops.ops.families.softmax_loss import GRADIENT, SoftmaxLoss, entry, smoothing_domain
from tvmops.ops.families.softmax_steps import steps


def _domain(_: str, variant: str) -> Domain:
    dense = int(variant == "dense")
    return {"dense": ((dense, dense),), **smoothing_domain(variant)}


_BOTH = entry(
    "softmax_cross_entropy",
    lambda graph: steps(graph, terms, counts_weights=True),
    (*params(Kind.INTEGER, "dense"), *params(Kind.NUMBER, "label_smoothing"), *params(Kind.ARRAY, "probabilities")),
    ("unweighted", "class", "dense"),
    (),
    _domain,
)


class _CrossEntropy(SoftmaxLoss):
    entry, rescale = _BOTH, rescaling("softmax_cross_entropy")

    def prepare(
        self, logits: Floats, labels: Values, *, axis: int = -1, label_smoothing: Fraction = 0.0, **shared: Any
    ) -> Inputs:
        """``-Σ t·log softmax(logits)`` over the classes on `axis`: for each row, or summed, or averaged.

        *Class labels* have the shape of the logits without `axis`, and lie in ``[0, C)``. *Probabilities* have the
        shape of the logits. With q for either as probabilities, ``t = weight · ((1-ε)·q + ε/C)``, where ε is
        `label_smoothing`.

        As in PyTorch, the mean divides by the sum of ``weight[label]`` over the rows that are not ignored, and with
        probabilities by the rows. A logit of -inf masks its class.

        >>> softmax_cross_entropy(np.array([[20, 0], [0, 0]], np.float32), [0, 1]).astype(float).round(11).tolist()[0]
        2.06e-09
        """
        self.axis, self.smoothing = axis, label_smoothing
        inputs = super().prepare(logits, labels, **shared)
        self.variant = "dense" if self.dense else "unweighted" if inputs[-1] is None else "class"
        return inputs

    def own_slots(self, labels: Array) -> Slots:
        return self.dense, self.smoothing, labels.contiguous(self.precision) if self.dense else 0


softmax_cross_entropy, softmax_cross_entropy_grad, softmax_cross_entropy_and_grad = declare(
    "softmax_cross_entropy",
    _CrossEntropy,
    (_BOTH, GRADIENT, _CrossEntropy.rescale),
    grad="""The gradient of `softmax_cross_entropy` by the logits: ``grad_output · (softmax(logits)·Σt - t)``.

    >>> softmax_cross_entropy_grad(1.0, np.zeros((1, 4)), [2])
    array([[ 0.25,  0.25, -0.75,  0.25]])
    """,
    and_grad="""`softmax_cross_entropy`, and `grad_scale` times the gradient of its sum, while each row is in cache.

    The scale applies before the gradient is rounded. `out` receives the gradient, and may be the logits.

    >>> loss, dlogits = softmax_cross_entropy_and_grad(np.zeros((1, 2)), [0], label_smoothing=0.5, reduction="sum")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([[-0.25,  0.25]]))
    """,
)
