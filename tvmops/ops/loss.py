"""What the losses of logits share: their reductions, their passes and their companions."""

from __future__ import annotations

import abc
import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmops import dtypes, frameworks
from tvmops.frameworks.array import Array, Shape, Slots, constant
from tvmops.frameworks.call import Call, Inputs, Saved, under_tracer
from tvmops.ops import checks, operands
from tvmops.ops.output import Output
from tvmops.runtime import labels as rules
from tvmops.runtime.places import HOST, Address
from tvmops.runtime.spec import Entry, Kind, params, sizes

#: Kernels number the classes in int32.
MOST_CLASSES = 2**31 - 65
REDUCTIONS = ("none", "sum", "mean")
LOSS_RESULTS, DLOGITS = params(Kind.ARRAY, "losses reduced divisor"), params(Kind.ARRAY, "dlogits")
ONE = constant(1.0)
_NEGATIVE_RULES = {"ignore": rules.IGNORE_NEGATIVE, "background": rules.NEGATIVE_IS_BACKGROUND}
#: The types whose gradient may be rounded before the upstream gradient scales it.
_EARLY_TYPES = ("float32", "float64")
#: A factor outside this range could bring a gradient that has underflowed or overflowed back into view.
_FACTORS = (2.0**-30, 2.0**30)


def rescaling(operator: str) -> Entry:
    """The entry that scales a gradient from the forward pass."""
    scaling = (*sizes("size"), *params(Kind.NUMBER, "factor"), *DLOGITS)
    return Entry(operator, "rescale", scaling, types=_EARLY_TYPES, targets=("llvm",))


def check_classes(function: str, name: str, labels: Array, classes: int) -> None:
    """Raise unless `labels` can name one of the `classes` of the argument `name`."""
    if labels.dtype not in dtypes.INTEGERS and labels.size:
        raise checks.bad_type(function, "labels", f"holds {labels.dtype}", "integers, since its shape makes it classes")
    if classes > MOST_CLASSES:
        raise checks.bad_value(function, name, f"has {classes} classes", f"at most {MOST_CLASSES:,}")


class LabelRules(NamedTuple):
    """The slots ``ignore_index`` and ``label_rules``."""

    ignore_index: int
    bits: int

    @staticmethod
    def of(function: str, ignore_index: Any, negative_labels: Any = None, has_background: bool = False) -> LabelRules:
        """From the arguments of those names."""
        bits = rules.NAN_OUT_OF_RANGE if under_tracer.get() else 0
        if negative_labels is not None:
            choices = _NEGATIVE_RULES if has_background else ("ignore",)
            bits |= _NEGATIVE_RULES[checks.choice(function, "negative_labels", negative_labels, choices)]
        if ignore_index is None:
            return LabelRules(0, bits)
        if type(ignore_index) is int and (ignore_index, bits) == (_USUAL.ignore_index, 0):
            return _USUAL
        return LabelRules(checks.integer(function, "ignore_index", ignore_index), bits | rules.IGNORE_INDEX)

    @property
    def ignores_any(self) -> bool:
        return bool(self.bits & (rules.IGNORE_INDEX | rules.IGNORE_NEGATIVE))

    def check_range(self, function: str, labels: Array, last: int, remark: str = "") -> None:
        """Raise for the first class label that is not from 0 to `last`, in an array on the host."""
        if self.bits & rules.NAN_OUT_OF_RANGE:
            return
        values = labels.view()
        wrong = values > last
        if not self.bits & (rules.IGNORE_NEGATIVE | rules.NEGATIVE_IS_BACKGROUND):
            wrong = wrong | (values < 0)
        if self.bits & rules.IGNORE_INDEX:
            wrong, remark = wrong & (values != self.ignore_index), f"{remark}, or ignore_index ({self.ignore_index})"
        if wrong.any():
            position = tuple(np.argwhere(wrong)[0].tolist())
            name = f"labels[{', '.join(map(str, position))}]" if position else "labels"
            raise checks.out_of_range(function, name, f"is {values[position]}", f"a class from 0 to {last}{remark}")


_USUAL = LabelRules(-100, rules.IGNORE_INDEX)


