"""What the softmax losses share: a class axis, its labels and weights, and one entry for every pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvmops import dtypes, frameworks
from tvmops.frameworks import device
from tvmops.frameworks.array import Array, Slots
from tvmops.frameworks.call import Inputs
from tvmops.ops import checks, loss
from tvmops.runtime.places import Address
from tvmops.runtime.spec import Domain, Entry, Kind, Param, params, sizes

_SHARED = (
    *sizes("outer length inner"),
    *params(Kind.INTEGER, "ignore_index label_rules counted"),
    *params(Kind.ARRAY, "logits weight"),
    *params(Kind.OPERAND, "labels sample_weight normalizer"),
)


def entries(
    operator: str,
    own: tuple[Param, ...],
    variants: tuple[str, ...],
    wide: tuple[str, ...],
    own_domain: Callable[[str, str], Domain],
) -> tuple[Entry, Entry]:
    """The entries of a loss that has the parameters `own` besides the shared ones."""

    def domain(precision: str, variant: str) -> Domain:
        return {"length": ((1, loss.MOST_CLASSES),), **own_domain(precision, variant)}

    every = (*_SHARED, *own, *params(Kind.OPERAND, "grad_output"), *loss.LOSS_RESULTS, *loss.DLOGITS)
    return Entry(operator, "both", every, variants, wide, domain=domain), loss.rescaling(operator)


def class_weights(function: str, weight: Any, classes: int) -> Array | None:
    """The argument ``weight``: one for each class, or none."""
    array = None if weight is None else frameworks.wrap(function, "weight", weight)
    if array is not None and array.shape != (classes,):
        raise checks.bad_value(function, "weight", f"has shape {array.shape}", f"({classes},), one for each class")
    return array


class SoftmaxLoss(loss.Loss):
    """One call of a softmax loss."""

    inputs = ("logits", "labels", "sample_weight", "normalizer", "weight")
    entry: Entry
    variant = "class"

    def check(
        self, name: str, logits: Any, labels: Any, axis: Any, weight: Any, sample_weight: Any, *shared: Any
    ) -> list[Any]:
        """Check the shared arguments, and return the inputs."""
        ignore_index, negative_labels, *rest = shared
        logits, labels, normalizer = self.begin(name, logits, labels, *rest)
        self.rules = loss.LabelRules.of(name, ignore_index, negative_labels)
        shape, self.precision = self.shape, dtypes.PRECISION[self.dtype]
        if not shape:
            raise checks.bad_value(name, "logits", "has no axes", "an axis of classes")
        (axis,) = checks.axes(name, checks.integer(name, "axis", axis), "logits", shape)
        self.loss_shape = shape[:axis] + shape[axis + 1 :]
        if not shape[axis] and all(self.loss_shape):
            raise checks.bad_value(name, "logits", f"of shape {shape} has no classes", "at least one")
        self.view = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self.dense = labels.shape == shape and "dense" in self.entry.variants
        if not self.dense:
            if labels.shape != self.loss_shape:
                other = f", or {shape} for probabilities" * ("dense" in self.entry.variants)
                expected = f"{self.loss_shape} for class labels{other}"
                raise checks.bad_value(name, "labels", f"has shape {labels.shape}", expected)
            loss.check_classes(name, "logits", labels, shape[axis])
        sample_weight = 1.0 if sample_weight is None else checks.operand(name, "sample_weight", sample_weight)
        checks.broadcasts(name, "sample_weight", sample_weight, self.loss_shape)
        return [logits, labels, sample_weight, normalizer, class_weights(name, weight, shape[axis])]

    def own_slots(self, labels: Array) -> Slots:
        """The slots of the loss's own parameters."""
        raise NotImplementedError

    def launch(self, inputs: Inputs, upstream: Slots, results: Sequence[Address], dlogits: Sequence[Address]) -> None:
        logits, labels, sample_weight, normalizer, weight = inputs
        if type(labels) is device.Mirror and not self.dense:
            self.rules.check_range(self.name, labels.host, self.view[1] - 1)
        status = self.place.kernel(self.entry, self.dtype, self.precision, self.variant)(
            *(*self.view, *self.rules, self.counted),
            *(logits.contiguous(), weight.contiguous(self.precision) if weight else 0),
            *(loss.ONE if self.dense else labels.operand(labels.shape)),
            *checks.slots(sample_weight, self.loss_shape),
            *checks.slots(normalizer, (), ()),
            *self.own_slots(labels),
            *(*(upstream or loss.ONE), *(results or (0, 0, 0)), *(dlogits or (0,))),
        )
        if status:
            self.rules.check_range(self.name, labels, self.view[1] - 1)
