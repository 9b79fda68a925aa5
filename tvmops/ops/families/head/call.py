"""What the calls of the head's operators share: the checks of a layer, their results, and their gradients."""

from __future__ import annotations

import abc
import contextlib
import math
import sys
import types
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

from tvmops import dtypes
from tvmops.arrays import adapters, device, matrix, operands, validate
from tvmops.arrays.array import Array, Inputs, Shape, Slots
from tvmops.arrays.context import under_tracer
from tvmops.arrays.output import Output, needs_and_outs
from tvmops.ops.declaration import Single, between
from tvmops.ops.families import loss
from tvmops.ops.families.head.chunks import TEMPERATURES, Gradients, Held
from tvmops.ops.families.head.pieces import FINISH
from tvmops.runtime import pool
from tvmops.runtime.places import HOST, Address, moved
from tvmops.tracing.call import Call, Saved
from tvmops.tracing.routines import Launcher, Refused
from tvmops.tracing.shards import ClassShards, of_classes

LogitScale: TypeAlias = Annotated[float, between(-1e30, 1e30)]
Softcap: TypeAlias = Annotated[float, between(math.sqrt(sys.float_info.min), 1e30)]
Temperature: TypeAlias = Annotated[float, between(*TEMPERATURES)]
_GRADIENTS, _RULES = "dx, dw and dbias", ("ignore_index", "label_rules")
_NEW, _ALL = (None, None, None), (True, True, True)


class Result:
    """One result. Kernels write its `sums` in the type of the arithmetic, and it is rounded once, at the end."""

    def __init__(self, call: HeadCall, result: Output, sums: Array | None = None) -> None:
        self._place, self._result, array = call.place, result, result.array
        is_direct = array.dtype == call.precision
        self.sums = sums or (array if is_direct else device.scratch(call.place, array.shape, call.precision))
        self.address = self.sums.contiguous()

    def deliver(self, factor: Slots = loss.ONE) -> Any:
        """The sums times `factor`."""
        if self.sums is not self._result.array or factor != loss.ONE:
            dtype, real = self._result.array.dtype, dtypes.PRECISION[self._result.array.dtype]
            finish = self._place.kernel(FINISH, dtype, real)
            finish(self.sums.size, *factor, self.sums.contiguous(real), self._result.address)
        return self._result.deliver()


def addresses(gradients: Sequence[Result | None]) -> dict[str, Address]:
    """The arguments of a routine for dx, dw and dbias."""
    return {name: one.address if one else 0 for name, one in zip(Gradients._fields, gradients, strict=True)}


