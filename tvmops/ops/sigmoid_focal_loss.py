"""The sigmoid focal loss of Lin et al., "Focal Loss for Dense Object Detection" (2017)."""

from __future__ import annotations

from typing import Any

from tvmops.arrays import validate
from tvmops.arrays.array import Inputs, Slots
from tvmops.formats.spec import Domain, Kind, params
from tvmops.lang.field import Field, at_least, constant, fma, where
from tvmops.lang.graph import Graph
from tvmops.lang.vector_math import FORMATS, LOG2_E, exp2_of_product, finite, logistic, power, with_sign_of
from tvmops.ops.declaration import (
    Floats,
    Fraction,
    NotNegative,
    Values,
    declare,
)
from tvmops.ops.families.sigmoid_loss import SigmoidLoss, entries
from tvmops.ops.families.sigmoid_steps import Balance, Edges, Formula, Labels, Terms

#: A power multiplies the error of its base by gamma. Above this, float32 arithmetic would miss the bound.
_LARGEST_NARROW_GAMMA = 8
#: Above this, its product with log₂ e would overflow, and no result changes any more.
_LARGEST_GAMMA = 1e300


def _gamma(graph: Graph, dtype: str) -> Field:
    """A CPU adds in place of multiplying by a 2 that it knows of."""
    is_known = graph.variant.endswith("square") and not graph.is_lean
    return constant(2, dtype) if is_known else graph.number("gamma").astype(dtype)


def _class_terms(graph: Graph, x: Field, hot: Field, balance: Balance, edges: Edges) -> Terms:
    """``σ(s)^γ · sp(s)``, where s is -x for the labelled class and x elsewhere."""
    gamma, parts = graph.number("gamma"), logistic(x, coarse=True)
    if graph.is_lean:
        # On a GPU, a choice between a value and one more operation on it costs only that operation.
        wrong, steepest = (x > 0) ^ hot, parts.high * gamma.astype(x.dtype)
        softplus, margin = where(wrong, parts.magnitude + parts.tail, parts.tail), where(wrong, 0, parts.magnitude)
        steepness = where(wrong, steepest * parts.decay, steepest)
    else:
        s = where(hot, -x, x)
        wrong, softplus, margin = s > 0, at_least(s, 0) + parts.tail, at_least(-s, 0)
        steepness = where(wrong, parts.low, parts.high) * _gamma(graph, x.dtype)
    error = where(wrong, parts.high, parts.low)
    if graph.variant.endswith("square"):
        focus = error * error
    else:
        # log σ(s) is -sp(-s), which stays finite where σ(s) underflows.
        focus = exp2_of_product(gamma * -LOG2_E, finite(margin), parts.tail, coarse=True, is_small=True)
    return Terms(softplus, fma(steepness, edges.finite(softplus), error), balance, focus, is_mirrored=True)


def _dense_terms(graph: Graph, x: Field, z: Field, balance: Balance, edges: Edges) -> Terms:
    """``error^γ · entropy``, as functions of |x| and of the label's mass on each side of the prediction."""
    # A higher power would multiply the error of coarse parts beyond the bound.
    gamma, parts = graph.number("gamma"), logistic(x, coarse=graph.variant.endswith("square"))
    positive, rest = x.view(FORMATS[x.dtype].signed) >= 0, 1 - z
    against, agreeing = where(positive, rest, z), where(positive, z, rest)
    if graph.is_lean:
        error, gap = (fma(one, parts.decay, against) * parts.high for one in (agreeing, -agreeing))
    else:
        missed, doubt = against * parts.high, agreeing * parts.low
        error, gap = missed + doubt, missed - doubt
    entropy = parts.tail + edges.times(against, parts.magnitude)
    error_slope = (against - agreeing) * parts.high * parts.low
    bounded, gamma_narrow = edges.finite(entropy), _gamma(graph, x.dtype)
    if graph.variant.endswith("square"):
        # One of the two factors goes into the slope, which spares it a division.
        slope = fma(bounded, error_slope * gamma_narrow, error * gap)
        return Terms(edges.times(error, entropy), with_sign_of(x, slope), balance, error)
    error = at_least(error, FORMATS[x.dtype].smallest)
    slope = fma(bounded, error_slope / error * gamma_narrow, gap)
    return Terms(entropy, with_sign_of(x, slope), balance, power(error, gamma))


def _terms(graph: Graph, x: Field, labels: Labels, edges: Edges) -> Terms:
    balance = Balance(*(graph.number(name).astype(x.dtype) for name in ("alpha_positive", "alpha_negative")))
    return (_dense_terms if labels.row_class is None else _class_terms)(graph, x, labels.target, balance, edges)


