"""One call of an operator that is a formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from tvmops import dtypes
from tvmops.arrays import adapters, device, operands, validate
from tvmops.arrays.array import Array, Inputs, Shape, Slots, constant
from tvmops.arrays.context import under_tracer
from tvmops.arrays.output import Output, needs_and_outs
from tvmops.formats.spec import Entry
from tvmops.lang.graph import FOLD, LONGEST_FOLDED
from tvmops.ops.declaration import Operand, Single
from tvmops.ops.families import formula_shapes
from tvmops.ops.families.early import EarlyGradients
from tvmops.ops.families.formula_kernels import Kernels, variant
from tvmops.ops.families.loss import Reduction
from tvmops.ops.families.norms import views
from tvmops.runtime.places import HOST, Address
from tvmops.tracing.call import Saved

#: Folded rows go to one task together, so fewer than this would leave cores idle.
_FEWEST_FOLDED = 16 * FOLD


def _is_float(value: Any) -> bool:
    return isinstance(value, Array) and value.dtype in dtypes.PRECISION


class _Gradient:
    """The gradient of one array. If that was broadcast or has another type, the kernel writes terms for a sum."""

    def __init__(
        self, call: FormulaCall, like: Array, of: Array, full: Shape, out: Any, inputs: Inputs, may_fold: bool = False
    ) -> None:
        self.result, self._call, self._terms = Output(call.name, like, of.shape, of.dtype, out, inputs), call, None
        rows, length = call.shapes.sizes[:2] if may_fold else (0, 0)
        is_shared = of.shape[-1:] == (length,) and of.size == length <= LONGEST_FOLDED
        #: Whether the kernel adds up some rows itself, which leaves fewer terms to store and to read.
        self.folds = is_shared and rows >= _FEWEST_FOLDED and call.place is HOST
        self._full = (math.ceil(rows / FOLD), *[1] * (len(full) - 2), length) if self.folds else full
        self.slots: tuple[Address, Address] = self.result.address, 0
        if of.size != math.prod(full) or of.dtype != call.dtype:
            self._terms = device.scratch(call.place, self._full, call.precision)
            terms = self._terms.contiguous()
            self.slots = (0, terms) if call.dtype in dtypes.HALVES else (terms, 0)

    def finish(self) -> Output:
        """Once the kernel has run: the sums over one run of adjacent axes after another."""
        call, terms, result, full = self._call, self._terms, self.result.array, self._full
        if terms is None:
            return self.result
        own = (1,) * (len(full) - len(result.shape)) + result.shape
        steps = (
            views(full, {axis for axis, size in enumerate(own) if size == 1}) if terms.size else [(result.size, 0, 1)]
        )
        for outer, length, inner in steps:
            is_last = (outer, length, inner) == steps[-1]
            summed = result if is_last else device.scratch(call.place, (outer * inner,), call.precision)
            results = (summed.contiguous() if dtype == summed.dtype else 0 for dtype in dtypes.FLOATS)
            run = call.place.kernel(call.kernels.sum, call.precision, call.precision)
            run(outer, length, inner, terms.contiguous(), *results)
            terms = summed
        return self.result


class FormulaCall(EarlyGradients):
    """Each operator has a subclass. Its inputs are the formula's arrays, and then a loss's weight and normalizer."""

    #: From the arguments by name, and the arrays' shapes, to the kernels.
    specialise: ClassVar[Callable[[Mapping[str, Any], Sequence[Shape]], Kernels]]
    reduced = False

    def prepare(self, /, **given: Any) -> Inputs:
        names = self.inputs[: self.differentiable]
        inputs = [given[name] for name in names]
        shapes = [one.shape if isinstance(one, Array) else () for one in inputs]
        self.first = next((at for at, one in enumerate(inputs) if isinstance(one, Array)), -1)
        if self.first < 0:
            if all(one is None for one in inputs):
                raise validate.bad_type(self.name, names[0], "is None", "an array")
            self.first = next(at for at, one in enumerate(inputs) if one is not None)
            inputs[self.first] = adapters.wrap(self.name, names[self.first], inputs[self.first])
        first = inputs[self.first]
        self.locate(names[self.first], first)
        self.dtype = first.dtype if first.dtype in dtypes.PRECISION else "float32"
        self.precision = dtypes.PRECISION[self.dtype]
        for name, one in zip(names, inputs, strict=True):
            if isinstance(one, Array) and one.tracked and one.place.device is not first.place.device:
                came = f"is on {one.place.device.name} and requires a gradient"
                raise validate.bad_value(
                    self.name, name, came, f"it on {first.place.device.name}, as the first array is"
                )

        self.kernels = type(self).specialise(given, shapes)
        self.shapes = formula_shapes.of(self.name, names, self.kernels.formula, shapes, self.precision)
        self.numbers = [given[name] for name in self.kernels.formula.numbers]
        return inputs

    def further_slots(self, inputs: Inputs) -> Slots:
        """Those of the inputs that follow the formula's arrays."""
        return ()

    def launch(self, entry: Entry, chosen: str, inputs: Inputs, *last: Any) -> None:
        slots: list[Any] = [*self.shapes.sizes, *self.numbers]
        for value, full in zip(inputs, self.shapes.full, strict=False):
            slots += () if value is None else operands.slots(value, full)
        self.place.kernel(entry, self.dtype, self.precision, chosen)(*slots, *self.further_slots(inputs), *last)

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        inputs = self.here(inputs)
        result = Output(self.name, inputs[self.first], self.shapes.result, self.dtype, out, inputs)
        self.launch(self.kernels.forward, "general", inputs, result.address)
        return result.deliver()

    def possible(self, inputs: Inputs, needs: Sequence[bool]) -> list[bool]:
        """Which of the gradients that are needed exist."""
        triples = zip(needs, self.kernels.has_gradient, inputs, strict=False)
        return [needed and exists and _is_float(value) for needed, exists, value in triples]

    def gradients(
        self, entry: Entry, inputs: Inputs, needs: Sequence[bool], outs: Sequence[Any], slots: Slots, read: Inputs = ()
    ) -> list[Output | None]:
        """Launch an entry that has gradients after these `slots`. `read` is what else it reads."""
        like = inputs[self.first]
        found: list[_Gradient | None] = []
        for at, (value, full, needed) in enumerate(zip(inputs, self.shapes.full, needs, strict=False)):
            out, may_fold = outs[at] if outs else None, at in self.kernels.folded
            found.append(_Gradient(self, like, value, full, out, (*inputs, *read), may_fold) if needed else None)
            slots += () if value is None else found[-1].slots if found[-1] else (0, 0)
        self.launch(
            entry,
            variant(needs),
            inputs,
            *slots,
            *(bool((one := found[at]) and one.folds) for at in self.kernels.folded),
        )
        return [one.finish() if one else None for one in found]

    def _from_upstream(
        self, upstream: Any, inputs: Inputs, needs: Sequence[bool], outs: Sequence[Any] = ()
    ) -> tuple[Any, ...]:
        upstream, inputs = self.take("grad_output", upstream), self.here(inputs)
        if not any(needs := self.possible(inputs, needs)):
            return (None,) * len(needs)
        slots = operands.slots(upstream, self.shapes.result, () if self.reduced or not self.shapes.result else None)
        return tuple(
            one and one.deliver()
            for one in self.gradients(self.kernels.gradient, inputs, needs, outs, slots, (upstream,))
        )

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        inputs = saved()
        found = self._from_upstream(grad_output, inputs, needs)
        if not under_tracer.get():
            return found
        # A tracer expects an array where a manual gradient gives None.
        missing = [needed and one is None for needed, one in zip(needs, found, strict=True)]
        return tuple(self._zeros(inputs, at) if missing[at] else one for at, one in enumerate(found))

    def _zeros(self, inputs: Inputs, at: int) -> Any:
        inputs = self.here(inputs)
        return _Gradient(self, inputs[self.first], inputs[at], (0, *inputs[at].shape), None, ()).finish().deliver()

    def wanted(self, needs: Any, out: Any) -> tuple[list[bool], tuple[Any, ...]]:
        """A companion's ``needs`` and ``out``, checked."""
        count = self.differentiable
        out = (out,) if count == 1 and adapters.is_array(out) else out
        purpose = f"the gradient{'s' * (count > 1)} of {', '.join(self.inputs[:count])}"
        return needs_and_outs(self.name, (True,) * count if needs is None else needs, out, count, purpose)

    def gradient(self, inputs: Inputs, out: Any, grad_output: Any, *, needs: Sequence[bool] | None = None) -> Any:
        upstream = validate.grad_output(self.name, grad_output, () if self.reduced else self.shapes.result)
        return self._from_upstream(upstream, inputs, *self.wanted(needs, out))

    def early_again(self, scale: float, inputs: Inputs, needs: Sequence[bool]) -> Sequence[Array | None]:
        raise AssertionError("only a loss takes its gradients early")


