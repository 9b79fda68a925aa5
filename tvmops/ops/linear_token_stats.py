"""For each token: the log-probability of its label, and other numbers of its softmax, without holding the logits."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

from tvmops import dtypes
from tvmops.arrays import adapters, operands, validate
from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.output import Output
from tvmops.formats.spec import Kind, params, sizes
from tvmops.lang.field import Field, at_most, where
from tvmops.lang.graph import Axes, Graph, Map, Step
from tvmops.lang.vector_math import finite, scaled
from tvmops.ops.declaration import Floats, Takes, Values, declare
from tvmops.ops.families import loss
from tvmops.ops.families.head import chunks, labelled
from tvmops.ops.families.head.call import HeadCall, LogitScale, Softcap, Temperature, addresses
from tvmops.ops.families.head.pieces import real_piece
from tvmops.ops.families.head.rows import Rows
from tvmops.ops.families.head.statistics import Merged
from tvmops.runtime import pool
from tvmops.tracing.call import Saved
from tvmops.tracing.functions import Role
from tvmops.tracing.routines import Given, Holds, Routine, Runner

_WITH_GRADIENT = ("log_probs", "entropy", "logsumexp")
_REAL = (*_WITH_GRADIENT, "mean_logits", "log_sum_sq_probs")
_OUTPUTS, _UPSTREAMS = (*_REAL, "argmax"), tuple(f"grad_{name}" for name in _WITH_GRADIENT)
#: Beyond this gap a decay is 0 in every type.
_FAR = 1000


def _results(graph: Graph, rows: Axes, row: Merged) -> dict[str, Field]:
    """The slope of the entropy is ``p·(gap - mean gap)``."""
    # It is 1, or NaN for a label out of range that could not be refused.
    valid = graph.array("row_weight", rows)
    values = (-row.surprise, row.log_whole + row.mean_gap, row.logsumexp, row.mean, row.log_squares)
    by_label, by_entropy, by_total = (graph.array(name, rows) * valid for name in _UPSTREAMS)
    of_entropy = scaled(by_entropy, row.chance * (finite(row.own_gap) - row.mean_gap))
    return {
        **{name: value * valid for name, value in zip(_REAL, values, strict=True)},
        "argmax": row.argmax(),
        "label_slope": scaled(by_label, row.miss) + scaled(by_total, row.chance) + of_entropy,
        "peak_slope": (by_total - by_label - scaled(by_entropy, row.mean_gap)) / row.whole,
        "further_slope": by_entropy / row.whole,
    }


def _restore_argmax(graph: Graph) -> list[Step]:
    """In the rows' own order, with ``ignore_index`` for a row that is skipped."""
    axes = graph.axes("rows")
    slot = graph.array("slot", axes, "int64")
    found = graph.table("values", slot, 0, axes[0], "int64")
    return [Map(axes, {"result": where(slot < 0, graph.integer("ignore_index"), found)})]


_FORMULA = labelled.Formula(
    "linear_token_stats",
    "spread squares mean best",
    params(Kind.ARRAY, " ".join(("row_weight", *_UPSTREAMS, *_OUTPUTS))),
    _results,
    lambda _, gap, decay, factor: factor * (decay * at_most(gap, _FAR)),
)
_RESTORE_ARGMAX = real_piece(
    "linear_token_stats",
    "restore_argmax",
    (*sizes("rows"), *params(Kind.INTEGER, "ignore_index"), *params(Kind.ARRAY, "slot values result")),
    _restore_argmax,
)


def _run(run: Runner, dtype: str, given: Any) -> None:
    rules = {"ignore_index": given.ignore_index, "label_rules": given.label_rules}
    rows = Rows(run, dtypes.PRECISION[dtype], given.rows, labelled.classes_of(given), labels=given.labels, **rules)
    upstreams = {name: rows.arranged(getattr(given, name)) for name in _UPSTREAMS}
    found, (argmax,) = rows.new(" ".join(_REAL)), run.scratch(given.rows, "int64")

    def own(first: Given) -> dict[str, Given]:
        real = rows.at(first, row_weight=rows.row_weight, **upstreams, **found)
        return real | {"argmax": run.moved(argmax, first, "int64")}

    labelled.Passes(_FORMULA, rows, dtype, given, own).run()
    for name, values in found.items():
        rows.restore(values, getattr(given, name))
    arrays = {"slot": rows.slot, "values": argmax, "result": given.argmax}
    run.launch(_RESTORE_ARGMAX, rows.real, given.argmax, rows=given.rows, ignore_index=given.ignore_index, **arrays)


_ROUTINE = Routine(
    (
        *sizes("rows features classes"),
        *chunks.layer_params(),
        *params(Kind.NUMBER, "temperature"),
        *params(Kind.INTEGER, "ignore_index label_rules"),
        *params(Kind.OPERAND, " ".join(("labels", *_UPSTREAMS))),
        *params(Kind.ARRAY, " ".join(_OUTPUTS)),
        *chunks.GRADIENT_PARAMS,
    ),
    {
        **chunks.layer_holds(),
        **labelled.HOLDS,
        **dict.fromkeys(_UPSTREAMS, Holds("rows", is_required=True)),
        **{name: Holds("rows", "real" if name in _REAL else "int64", is_written=True) for name in _OUTPUTS},
        **chunks.GRADIENT_HOLDS,
    },
    {
        "classes": ((1, loss.MOST_CLASSES),),
        "softcap": ((0, sys.float_info.max),),
        "temperature": (chunks.TEMPERATURES,),
    },
    _run,
)


