"""Binary cross-entropy of logits."""

from __future__ import annotations

from typing import Any

from tvmops.arrays import operands, validate
from tvmops.arrays.array import Inputs, Slots
from tvmops.formats.spec import Kind, params
from tvmops.lang.field import Field, fma, where
from tvmops.lang.graph import Graph
from tvmops.lang.vector_math import FORMATS, choose, logistic, with_sign_of
from tvmops.ops.declaration import (
    Floats,
    Operand,
    Values,
    declare,
)
from tvmops.ops.families.sigmoid_loss import SigmoidLoss, entries
from tvmops.ops.families.sigmoid_steps import Edges, Formula, Labels, Terms, weights


def _terms(graph: Graph, x: Field, labels: Labels, edges: Edges) -> Terms:
    """``w·z·sp(-x) + (1-z)·sp(x)``, as a function of |x| and of the label's mass on each side of the prediction."""
    z = labels.target if labels.row_class is None else choose(labels.target, 1, 0, x.dtype)
    yes, no = edges.times(z, weights(graph, "pos_weight", x.axes)), 1 - z
    parts, positive = logistic(x, coarse=True), x.view(FORMATS[x.dtype].signed) >= 0
    against, agreeing = where(positive, no, yes), where(positive, yes, no)
    value = fma(yes + no, parts.tail, edges.times(against, parts.magnitude))
    return Terms(value, with_sign_of(x, (against - agreeing * parts.decay) * parts.high))


class _CrossEntropy(SigmoidLoss):
    entries = entries(
        "sigmoid_cross_entropy_with_logits",
        Formula(_terms),
        params(Kind.OPERAND, "pos_weight"),
        variants=("class", "dense"),
        wide=("dense",),
    )
    inputs, rescale = ("logits", "labels", "sample_weight", "normalizer", "pos_weight"), entries.rescale

    def prepare(
        self,
        logits: Floats,
        labels: Values,
        *,
        pos_weight: Operand | None = None,
        normalize: bool = False,
        **shared: Any,
    ) -> Inputs:
        """``w·z·softplus(-x) + (1-z)·softplus(x)`` for each logit x, or the sum or mean of that.

        Dense labels have the shape of the logits and give z. Class labels have one axis fewer and lie in ``[0, C]``: z
        is 1 for that class and 0 elsewhere, and C is background. w is `pos_weight`, which broadcasts to the logits.

        `sample_weight` is per row if it has the shape of class labels, and else broadcasts to the logits. The mean
        divides by the labels that are not `ignore_index`, or by `normalizer`. `normalize` makes that count the
        normalizer.

        >>> sigmoid_cross_entropy_with_logits([0.0, 3.0, -np.inf], [1, -100, 0]).round(4)
        array([0.6931, 0.    , 0.    ])
        """
        inputs = super().prepare(logits, labels, **shared)
        if normalize:
            if shared["normalizer"] is not None:
                raise validate.bad_value(
                    self.name, "normalizer", "was given with normalize=True", "only one of the two"
                )
            self.counted = True
        if pos_weight is not None:
            validate.broadcasts(self.name, "pos_weight", pos_weight, self.shape)
        return [*inputs, 1.0 if pos_weight is None else pos_weight]

    def own_slots(self, own: Any) -> tuple[Slots, Slots]:
        return (), operands.slots_in_order(own, self.shape, self.order)


(
    sigmoid_cross_entropy_with_logits,
    sigmoid_cross_entropy_with_logits_grad,
    sigmoid_cross_entropy_with_logits_and_grad,
) = declare(
    "sigmoid_cross_entropy_with_logits",
    _CrossEntropy,
    _CrossEntropy.entries,
    grad="""The gradient of `sigmoid_cross_entropy_with_logits` by the logits: ``(1-z)·σ(x) - w·z·σ(-x)``, scaled.

    `grad_output` is a number, or broadcasts to the loss.

    >>> sigmoid_cross_entropy_with_logits_grad(1.0, [0.0, 0.0], [0, 1])
    array([ 0.5, -0.5])
    """,
    and_grad="""`sigmoid_cross_entropy_with_logits`, and `grad_scale` times the gradient of its sum, in one pass.

    The scale applies before the gradient is rounded. `out` receives the gradient.

    >>> loss, dlogits = sigmoid_cross_entropy_with_logits_and_grad([0.0, 0.0], [0, 1], reduction="mean")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([ 0.25, -0.25]))
    """,
)