def _class_weight(graph: Graph, row_class: Field) -> list[Field]:
    return [graph.table("weight", row_class, default=1)]


def _domain(precision: str, variant: str) -> Domain:
    largest = _LARGEST_GAMMA if precision == "float64" else _LARGEST_NARROW_GAMMA
    gamma = (2, 2) if variant.endswith("square") else (0, largest)
    return {"gamma": (gamma,), "alpha_positive": ((0, 1),), "alpha_negative": ((0, 1),)}


_ENTRIES = entries(
    "sigmoid_focal_loss",
    Formula(_terms, _class_weight),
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
    entries, rescale = _ENTRIES, _ENTRIES.rescale
    inputs = ("logits", "labels", "sample_weight", "normalizer", "weight")

    def prepare(
        self,
        logits: Floats,
        labels: Values,
        *,
        gamma: NotNegative = 2.0,
        alpha: Fraction | None = 0.25,
        weight: Values | None = None,
        **shared: Any,
    ) -> Inputs:
        """The focal loss of each logit, or their sum or mean.

        *Class labels* have the shape ``logits.shape[:-1]`` and lie in ``[0, C]``, where C is background. With
        ``s = -x`` and ``a = alpha`` for the labelled class, and ``s = x`` and ``a = 1 - alpha`` for the others, the
        loss is ``a · σ(s)^γ · softplus(s)``. `weight`, of length C or C + 1, scales a whole row by ``weight[label]``.

        *Dense labels* z have the shape of the logits and lie in ``[0, 1]``. The loss is
        ``(alpha·z + (1-alpha)(1-z)) · (z·σ(-x) + (1-z)·σ(x))^γ · (z·softplus(-x) + (1-z)·softplus(x))``.

        ``alpha=None`` makes the first factor 1. `sample_weight` is per row if it has the shape of class labels, and
        else broadcasts to the logits. The mean divides by the labels that are not `ignore_index`, or by `normalizer`.

        >>> logits = np.array([[2.0, -1.0], [0.5, 0.5]], np.float32)
        >>> sigmoid_focal_loss(logits, [0, 2]).round(4)
        array([[0.0005, 0.017 ],
               [0.2831, 0.2831]], dtype=float32)
        """
        name, inputs = self.name, super().prepare(logits, labels, **shared)
        self.gamma, self.alphas = gamma, (1.0, 1.0) if alpha is None else (alpha, 1 - alpha)
        if self.gamma == 2:
            self.variant += "-square"
        elif self.gamma > _LARGEST_NARROW_GAMMA:
            self.precision = "float64"

        if weight is None or weight.size == 0:
            return [*inputs, None]
        if self.dense:
            raise validate.bad_value(name, "weight", "was given with dense labels", "class labels, or sample_weight")
        classes = self.shape[-1]
        if weight.shape not in ((classes,), (classes + 1,)):
            raise validate.bad_value(name, "weight", f"has shape {weight.shape}", f"({classes},) or ({classes + 1},)")
        return [*inputs, weight]

    def own_slots(self, own: Any) -> tuple[Slots, Slots]:
        table = (0, 0) if own is None else (own.contiguous(self.precision), own.size)
        return (min(self.gamma, _LARGEST_GAMMA), *self.alphas, *table), ()


sigmoid_focal_loss, sigmoid_focal_loss_grad, sigmoid_focal_loss_and_grad = declare(
    "sigmoid_focal_loss",
    _Focal,
    _ENTRIES,
    grad="""The gradient of `sigmoid_focal_loss` by the logits, in their shape and type.

    `grad_output` is a number, or broadcasts to the loss. With class labels, the loss's derivative by s is
    ``a · σ(s)^γ · (σ(s) + γ · σ(-s) · softplus(s))``.

    >>> sigmoid_focal_loss_grad(1.0, np.array([[2.0, -1.0]]), [0], reduction="sum").round(4)
    array([[-0.0012,  0.0394]])
    """,
    and_grad="""`sigmoid_focal_loss`, and `grad_scale` times the gradient of its sum, in one pass over the logits.

    The scale applies before the gradient is rounded. `out` receives the gradient.

    >>> loss, dlogits = sigmoid_focal_loss_and_grad(np.array([[2.0, -1.0]]), [0], reduction="sum", grad_scale=10)
    >>> round(float(loss), 4), dlogits.round(3)
    (0.0174, array([[-0.012,  0.394]]))
    """,
)
