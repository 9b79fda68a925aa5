"""`Call`: one call of an operator, as autograd and the tracers see it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

from tvmops.arrays import device, validate
from tvmops.arrays.array import Array, Inputs, Shape
from tvmops.arrays.context import under_tracer
from tvmops.errors import BadValueError
from tvmops.runtime.places import Place

#: Gives the inputs of the forward pass again, which takes some microseconds.
Saved: TypeAlias = Callable[[], Inputs]


def with_gradient(results: Any, without_gradient: frozenset[str]) -> Any:
    """The part of a function's results that has a gradient: the first of a tuple, or some of a dict.

    The upstream gradient has the same form, but may lack any name of a dict.
    """
    if isinstance(results, dict):
        return {name: one for name, one in results.items() if name not in without_gradient}
    return results[0] if isinstance(results, tuple) else results


class Call(abc.ABC):
    """The checked options and shapes of one call. It holds none of the inputs, so that autograd decides their life.

    A subclass has a method ``prepare``, which takes the operator's arguments and returns the inputs.
    """

    place: Place
    #: The names of the inputs. The first `differentiable` of them have a gradient.
    inputs: tuple[str, ...]
    differentiable = 1
    #: Whether `backward` reads the inputs.
    reads_inputs: ClassVar[bool] = True
    #: Whether it writes to its inputs.
    is_in_place: ClassVar[bool] = False
    #: Whether `forward` may round its result differently when it is `for_backward`.
    rounds_differently: ClassVar[bool] = False
    #: Whether `forward` leaves more for `backward` than the `residuals` and `early`.
    keeps_more: ClassVar[bool] = False
    #: Where the result is a dict: the option that lists its names, and those that have no gradient.
    named_by: ClassVar[str] = ""
    without_gradient: ClassVar[frozenset[str]] = frozenset()
    #: The module of `tvmops.sharding` that takes its calls on sharded tensors, if one does.
    sharding: ClassVar[str] = ""
    #: What the forward pass has left for `backward`, which must also work without them.
    residuals: tuple[Array, ...] = ()
    #: Where `forward` has taken the gradients too: a list that holds them until the first backward pass takes them.
    #: `backward` then gets its upstream gradient, which is one value on the host, as a float.
    early: list[Sequence[Array | None]] | None = None
    #: The order in which kernels take the first input's axes, where that spares a copy. No residual depends on it.
    order: Shape | None = None

    def __init__(self, name: str, target: Any, is_companion: bool) -> None:
        #: The function that the user called, for messages.
        self.name = name
        self.target, self.is_companion = target, is_companion

    def copy(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__.copy()
        return other

    def locate(self, name: str, first: Array) -> None:
        """Find the call's place from its first array, the argument `name`."""
        self.place = validate.place(self.name, self.target, name, first)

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

    def scale_in_place(
        self, upstream: float, residuals: Sequence[Any], gradients: Sequence[tuple[str, int, Any]]
    ) -> bool:
        """Finish `early` gradients, each given by its type, size and address, unless that would lose accuracy.

        `residuals` are the addresses of those.
        """
        return False

    @abc.abstractmethod
    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        """The user's result."""

    @abc.abstractmethod
    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        """The gradients of the differentiable inputs, or None where one is not needed."""