def _names(function: str, name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, tuple | list | str):
        raise validate.bad_type(function, name, f"is {type(value).__name__} {value!r:.40}", "a tuple of names")
    if not value:
        raise validate.bad_value(function, name, "is empty", f"some of {', '.join(map(repr, _OUTPUTS))}")
    names = [value] if isinstance(value, str) else value
    return tuple(dict.fromkeys(validate.choice(function, f"a name in {name}", one, _OUTPUTS) for one in names))


_Names: TypeAlias = Annotated[tuple[str, ...], Takes(Role.OPTION, _names)]


class _TokenStats(HeadCall):
    inputs = ("x", "w", "bias", "labels")
    named_by, without_gradient = "outputs", frozenset(_OUTPUTS) - frozenset(_WITH_GRADIENT)
    sharding = "head"
    # It never knows its upstream gradient in the forward pass, so only what it holds spares it a fourth product.
    held_scale = 2

    def prepare(
        self,
        x: Floats,
        w: Floats,
        labels: Values,
        *,
        bias: Floats | None = None,
        logit_scale: LogitScale = 1.0,
        softcap: Softcap | None = None,
        temperature: Temperature = 1.0,
        ignore_index: int | None = -100,
        outputs: _Names = ("log_probs",),
    ) -> Inputs:
        """A dict of the `outputs`, each with a value for each row of the logits ``x @ w.T + bias``.

        The arguments are those of `linear_cross_entropy`, and the capped logits are divided by `temperature`. The
        outputs ``log_probs`` (at the label), ``entropy`` and ``logsumexp`` have gradients. ``argmax``, ``mean_logits``
        and ``log_sum_sq_probs`` have none. An ignored row is skipped, and gives 0, or `ignore_index` for ``argmax``.

        >>> linear_token_stats(np.ones((2, 3)), np.zeros((4, 3)), [3, -100], outputs=("entropy", "argmax"))
        {'entropy': array([1.38629436, 0.        ]), 'argmax': array([   0, -100])}
        """
        layer = self.layer(x, w, bias)
        self.check_labels(labels, ignore_index)
        self._logits, self._temperature, self._outputs = (logit_scale, softcap), temperature, outputs
        return [*layer, labels]

    def _by_name(self, name: str, value: Any, names: Sequence[str]) -> dict[str, Any]:
        """The argument `name`, which is a dict. None stands for a name that is left out."""
        if not isinstance(value, dict):
            raise validate.bad_type(self.name, name, f"is a {type(value).__name__}", "a dict, by the outputs' names")
        given = {key: one for key, one in value.items() if one is not None}
        return {validate.choice(self.name, f"a name in {name}", key, names): one for key, one in given.items()}

    def _run(self, inputs: Inputs, upstreams: dict[str, Any], **results: Any) -> None:
        arguments = self.layer_arguments(inputs[:3], *self._logits) | dict.fromkeys(_OUTPUTS, 0) | results
        taken = [self.take("grad_output", upstreams.get(name, 0.0)) for name in _WITH_GRADIENT]
        for name, upstream in zip(_UPSTREAMS, taken, strict=True):
            arguments[name] = operands.slots(upstream, self.rows_shape, None if self.rows_shape else ())
        self.run_labelled(_run, inputs, temperature=self._temperature, **arguments)

    @pool.not_recycling()
    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        held, inputs = self.hold(inputs, for_backward), self.here(inputs)
        outs = {} if out is None else self._by_name("out", out, self._outputs)
        given = [adapters.wrap(self.name, "out", one) for one in outs.values()]
        if any(one.overlaps(other) for one, other in itertools.combinations(given, 2)):
            raise validate.bad_value(self.name, "out", "holds two arrays that overlap", "separate arrays")
        results: dict[str, Any] = {
            name: self.result(inputs, self.rows_shape, self.real_type, outs.get(name))
            if name in _REAL
            else Output(self.name, inputs[0], self.rows_shape, "int64", outs.get(name), inputs)
            for name in self._outputs
        }
        self._run(inputs, {}, held=held, dx=0, dw=0, dbias=0, **{name: one.address for name, one in results.items()})
        return {name: one.deliver() for name, one in results.items()}

    def _computed(self, inputs: Inputs, upstreams: Any, needs: Sequence[bool], outs: Sequence[Any]) -> tuple[Any, ...]:
        gradients = self.gradients(inputs := self.here(inputs), needs, outs)
        self._run(inputs, upstreams, held=self.held(), **addresses(gradients))
        return self.delivered(gradients)

    @pool.not_recycling()
    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        with self.together():
            return self._computed(saved(), grad_output, needs, (None, None, None))

    @pool.not_recycling()
    def gradient(
        self, inputs: Inputs, out: Any, grad_output: Any, *, needs: tuple[bool, bool, bool] = (True, True, True)
    ) -> Any:
        given = self._by_name("grad_output", grad_output, _WITH_GRADIENT)
        upstreams = {name: validate.grad_output(self.name, one, self.rows_shape) for name, one in given.items()}
        return self._computed(inputs, upstreams, *self.needs_and_outs(needs, out))


linear_token_stats, linear_token_stats_grad = declare(
    "linear_token_stats",
    _TokenStats,
    (*_FORMULA.entries, _RESTORE_ARGMAX, *chunks.ENTRIES),
    _ROUTINE,
    grad="""The gradients ``(dx, dw, dbias)`` of `linear_token_stats`, for a dict of upstream gradients by output.

    One that `needs` leaves out is None and costs nothing, and so is dbias without a bias.

    >>> linear_token_stats_grad({"log_probs": 1.0}, [[1.0, 2.0]], np.zeros((2, 2)), [0])[1]
    array([[ 0.5,  1. ],
           [-0.5, -1. ]])
    """,
)
