"""What the softmax losses share: a class axis, its labels and weights, and the statistics that backward reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvmops import dtypes
from tvmops.arrays import device, operands, validate
from tvmops.arrays.array import Array, Inputs, Shape, Slots
from tvmops.arrays.strides import keeps_order, permuted
from tvmops.formats.spec import Domain, Entry, Kind, Param, Usage, params, sizes, usual
from tvmops.lang.graph import Graph, Step
from tvmops.ops.declaration import (
    Operand,
    Values,
)
from tvmops.ops.families import cross_entropy_steps, loss
from tvmops.runtime.places import HOST, Address, moved

_AXES, _RULES = sizes("outer length inner"), params(Kind.INTEGER, "ignore_index label_rules")
_INPUTS = (*params(Kind.ARRAY, "logits weight"), *params(Kind.OPERAND, "labels sample_weight normalizer"))
_UPSTREAM, _STATISTICS = params(Kind.OPERAND, "grad_output"), params(Kind.ARRAY, "peak peak_slope label_slope")
_LENGTH: Domain = {"length": ((1, loss.MOST_CLASSES),)}
#: With fewer, rows are so short that a copy with the classes apart is quicker.
_FEWEST_CLASSES_LAST = 6


def smoothing_domain(variant: str) -> Domain:
    """That of the cross-entropy's smoothing and class weights."""
    return {"label_smoothing": ((0, 1),), **({"weight": ((0, 0),)} if variant == "unweighted" else {})}


#: It serves every softmax loss whose forward pass has written the statistics.
GRADIENT = Entry(
    "softmax_cross_entropy",
    "gradient",
    (*_AXES, *_RULES, *_INPUTS, *params(Kind.NUMBER, "label_smoothing"), *_UPSTREAM, *_STATISTICS, *loss.DLOGITS),
    cross_entropy_steps.gradient,
    ("unweighted", "class"),
    domain=lambda _, variant: {**_LENGTH, **smoothing_domain(variant)},
    usages=usual(),
)


def entry(
    operator: str,
    compute: Callable[[Graph], list[Step]],
    own: tuple[Param, ...],
    variants: tuple[str, ...],
    wide: tuple[str, ...],
    own_domain: Callable[[str, str], Domain],
) -> Entry:
    """The entry of a loss that has the parameters `own` besides the shared ones. It leaves out results at address 0."""
    inputs = (*_AXES, *_RULES, *params(Kind.INTEGER, "counted"), *_INPUTS, *own, *_UPSTREAM)
    every = (*inputs, *loss.LOSS_RESULTS, *_STATISTICS, *loss.DLOGITS)
    return Entry(
        operator,
        "both",
        every,
        compute,
        variants,
        wide,
        domain=lambda *form: {**_LENGTH, **own_domain(*form)},
        usages=usual(Usage(absent=("losses", "dlogits")), Usage()),
    )


def class_weights(function: str, array: Array | None, classes: int) -> Array | None:
    """The argument ``weight``: one for each class, or none."""
    if array is not None and array.shape != (classes,):
        raise validate.bad_value(function, "weight", f"has shape {array.shape}", f"({classes},), one for each class")
    return array


