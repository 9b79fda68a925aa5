"""The cross-entropy of a linear layer, which never holds all the logits."""

from __future__ import annotations

import sys
from typing import Annotated, Any

from tvmops import dtypes
from tvmops.arrays import adapters
from tvmops.arrays.array import Inputs
from tvmops.formats.spec import Form, Kind, params, sizes
from tvmops.lang.field import Field
from tvmops.lang.graph import Axes, Graph
from tvmops.lang.vector_math import masked, scaled, times
from tvmops.ops.declaration import Floats, Fraction, Operand, Single, Values, between, declare
from tvmops.ops.families import loss
from tvmops.ops.families.head import chunks, labelled, layer_steps, older
from tvmops.ops.families.head.call import HeadLoss, LogitScale, Softcap
from tvmops.ops.families.head.pieces import TOTAL
from tvmops.ops.families.head.rows import Rows
from tvmops.ops.families.head.statistics import Merged
from tvmops.ops.families.softmax_loss import class_weights
from tvmops.runtime import older_bundles
from tvmops.tracing.routines import Given, Holds, Routine, Runner

_MOST_Z_LOSS = 1e30


def _results(graph: Graph, rows: Axes, row: Merged) -> dict[str, Field]:
    """``-Σ t·log p + z_loss·logsumexp²``, where t is the smoothed target times the class's weight."""
    real, smoothing, share = graph.precision, graph.number("label_smoothing"), graph.array("share", rows)
    even = smoothing / graph.integer("all_classes").astype("float64")
    own = scaled(graph.array("row_weight", rows), (1 - smoothing + even).astype(real))
    even, z_loss = even.astype(real), graph.number("z_loss").astype(real)
    # Without smoothing the other classes have no term, whatever they weigh.
    others, smoothed = (even * masked(one, even.equals(0)) for one in (row.mass, row.smoothed))
    pull, upstream = scaled(z_loss, row.logsumexp), scaled(share, graph.array("upstream", rows))
    value = times(own, row.surprise) + smoothed + others * row.log_whole + scaled(pull, row.logsumexp)
    return {
        "losses": scaled(share, value),
        "label_slope": scaled(upstream, (others + 2 * pull) * row.chance - own * row.miss),
        "peak_slope": scaled(upstream, (others + 2 * pull + own) / row.whole),
        "further_slope": scaled(upstream, -even),
    }


def _smoothing_slope(graph: Graph, gap: Field, _: Field, factor: Field) -> Field:
    return factor * masked(graph.column("weight", gap.axes[1], default=1), factor.equals(0))


_NUMBERS = params(Kind.NUMBER, "label_smoothing z_loss")
_FORMULA = labelled.Formula(
    "linear_cross_entropy",
    "mass smoothed",
    (*_NUMBERS, *params(Kind.INTEGER, "all_classes"), *params(Kind.ARRAY, "row_weight share upstream losses")),
    _results,
    _smoothing_slope,
)
_OF_ROWS = ("ignore_index", "label_rules", "counted", "labels", "sample_weight", "normalizer", "weight")


def _run(run: Runner, dtype: str, given: Any) -> None:
    classes = labelled.classes_of(given)
    rows = Rows(run, dtypes.PRECISION[dtype], given.rows, classes, **{name: getattr(given, name) for name in _OF_ROWS})
    arrays = {"row_weight": rows.row_weight, "share": rows.share, "upstream": rows.arranged(given.grad_output)}
    arrays |= rows.new("losses")

    def own(first: Given) -> dict[str, Given]:
        numbers = {"label_smoothing": given.label_smoothing, "z_loss": given.z_loss, "all_classes": classes}
        return numbers | rows.at(first, **arrays)

    labelled.Passes(_FORMULA, rows, dtype, given, own).run()
    rows.deliver_losses(arrays["losses"], given.losses, given.reduced)


