"""One call of `linear_cross_entropy` or of a companion: its checks, its results and its backward pass."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from tvmops import dtypes, frameworks
from tvmops.frameworks import device
from tvmops.frameworks.array import Array, Slots
from tvmops.frameworks.call import Call, Inputs, Saved, under_tracer
from tvmops.ops import checks, linear_chunks, loss, matrix, operands
from tvmops.ops.linear_chunks import Head, Rows
from tvmops.ops.output import Output, needs_and_outs
from tvmops.ops.softmax_loss import class_weights
from tvmops.runtime import pool
from tvmops.runtime.places import HOST, Address

_GRADIENTS = "dx, dw and dbias"
_NEW = (None, None, None)


class _Gradient:
    """One gradient. It is summed in the type of the arithmetic: in its result, if that has this type."""

    def __init__(self, call: LinearLoss, like: Array, of: Array, out: Any, inputs: Inputs, sums: Array | None) -> None:
        self._place, self._dtype = call.place, call.dtype
        self._result = Output(call.name, like, of.shape, call.dtype, out, inputs)
        same = call.dtype == call.precision
        self.sums = sums or (self._result.array if same else device.scratch(call.place, of.shape, call.precision))

    def deliver(self, factor: Slots) -> Any:
        """The sums times `factor`, rounded once."""
        if self.sums is not self._result.array or factor != loss.ONE:
            finish = self._place.kernel(linear_chunks.FINISH, self._dtype, self.sums.dtype)
            finish(self.sums.size, *factor, self.sums.contiguous(), self._result.address)
        return self._result.deliver()


def _sums(gradients: Sequence[_Gradient | None]) -> list[Array | None]:
    return [gradient.sums if gradient else None for gradient in gradients]


class LinearLoss(Call):
    """A reduced loss takes its gradients in the forward pass, unrounded, so that backward has only to scale them."""

    inputs = ("x", "w", "bias", "labels", "weight", "normalizer")
    differentiable = 3
    #: Those gradients, until the first backward pass takes them.
    _early: list[list[_Gradient | None]] | None = None

    def prepare(self, name: str, x: Any, w: Any, labels: Any, bias: Any, *options: Any) -> list[Any]:
        """Check the arguments, and return the inputs."""
        scale, softcap, smoothing, weight, ignore_index, reduction, normalizer, target = options
        x = frameworks.autocast(checks.floats(name, "x", x), "lower")
        self.name, self.place = name, checks.place(name, target, "x", x)
        w, labels = matrix.other_factor(name, "w", w, x), frameworks.wrap(name, "labels", labels)
        if not x.shape:
            raise checks.bad_value(name, "x", "has no axes", "a last axis of features")
        if len(w.shape) != 2 or w.shape[1] != x.shape[-1] or (labels.size and not w.shape[0]):
            expected = f"(classes, {x.shape[-1]}) with at least one class, as x has shape {x.shape}"
            raise checks.bad_value(name, "w", f"has shape {w.shape}", expected)
        bias = None if bias is None else matrix.other_factor(name, "bias", bias, x)
        if bias is not None and bias.shape != w.shape[:1]:
            raise checks.bad_value(name, "bias", f"has shape {bias.shape}", f"{w.shape[:1]}, one for each class")
        if labels.shape != x.shape[:-1]:
            raise checks.bad_value(name, "labels", f"has shape {labels.shape}", f"{x.shape[:-1]}, a class for each row")
        loss.check_classes(name, "w", labels, w.shape[0])
        self.options = (
            checks.number(name, "label_smoothing", smoothing, 0, 1),
            checks.number(name, "logit_scale", scale, -1e30, 1e30),
            0.0 if softcap is None else checks.number(name, "softcap", softcap, math.sqrt(sys.float_info.min), 1e30),
        )
        self.reduced = checks.choice(name, "reduction", reduction, loss.REDUCTIONS) != "none"
        self.rules = loss.LabelRules.of(name, ignore_index)
        self.counted = normalizer is None and reduction == "mean"
        self.dtype, self.precision = x.dtype, dtypes.PRECISION[x.dtype]
        self.loss_shape = () if self.reduced else labels.shape
        self.loss_dtype = self.precision if self.reduced or frameworks.is_autocasting(x) else self.dtype
        normalizer = 1.0 if normalizer is None else checks.single(name, "normalizer", normalizer)
        return [x, w, bias, labels, class_weights(name, weight, w.shape[0]), normalizer]

    def _run(self, inputs: Inputs, upstream: Slots, losses: Address, sums: Sequence[Array | None]) -> None:
        (x, w, bias, labels, weight, normalizer), real = inputs, self.precision
        bias, weight = (array.contiguous(real) if array else 0 for array in (bias, weight))
        head, known = (
            Head(self.dtype, matrix.of(w, 1), bias, weight, self.options),
            Rows.new(self.place, labels.size, real),
        )
        if type(labels) is device.Mirror:
            self.rules.check_range(self.name, labels.host, w.shape[0] - 1)
        status = self.place.kernel(linear_chunks.LABELS, real, real)(
            *(labels.size, w.shape[0], *self.rules, self.counted),
            *(*labels.operand(labels.shape), *operands.slots(normalizer, (), ()), *upstream),
            *(head.weight, *(array.contiguous() for array in known)),
        )
        if status:
            self.rules.check_range(self.name, labels, w.shape[0] - 1)
        linear_chunks.run(self.place, head, x.contiguous(), known, losses, sums)

    def _loss(self, inputs: Inputs, upstream: Slots, sums: Sequence[Array | None], out: Any = None) -> Any:
        result = Output(self.name, inputs[0], self.loss_shape, self.loss_dtype, out, inputs)
        if not self.reduced and self.loss_dtype == self.precision:
            self._run(inputs, upstream, result.address, sums)
            return result.deliver()
        each = device.scratch(self.place, (inputs[3].size,), self.precision)
        self._run(inputs, upstream, each.contiguous(), sums)
        if self.reduced:
            self.place.kernel(linear_chunks.TOTAL, each.dtype, each.dtype)(each.size, each.address, result.address)
        else:
            finish = self.place.kernel(linear_chunks.FINISH, self.dtype, each.dtype)
            finish(each.size, *loss.ONE, each.address, result.address)
        return result.deliver()

    def _gradients(self, inputs: Inputs, needs: Sequence[bool], outs: Sequence[Any] = _NEW) -> list[_Gradient | None]:
        summed = iter(self.residuals)
        return [
            _Gradient(self, inputs[0], of, out, inputs, next(summed, None)) if of is not None and needed else None
            for of, needed, out in zip(inputs, needs, outs, strict=False)
        ]

    def _slots(self, upstream: Array | float) -> Slots:
        return operands.slots(upstream, self.loss_shape, None if self.loss_shape else ())

    @pool.not_recycling()
    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        is_early = for_backward and self.reduced
        needs = [is_early and array is not None and array.tracked for array in inputs[:3]]
        inputs = self.here(inputs)
        if under_tracer.get():
            pairs = zip(inputs, needs, strict=False)
            sums = [self.keep(inputs[0], of.shape, self.precision) if needed else None for of, needed in pairs]
            return self._loss(inputs, loss.ONE, sums, out)
        gradients = self._gradients(inputs, needs)
        self._early = [gradients] if is_early else None
        return self._loss(inputs, loss.ONE, _sums(gradients), out)

    @pool.not_recycling()
    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        upstream = self.take("grad_output", grad_output)
        slots = self._slots(upstream)
        if self.residuals:
            return tuple(gradient and gradient.deliver(slots) for gradient in self._gradients(saved(), needs))
        if not self.reduced or under_tracer.get():
            return self._computed(self.here(saved()), slots, needs, _NEW)
        factor = loss.ONE if upstream.place is HOST and upstream.view() == 1 else slots
        try:
            return tuple(gradient and gradient.deliver(factor) for gradient in (self._early or []).pop())
        except IndexError:
            # They were not kept, or a first backward pass has them. The same two steps give the same bits.
            return self._computed(self.here(saved()), loss.ONE, needs, _NEW, factor)

    def _computed(
        self, inputs: Inputs, upstream: Slots, needs: Sequence[bool], outs: Sequence[Any], factor: Slots = loss.ONE
    ) -> tuple[Any, ...]:
        gradients = self._gradients(inputs, needs, outs)
        self._run(inputs, upstream, 0, _sums(gradients))
        return tuple(gradient and gradient.deliver(factor) for gradient in gradients)

    def _companion(self, name: str, upstream: Any, inputs: Inputs, needs: Any, out: Any) -> tuple[Any, ...]:
        """The upstream gradient, the inputs, what is needed, and where it goes."""
        frameworks.refuse_tracked(self.name, (name, *self.inputs), (upstream, *inputs))
        return self.take(name, upstream), self.here(inputs), *needs_and_outs(self.name, needs, out, 3, _GRADIENTS)

    @pool.not_recycling()
    def gradient(self, grad_output: Any, inputs: Inputs, needs: Any, out: Any) -> tuple[Any, ...]:
        """The result of the ``_grad`` companion."""
        upstream = checks.grad_output(self.name, grad_output, self.loss_shape)
        upstream, inputs, wanted, outs = self._companion("grad_output", upstream, inputs, needs, out)
        return self._computed(inputs, self._slots(upstream), wanted, outs)

    @pool.not_recycling()
    def both(self, grad_scale: Any, inputs: Inputs, needs: Any, out: Any) -> tuple[Any, Any]:
        """The result of the ``_and_grad`` companion."""
        scale = checks.single(self.name, "grad_scale", grad_scale)
        scale, inputs, wanted, outs = self._companion("grad_scale", scale, inputs, needs, out)
        gradients = self._gradients(inputs, wanted, outs)
        result = self._loss(inputs, operands.slots(scale, (), ()), _sums(gradients))
        return result, tuple(gradient and gradient.deliver(loss.ONE) for gradient in gradients)