class SoftmaxLoss(loss.Loss):
    """One call of a softmax loss."""

    inputs = ("logits", "labels", "sample_weight", "normalizer", "weight")
    entry: Entry
    variant, smoothing, axis = "class", 0.0, -1

    def prepare(
        self,
        logits: Array,
        labels: Array,
        *,
        weight: Values | None = None,
        sample_weight: Operand | None = None,
        ignore_index: int | None = -100,
        negative_labels: str | None = None,
        **shared: Any,
    ) -> Inputs:
        name, (logits, labels, normalizer) = self.name, super().prepare(logits, labels, **shared)
        self.rules = loss.LabelRules.of(name, ignore_index, negative_labels)
        shape, self.precision = self.shape, dtypes.PRECISION[self.dtype]
        if not shape:
            raise validate.bad_value(name, "logits", "has no axes", "an axis of classes")
        (axis,) = validate.axes(name, self.axis, "logits", shape)
        self.loss_shape = shape[:axis] + shape[axis + 1 :]
        if not shape[axis] and all(self.loss_shape):
            raise validate.bad_value(name, "logits", f"of shape {shape} has no classes", "at least one")
        self.view = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        if logits.address is None and (order := logits.order()):
            self._take_order(order, axis)
        self.dense = labels.shape == shape and "dense" in self.entry.variants
        self.takes_gradient_early = self.dense
        if not self.dense:
            if labels.shape != self.loss_shape:
                other = f", or {shape} for probabilities" * ("dense" in self.entry.variants)
                expected = f"{self.loss_shape} for class labels{other}"
                raise validate.bad_value(name, "labels", f"has shape {labels.shape}", expected)
            loss.check_classes(name, "logits", labels, shape[axis])
        sample_weight = 1.0 if sample_weight is None else sample_weight
        validate.broadcasts(name, "sample_weight", sample_weight, self.loss_shape)
        return [logits, labels, sample_weight, normalizer, class_weights(name, weight, shape[axis])]

    def _take_order(self, order: Shape, axis: int) -> None:
        """Read the logits where they lie if only the classes have moved, which leaves the rows in their order."""
        shape, place = permuted(self.shape, order), order.index(axis)
        view = math.prod(shape[:place]), shape[place], math.prod(shape[place + 1 :])
        is_slower = self.place is HOST and view[2] == 1 and view[1] < _FEWEST_CLASSES_LAST
        if keeps_order(order, (*range(axis), *range(axis + 1, len(shape))), self.shape) and not is_slower:
            self.order, self.view = order, view

    def own_slots(self, labels: Array) -> Slots:
        """The slots of the loss's own parameters."""
        raise NotImplementedError

    def prepare_backward(self, logits: Array) -> None:
        if not self.dense and self.precision == dtypes.PRECISION[self.dtype]:
            self.keep(logits, (len(_STATISTICS), *self.loss_shape), self.precision)

    def _statistics(self) -> list[Address]:
        """Their addresses, or zeros. The other residual is the divisor, which has no axes."""
        if not (self.residuals and self.residuals[0].shape):
            return [0] * len(_STATISTICS)
        start, size = self.residuals[0].contiguous(), self.view[0] * self.view[2] * dtypes.ITEMSIZE[self.precision]
        return [start, moved(start, size), moved(start, 2 * size)]

    def launch(self, inputs: Inputs, upstream: Slots, results: Sequence[Address], dlogits: Sequence[Address]) -> None:
        (logits, labels, sample_weight, normalizer, weight), statistics = inputs, self._statistics()
        if type(labels) is device.Mirror and not self.dense:
            self.rules.check_range(self.name, labels.host, self.view[1] - 1)
        if self.order:
            logits, labels = logits.permuted(self.order), labels.permuted(self.order) if self.dense else labels
        is_known = statistics[0] and not results
        if is_known:
            normalizer = self.known_divisor(results) or normalizer
            weight = weight if self.smoothing else None
        given = (
            *(logits.contiguous(), weight.contiguous(self.precision) if weight else 0),
            *(loss.ONE if self.dense else labels.operand(labels.shape)),
            *operands.slots(sample_weight, self.loss_shape),
            *operands.slots(normalizer, (), ()),
        )
        if is_known:
            run = self.place.kernel(GRADIENT, self.dtype, self.precision, "class" if weight else "unweighted")
            run(*self.view, *self.rules, *given, self.smoothing, *upstream, *statistics, *dlogits)
        elif self.place.kernel(self.entry, self.dtype, self.precision, self.variant)(
            *(*self.view, *self.rules, self.counted, *given, *self.own_slots(labels)),
            *(*(upstream or loss.ONE), *(results or (0, 0, 0)), *statistics, *(dlogits or (0,))),
        ):
            self.rules.check_range(self.name, labels, self.view[1] - 1)
