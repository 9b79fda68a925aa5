"""What the losses of logits share: their reductions, their passes and their companions."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from tvmops import dtypes
from tvmops.arrays import adapters, operands, validate
from tvmops.arrays.array import Array, Inputs, Shape, Slots, constant
from tvmops.arrays.context import under_tracer
from tvmops.arrays.output import Output
from tvmops.formats import labels as rules
from tvmops.formats.spec import Kind, params
from tvmops.ops.declaration import (
    Single,
)
from tvmops.ops.families.early import EarlyGradients
from tvmops.runtime.places import Address
from tvmops.tracing.call import Saved

#: Kernels number the classes in int32.
MOST_CLASSES = 2**31 - 65
Reduction = Literal["none", "sum", "mean"]
LOSS_RESULTS, DLOGITS = params(Kind.ARRAY, "losses reduced divisor"), params(Kind.ARRAY, "dlogits")
ONE = constant(1.0)
_NEGATIVE_RULES = {"ignore": rules.IGNORE_NEGATIVE, "background": rules.NEGATIVE_IS_BACKGROUND}


def check_classes(function: str, name: str, labels: Array, classes: int) -> None:
    """Raise unless `labels` can name one of the `classes` of the argument `name`."""
    if labels.dtype not in dtypes.INTEGERS and labels.size:
        raise validate.bad_type(
            function, "labels", f"holds {labels.dtype}", "integers, since its shape makes it classes"
        )
    check_class_count(function, name, classes)


def check_class_count(function: str, name: str, classes: int) -> None:
    """Raise if the argument `name` has more classes than a kernel can count."""
    if classes > MOST_CLASSES:
        raise validate.bad_value(function, name, f"has {classes} classes", f"at most {MOST_CLASSES:,}")


class LabelRules(NamedTuple):
    """The slots ``ignore_index`` and ``label_rules``."""

    ignore_index: int
    bits: int

    @staticmethod
    def of(
        function: str, ignore_index: int | None, negative_labels: Any = None, has_background: bool = False
    ) -> LabelRules:
        """From the arguments of those names."""
        bits = rules.NAN_OUT_OF_RANGE if under_tracer.get() else 0
        if negative_labels is not None:
            choices = _NEGATIVE_RULES if has_background else ("ignore",)
            bits |= _NEGATIVE_RULES[validate.choice(function, "negative_labels", negative_labels, choices)]
        if ignore_index is None:
            return LabelRules(0, bits)
        if (ignore_index, bits) == (_USUAL.ignore_index, 0):
            return _USUAL
        return LabelRules(ignore_index, bits | rules.IGNORE_INDEX)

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
            raise validate.out_of_range(function, name, f"is {values[position]}", f"a class from 0 to {last}{remark}")


_USUAL = LabelRules(-100, rules.IGNORE_INDEX)


class Loss(EarlyGradients):
    """One call of a loss. Its inputs are logits, labels, sample_weight, normalizer and one of its own."""

    rounds_differently = True
    #: Whether a reduced loss on the host takes its gradient in the forward pass.
    takes_gradient_early: bool
    #: That of the unreduced loss.
    loss_shape: Shape
    rules: LabelRules
    #: `launch` sets this where it has taken the early gradient without a count, which then needs a correction.
    assumed_divisor: int | None = None

    def prepare(
        self, logits: Array, labels: Array, *, reduction: Reduction = "none", normalizer: Single | None = None
    ) -> Inputs:
        """Gives the logits, the labels and the normalizer."""
        self.locate("logits", logits)
        self.reduced = reduction != "none"
        # A reduced loss is float32 as it is, and the companions give a gradient in the type of the logits.
        if logits.dtype in dtypes.HALVES and not (self.reduced or self.is_companion):
            logits = adapters.autocast(logits, "float32")
        self.shape, self.dtype = logits.shape, logits.dtype
        self.counted = normalizer is None and reduction == "mean"
        return logits, labels, 1.0 if normalizer is None else normalizer

    @abc.abstractmethod
    def launch(self, inputs: Inputs, upstream: Slots, results: Sequence[Address], dlogits: Sequence[Address]) -> None:
        """Compute the loss if there are `results`, which are its `LOSS_RESULTS`, and the gradient if there is one."""

    def known_divisor(self, results: Sequence[Address]) -> Array | float | None:
        """The divisor that the forward pass has used, which spares a later launch from counting again."""
        return (
            None
            if any(results) or not (self.counted and self.residuals)
            else self.assumed_divisor or self.residuals[-1]
        )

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
        return Output(self.name, logits, self.shape, self.dtype, out, inputs, logits, self.order, not self.is_companion)

    def prepare_backward(self, logits: Array) -> None:
        """Make the residuals that the next `launch` is to write."""

    def _is_early(self) -> bool:
        return self.reduced and self.takes_gradient_early and self.may_be_early(self.dtype)

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        inputs = self.here(inputs)
        loss, losses, reduced = self._loss(inputs, out)
        if for_backward:
            self.prepare_backward(inputs[0])
        divisor = self.keep(inputs[0], (), "float64").contiguous() if for_backward and self.counted else 0
        if for_backward and self._is_early():
            dlogits, self.early = self._dlogits(inputs[0]), []
            if self.counted:
                # A rehearsal runs no kernel, and `correction` would read what the memory held before.
                ctypes.memset(cast(int, divisor), 0, ctypes.sizeof(ctypes.c_double))
            self.launch(inputs, ONE, (losses, reduced, divisor), (dlogits.address,))
            self.early.append((dlogits.finish(),))
        else:
            self.launch(inputs, (), (losses, reduced, divisor), ())
        return loss.deliver()

    def _gradient(self, upstream: Any, inputs: Inputs, out: Any = None) -> Any:
        upstream, inputs = self.take("grad_output", upstream), self.here(inputs)
        dlogits = self._dlogits(inputs[0], out, (*inputs, upstream))
        if self.reduced or not self.loss_shape:
            slots = operands.slots(upstream, self.loss_shape, ())
        else:
            order = self.order if self.loss_shape == self.shape else None
            slots = operands.slots_in_order(upstream, self.loss_shape, order)
        self.launch(inputs, slots, (), (dlogits.address,))
        return dlogits.deliver()

    def early_again(self, scale: float, inputs: Inputs, needs: Sequence[bool]) -> Sequence[Array | None]:
        dlogits = self._dlogits(inputs[0])
        self.launch(inputs, constant(scale), (0, 0, 0), (dlogits.address,))
        return (dlogits.finish(),)

    def backward(self, grad_output: Array | float, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        if self.early is None:
            if not self._is_early():
                return (self._gradient(grad_output, saved()),)
            # The forward pass has kept nothing. Made again, it leads to the same bits as if it had.
            self.forward(saved(), None, True)
        return self.scale_early(grad_output, saved, needs)

    def correction(self, residuals: Sequence[Any]) -> float:
        if self.assumed_divisor and (divisor := ctypes.c_double.from_address(residuals[-1]).value):
            return self.assumed_divisor / divisor
        return 1.0

    def gradient(self, inputs: Inputs, out: Any, grad_output: Any) -> Any:
        upstream = validate.grad_output(self.name, grad_output, () if self.reduced else self.loss_shape)
        return self._gradient(upstream, inputs, out)

    def both(self, inputs: Inputs, out: Any, *, grad_scale: Single = 1.0) -> tuple[Any, Any]:
        scale, inputs = self.take("grad_scale", grad_scale), self.here(inputs)
        dlogits = self._dlogits(inputs[0], out, (*inputs, scale))
        loss, losses, reduced = self._loss(inputs, None)
        self.launch(inputs, operands.slots(scale, (), ()), (losses, reduced, 0), (dlogits.address,))
        return loss.deliver(), dlogits.deliver()
