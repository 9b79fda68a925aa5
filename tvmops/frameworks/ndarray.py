"""NumPy arrays, and whatever NumPy can convert."""

from __future__ import annotations

import math
import sys
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tvmops import dtypes
from tvmops.errors import BadTypeError
from tvmops.frameworks.array import Array, Framework, Shape
from tvmops.runtime import pool

FRAMEWORK = cast(Framework, sys.modules[__name__])
_NAMES = {dtype: name for name, dtype in dtypes.NUMPY.items()}


def wrap(values: NDArray[Any], framework: Framework = FRAMEWORK, owner: Any = None) -> Array:
    """`values` as an `Array`. The errors leave out the operator and the argument, which the caller adds."""
    dtype, flags = _NAMES.get(values.dtype), values.flags
    if dtype is None and values.dtype.name == "bfloat16" and values.dtype == dtypes.NUMPY["bfloat16"]:
        dtype = _NAMES[values.dtype] = "bfloat16"
    is_plain = dtype is not None and flags.aligned
    dtype = dtype or values.dtype.name
    if dtype not in dtypes.CODE:
        raise BadTypeError(f"holds {dtype}; expected real numbers")
    strides = None if flags.c_contiguous else values.strides
    start = values.__array_interface__["data"][0] if is_plain else None
    return Array(framework, values if owner is None else owner, values.shape, dtype, start, False, strides)


def allocate(shape: Shape, dtype: str) -> NDArray[Any]:
    """A new NumPy array, from the pool if it is large."""
    size = math.prod(shape) * dtypes.ITEMSIZE[dtype]
    if size < pool.SMALLEST:
        return np.empty(shape, dtypes.NUMPY[dtype])
    return pool.empty(size).view(dtypes.NUMPY[dtype]).reshape(shape)


def view(array: Array) -> NDArray[Any]:
    values: NDArray[Any] = array.owner
    return values


def empty(shape: Shape, dtype: str, like: Array | None = None) -> Array:
    return wrap(allocate(shape, dtype))


def result(array: Array) -> Any:
    return array.owner


def mark_written(array: Array) -> None:
    """NumPy keeps no record of writes."""