class Loss(Call):
    """One call of a loss. Its inputs are logits, labels, sample_weight, normalizer and one of its own."""

    operator: str
    rounds_differently = True
    #: Whether a reduced loss on the host takes its gradient in the forward pass, and the entry that scales it later.
    takes_gradient_early: bool
    rescale: Entry
    #: That of the unreduced loss.
    loss_shape: Shape
    rules: LabelRules
    #: The divisor that the forward pass found, which spares backward from counting again.
    known_divisor: Array | float | None = None
    #: `launch` sets this where it has taken the early gradient without a count, which then needs a correction.
    assumed_divisor: int | None = None
    _correction = 1.0
    #: The gradient for an upstream gradient of 1, from the forward pass until the first backward pass takes it.
    early: list[Output] | None = None

    def begin(
        self, name: str, logits: Any, labels: Any, reduction: Any, normalizer: Any, target: Any
    ) -> tuple[Array, Array, Array | float]:
        """Check these arguments, and return the logits, the labels and the normalizer."""
        self.reduced = checks.choice(name, "reduction", reduction, REDUCTIONS) != "none"
        logits, labels = checks.floats(name, "logits", logits), frameworks.wrap(name, "labels", labels)
        self.name, self.place = name, checks.place(name, target, "logits", logits)
        # A reduced loss is float32 as it is, and the companions give a gradient in the type of the logits.
        if logits.dtype in dtypes.HALVES and not self.reduced and name == self.operator:
            logits = frameworks.autocast(logits, "float32")
        self.shape, self.dtype = logits.shape, logits.dtype
        self.counted = normalizer is None and reduction == "mean"
        return logits, labels, 1.0 if normalizer is None else checks.single(name, "normalizer", normalizer)

    @abc.abstractmethod
    def launch(self, inputs: Inputs, upstream: Slots, results: Sequence[Address], dlogits: Sequence[Address]) -> None:
        """Compute the loss if there are `results`, which are its `LOSS_RESULTS`, and the gradient if there is one."""

    def _loss(self, inputs: Inputs, out: Any) -> tuple[Output, Address, Address]:
        """Where the loss goes, and the slots for an unreduced and a reduced one."""
        logits = inputs[0]
        if self.reduced:
            loss = Output(self.name, logits, (), dtypes.PRECISION[self.dtype], out, inputs)
            return loss, 0, loss.address
        in_place, order = (logits, self.order) if self.loss_shape == self.shape else (None, None)
        loss = Output(self.name, logits, self.loss_shape, self.dtype, out, inputs, in_place, order)
        return loss, loss.address, 0

    def _dlogits(self, logits: Array, out: Any = None, inputs: Inputs = ()) -> Output:
        """Where the gradient goes. Only autograd asks the operator itself for one."""
        for_autograd = self.name == self.operator
        return Output(self.name, logits, self.shape, self.dtype, out, inputs, logits, self.order, for_autograd)

    def _is_early(self) -> bool:
        """Whether the gradient is taken with the loss, with which it shares most of its arithmetic.

        Scaling it later costs little or nothing. A GPU gains nothing: there the passes over memory count.
        """
        is_cheap = self.reduced and self.takes_gradient_early and self.dtype in _EARLY_TYPES
        return is_cheap and self.place is HOST and not under_tracer.get()

    def prepare_backward(self, logits: Array) -> None:
        """Make the residuals that the next `launch` is to write."""

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        inputs = self.here(inputs)
        loss, losses, reduced = self._loss(inputs, out)
        if for_backward:
            self.prepare_backward(inputs[0])
        if self.place is not HOST or under_tracer.get():
            kept = self.keep(inputs[0], (), "float64").contiguous() if for_backward and self.counted else 0
            self.launch(inputs, (), (losses, reduced, kept), ())
            return loss.deliver()
        divisor = ctypes.c_double()
        results = losses, reduced, ctypes.addressof(divisor)
        if for_backward and self._is_early():
            self.early, self.takes_number = [self._dlogits(inputs[0])], True
            self.launch(inputs, ONE, results, (self.early[0].address,))
        else:
            self.launch(inputs, (), results, ())
        self.known_divisor = self.assumed_divisor or divisor.value
        if self.assumed_divisor and divisor.value:
            self._correction = self.assumed_divisor / divisor.value
        return loss.deliver()

    def _gradient(self, upstream: Any, inputs: Inputs, out: Any = None) -> Output:
        upstream, inputs = self.take("grad_output", upstream), self.here(inputs)
        dlogits = self._dlogits(inputs[0], out, (*inputs, upstream))
        if self.reduced or not self.loss_shape:
            slots = operands.slots(upstream, self.loss_shape, ())
        else:
            slots = operands.slots_in_order(
                upstream, self.loss_shape, self.order if self.loss_shape == self.shape else None
            )
        self.launch(inputs, slots, (), (dlogits.address,))
        return dlogits

    def _early_again(self, scale: float, inputs: Inputs) -> Output:
        dlogits = self._dlogits(inputs[0])
        self.launch(inputs, constant(scale), (0, 0, 0), (dlogits.address,))
        return dlogits

    def backward(self, grad_output: Array | float, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        if self.early is None and self._is_early():
            # The forward pass has kept nothing. Made again, it leads to the same bits as if it had.
            self.forward(saved(), None, True)
        if self.early is None:
            if self.counted and self.known_divisor is None and self.residuals:
                self.known_divisor = self.residuals[-1]
            return (self._gradient(grad_output, saved()).deliver(),)
        factor = (float(grad_output.view()) if isinstance(grad_output, Array) else grad_output) * self._correction
        try:
            dlogits = self.early.pop()
        except IndexError:
            dlogits = None
        if not _FACTORS[0] <= abs(factor) <= _FACTORS[1]:
            del dlogits
            return (self._early_again(factor, saved()).deliver(),)
        # A second backward pass takes the same two steps, so that it gives the same bits.
        dlogits = dlogits or self._early_again(1.0, saved())
        if factor != 1:
            self.place.kernel(self.rescale, self.dtype, self.dtype)(math.prod(self.shape), factor, dlogits.address)
        return (dlogits.deliver(),)

    def gradient(self, grad_output: Any, inputs: Inputs, out: Any) -> Any:
        """The result of the loss's ``_grad`` companion."""
        upstream = checks.grad_output(self.name, grad_output, () if self.reduced else self.loss_shape)
        frameworks.refuse_tracked(self.name, ("grad_output", *self.inputs), (upstream, *inputs))
        return self._gradient(upstream, inputs, out).deliver()

    def both(self, grad_scale: Any, inputs: Inputs, out: Any) -> tuple[Any, Any]:
        """The result of the loss's ``_and_grad`` companion."""
        scale = checks.single(self.name, "grad_scale", grad_scale)
        frameworks.refuse_tracked(self.name, ("grad_scale", *self.inputs), (scale, *inputs))
        scale, inputs = self.take("grad_scale", scale), self.here(inputs)
        dlogits = self._dlogits(inputs[0], out, (*inputs, scale))
        loss, losses, reduced = self._loss(inputs, None)
        self.launch(inputs, operands.slots(scale, (), ()), (losses, reduced, 0), (dlogits.address,))
        return loss.deliver(), dlogits.deliver()
