"""`Call`: what autograd needs of an operator."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from tvmops.errors import BadValueError
from tvmops.frameworks import device
from tvmops.frameworks.array import Array, Shape
from tvmops.runtime.places import Place

#: The array arguments of a call. An optional one may be a plain number, or absent.
Inputs: TypeAlias = Sequence[Any]
#: Gives the inputs of the forward pass again, which takes some microseconds.
Saved: TypeAlias = Callable[[], Inputs]
#: Whether the call is part of a traced program. Its backward pass then runs on a new `Call`, which is given the
#: `Call.residuals` and must leave them unchanged.
under_tracer = ContextVar("under_tracer", default=False)


class Traced(Exception):
    """An argument has no values yet. The call begins again in `tracer`, a module of this package."""

    def __init__(self, tracer: str) -> None:
        self.tracer = tracer


class Call(abc.ABC):
    """The checked options and shapes of one call. It holds none of the inputs, so that autograd decides their life."""

    #: The function that the user called, for messages.
    name: str
    place: Place
    #: The names of the inputs. The first `differentiable` of them have a gradient.
    inputs: tuple[str, ...]
    differentiable = 1
    #: Whether `backward` reads the inputs.
    reads_inputs = True
    #: Whether `backward` would rather have its upstream gradient, which is one value on the host, as a float.
    takes_number = False
    #: Whether `forward` may round its result differently when it is `for_backward`.
    rounds_differently = False
    #: What the forward pass has left for `backward`, which must also work without them.
    residuals: tuple[Array, ...] = ()
    #: The order in which kernels take the first input's axes, where that spares a copy. No residual depends on it.
    order: Shape | None = None

    def keep(self, like: Array, shape: Shape, dtype: str) -> Array:
        """Add a new array to the `residuals`. A tracer must see it, so there it is of the kind of the input `like`."""
        traced = under_tracer.get()
        array = like.framework.empty(shape, dtype, like) if traced else device.scratch(self.place, shape, dtype)
        self.residuals += (array,)
        return array

    def take(self, name: str, value: Any) -> Any:
        """The argument `name`, as kernels in the call's place can read it."""
        if not isinstance(value, Array) or value.place is self.place:
            return value
        try:
            return device.take(self.place, value)
        except BadValueError as error:
            raise BadValueError(f"{self.name}: {name} {error}") from None

    def here(self, inputs: Inputs) -> Inputs:
        """`take` for each input."""
        for value in inputs:
            if isinstance(value, Array) and value.place is not self.place:
                return [self.take(name, value) for name, value in zip(self.inputs, inputs, strict=True)]
        return inputs

    @abc.abstractmethod
    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        """The user's result."""

    @abc.abstractmethod
    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        """The gradients of the differentiable inputs, or None where one is not needed."""
