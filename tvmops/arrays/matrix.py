"""Arrays as the factors of a matrix product."""

from __future__ import annotations

import math
from typing import NamedTuple

from tvmops.arrays import adapters, validate
from tvmops.arrays.array import Array
from tvmops.runtime.places import Address


class Matrix(NamedTuple):
    """Contiguous elements, in either order."""

    address: Address
    rows: int
    columns: int
    column_major: bool

    def transposed(self) -> Matrix:
        return Matrix(self.address, self.columns, self.rows, not self.column_major)


def of(array: Array, split: int) -> Matrix:
    """`array` with the axes before `split` as rows. It is copied only if it is in neither order."""
    rows, columns = math.prod(array.shape[:split]), math.prod(array.shape[split:])
    if array.address is None and (address := array.column_major(split)) is not None:
        return Matrix(address, rows, columns, True)
    return Matrix(array.contiguous(), rows, columns, False)


def beside(function: str, name: str, value: Array, x: Array) -> Array:
    """An argument that must be on the device of the first one, `x`, if it requires a gradient."""
    array = adapters.autocast(value, "lower")
    if array.tracked and array.place.device is not x.place.device:
        came = f"is on {array.place.device.name} and requires a gradient"
        raise validate.bad_value(function, name, came, f"it on {x.place.device.name}, as x is")
    return array


def other_factor(function: str, name: str, value: Array, x: Array) -> Array:
    """`beside`, for one that must have the type of x too."""
    if (array := beside(function, name, value, x)).dtype != x.dtype:
        raise validate.bad_type(function, name, f"holds {array.dtype}", f"{x.dtype}, as x does")
    return array
