"""Label smoothing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tvmops import dtypes
from tvmops.arrays import operands, validate
from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.output import Output
from tvmops.formats.spec import Entry, Kind, Usage, params, sizes, usual
from tvmops.lang.field import Field
from tvmops.lang.graph import Graph, Map, Step
from tvmops.lang.vector_math import scaled
from tvmops.ops.declaration import (
    Fraction,
    Operand,
    Values,
    declare,
)
from tvmops.tracing.call import Call, Saved


def _share(fraction: Field, value: Field) -> Field:
    return scaled(fraction.astype(value.dtype), value)


def _forward(graph: Graph) -> list[Step]:
    """``(1-ε)·x + ε·prior``. As an operand, x may hold integers."""
    axes, epsilon = graph.axes("size"), graph.number("epsilon")
    smoothed = _share(1 - epsilon, graph.operand("x", axes)) + _share(epsilon, graph.operand("prior", axes))
    return [Map(axes, {"smoothed": graph.result(smoothed)})]


def _gradient(graph: Graph) -> list[Step]:
    """``(1-ε)·grad_output``."""
    axes = graph.axes("size")
    return [Map(axes, {"dx": graph.result(_share(1 - graph.number("epsilon"), graph.operand("grad_output", axes)))})]


_SHARED = (*sizes("size"), *params(Kind.NUMBER, "epsilon"))
_entry = functools.partial(Entry, "label_smooth", domain=lambda *_: {"epsilon": ((0, 1),)})
_FORWARD = _entry(
    "forward",
    (*_SHARED, *params(Kind.OPERAND, "x prior"), *params(Kind.ARRAY, "smoothed")),
    _forward,
    usages=usual(Usage(single=("prior",))),
)
_GRADIENT = _entry(
    "gradient", (*_SHARED, *params(Kind.OPERAND, "grad_output"), *params(Kind.ARRAY, "dx")), _gradient, usages=usual()
)


class _Smooth(Call):
    inputs, reads_inputs = ("x", "prior_dist"), False

    def prepare(self, x: Values, prior_dist: Operand | None = None, *, epsilon: Fraction = 0.1) -> Inputs:
        """``(1-ε)·x + ε·prior``, in the shape of x.

        `prior_dist` broadcasts to x, and is ``1 / x.shape[-1]`` by default. Integer or bool labels give float32.

        >>> label_smooth([[0, 1, 0, 0]], epsilon=0.2)
        array([[0.05, 0.85, 0.05, 0.05]], dtype=float32)
        """
        self.locate("grad_output" if self.is_companion else "x", x)
        self.epsilon = epsilon
        if prior_dist is not None:
            validate.broadcasts(self.name, "prior_dist", prior_dist, x.shape)
        elif x.shape:
            prior_dist = 1 / max(x.shape[-1], 1)
        elif not self.is_companion:
            raise validate.bad_value(self.name, "x", "has no axes", "a last axis of classes, or a prior_dist")
        return x, prior_dist

    def _launch(self, entry: Entry, inputs: Inputs, out: Any) -> Any:
        first = inputs[0]
        dtype = first.dtype if first.dtype in dtypes.FLOATS else "float32"
        result = Output(self.name, first, first.shape, dtype, out, inputs, first)
        given = [slot for value in inputs for slot in operands.slots(value, first.shape)]
        self.place.kernel(entry, dtype, dtypes.PRECISION[dtype])(first.size, self.epsilon, *given, result.address)
        return result.deliver()

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        return self._launch(_FORWARD, self.here(inputs), out)

    def gradient(self, inputs: Inputs, out: Any, grad_output: Array) -> Any:
        return self._launch(_GRADIENT, (self.take("grad_output", grad_output),), out)

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        return (self.gradient((), None, grad_output),)


label_smooth, label_smooth_grad = declare(
    "label_smooth",
    _Smooth,
    (_FORWARD, _GRADIENT),
    grad="""The gradient of `label_smooth` by x: ``(1-ε)·grad_output``.

    >>> label_smooth_grad([1.0, -2.0], epsilon=0.25)
    array([ 0.75, -1.5 ])
    """,
)