class HeadCall(Call):
    """Its inputs begin with x, w and the bias."""

    differentiable, keeps_more = 3, True
    #: That of the arithmetic: float64 if a factor has it, and else float32.
    precision = "float32"
    #: For `Held`.
    held_scale = 1
    shards: ClassShards | None = None
    #: What the forward pass has left, until the first backward pass takes it.
    _held: list[Held] | None = None
    #: The statistics of every shard, which that may point into.
    _gathered: Array | None = None

    def layer(self, x: Array, w: Array, bias: Array | None, whose: str = "") -> list[Any]:
        """Those inputs, checked. Their names begin with `whose`."""
        name, x = self.name, adapters.autocast(x, "lower")
        if not whose:
            self.locate("x", x)
            self.shards, self.rows_shape, self._first = of_classes.get(), x.shape[:-1], x.dtype
        if not x.shape:
            raise validate.bad_value(name, f"{whose}x", "has no axes", "a last axis of features")
        w = matrix.beside(name, f"{whose}w", w, x)
        self.classes = self.shards.all_classes if self.shards else w.shape[0] if w.shape else 0
        if len(w.shape) != 2 or w.shape[1] != x.shape[-1] or (0 not in self.rows_shape and not self.classes):
            expected = f"(classes, {x.shape[-1]}) with at least one class, as {whose}x has shape {x.shape}"
            raise validate.bad_value(name, f"{whose}w", f"has shape {w.shape}", expected)
        loss.check_class_count(name, "w", self.classes)
        bias = None if bias is None else matrix.beside(name, f"{whose}bias", bias, x)
        if bias is not None and bias.shape != w.shape[:1]:
            expected = f"{w.shape[:1]}, one for each class"
            raise validate.bad_value(name, f"{whose}bias", f"has shape {bias.shape}", expected)
        for key, array in (("x", x), ("w", w), ("bias", bias)):
            if array is not None and array.dtype == "float64":
                validate.require_float64(name, whose + key, self.place)
        self.precision = "float64" if "float64" in (x.dtype, w.dtype) else self.precision
        #: That of a result which is not narrowed to a half type.
        self.real_type = dtypes.PRECISION[self._first]
        return [x, w, bias]

    def check_labels(self, labels: Array, ignore_index: int | None) -> None:
        """Raise unless there is a class for each row."""
        if labels.shape != self.rows_shape:
            expected = f"{self.rows_shape}, a class for each row"
            raise validate.bad_value(self.name, "labels", f"has shape {labels.shape}", expected)
        loss.check_classes(self.name, "w", labels, self.classes)
        self.rules = loss.LabelRules.of(self.name, ignore_index)

    def layer_arguments(self, inputs: Inputs, scale: float, softcap: float | None, whose: str = "") -> dict[str, Any]:
        """Those of a routine, for a layer's three inputs."""
        x, w, bias = inputs
        x_type, w_type = ("float64",) * 2 if self.precision == "float64" else (x.dtype, w.dtype)
        address, *_, transposed = matrix.of(w, 1) if w_type == w.dtype else (w.contiguous(w_type), False)
        own = {"x_type": x_type, "w_type": w_type, "features": w.shape[1], "x": x.contiguous(x_type), "w": address}
        own |= {"w_transposed": transposed, "bias": bias.contiguous(self.precision) if bias else 0}
        own |= {"logit_scale": scale, "softcap": softcap or 0.0}
        sizes = {"rows": math.prod(self.rows_shape), "classes": w.shape[0]}
        return sizes | {whose + key: value for key, value in own.items()}

    def run_labelled(self, run: Callable[..., None], inputs: Inputs, **arguments: Any) -> None:
        """Run the routine of an operator whose fourth input is the labels."""
        labels = inputs[3]
        if type(labels) is device.Mirror:
            self.rules.check_range(self.name, labels.host, self.classes - 1)
        arguments |= {"labels": labels.operand(labels.shape), **dict(zip(_RULES, self.rules, strict=True))}
        if own := self.shards:
            arguments |= {"first_class": own.first_class, "all_classes": own.all_classes}
            arguments["exchange"] = lambda *given: self._exchange(own, inputs[0], *given)
        try:
            run(Launcher(self.place), self.precision, types.SimpleNamespace(**arguments))
        except Refused:
            self.rules.check_range(self.name, labels, self.classes - 1)
            raise

    def _exchange(
        self, own: ClassShards, x: Array, names: list[str], rows: int, measure: Callable[[Any], None]
    ) -> tuple[int, dict[str, Address]]:
        """The number of shards, and each statistic of them all. `measure` writes those of this one."""

        def by_name(array: Array) -> dict[str, Address]:
            return {name: moved(array.contiguous(), at * array.strides[0]) for at, name in enumerate(names)}

        found = x.framework.empty((len(names), rows), self.precision, x)
        measure(by_name(found))
        self._gathered = own.gathered(found)
        return own.count, by_name(self._gathered)

    def hold(self, inputs: Inputs, for_backward: bool) -> Held | None:
        """For a forward pass that takes no gradients: where it leaves what the backward pass can use."""
        if for_backward and not under_tracer.get():
            self._held = [Held([array is not None and array.tracked for array in inputs[:3]], self.held_scale)]
        return self._held[0] if self._held else None

    def held(self) -> Held | None:
        """That, for the first backward pass."""
        with contextlib.suppress(IndexError):
            return (self._held or []).pop()
        return None

    def result(self, inputs: Inputs, shape: Shape, dtype: str, out: Any = None, sums: Array | None = None) -> Result:
        return Result(self, Output(self.name, inputs[0], shape, dtype, out, inputs), sums)

    def gradients(self, inputs: Inputs, needs: Sequence[bool], outs: Sequence[Any] = _NEW) -> list[Result | None]:
        """Those of dx, dw and dbias that are needed. Their sums are the residuals, if there are any."""
        x, sums = inputs[0], iter(self.residuals)
        if self.shards and needs[0] and (outs[0] is not None or x.dtype != self.precision):
            # The processes can add up only a contiguous tensor.
            sums = iter([x.framework.empty(x.shape, self.precision, x)])
        return [
            self.result(inputs, of.shape, of.dtype, out, next(sums, None)) if of is not None and needed else None
            for of, needed, out in zip(inputs, needs, outs, strict=False)
        ]

    def delivered(self, gradients: Sequence[Result | None], factor: Slots = loss.ONE) -> tuple[Any, ...]:
        if self.shards and gradients[0]:
            self.shards.add_up(gradients[0].sums)
        return tuple(gradient and gradient.deliver(factor) for gradient in gradients)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """For a backward pass, which autograd begins."""
        return self.shards.together() if self.shards else contextlib.nullcontext()

    def needs_and_outs(self, needs: Any, out: Any) -> tuple[list[bool], tuple[Any, ...]]:
        return needs_and_outs(self.name, needs, out, 3, _GRADIENTS)