class FormulaLoss(FormulaCall):
    """One call of a formula that is a loss."""

    rounds_differently = True

    def prepare(
        self,
        /,
        *,
        sample_weight: Operand | None = None,
        reduction: Reduction = "none",
        normalizer: Single | None = None,
        **given: Any,
    ) -> Inputs:
        self.reduced = reduction != "none"
        inputs = list(super().prepare(**given))
        if self.dtype in dtypes.HALVES and not (self.reduced or self.is_companion):
            inputs[self.first] = adapters.autocast(inputs[self.first], "float32")
            self.dtype = inputs[self.first].dtype
        self.rescale = self.kernels.rescale
        if sample_weight is not None:
            validate.broadcasts(self.name, "sample_weight", sample_weight, self.shapes.result)
        if normalizer is None:
            normalizer = float(math.prod(self.shapes.result)) if reduction == "mean" else 1.0
        return [*inputs, 1.0 if sample_weight is None else sample_weight, normalizer]

    def further_slots(self, inputs: Inputs) -> Slots:
        return *operands.slots(inputs[-2], self.shapes.result), *operands.slots(inputs[-1], (), ())

    def _loss(self, inputs: Inputs, out: Any) -> tuple[Output, Slots]:
        """Where the loss goes, and the slots for an unreduced and a reduced one."""
        shape, dtype = ((), self.precision) if self.reduced else (self.shapes.result, self.dtype)
        loss = Output(self.name, inputs[self.first], shape, dtype, out, inputs)
        return loss, (0, loss.address) if self.reduced else (loss.address, 0)

    def _is_early(self, inputs: Inputs, needs: Sequence[bool]) -> bool:
        is_alike = all(value.dtype == self.dtype for value, needed in zip(inputs, needs, strict=False) if needed)
        return (
            self.reduced
            and self.may_be_early(self.dtype)
            and any(needs)
            and is_alike
            and self.kernels.formula.is_linear
        )

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        needs = self.possible(inputs, [for_backward and isinstance(one, Array) and one.tracked for one in inputs])
        inputs = self.here(inputs)
        loss, results = self._loss(inputs, out)
        if self._is_early(inputs, needs):
            found = self.gradients(self.kernels.both, inputs, needs, (), (*constant(1.0), *results))
            self.early = [[one.finish() if one else None for one in found]]
        else:
            self.launch(self.kernels.forward, "general", inputs, *results)
        return loss.deliver()

    def early_again(self, scale: float, inputs: Inputs, needs: Sequence[bool]) -> Sequence[Array | None]:
        found = self.gradients(self.kernels.both, inputs, self.possible(inputs, needs), (), (*constant(scale), 0, 0))
        return [one.finish() if one else None for one in found]

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        if self.early is not None:
            return self.scale_early(grad_output, saved, needs)
        inputs = saved()
        # Where the forward pass has kept nothing, the same two steps lead to the same bits as if it had.
        is_early = self._is_early(inputs, self.possible(inputs, needs))
        return (self.scale_early if is_early else super().backward)(grad_output, lambda: inputs, needs)

    def both(self, inputs: Inputs, out: Any, *, grad_scale: Single = 1.0, needs: Sequence[bool] | None = None) -> Any:
        scale, inputs, (wanted, outs) = self.take("grad_scale", grad_scale), self.here(inputs), self.wanted(needs, out)
        if not any(wanted := self.possible(inputs, wanted)):
            return self.forward(inputs), (None,) * len(wanted)
        loss, results = self._loss(inputs, None)
        found = self.gradients(
            self.kernels.both, inputs, wanted, outs, (*operands.slots(scale, (), ()), *results), (scale,)
        )
        return loss.deliver(), tuple(one and one.deliver() for one in found)
