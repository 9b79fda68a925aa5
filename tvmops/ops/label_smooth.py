"""Label smoothing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tvmops import dtypes, frameworks
from tvmops.frameworks.array import Array
from tvmops.frameworks.call import Call, Inputs, Saved
from tvmops.frameworks.public import public
from tvmops.ops import checks, operands
from tvmops.ops.output import Output
from tvmops.runtime.spec import Entry, Kind, params, sizes

_SHARED = (*sizes("size"), *params(Kind.NUMBER, "epsilon"))
_entry = functools.partial(Entry, "label_smooth", domain=lambda *_: {"epsilon": ((0, 1),)})
ENTRIES = _FORWARD, _GRADIENT = (
    _entry("forward", (*_SHARED, *params(Kind.OPERAND, "x prior"), *params(Kind.ARRAY, "smoothed"))),
    _entry("gradient", (*_SHARED, *params(Kind.OPERAND, "grad_output"), *params(Kind.ARRAY, "dx"))),
)


class _Smooth(Call):
    inputs = ("x", "prior_dist")
    reads_inputs = False

    def __init__(self, name: str, first: str, array: Array, epsilon: Any, target: Any) -> None:
        self.name, self.place = name, checks.place(name, target, first, array)
        self.epsilon = checks.number(name, "epsilon", epsilon, 0, 1)

    def launch(self, entry: Entry, inputs: Inputs, out: Any) -> Any:
        first = inputs[0]
        dtype = first.dtype if first.dtype in dtypes.FLOATS else "float32"
        result = Output(self.name, first, first.shape, dtype, out, inputs, first)
        given = [slot for value in inputs for slot in operands.slots(value, first.shape)]
        self.place.kernel(entry, dtype, dtypes.PRECISION[dtype])(first.size, self.epsilon, *given, result.address)
        return result.deliver()

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        return self.launch(_FORWARD, self.here(inputs), out)

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        return (self.gradient(grad_output, None),)

    def gradient(self, grad_output: Array, out: Any) -> Any:
        return self.launch(_GRADIENT, (self.take("grad_output", grad_output),), out)


@public
def label_smooth(
    x: Any, prior_dist: Any = None, *, epsilon: float = 0.1, target: str | None = None, out: Any = None
) -> Any:
    """``(1-ε)·x + ε·prior``, in the shape of x.

    `prior_dist` broadcasts to x, and is ``1 / x.shape[-1]`` by default. Integer or bool labels give float32.

    >>> label_smooth([[0, 1, 0, 0]], epsilon=0.2)
    array([[0.05, 0.85, 0.05, 0.05]], dtype=float32)
    """
    labels = frameworks.wrap("label_smooth", "x", x)
    call = _Smooth("label_smooth", "x", labels, epsilon, target)
    if prior_dist is not None:
        prior = checks.operand(call.name, "prior_dist", prior_dist)
        checks.broadcasts(call.name, "prior_dist", prior, labels.shape)
    elif labels.shape:
        prior = 1 / max(labels.shape[-1], 1)
    else:
        raise checks.bad_value(call.name, "x", "has no axes", "a last axis of classes, or a prior_dist")
    return frameworks.run(call, (labels, prior), out)


@public
def label_smooth_grad(grad_output: Any, *, epsilon: float = 0.1, target: str | None = None, out: Any = None) -> Any:
    """The gradient of `label_smooth` by x: ``(1-ε)·grad_output``.

    >>> label_smooth_grad([1.0, -2.0], epsilon=0.25)
    array([ 0.75, -1.5 ])
    """
    upstream = frameworks.wrap("label_smooth_grad", "grad_output", grad_output)
    call = _Smooth("label_smooth_grad", "grad_output", upstream, epsilon, target)
    frameworks.refuse_tracked(call.name, ("grad_output",), (upstream,))
    return call.gradient(upstream, out)
