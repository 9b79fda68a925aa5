"""Checked arguments in the forms that kernels read."""

from __future__ import annotations

from typing import Any

from tvmops.arrays import adapters, validate
from tvmops.arrays.array import Array, Shape, Slots, constant
from tvmops.arrays.context import under_tracer
from tvmops.arrays.device import Mirror, ones
from tvmops.arrays.strides import permuted
from tvmops.runtime import places
from tvmops.runtime.places import Place


def full_grad_output(function: str, value: Any, place: Place, shape: Shape, dtype: str) -> tuple[Array, float]:
    """The upstream gradient as an array of `shape` and `dtype`, and a factor on it.

    One number becomes the factor, so that a half type never has to hold it.
    """
    given = validate.grad_output(function, value, shape)
    if isinstance(given, Array) and not given.shape and under_tracer.get() and isinstance(place, places.AbsentDevice):
        given = 1.0
    if not isinstance(given, Array) or (given.place is places.HOST and not given.shape):
        return ones(place, dtype).broadcast_to(shape), float(given.view()) if isinstance(given, Array) else given
    given = given if given.dtype == dtype else adapters.autocast(given, "lower")
    if given.dtype != dtype:
        raise validate.bad_type(function, "grad_output", f"holds {given.dtype}", f"{dtype}, as x does")
    return given if given.shape == shape else given.broadcast_to(shape), 1.0


def slots(value: Array | float, shape: Shape, read_as: Shape | None = None) -> Slots:
    """The slots of a checked operand."""
    if not isinstance(value, Array):
        return constant(value)
    if type(value) is Mirror and value.size == 1:
        # As an argument of the kernel it needs no copy, which would stall the stream.
        return constant(float(value.host.view().reshape(())))
    return value.operand(shape, read_as)


def slots_in_order(value: Array | float, shape: Shape, order: Shape | None) -> Slots:
    """`slots`, for a kernel that takes the axes of `shape` in `order`."""
    if order is None or not isinstance(value, Array):
        return slots(value, shape)
    return slots(value.permuted(order), permuted(shape, order))
