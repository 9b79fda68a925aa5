"""NumPy arrays, and whatever NumPy can convert."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops import dtypes
from tvmops.arrays.array import NUMPY, Array, Framework, address_of, allocate
from tvmops.arrays.context import Library, libraries
from tvmops.errors import BadTypeError
from tvmops.runtime import pool

_NAMES = {dtype: name for name, dtype in dtypes.NUMPY.items()}


def wrap(values: NDArray[Any], framework: Framework = NUMPY, owner: Any = None) -> Array:
    """`values` as an `Array`. The errors leave out the operator and the argument, which the caller adds."""
    dtype, flags = _NAMES.get(values.dtype), values.flags
    if dtype is None and values.dtype.name == "bfloat16" and values.dtype == dtypes.NUMPY["bfloat16"]:
        dtype = _NAMES[values.dtype] = "bfloat16"
    is_plain = dtype is not None and flags.aligned
    dtype = dtype or values.dtype.name
    if dtype not in dtypes.CODE:
        raise BadTypeError(f"holds {dtype}; expected real numbers")
    strides = None if flags.c_contiguous else values.strides
    start = address_of(values) if is_plain else None
    return Array(framework, values if owner is None else owner, values.shape, dtype, start, False, strides)


def _guard(arrays: Sequence[NDArray[Any]]) -> Callable[..., bool]:
    def outline(given: Sequence[Any]) -> list[Any]:
        return [
            type(values) is np.ndarray and (values.dtype, values.shape, values.strides, values.flags.writeable)
            for values in given
        ]

    expected = outline(arrays)
    return lambda *given: outline(given) == expected


def _maker(like: NDArray[Any]) -> Callable[[], Any]:
    if like.nbytes < pool.SMALLEST:
        return functools.partial(np.empty, like.shape, like.dtype)
    return functools.partial(allocate, like.shape, like.dtype.name)


libraries[np.ndarray] = Library(_guard, address_of, lambda _: False, _maker)
