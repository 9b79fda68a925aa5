"""`StandIn`: the framework of arrays that no user holds, when a tracer or a rehearsal makes a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from tvmops.arrays import device
from tvmops.arrays.array import NUMPY, Array, Inputs, Shape
from tvmops.runtime.places import Place
from tvmops.tracing.call import Call


class StandIn:
    """Its results are `Array` objects themselves, and its autograd leaves both passes to the caller."""

    def view(self, array: Array) -> NDArray[Any]:
        return NUMPY.view(array)

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        array = device.scratch(like.place, shape, dtype)
        array.framework = self
        return array

    def result(self, array: Array) -> Array:
        return array

    def mark_written(self, owners: Sequence[Any], place: Place) -> None:
        """A tracer knows from the operator's declaration what it writes."""

    def record(self, call: Call, inputs: Inputs) -> Passes:
        return Passes(call, inputs)


class Passes:
    """What a function gives in place of its result, if an input requires a gradient."""

    def __init__(self, call: Call, inputs: Inputs) -> None:
        self.call, self._inputs = call, inputs

    def forward(self, for_backward: bool = True) -> Any:
        return self.call.forward(self._inputs, None, for_backward)

    def backward(self, upstream: Any) -> tuple[Any, ...]:
        needs = [isinstance(value, Array) and value.tracked for value in self._inputs[: self.call.differentiable]]
        return self.call.backward(upstream, lambda: self._inputs, needs)