class HeadLoss(HeadCall):
    """A reduced loss takes its gradients in the forward pass, unrounded, so that backward has only to scale them.

    Its last two inputs are the sample weight and the normalizer.
    """

    loss_dtype: str
    #: Those gradients, until the first backward pass takes them.
    _early: list[list[Result | None]] | None = None

    def reduce(self, reduction: str, sample_weight: Any, normalizer: Any) -> list[Any]:
        """Those two inputs, checked."""
        self.reduced, self.counted = reduction != "none", normalizer is None and reduction == "mean"
        self.loss_shape = () if self.reduced else self.rows_shape
        validate.broadcasts(self.name, "sample_weight", sample_weight, self.rows_shape)
        return [1.0 if one is None else one for one in (sample_weight, normalizer)]

    @abc.abstractmethod
    def run(self, inputs: Inputs, **arguments: Any) -> None:
        """Run the routine, given the arguments that every loss has and the addresses of its `further_results`."""

    def further_results(self, inputs: Inputs, out: Any) -> tuple[Any, dict[str, Result]]:
        """The part of `out` that is for the loss, and the results that follow it."""
        return out, {}

    def _run(self, inputs: Inputs, upstream: Slots, **results: Any) -> None:
        weights = {"sample_weight": operands.slots(inputs[-2], self.rows_shape), "counted": self.counted}
        weights |= {"normalizer": operands.slots(inputs[-1], (), ()), "grad_output": upstream}
        self.run(inputs, **weights, **{"losses": 0, "reduced": 0, **results})

    def _loss(self, inputs: Inputs, upstream: Slots, gradients: dict[str, Any], out: Any = None) -> Any:
        out, further = self.further_results(inputs, out)
        result = self.result(inputs, self.loss_shape, self.loss_dtype, out)
        named = {"reduced" if self.reduced else "losses": result, **further}
        self._run(inputs, upstream, **gradients, **{name: one.address for name, one in named.items()})
        return tuple(one.deliver() for one in named.values()) if further else result.deliver()

    def _slots(self, upstream: Array | float) -> Slots:
        return operands.slots(upstream, self.loss_shape, None if self.loss_shape else ())

    @pool.not_recycling()
    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        is_early = for_backward and self.reduced and not self.shards
        needs = [is_early and array is not None and array.tracked for array in inputs[:3]]
        held, inputs = self.hold(inputs, for_backward and not is_early), self.here(inputs)
        if under_tracer.get():
            triples = zip(Gradients._fields, inputs, needs, strict=False)
            sums = {
                n: self.keep(inputs[0], of.shape, self.precision).contiguous() if on else 0 for n, of, on in triples
            }
            return self._loss(inputs, loss.ONE, sums, out)
        gradients = self.gradients(inputs, needs)
        self._early = [gradients] if is_early else None
        return self._loss(inputs, loss.ONE, {**addresses(gradients), "held": held}, out)

    @pool.not_recycling()
    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        with self.together():
            upstream = self.take("grad_output", grad_output)
            slots = self._slots(upstream)
            if self.residuals:
                return self.delivered(self.gradients(saved(), needs), slots)
            if not self.reduced or under_tracer.get() or self.shards:
                return self._computed(self.here(saved()), slots, needs, _NEW)
            factor = loss.ONE if upstream.place is HOST and upstream.view() == 1 else slots
            try:
                gradients = (self._early or []).pop()
            except IndexError:
                # They were not kept, or a first backward pass has them. The same two steps give the same bits.
                return self._computed(self.here(saved()), loss.ONE, needs, _NEW, factor)
            return self.delivered(gradients, factor)

    def _computed(
        self, inputs: Inputs, upstream: Slots, needs: Sequence[bool], outs: Sequence[Any], factor: Slots = loss.ONE
    ) -> tuple[Any, ...]:
        gradients = self.gradients(inputs, needs, outs)
        self._run(inputs, upstream, **addresses(gradients), held=self.held())
        return self.delivered(gradients, factor)

    @pool.not_recycling()
    def gradient(self, inputs: Inputs, out: Any, grad_output: Any, *, needs: tuple[bool, bool, bool] = _ALL) -> Any:
        upstream = self.take("grad_output", validate.grad_output(self.name, grad_output, self.loss_shape))
        return self._computed(self.here(inputs), self._slots(upstream), *self.needs_and_outs(needs, out))

    @pool.not_recycling()
    def both(self, inputs: Inputs, out: Any, *, grad_scale: Single = 1.0, needs: tuple[bool, bool, bool] = _ALL) -> Any:
        scale, inputs = self.take("grad_scale", grad_scale), self.here(inputs)
        gradients = self.gradients(inputs, *self.needs_and_outs(needs, out))
        return self._loss(inputs, operands.slots(scale, (), ()), addresses(gradients)), self.delivered(gradients)
