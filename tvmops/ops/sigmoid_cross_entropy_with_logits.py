"""Binary cross-entropy of logits."""

from __future__ import annotations

from typing import Any

from tvmops import frameworks
from tvmops.frameworks.array import Slots
from tvmops.frameworks.public import public
from tvmops.ops import checks, operands
from tvmops.ops.sigmoid_loss import SigmoidLoss, entries
from tvmops.runtime.spec import Kind, params

ENTRIES = entries(
    "sigmoid_cross_entropy_with_logits",
    params(Kind.OPERAND, "pos_weight"),
    variants=("class", "dense"),
    wide=("dense",),
)


class _CrossEntropy(SigmoidLoss):
    operator, entries, rescale = "sigmoid_cross_entropy_with_logits", ENTRIES, ENTRIES.rescale
    inputs = ("logits", "labels", "sample_weight", "normalizer", "pos_weight")

    def prepare(
        self,
        name: str,
        logits: Any,
        labels: Any,
        pos_weight: Any,
        sample_weight: Any,
        ignore_index: Any,
        negative_labels: Any,
        label_kind: Any,
        normalize: Any,
        reduction: Any,
        normalizer: Any,
        target: Any,
    ) -> list[Any]:
        inputs = self.check(
            name,
            logits,
            labels,
            sample_weight,
            ignore_index,
            negative_labels,
            label_kind,
            reduction,
            normalizer,
            target,
        )
        if checks.flag(name, "normalize", normalize):
            if normalizer is not None:
                raise checks.bad_value(name, "normalizer", "was given with normalize=True", "only one of the two")
            self.counted = True
        if pos_weight is None:
            return [*inputs, 1.0]
        pos_weight = checks.operand(name, "pos_weight", pos_weight)
        checks.broadcasts(name, "pos_weight", pos_weight, self.shape)
        return [*inputs, pos_weight]

    def own_slots(self, own: Any) -> tuple[Slots, Slots]:
        return (), operands.slots_in_order(own, self.shape, self.order)


@public
def sigmoid_cross_entropy_with_logits(
    logits: Any,
    labels: Any,
    *,
    pos_weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    normalize: bool = False,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``w·z·softplus(-x) + (1-z)·softplus(x)`` for each logit x, or the sum or mean of that.

    Dense labels have the shape of the logits and give z. Class labels have one axis fewer and lie in ``[0, C]``: z is
    1 for that class and 0 elsewhere, and C is background. w is `pos_weight`, which broadcasts to the logits.

    `sample_weight` is per row if it has the shape of class labels, and else broadcasts to the logits. The mean divides
    by the labels that are not `ignore_index`, or by `normalizer`. `normalize` makes that count the normalizer.

    >>> sigmoid_cross_entropy_with_logits([0.0, 3.0, -np.inf], [1, -100, 0]).round(4)
    array([0.6931, 0.    , 0.    ])
    """
    call = _CrossEntropy()
    inputs = call.prepare(
        "sigmoid_cross_entropy_with_logits",
        logits,
        labels,
        pos_weight,
        sample_weight,
        ignore_index,
        negative_labels,
        label_kind,
        normalize,
        reduction,
        normalizer,
        target,
    )
    return frameworks.run(call, inputs, out)


@public
def sigmoid_cross_entropy_with_logits_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    pos_weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    normalize: bool = False,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `sigmoid_cross_entropy_with_logits` by the logits: ``(1-z)·σ(x) - w·z·σ(-x)``, scaled.

    `grad_output` is a number, or broadcasts to the loss.

    >>> sigmoid_cross_entropy_with_logits_grad(1.0, [0.0, 0.0], [0, 1])
    array([ 0.5, -0.5])
    """
    call = _CrossEntropy()
    inputs = call.prepare(
        "sigmoid_cross_entropy_with_logits_grad",
        logits,
        labels,
        pos_weight,
        sample_weight,
        ignore_index,
        negative_labels,
        label_kind,
        normalize,
        reduction,
        normalizer,
        target,
    )
    return call.gradient(grad_output, inputs, out)


@public
def sigmoid_cross_entropy_with_logits_and_grad(
    logits: Any,
    labels: Any,
    *,
    grad_scale: Any = 1.0,
    pos_weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    normalize: bool = False,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """`sigmoid_cross_entropy_with_logits`, and `grad_scale` times the gradient of its sum, in one pass.

    The scale applies before the gradient is rounded. `out` receives the gradient.

    >>> loss, dlogits = sigmoid_cross_entropy_with_logits_and_grad([0.0, 0.0], [0, 1], reduction="mean")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([ 0.25, -0.25]))
    """
    call = _CrossEntropy()
    inputs = call.prepare(
        "sigmoid_cross_entropy_with_logits_and_grad",
        logits,
        labels,
        pos_weight,
        sample_weight,
        ignore_index,
        negative_labels,
        label_kind,
        normalize,
        reduction,
        normalizer,
        target,
    )
    return call.both(grad_scale, inputs, out)
