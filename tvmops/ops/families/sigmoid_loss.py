"""What the sigmoid losses share: their labels, their weights and their entries."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from tvmops import dtypes
from tvmops.arrays import device, operands, validate
from tvmops.arrays.array import Array, Inputs, Slots
from tvmops.formats.labels import COUNT_LATE
from tvmops.formats.spec import Domain, Entry, Kind, Param, Usage, params, sizes
from tvmops.ops.declaration import (
    Operand,
)
from tvmops.ops.families import loss
from tvmops.ops.families.early import rescaling
from tvmops.ops.families.loss import DLOGITS, LOSS_RESULTS, MOST_CLASSES, ONE
from tvmops.ops.families.sigmoid_steps import Formula, steps
from tvmops.runtime.places import HOST, Address

_SHARED = (
    *sizes("rows classes"),
    *params(Kind.INTEGER, "dense ignore_index label_rules counted"),
    *params(Kind.ARRAY, "logits"),
    *params(Kind.OPERAND, "labels row_weight sample_weight normalizer"),
)
#: From here on, float32 cannot tell neighbouring integers apart.
_EXACT_INTEGERS = 2**24


class Entries(NamedTuple):
    """The passes of a loss. Dense labels have `classes` 1. With `counted`, the count replaces `normalizer`."""

    forward: Entry
    gradient: Entry
    both: Entry
    rescale: Entry


@functools.cache
def _plain(variant: str) -> str:
    labels, dash, rest = variant.partition("-")
    return f"{labels}-plain{dash}{rest}"


def _is_single(operand: Slots) -> bool:
    return not operand or operand[3] == operand[5] == 1


def entries(
    operator: str,
    formula: Formula,
    own: tuple[Param, ...],
    variants: tuple[str, ...],
    wide: tuple[str, ...],
    own_domain: Callable[[str, str], Domain] = lambda *_: {},
) -> Entries:
    """The entries of a loss that has the parameters `own` besides the shared ones.

    Each variant has a plain one beside it, for calls in which no weight varies along a row.
    """
    plain = {_plain(variant): variant for variant in variants}

    def domain(end: tuple[Param, ...], precision: str, variant: str) -> Domain:
        found = dict(own_domain(precision, variant))
        if variant in plain:
            names = ["sample_weight", *(one.name for one in (*own, *end) if one.kind is Kind.OPERAND)]
            found |= {f"{name}.{part}": ((1, 1),) for name in names for part in ("outer", "inner")}
        if variant.startswith("class"):
            return {"dense": ((0, 0),), "classes": ((0, MOST_CLASSES),), **found}
        exact = {} if precision == "float64" else {"ignore_index": ((1 - _EXACT_INTEGERS, _EXACT_INTEGERS - 1),)}
        return {"dense": ((1, 1),), "classes": ((1, 1),), **exact, **found}

    def usages(step: str, variant: str) -> list[Usage]:
        single = ("sample_weight", *(one.name for one in own if one.kind is Kind.OPERAND))
        tables = tuple(one.name for one in own if one.kind is Kind.ARRAY)
        unreduced = Usage(single, (*tables, "reduced", "divisor"), wide=("row_weight",))
        reduced = unreduced._replace(single=(*single, "grad_output"), absent=(*tables, "losses"))
        # Under autocast, dense labels stay float32 beside logits of a half type.
        mixed = [reduced._replace(wide=("labels",))] * variant.startswith("dense")
        return [reduced, *mixed, *[unreduced] * (step != "both")]

    ends = {
        "forward": LOSS_RESULTS,
        "gradient": (*params(Kind.OPERAND, "grad_output"), *DLOGITS),
        "both": (*params(Kind.OPERAND, "grad_scale"), *LOSS_RESULTS, *DLOGITS),
    }
    passes = [
        Entry(
            operator,
            step,
            (*_SHARED, *own, *end),
            functools.partial(steps, formula, loss=step != "gradient", gradient=step != "forward"),
            (*plain, *variants),
            wide,
            domain=functools.partial(domain, end),
            shortcuts=plain,
            usages=functools.partial(usages, step),
        )
        for step, end in ends.items()
    ]
    return Entries._make([*passes, rescaling(operator)])


def _is_dense(function: str, logits: Array, labels: Array, kind: str | None) -> bool:
    shape = logits.shape
    if labels.shape == shape and kind != "class":
        return True
    if not shape or labels.shape != shape[:-1] or kind == "dense":
        forms = {"dense": f"{shape} for dense labels", "class": f"{shape[:-1]} for class labels"}
        expected = " or ".join(text for form, text in forms.items() if kind in (None, form))
        if not shape and kind == "class":
            raise validate.bad_value(function, "logits", "has no axes", "a last axis of classes")
        raise validate.bad_value(function, "labels", f"has shape {labels.shape}", expected)
    if shape[-1] == 1 and kind is None:
        raise validate.bad_value(
            function,
            "labels",
            f"has shape {labels.shape}, which is ambiguous with a single class",
            f'label_kind="class" (0 is foreground, 1 background) or dense labels of shape {shape} (1 is foreground)',
        )
    loss.check_classes(function, "logits", labels, shape[-1])
    return False


class SigmoidLoss(loss.Loss):
    """One call of a sigmoid loss."""

    entries: Entries
    takes_gradient_early = True

    def prepare(
        self,
        logits: Array,
        labels: Array,
        *,
        sample_weight: Operand | None = None,
        ignore_index: int | None = -100,
        negative_labels: str | None = None,
        label_kind: Literal["class", "dense"] | None = None,
        **shared: Any,
    ) -> Inputs:
        """Gives the shared inputs."""
        name, (logits, labels, normalizer) = self.name, super().prepare(logits, labels, **shared)
        self.loss_shape, self.dense = self.shape, _is_dense(name, logits, labels, label_kind)
        self.rules = loss.LabelRules.of(name, ignore_index, negative_labels, has_background=not self.dense)
        self.variant = "dense" if self.dense else "class"
        wide = self.dense and (labels.dtype == "float64" or abs(self.rules.ignore_index) >= _EXACT_INTEGERS)
        self.precision = "float64" if wide else dtypes.PRECISION[self.dtype]

        if self.dense and logits.address is None and (order := logits.order()):
            # An unreduced loss is contiguous, so there the order spares a copy only if the labels have it too.
            self.order = order if self.reduced or labels.order() == order else None

        self.weighs_rows = False
        if sample_weight is not None:
            if not self.dense and isinstance(sample_weight, Array):
                self.weighs_rows = sample_weight.shape in (labels.shape, (*labels.shape, 1))
            if not self.weighs_rows:
                validate.broadcasts(name, "sample_weight", sample_weight, self.shape)
        return [logits, labels, 1.0 if sample_weight is None else sample_weight, normalizer]

    @abc.abstractmethod
    def own_slots(self, own: Any) -> tuple[Slots, Slots]:
        """The slots of the loss's own parameters, given its own input: the others, and then an operand's or none."""

    def launch(self, inputs: Inputs, upstream: Slots, results: Sequence[Address], dlogits: Sequence[Address]) -> None:
        entry = self.entries.forward if not dlogits else self.entries.both if results else self.entries.gradient
        logits, labels, sample_weight, normalizer, own = inputs
        rows, counted = math.prod(labels.shape), int(self.counted)
        if (known := self.known_divisor(results)) is not None:
            normalizer, counted = known, False
        elif counted and not self.rules.ignores_any:
            normalizer, counted = rows, False
        elif counted and self.dense and self.reduced and results and (self.early is not None or not dlogits):
            # An early gradient assumes that no label is ignored, and is corrected when it is scaled.
            normalizer, counted = rows, COUNT_LATE
            self.assumed_divisor = rows if dlogits else None
        if type(labels) is device.Mirror and not self.dense:
            self._check_range(labels.host)
        if self.weighs_rows:
            by_row, by_element = operands.slots(sample_weight, labels.shape, labels.shape), ONE
        else:
            by_row, by_element = ONE, operands.slots_in_order(sample_weight, self.shape, self.order)
        (own_slots, own_operand), variant = self.own_slots(own), self.variant
        is_single = _is_single(by_element) and _is_single(own_operand) and _is_single(upstream)
        if is_single and self.place is HOST and self.precision == dtypes.PRECISION[self.dtype]:
            variant = _plain(variant)
        if self.order:
            logits, labels = logits.permuted(self.order), labels.permuted(self.order)
        status = self.place.kernel(entry, self.dtype, self.precision, variant)(
            rows,
            1 if self.dense else self.shape[-1],
            self.dense,
            *self.rules,
            counted,
            logits.contiguous(),
            *labels.operand(labels.shape),
            *by_row,
            *by_element,
            *operands.slots(normalizer, (), ()),
            *own_slots,
            *own_operand,
            *upstream,
            *results,
            *dlogits,
        )
        if status:
            self._check_range(labels)

    def _check_range(self, labels: Array) -> None:
        classes = self.shape[-1]
        self.rules.check_range(self.name, labels, classes, f", where {classes} is background")
