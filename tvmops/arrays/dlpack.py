"""The arrays of any other library that speaks DLPack. Those on CUDA go on to `cuda_dlpack`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tvmops import dtypes
from tvmops.arrays import capsules, ndarray
from tvmops.arrays.array import Array, Framework, Shape, allocate
from tvmops.errors import BadTypeError, BadValueError
from tvmops.runtime.places import Place

_SELF = cast(Framework, sys.modules[__name__])


class _Retyped:
    """Passes on an array's capsule with one type code in place of another, since NumPy's DLPack lacks bfloat16."""

    def __init__(self, source: Any, old: int, new: int) -> None:
        self._source, self._old, self._new, self.changed, self.flags = source, old, new, False, 0

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        tensor, self.flags = capsules.contents(capsule)
        if tensor.code == self._old:
            tensor.code, self.changed = self._new, True
        return capsule


class _Foreign(NamedTuple):
    original: Any
    values: NDArray[Any]


def wrap(original: Any) -> Array:
    """`original` as an `Array`, without a copy."""
    kind, number = original.__dlpack_device__() if hasattr(original, "__dlpack_device__") else (capsules.CPU, 0)
    if kind in (capsules.CUDA, capsules.CUDA_MANAGED):
        from tvmops.arrays import cuda_dlpack

        return cuda_dlpack.wrap(original, int(number))
    if kind not in (capsules.CPU, capsules.CUDA_HOST):
        raise BadValueError(f"is on a device of DLPack type {int(kind)}; expected the host or a CUDA device")
    exporter = _Retyped(original, capsules.BFLOAT, capsules.UINT)
    try:
        values = np.from_dlpack(cast(Any, exporter))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BadTypeError(f"cannot be read through DLPack ({error}); expected an array of real numbers") from error
    if exporter.flags & capsules.IS_COPIED:
        values.flags.writeable = False
    values = values.view(dtypes.NUMPY["bfloat16"]) if exporter.changed else values
    return ndarray.wrap(values, _SELF, _Foreign(original, values))


def wrap_paddle(tensor: Any) -> Array:
    """`wrap` for Paddle, whose custom autograd layers crash in a second backward pass and are not used."""
    if not tensor.stop_gradient and sys.modules["paddle"].is_grad_enabled():
        raise BadValueError(
            "is a Paddle tensor that requires a gradient, which tvmops does not record for Paddle; "
            "expected its detach(), with the gradient taken from the operator's _grad function"
        )
    return wrap(tensor.detach())


def view(array: Array) -> NDArray[Any]:
    values: NDArray[Any] = array.owner.values
    return values


def empty(shape: Shape, dtype: str, like: Array) -> Array:
    values = allocate(shape, dtype)
    return ndarray.wrap(values, _SELF, _Foreign(like.owner.original, values))


def result(array: Array) -> Any:
    """An array of the original's library, or of NumPy where that library has no ``from_dlpack``."""
    original, values = array.owner
    library = capsules.library_of(original)
    if not hasattr(library, "from_dlpack") or library is np:
        return values
    return library.from_dlpack(
        _Retyped(values.view(np.uint16), capsules.UINT, capsules.BFLOAT) if array.dtype == "bfloat16" else values
    )


def mark_written(owners: Sequence[Any], place: Place) -> None:
    """DLPack has no way to tell the owner."""
