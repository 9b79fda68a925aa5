"""What the sigmoid losses share: their labels, weights and reductions, and their passes."""

from __future__ import annotations

import abc
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tvmops import dtypes, frameworks
from tvmops.frameworks import device
from tvmops.frameworks.array import Array, Slots, constant
from tvmops.frameworks.call import Call, Inputs, Saved
from tvmops.ops import checks
from tvmops.ops.output import Output
from tvmops.runtime.places import HOST, Address
from tvmops.runtime.spec import Domain, Entry, Kind, Param, params, sizes

_SHARED = (
    *sizes("rows classes"),
    *params(Kind.INTEGER, "dense ignore_index ignores counted"),
    *params(Kind.ARRAY, "logits"),
    *params(Kind.OPERAND, "labels sample_weight normalizer"),
)
_LOSS = params(Kind.ARRAY, "losses reduced divisor")
_DLOGITS = params(Kind.ARRAY, "dlogits")
_ONE = constant(1.0)
#: From here on, float32 cannot tell neighbouring integers apart.
_EXACT_INTEGERS = 2**24
_MOST_CLASSES = 2**31 - 65
#: The types whose gradient may be rounded before the upstream gradient scales it.
_EARLY_TYPES = {"float32": ctypes.c_float, "float64": ctypes.c_double}
#: A factor outside this range could bring a gradient that has underflowed or overflowed back into view.
_FACTORS = (2.0**-30, 2.0**30)


class Entries(NamedTuple):
    """The passes of a loss. Dense labels have `classes` 1. With `counted`, the count replaces `normalizer`."""

    forward: Entry
    gradient: Entry
    both: Entry
    rescale: Entry


def entries(
    operator: str,
    own: tuple[Param, ...],
    variants: tuple[str, ...],
    wide: tuple[str, ...],
    own_domain: Callable[[str, str], Domain] = lambda *_: {},
) -> Entries:
    """The entries of a loss that has the parameters `own` besides the shared ones."""

    def domain(precision: str, variant: str) -> Domain:
        if variant.startswith("class"):
            return {"dense": ((0, 0),), "classes": ((0, _MOST_CLASSES),), **own_domain(precision, variant)}
        exact = {} if precision == "float64" else {"ignore_index": ((1 - _EXACT_INTEGERS, _EXACT_INTEGERS - 1),)}
        return {"dense": ((1, 1),), "classes": ((1, 1),), **exact, **own_domain(precision, variant)}

    ends = {
        "forward": _LOSS,
        "gradient": (*params(Kind.OPERAND, "grad_output"), *_DLOGITS),
        "both": (*params(Kind.OPERAND, "grad_scale"), *_LOSS, *_DLOGITS),
    }
    passes = [
        Entry(operator, step, (*_SHARED, *own, *end), variants, wide, domain=domain) for step, end in ends.items()
    ]
    scaling = (*sizes("size"), *params(Kind.NUMBER, "factor"), *_DLOGITS)
    return Entries._make([*passes, Entry(operator, "rescale", scaling, types=tuple(_EARLY_TYPES), targets=("llvm",))])


def _is_dense(function: str, logits: Array, labels: Array, label_kind: Any) -> bool:
    shape = logits.shape
    kind = label_kind if label_kind is None else checks.choice(function, "label_kind", label_kind, ("class", "dense"))
    if labels.shape == shape and kind != "class":
        return True
    if not shape or labels.shape != shape[:-1] or kind == "dense":
        forms = {"dense": f"{shape} for dense labels", "class": f"{shape[:-1]} for class labels"}
        expected = " or ".join(text for form, text in forms.items() if kind in (None, form))
        if not shape and kind == "class":
            raise checks.bad_value(function, "logits", "has no axes", "a last axis of classes")
        raise checks.bad_value(function, "labels", f"has shape {labels.shape}", expected)
    if shape[-1] == 1 and kind is None:
        raise checks.bad_value(
            function,
            "labels",
            f"has shape {labels.shape}, which is ambiguous with a single class",
            f'label_kind="class" (0 is foreground, 1 background) or dense labels of shape {shape} (1 is foreground)',
        )
    if labels.dtype not in dtypes.INTEGERS and labels.size:
        raise checks.bad_type(function, "labels", f"holds {labels.dtype}", "integers, since its shape makes it classes")
    if shape[-1] > _MOST_CLASSES:
        raise checks.bad_value(function, "logits", f"has {shape[-1]} classes", f"at most {_MOST_CLASSES:,}")
    return False


