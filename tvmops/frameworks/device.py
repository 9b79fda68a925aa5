"""`DeviceArray`: an array on a device, in any layout. `Mirror`: a host array that a device call copies."""

from __future__ import annotations

import itertools
import math
from typing import Any

from tvmops import dtypes
from tvmops.errors import BadValueError
from tvmops.frameworks import ndarray
from tvmops.frameworks.array import Array, Framework, Shape, Slots, constant, fold, reach, row_major
from tvmops.runtime.places import HOST, Address, Allocation, Place, Pointer, Stream
from tvmops.runtime.spec import Entry, Kind, Operand, params, sizes

_RANK = 6
_AXES = " ".join(f"axis{axis}" for axis in range(_RANK))
_STRIDES = " ".join(f"{array}_axis{axis}" for array in ("source", "destination") for axis in range(_RANK))
#: The kernels that every operator may need on a device.
ENTRIES = _COPY, _CONVERT = (
    Entry(
        "layout",
        "copy",
        (*sizes(_AXES), *params(Kind.INTEGER, _STRIDES), *params(Kind.ARRAY, "source destination")),
        ("uint8", "uint16", "uint32", "uint64"),
        types=("float32",),
        targets=("cuda", "opencl"),
        is_shared=True,
    ),
    Entry(
        "layout",
        "convert",
        (*sizes("size"), *params(Kind.OPERAND, "values"), *params(Kind.ARRAY, "converted")),
        targets=("cuda", "opencl"),
        is_shared=True,
    ),
)


def _is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    pairs = zip(shape, strides, row_major(shape, itemsize), strict=True)
    return 0 in shape or all(length == 1 or stride == dense for length, stride, dense in pairs)


class DeviceArray(Array):
    """Its first element is at `start`, and its strides are in bytes. Copies are kernels on its stream."""

    __slots__ = ("_strides", "_writable", "place", "start")
    place: Stream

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
        dense = strides is None or _is_dense(shape, strides, itemsize)
        super().__init__(framework, owner, shape, dtype, (0 if 0 in shape else start) if dense else None, tracked)
        self.place, self.start, self._strides, self._writable = place, start, strides, writable

    @property
    def strides(self) -> Shape:
        return row_major(self.shape, dtypes.ITEMSIZE[self.dtype]) if self._strides is None else self._strides

    @property
    def writable(self) -> bool:
        return self._writable

    def _with(self, shape: Shape, strides: Shape) -> DeviceArray:
        """Another view of the same memory, whose copies live as long as this array."""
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
            self.place.kernel(_CONVERT, copy.dtype, copy.dtype)(self.size, *self.operand(self.shape), copy.address)
        return copy.contiguous()

    def column_major(self, split: int) -> Address | None:
        shape, strides = (values[split:] + values[:split] for values in (self.shape, self.strides))
        return self._with(shape, strides).address

    def broadcast_to(self, shape: Shape) -> Array:
        own = tuple(0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self._with(shape, (0,) * (len(shape) - len(own)) + own)

    def _gathered(self, own: Shape, shape: Shape) -> Slots:
        given = iter([stride for length, stride in zip(self.shape, self.strides, strict=True) if length != 1])
        strides = tuple(0 if length == 1 else next(given) for length in own)
        needed, layout = fold(
            tuple(length if stride else 1 for length, stride in zip(own, strides, strict=True)), shape
        )
        address = self._with(needed, strides).contiguous() if self.size else 0
        return (address, dtypes.CODE[self.dtype], 0.0, *layout)

    def span(self) -> tuple[int, int, int]:
        return hash(self.start.space), *reach(self.start.offset, self)

    def overlaps(self, other: Array) -> bool:
        if not (isinstance(other, DeviceArray) and self.size and other.size and self.start.space == other.start.space):
            return False
        (_, low, high), (_, other_low, other_high) = self.span(), other.span()
        return low < other_high and other_low < high

    def assign(self, source: Array) -> None:
        assert isinstance(source, DeviceArray)
        if not self.size:
            return
        size = dtypes.ITEMSIZE[self.dtype]
        axes = [axis for axis in zip(self.shape, source.strides, self.strides, strict=True) if axis[0] > 1]
        looped, axes = axes[:-_RANK], [(1, 0, 0)] * (_RANK - len(axes)) + axes[-_RANK:]
        lengths, *strides = zip(*axes, strict=True)
        slots = [*lengths, *(stride // size for each in strides for stride in each)]
        copy = self.place.kernel(_COPY, "float32", "float32", f"uint{8 * size}")
        for indices in itertools.product(*(range(axis[0]) for axis in looped)):
            distances = (sum(index * axis[n] for index, axis in zip(indices, looped, strict=True)) for n in (1, 2))
            copy(*slots, *map(Pointer.moved, (source.start, self.start), distances))


def scratch(place: Place, shape: Shape, dtype: str) -> Array:
    """A new contiguous array that no user will see."""
    if not isinstance(place, Stream):
        return ndarray.empty(shape, dtype)
    size = math.prod(shape) * dtypes.ITEMSIZE[dtype]
    memory = place.allocate(size) if size else Allocation(Pointer(None, 0), None)
    return DeviceArray(ndarray.FRAMEWORK, memory, shape, dtype, place, memory.pointer)


def ones(place: Place, dtype: str) -> Array:
    """An array without axes that holds 1."""
    one = scratch(place, (), dtype)
    if place is HOST:
        one.view()[...] = 1
    else:
        place.kernel(_CONVERT, dtype, dtypes.PRECISION[dtype])(1, *constant(1), one.address)
    return one


class Mirror(Array):
    """It copies `host` to the device in the form that a kernel asks for."""

    __slots__ = ("host", "place")
    place: Stream

    def __init__(self, host: Array, place: Stream) -> None:
        super().__init__(host.framework, host.owner, host.shape, host.dtype, None)
        self.host, self.place = host, place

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

    def overlaps(self, other: Array) -> bool:
        return False


def copy(array: Array) -> Array:
    """A contiguous copy in the array's place, which the array does not keep alive."""
    if isinstance(array, Mirror) and isinstance(
        start := (own := Mirror(array.host, array.place)).contiguous(), Pointer
    ):
        return DeviceArray(ndarray.FRAMEWORK, own, array.shape, array.dtype, array.place, start)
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