_ROUTINE = Routine(
    (
        *sizes("rows features classes"),
        *chunks.layer_params(),
        *_NUMBERS,
        *params(Kind.INTEGER, "ignore_index label_rules counted"),
        *params(Kind.OPERAND, "labels sample_weight normalizer grad_output"),
        *params(Kind.ARRAY, "weight losses reduced"),
        *chunks.GRADIENT_PARAMS,
    ),
    {
        **chunks.layer_holds(),
        **labelled.HOLDS,
        "weight": Holds("classes"),
        **chunks.LOSS_HOLDS,
        **chunks.GRADIENT_HOLDS,
    },
    {
        "classes": ((1, loss.MOST_CLASSES),),
        "softcap": ((0, sys.float_info.max),),
        "label_smoothing": ((0, 1),),
        "z_loss": ((0, _MOST_Z_LOSS),),
    },
    _run,
)


class _LinearLoss(HeadLoss):
    inputs = ("x", "w", "bias", "labels", "weight", "sample_weight", "normalizer")
    sharding = "head"

    def prepare(
        self,
        x: Floats,
        w: Floats,
        labels: Values,
        *,
        bias: Floats | None = None,
        logit_scale: LogitScale = 1.0,
        softcap: Softcap | None = None,
        label_smoothing: Fraction = 0.0,
        z_loss: Annotated[float, between(0, _MOST_Z_LOSS)] = 0.0,
        weight: Values | None = None,
        sample_weight: Operand | None = None,
        ignore_index: int | None = -100,
        reduction: loss.Reduction = "none",
        normalizer: Single | None = None,
    ) -> Inputs:
        """`softmax_cross_entropy` of the logits ``x @ w.T + bias``, which are made a chunk of rows at a time.

        x has the shape ``[..., features]``, w ``[classes, features]``, and the class labels ``x.shape[:-1]``. The
        logits are multiplied by `logit_scale`, and then capped as ``softcap · tanh(logits / softcap)``. Each row's loss
        gains ``z_loss · logsumexp(logits)²``. A row that is ignored, or whose `sample_weight` is 0, is skipped.

        >>> float(linear_cross_entropy(np.ones((2, 3)), np.zeros((4, 3)), [0, 3], reduction="mean").round(4))
        1.3863
        """
        x, *_ = layer = self.layer(x, w, bias)
        self.check_labels(labels, ignore_index)
        self._logits, self._numbers = (logit_scale, softcap), {"label_smoothing": label_smoothing, "z_loss": z_loss}
        self._is_as_released = sample_weight is None and not z_loss and not self.shards and x.dtype == layer[1].dtype
        weights = self.reduce(reduction, sample_weight, normalizer)
        self.loss_dtype = self.real_type if self.reduced or adapters.is_autocasting(x) else x.dtype
        return [*layer, labels, class_weights(self.name, weight, self.classes), *weights]

    def run(self, inputs: Inputs, **arguments: Any) -> None:
        dtype, weight = inputs[0].dtype, inputs[4]
        arguments |= self.layer_arguments(inputs[:3], *self._logits) | self._numbers
        arguments["weight"] = weight.contiguous(self.precision) if weight else 0
        products = (Form(entry, dtype, self.precision, "general") for entry in (older.LOGITS, layer_steps.PROJECT))
        if self._is_as_released and older_bundles.has_only(next(products), next(products), self.place):
            self.run_labelled(lambda run, _, given: older.run(run, dtype, given), inputs, **arguments)
        else:
            self.run_labelled(_run, inputs, **arguments)


linear_cross_entropy, linear_cross_entropy_grad, linear_cross_entropy_and_grad = declare(
    "linear_cross_entropy",
    _LinearLoss,
    (*chunks.ENTRIES, *_FORMULA.entries, TOTAL, *older.ENTRIES),
    _ROUTINE,
    grad="""The gradients ``(dx, dw, dbias)`` of `linear_cross_entropy`. In the triple `out`, None asks for a new array.

    One that `needs` leaves out is None and costs nothing, and so is dbias without a bias.

    >>> linear_cross_entropy_grad(1.0, [[1.0, 2.0]], np.zeros((2, 2)), [0], needs=(False, True, True))
    (None, array([[-0.5, -1. ],
           [ 0.5,  1. ]]), None)
    """,
    and_grad="""`linear_cross_entropy`, and `grad_scale` times the gradients of its sum, in three matrix products.

    >>> loss, (dx, dw, dbias) = linear_cross_entropy_and_grad([[1.0]], np.zeros((2, 1)), [0], bias=np.zeros(2))
    >>> loss.round(4), dbias
    (array([0.6931]), array([-0.5,  0.5]))
    """,
)