class SigmoidLoss(Call):
    """One call of a sigmoid loss. Its inputs are logits, labels, sample_weight, normalizer and one of its own."""

    entries: Entries
    #: The divisor that the forward pass found, which spares backward from counting again.
    _divisor: Array | float | None = None
    #: The gradient for an upstream gradient of 1, from the forward pass until the first backward pass takes it.
    _early: list[Output] | None = None

    def check(
        self,
        name: str,
        logits: Any,
        labels: Any,
        sample_weight: Any,
        ignore_index: Any,
        label_kind: Any,
        reduction: Any,
        normalizer: Any,
        target: Any,
    ) -> list[Any]:
        """Check the shared arguments, and return the shared inputs."""
        self.reduced = checks.choice(name, "reduction", reduction, ("none", "sum", "mean")) != "none"
        logits, labels = checks.floats(name, "logits", logits), frameworks.wrap(name, "labels", labels)
        self.name, self.place = name, checks.place(name, target, "logits", logits)
        # A reduced loss is float32 as it is, and the companions give a gradient in the type of the logits.
        if logits.dtype in dtypes.HALVES and not self.reduced and name == self.entries.forward.operator:
            logits = frameworks.autocast(logits, "float32")
        self.shape, self.dtype = logits.shape, logits.dtype
        self.dense = _is_dense(name, logits, labels, label_kind)
        self.ignore_index = None if ignore_index is None else checks.integer(name, "ignore_index", ignore_index)
        self.counted = normalizer is None and reduction == "mean"
        self.variant = "dense" if self.dense else "class"
        wide = self.dense and (labels.dtype == "float64" or abs(self.ignore_index or 0) >= _EXACT_INTEGERS)
        self.precision = "float64" if wide else dtypes.PRECISION[self.dtype]

        self.weight_shape = None
        if sample_weight is not None:
            sample_weight = checks.operand(name, "sample_weight", sample_weight)
            if not self.dense and isinstance(sample_weight, Array) and sample_weight.shape == labels.shape:
                self.weight_shape = (*labels.shape, 1)
            else:
                checks.broadcasts(name, "sample_weight", sample_weight, self.shape)
        normalizer = 1.0 if normalizer is None else checks.single(name, "normalizer", normalizer)
        return [logits, labels, 1.0 if sample_weight is None else sample_weight, normalizer]

    @abc.abstractmethod
    def own_slots(self, own: Any) -> Slots:
        """The slots of the loss's own parameters, given its own input."""

    def _launch(self, entry: Entry, inputs: Inputs, *last: Any) -> None:
        logits, labels, sample_weight, normalizer, own = inputs
        rows, counted = math.prod(labels.shape), self.counted
        if self._divisor is not None:
            normalizer, counted = self._divisor, False
        elif counted and self.ignore_index is None:
            normalizer, counted = rows, False
        if type(labels) is device.Mirror and not self.dense:
            self._check_range(labels.host)
        status = self.place.kernel(entry, self.dtype, self.precision, self.variant)(
            rows,
            1 if self.dense else self.shape[-1],
            self.dense,
            self.ignore_index or 0,
            self.ignore_index is not None,
            counted,
            logits.contiguous(),
            *labels.operand(labels.shape),
            *checks.slots(sample_weight, self.shape, self.weight_shape),
            *checks.slots(normalizer, (), ()),
            *self.own_slots(own),
            *last,
        )
        if status:
            self._check_range(labels)

    def _check_range(self, labels: Array) -> None:
        """Raise for the first class label that is out of range, in an array on the host."""
        classes, values = self.shape[-1], labels.view()
        compared = values.astype(np.int64)
        wrong = ((compared < 0) | (compared > classes)) & (compared != self.ignore_index)
        if not wrong.any():
            return
        position = tuple(np.argwhere(wrong)[0].tolist())
        ignored = "" if self.ignore_index is None else f", or ignore_index ({self.ignore_index})"
        name = f"labels[{', '.join(map(str, position))}]" if position else "labels"
        expected = f"a class from 0 to {classes}, where {classes} is background{ignored}"
        raise checks.bad_value(self.name, name, f"is {values[position]}", expected)

    def _loss(self, inputs: Inputs, out: Any) -> tuple[Output, Address, Address]:
        """Where the loss goes, and the slots for an unreduced and a reduced one."""
        logits = inputs[0]
        if self.reduced:
            loss = Output(self.name, logits, (), dtypes.PRECISION[self.dtype], out, inputs)
            return loss, 0, loss.address
        loss = Output(self.name, logits, self.shape, self.dtype, out, inputs, logits)
        return loss, loss.address, 0

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        inputs = self.here(inputs)
        loss, *results = self._loss(inputs, out)
        if self.place is not HOST:
            kept = device.scratch(self.place, (), "float64") if for_backward and self.counted else None
            self._launch(self.entries.forward, inputs, *results, kept.address if kept else 0)
            self._divisor = kept
            return loss.deliver()
        divisor = ctypes.c_double()
        if for_backward and self.reduced and self.dtype in _EARLY_TYPES:
            # The gradient shares most of its arithmetic with the loss, and scaling it later costs little or nothing.
            # A GPU gains nothing by this: there the passes over memory count, and not the arithmetic.
            self._early = [Output(self.name, inputs[0], self.shape, self.dtype)]
            self._launch(self.entries.both, inputs, *_ONE, *results, ctypes.addressof(divisor), self._early[0].address)
        else:
            self._launch(self.entries.forward, inputs, *results, ctypes.addressof(divisor))
        self._divisor = divisor.value
        return loss.deliver()

    def _gradient(self, upstream: Any, inputs: Inputs, out: Any = None) -> Output:
        upstream, inputs = self.take("grad_output", upstream), self.here(inputs)
        dlogits = Output(self.name, inputs[0], self.shape, self.dtype, out, (*inputs, upstream), inputs[0])
        slots = checks.slots(upstream, self.shape, () if self.reduced or not self.shape else None)
        self._launch(self.entries.gradient, inputs, *slots, dlogits.address)
        return dlogits

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        if self._early is not None:
            factor = _EARLY_TYPES[self.dtype].from_address(cast(int, grad_output.contiguous())).value
            try:
                dlogits = self._early.pop()
            except IndexError:
                dlogits = None
            if _FACTORS[0] <= abs(factor) <= _FACTORS[1]:
                # A second backward pass takes the same two steps, so that it gives the same bits.
                dlogits = dlogits or self._gradient(1.0, saved())
                if factor != 1:
                    rescale = self.place.kernel(self.entries.rescale, self.dtype, self.dtype)
                    rescale(math.prod(self.shape), factor, dlogits.address)
                return (dlogits.deliver(),)
            del dlogits
        return (self._gradient(grad_output, saved()).deliver(),)

    def gradient(self, grad_output: Any, inputs: Inputs, out: Any) -> Any:
        """The result of the loss's ``_grad`` companion."""
        upstream = checks.grad_output(self.name, grad_output, () if self.reduced else self.shape)
        frameworks.refuse_tracked(self.name, ("grad_output", *self.inputs), (upstream, *inputs))
        return self._gradient(upstream, inputs, out).deliver()

    def both(self, grad_scale: Any, inputs: Inputs, out: Any) -> tuple[Any, Any]:
        """The result of the loss's ``_and_grad`` companion."""
        scale = checks.single(self.name, "grad_scale", grad_scale)
        frameworks.refuse_tracked(self.name, ("grad_scale", *self.inputs), (scale, *inputs))
        scale, inputs = self.take("grad_scale", scale), self.here(inputs)
        dlogits = Output(self.name, inputs[0], self.shape, self.dtype, out, (*inputs, scale), inputs[0])
        loss, losses, reduced = self._loss(inputs, None)
        self._launch(self.entries.both, inputs, *checks.slots(scale, (), ()), losses, reduced, 0, dlogits.address)
        return loss.deliver(), dlogits.deliver()
