"""The cross-entropy of a linear layer, which never holds all the logits."""

from __future__ import annotations

from typing import Any

from tvmops import frameworks
from tvmops.frameworks.public import public
from tvmops.ops import linear_chunks
from tvmops.ops.linear_loss import LinearLoss

ENTRIES = linear_chunks.KERNELS


@public
def linear_cross_entropy(
    x: Any,
    w: Any,
    labels: Any,
    *,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    weight: Any = None,
    ignore_index: int | None = -100,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`softmax_cross_entropy` of the logits ``x @ w.T + bias``, which are made a chunk of rows at a time.

    x has the shape ``[..., features]``, w ``[classes, features]``, and the class labels ``x.shape[:-1]``. The logits
    are multiplied by `logit_scale`, and then capped as ``softcap · tanh(logits / softcap)``.

    >>> float(linear_cross_entropy(np.ones((2, 3)), np.zeros((4, 3)), [0, 3], reduction="mean").round(4))
    1.3863
    """
    call, options = (
        LinearLoss(),
        (bias, logit_scale, softcap, label_smoothing, weight, ignore_index, reduction, normalizer, target),
    )
    inputs = call.prepare("linear_cross_entropy", x, w, labels, *options)
    return frameworks.run(call, inputs, out)


@public
def linear_cross_entropy_grad(
    grad_output: Any,
    x: Any,
    w: Any,
    labels: Any,
    *,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    weight: Any = None,
    ignore_index: int | None = -100,
    reduction: str = "none",
    normalizer: Any = None,
    needs: tuple[bool, bool, bool] = (True, True, True),
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradients ``(dx, dw, dbias)`` of `linear_cross_entropy`. `out` is a triple, where None asks for a new array.

    One that `needs` leaves out is None and costs nothing, and so is dbias without a bias.

    >>> linear_cross_entropy_grad(1.0, [[1.0, 2.0]], np.zeros((2, 2)), [0], needs=(False, True, True))
    (None, array([[-0.5, -1. ],
           [ 0.5,  1. ]]), None)
    """
    call, options = (
        LinearLoss(),
        (bias, logit_scale, softcap, label_smoothing, weight, ignore_index, reduction, normalizer, target),
    )
    inputs = call.prepare("linear_cross_entropy_grad", x, w, labels, *options)
    return call.gradient(grad_output, inputs, needs, out)


@public
def linear_cross_entropy_and_grad(
    x: Any,
    w: Any,
    labels: Any,
    *,
    grad_scale: Any = 1.0,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    weight: Any = None,
    ignore_index: int | None = -100,
    reduction: str = "none",
    normalizer: Any = None,
    needs: tuple[bool, bool, bool] = (True, True, True),
    target: str | None = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """`linear_cross_entropy`, and `grad_scale` times the gradients of its sum, in three matrix products.

    >>> loss, (dx, dw, dbias) = linear_cross_entropy_and_grad([[1.0]], np.zeros((2, 1)), [0], bias=np.zeros(2))
    >>> loss.round(4), dbias
    (array([0.6931]), array([-0.5,  0.5]))
    """
    call, options = (
        LinearLoss(),
        (bias, logit_scale, softcap, label_smoothing, weight, ignore_index, reduction, normalizer, target),
    )
    inputs = call.prepare("linear_cross_entropy_and_grad", x, w, labels, *options)
    return call.both(grad_scale, inputs, needs, out)
