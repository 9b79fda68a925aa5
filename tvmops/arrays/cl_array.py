"""PyOpenCL's arrays. Imported only once the user has passed one."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, cast

import pyopencl as cl
import pyopencl.array

from tvmops import dtypes
from tvmops.arrays.array import Array, Framework, Shape
from tvmops.arrays.device import DeviceArray
from tvmops.errors import BadTypeError, BadValueError
from tvmops.runtime.opencl import Queue
from tvmops.runtime.places import Place, Pointer

_SELF = cast(Framework, sys.modules[__name__])


def _start(values: Any) -> Pointer:
    """The first element. A sub-buffer is named through its parent, so that overlaps show."""
    data = values.base_data
    if isinstance(data, cl.MemoryObjectHolder) and (parent := data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)):
        return Pointer(parent, data.get_info(cl.mem_info.OFFSET) + values.offset)
    return Pointer(data, values.offset)


def wrap(values: Any) -> Array:
    """`values` as an `Array`, on its own queue and after its pending events."""
    if values.queue is None:
        raise BadValueError("has no queue; expected one that has, such as its with_queue(queue)")
    if values.dtype.name not in dtypes.CODE or not values.dtype.isnative:
        raise BadTypeError(f"holds {values.dtype}; expected real numbers in the machine's byte order")
    queue, data = Queue(values.queue), values.base_data
    queue.wait_for(values.events)
    writable = not (isinstance(data, cl.MemoryObjectHolder) and data.flags & cl.mem_flags.READ_ONLY)
    return DeviceArray(_SELF, values, values.shape, values.dtype.name, queue, _start(values), values.strides, writable)


def empty(shape: Shape, dtype: str, like: Array) -> Array:
    assert isinstance(like.place, Queue)
    values = pyopencl.array.empty(like.place.queue, shape, dtypes.NUMPY[dtype], allocator=like.owner.allocator)
    return DeviceArray(_SELF, values, shape, dtype, like.place, _start(values))


def result(array: Array) -> Any:
    mark_written([array.owner], array.place)
    return array.owner


def mark_written(owners: Sequence[Any], place: Place) -> None:
    assert isinstance(place, Queue)
    for owner in owners:
        for event in place.events:
            owner.add_event(event)
