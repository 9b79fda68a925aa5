"""`DeviceArray`: an array on a device, in any layout. `Mirror`: a host array that a device call copies."""

from __future__ import annotations

import math
from typing import Any

from tvmops import dtypes
from tvmops.arrays import copying
from tvmops.arrays.array import NUMPY, Array, Framework, Shape, Slots, constant, on_host, reach
from tvmops.errors import BadValueError
from tvmops.formats.spec import Operand
from tvmops.runtime.places import HOST, Address, Allocation, Place, Pointer, Stream


class DeviceArray(Array):
    """Its first element is at `start`, and its strides are in bytes. Copies are kernels on its stream."""

    __slots__ = ("_writable", "place")
    place: Stream
    start: Pointer

    def __init__(
        self,
        framework: Framework,
        owner: Any,
        shape: Shape,
        dtype: str,
        place: Stream,
        start: Pointer,
        strides: Shape | None = None,
        writable: bool = True,
        tracked: bool = False,
    ) -> None:
        itemsize = dtypes.ITEMSIZE[dtype]
        if start.offset % itemsize or any(stride % itemsize for stride in strides or ()):
            raise BadValueError("is not aligned to its elements; expected device memory that is")
        super().__init__(framework, owner, shape, dtype, start, tracked, strides)
        self.place, self._writable = place, writable
        if 0 in shape:
            self.address = 0

    @property
    def writable(self) -> bool:
        return self._writable

    def viewed(self, shape: Shape, strides: Shape) -> Array:
        view = DeviceArray(self.framework, self.owner, shape, self.dtype, self.place, self.start, strides)
        view._copies = self._copies
        return view

    def contiguous(self, dtype: str | None = None) -> Address:
        if self.address is not None and dtype in (None, self.dtype):
            return self.address
        copy = scratch(self.place, self.shape, dtype or self.dtype)
        self._copies.append(copy)
        if copy.dtype == self.dtype:
            copy.assign(self)
        else:
            self.place.kernel(copying.CONVERT, copy.dtype, copy.dtype)(
                self.size, *self.operand(self.shape), copy.address
            )
        return copy.contiguous()

    def span(self) -> tuple[int, int, int]:
        return hash(self.start.space), *reach(self.start.offset, self)

    def overlaps(self, other: Array) -> bool:
        if not (isinstance(other, DeviceArray) and self.size and other.size and self.start.space == other.start.space):
            return False
        (_, low, high), (_, other_low, other_high) = self.span(), other.span()
        return low < other_high and other_low < high

    def assign(self, source: Array) -> None:
        if self.size:
            copying.run(self.place.kernel(*copying.form(self.dtype)), source, self)


def scratch(place: Place, shape: Shape, dtype: str) -> Array:
    """A new contiguous array that no user will see."""
    if not isinstance(place, Stream):
        return on_host(shape, dtype)
    size = math.prod(shape) * dtypes.ITEMSIZE[dtype]
    memory = place.allocate(size) if size else Allocation(Pointer(None, 0), None)
    return DeviceArray(NUMPY, memory, shape, dtype, place, memory.pointer)


def ones(place: Place, dtype: str) -> Array:
    """An array without axes that holds 1."""
    one = scratch(place, (), dtype)
    if place is HOST:
        one.view()[...] = 1
    else:
        place.kernel(copying.CONVERT, dtype, dtypes.PRECISION[dtype])(1, *constant(1), one.address)
    return one


class Mirror(Array):
    """It copies `host` to the device in the form that a kernel asks for."""

    __slots__ = ("host", "place")
    place: Stream

    def __init__(self, host: Array, place: Stream) -> None:
        super().__init__(host.framework, host.owner, host.shape, host.dtype, None)
        self.host, self.place = host, place

    @property
    def strides(self) -> Shape:
        return self.host.strides

    def _uploaded(self, address: Address, count: int, dtype: str) -> Address:
        assert isinstance(address, int)
        if not self.size:
            return 0
        copy = self.place.upload(address, count * dtypes.ITEMSIZE[dtype])
        self._copies.append(copy)
        return copy.pointer

    def contiguous(self, dtype: str | None = None) -> Address:
        return self._uploaded(self.host.contiguous(dtype), self.size, dtype or self.dtype)

    def column_major(self, split: int) -> Address | None:
        address = None if self.host.address is not None else self.host.column_major(split)
        return None if address is None else self._uploaded(address, self.size, self.dtype)

    def operand(self, shape: Shape, read_as: Shape | None = None) -> Slots:
        given = Operand(*self.host.operand(shape, read_as))
        return (self._uploaded(given.address, given.outer * given.inner, self.dtype), *given[1:])

    def order(self) -> Shape | None:
        return self.host.order()

    def viewed(self, shape: Shape, strides: Shape) -> Array:
        view = Mirror(self.host.viewed(shape, strides), self.place)
        view._copies = self._copies
        return view

    def overlaps(self, other: Array) -> bool:
        return False


def copy(array: Array) -> Array:
    """A contiguous copy in the array's place, which the array does not keep alive."""
    if isinstance(array, Mirror) and isinstance(
        start := (own := Mirror(array.host, array.place)).contiguous(), Pointer
    ):
        return DeviceArray(NUMPY, own, array.shape, array.dtype, array.place, start)
    new = scratch(array.place, array.shape, array.dtype)
    if array.size:
        new.assign(array)
    return new


def download(source: Array, destination: Array) -> None:
    """Copy a contiguous array from its device to a contiguous one on the host."""
    assert isinstance(source, DeviceArray) and isinstance(destination.address, int)
    if source.size:
        source.place.download(source.start, destination.address, source.size * dtypes.ITEMSIZE[source.dtype])


def take(place: Place, array: Array) -> Array:
    """`array` as a call in `place` reads it. The error leaves out the operator and the argument."""
    if array.place is place:
        return array
    if array.place is HOST and isinstance(place, Stream):
        return Mirror(array, place)
    if array.place.device is not place.device:
        raise BadValueError(f"is on {array.place.device.name}; expected it on {place.device.name}, where the call runs")
    assert isinstance(array, DeviceArray | Mirror) and isinstance(place, Stream)
    place.follow(array.place)
    array.place = place
    return array
