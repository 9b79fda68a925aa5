"""The cross-entropy of a linear layer, which never holds all the logits."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from tvmops import dtypes
from tvmops.arrays import adapters, device, matrix, operands, validate
from tvmops.arrays.array import Array, Inputs, Slots
from tvmops.arrays.context import under_tracer
from tvmops.arrays.output import Output, needs_and_outs
from tvmops.ops.declaration import (
    Floats,
    Fraction,
    Single,
    Values,
    between,
    declare,
)
from tvmops.ops.families import linear_chunks, loss
from tvmops.ops.families.linear_chunks import Head, Rows
from tvmops.ops.families.softmax_loss import class_weights
from tvmops.runtime import pool
from tvmops.runtime.places import HOST, Address
from tvmops.tracing.call import Call, Saved

_GRADIENTS = "dx, dw and dbias"
_NEW, _ALL = (None, None, None), (True, True, True)


class _Gradient:
    """One gradient. It is summed in the type of the arithmetic: in its result, if that has this type."""

    def __init__(self, call: _LinearLoss, like: Array, of: Array, out: Any, inputs: Inputs, sums: Array | None) -> None:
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


class _LinearLoss(Call):
    """A reduced loss takes its gradients in the forward pass, unrounded, so that backward has only to scale them."""

    inputs = ("x", "w", "bias", "labels", "weight", "normalizer")
    differentiable, keeps_more = 3, True
    #: Those gradients, until the first backward pass takes them.
    _early: list[list[_Gradient | None]] | None = None

    def prepare(
        self,
        x: Floats,
        w: Floats,
        labels: Values,
        *,
        bias: Floats | None = None,
        logit_scale: Annotated[float, between(-1e30, 1e30)] = 1.0,
        softcap: Annotated[float, between(math.sqrt(sys.float_info.min), 1e30)] | None = None,
        label_smoothing: Fraction = 0.0,
        weight: Values | None = None,
        ignore_index: int | None = -100,
        reduction: loss.Reduction = "none",
        normalizer: Single | None = None,
    ) -> Inputs:
        """`softmax_cross_entropy` of the logits ``x @ w.T + bias``, which are made a chunk of rows at a time.

        x has the shape ``[..., features]``, w ``[classes, features]``, and the class labels ``x.shape[:-1]``. The
        logits are multiplied by `logit_scale`, and then capped as ``softcap · tanh(logits / softcap)``.

        >>> float(linear_cross_entropy(np.ones((2, 3)), np.zeros((4, 3)), [0, 3], reduction="mean").round(4))
        1.3863
        """
        name, x = self.name, adapters.autocast(x, "lower")
        self.locate("x", x)
        w = matrix.other_factor(name, "w", w, x)
        if not x.shape:
            raise validate.bad_value(name, "x", "has no axes", "a last axis of features")
        if len(w.shape) != 2 or w.shape[1] != x.shape[-1] or (labels.size and not w.shape[0]):
            expected = f"(classes, {x.shape[-1]}) with at least one class, as x has shape {x.shape}"
            raise validate.bad_value(name, "w", f"has shape {w.shape}", expected)
        bias = None if bias is None else matrix.other_factor(name, "bias", bias, x)
        if bias is not None and bias.shape != w.shape[:1]:
            raise validate.bad_value(name, "bias", f"has shape {bias.shape}", f"{w.shape[:1]}, one for each class")
        if labels.shape != x.shape[:-1]:
            raise validate.bad_value(
                name, "labels", f"has shape {labels.shape}", f"{x.shape[:-1]}, a class for each row"
            )
        loss.check_classes(name, "w", labels, w.shape[0])
        self.options, self.reduced = (label_smoothing, logit_scale, softcap or 0.0), reduction != "none"
        self.rules = loss.LabelRules.of(name, ignore_index)
        self.counted = normalizer is None and reduction == "mean"
        self.dtype, self.precision = x.dtype, dtypes.PRECISION[x.dtype]
        self.loss_shape = () if self.reduced else labels.shape
        self.loss_dtype = self.precision if self.reduced or adapters.is_autocasting(x) else self.dtype
        normalizer = 1.0 if normalizer is None else normalizer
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

    @pool.not_recycling()
    def gradient(self, inputs: Inputs, out: Any, grad_output: Any, *, needs: tuple[bool, bool, bool] = _ALL) -> Any:
        upstream = self.take("grad_output", validate.grad_output(self.name, grad_output, self.loss_shape))
        wanted, outs = needs_and_outs(self.name, needs, out, 3, _GRADIENTS)
        return self._computed(self.here(inputs), self._slots(upstream), wanted, outs)

    @pool.not_recycling()
    def both(self, inputs: Inputs, out: Any, *, grad_scale: Single = 1.0, needs: tuple[bool, bool, bool] = _ALL) -> Any:
        scale, inputs = self.take("grad_scale", grad_scale), self.here(inputs)
        wanted, outs = needs_and_outs(self.name, needs, out, 3, _GRADIENTS)
        gradients = self._gradients(inputs, wanted, outs)
        result = self._loss(inputs, operands.slots(scale, (), ()), _sums(gradients))
        return result, tuple(gradient and gradient.deliver(loss.ONE) for gradient in gradients)


linear_cross_entropy, linear_cross_entropy_grad, linear_cross_entropy_and_grad = declare(
    "linear_cross_entropy",
    _LinearLoss,
    linear_chunks.KERNELS,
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
