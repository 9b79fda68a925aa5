"""Softmax cross-entropy."""

from __future__ import annotations

from typing import Any

from tvmops import frameworks
from tvmops.frameworks.array import Array, Slots
from tvmops.frameworks.public import public
from tvmops.ops import checks, loss
from tvmops.ops.softmax_loss import GRADIENT, SoftmaxLoss, entry, smoothing_domain
from tvmops.runtime.spec import Domain, Kind, params


def _domain(_: str, variant: str) -> Domain:
    dense = int(variant == "dense")
    return {"dense": ((dense, dense),), **smoothing_domain(variant)}


_BOTH = entry(
    "softmax_cross_entropy",
    (*params(Kind.INTEGER, "dense"), *params(Kind.NUMBER, "label_smoothing"), *params(Kind.ARRAY, "probabilities")),
    ("unweighted", "class", "dense"),
    (),
    _domain,
)
ENTRIES = _BOTH, GRADIENT, loss.rescaling("softmax_cross_entropy")


class _CrossEntropy(SoftmaxLoss):
    operator, entry, rescale = "softmax_cross_entropy", _BOTH, ENTRIES[-1]

    def prepare(self, name: str, logits: Any, labels: Any, axis: Any, smoothing: Any, *shared: Any) -> list[Any]:
        self.smoothing = checks.number(name, "label_smoothing", smoothing, 0, 1)
        inputs = self.check(name, logits, labels, axis, *shared)
        self.variant = "dense" if self.dense else "unweighted" if inputs[-1] is None else "class"
        return inputs

    def own_slots(self, labels: Array) -> Slots:
        return self.dense, self.smoothing, labels.contiguous(self.precision) if self.dense else 0


@public
def softmax_cross_entropy(
    logits: Any,
    labels: Any,
    *,
    axis: int = -1,
    label_smoothing: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``-Σ t·log softmax(logits)`` over the classes on `axis`: for each row, or summed, or averaged.

    *Class labels* have the shape of the logits without `axis`, and lie in ``[0, C)``. *Probabilities* have the shape
    of the logits. With q for either as probabilities, ``t = weight · ((1-ε)·q + ε/C)``, where ε is `label_smoothing`.

    As in PyTorch, the mean divides by the sum of ``weight[label]`` over the rows that are not ignored, and with
    probabilities by the rows. A logit of -inf masks its class.

    >>> softmax_cross_entropy(np.array([[20, 0], [0, 0]], np.float32), [0, 1]).astype(float).round(11).tolist()[0]
    2.06e-09
    """
    call, options = (
        _CrossEntropy(),
        (axis, label_smoothing, weight, sample_weight, ignore_index, negative_labels, reduction, normalizer, target),
    )
    inputs = call.prepare("softmax_cross_entropy", logits, labels, *options)
    return frameworks.run(call, inputs, out)


@public
def softmax_cross_entropy_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    axis: int = -1,
    label_smoothing: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `softmax_cross_entropy` by the logits: ``grad_output · (softmax(logits)·Σt - t)``.

    >>> softmax_cross_entropy_grad(1.0, np.zeros((1, 4)), [2])
    array([[ 0.25,  0.25, -0.75,  0.25]])
    """
    call, options = (
        _CrossEntropy(),
        (axis, label_smoothing, weight, sample_weight, ignore_index, negative_labels, reduction, normalizer, target),
    )
    inputs = call.prepare("softmax_cross_entropy_grad", logits, labels, *options)
    return call.gradient(grad_output, inputs, out)


@public
def softmax_cross_entropy_and_grad(
    logits: Any,
    labels: Any,
    *,
    grad_scale: Any = 1.0,
    axis: int = -1,
    label_smoothing: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """`softmax_cross_entropy`, and `grad_scale` times the gradient of its sum, while each row is in cache.

    The scale applies before the gradient is rounded. `out` receives the gradient, and may be the logits.

    >>> loss, dlogits = softmax_cross_entropy_and_grad(np.zeros((1, 2)), [0], label_smoothing=0.5, reduction="sum")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([[-0.25,  0.25]]))
    """
    call, options = (
        _CrossEntropy(),
        (axis, label_smoothing, weight, sample_weight, ignore_index, negative_labels, reduction, normalizer, target),
    )
    inputs = call.prepare("softmax_cross_entropy_and_grad", logits, labels, *options)
    return call.both(grad_scale, inputs, out)
