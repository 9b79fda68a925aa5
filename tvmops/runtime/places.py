"""Where a call runs: on the host, or on one stream of a device."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tvmops.formats.spec import Entry, Kernel
from tvmops.runtime import interrupts, kernels, llvm
from tvmops.runtime.kernels import Device


class Pointer(NamedTuple):
    """An address on a device: an offset into an OpenCL buffer, or into CUDA's one address space, which is None."""

    space: Any
    offset: int

    def moved(self, distance: int) -> Pointer:
        return Pointer(self.space, self.offset + distance)


#: An integer on the host. Everywhere, 0 stands for no memory.
Address: TypeAlias = int | Pointer


def moved(address: Address, distance: int) -> Address:
    """The address that many bytes further on. No memory stays no memory."""
    return address.moved(distance) if isinstance(address, Pointer) else address and address + distance


class Allocation(NamedTuple):
    """Memory on a device. It may be dropped as soon as the work that uses it is queued on its stream."""

    pointer: Pointer
    owner: Any


class Place:
    """The host. A `Stream` is the other kind."""

    device: Device = llvm.CPU

    def kernel(self, entry: Entry, dtype: str, precision: str, variant: str = "general") -> Kernel:
        """One of an entry's kernels, as a function of the entry's slots."""
        return kernels.kernel(entry, self.device, dtype, precision, variant)


class Stream(Place, abc.ABC):
    """A device's queue of work, with the allocator of the library that owns the call's arrays."""

    def kernel(self, entry: Entry, dtype: str, precision: str, variant: str = "general") -> Kernel:
        return functools.partial(super().kernel(entry, dtype, precision, variant), self)

    @abc.abstractmethod
    def allocate(self, size: int) -> Allocation:
        """`size` new bytes, which is more than 0."""

    @abc.abstractmethod
    def upload(self, address: int, size: int) -> Allocation:
        """A copy of host memory, which may change as soon as this returns."""

    @abc.abstractmethod
    def download(self, source: Pointer, address: int, size: int) -> None:
        """Copy to host memory, once the work before is done."""

    @abc.abstractmethod
    def launch(self, function: Any, blocks: int, arguments: Sequence[Any]) -> None:
        """Queue a kernel that its device has prepared."""

    def as_arguments(self, address: Any) -> tuple[Any, int]:
        """The pointer and the offset that a kernel takes for an `Address`."""
        return address or (None, -1)

    def renewed(self) -> Stream:
        """The stream for a later call on such arrays as this one's."""
        return self

    @abc.abstractmethod
    def finish(self) -> None:
        """Wait until the work so far is done."""

    def follow(self, other: Stream) -> None:
        """Order later work after that which produced an array of `other`, where its library has not done so."""

    def after_entry(self) -> None:
        """Called when an entry's launches are queued, before its workspace is dropped."""


class AbsentDevice(Stream):
    """A device that is not there. It has no memory, and only intercepted kernels can run on it."""

    def __init__(self, target: str) -> None:
        self.target, self.name, self.has_float64 = target, f"a {target} device", True
        self.device = self  # type: ignore[assignment]

    def allocate(self, size: int) -> Allocation:
        return Allocation(Pointer(object(), 0), None)

    def upload(self, address: int, size: int) -> Allocation:
        return self.allocate(size)

    def download(self, source: Pointer, address: int, size: int) -> None:
        raise AssertionError("a rehearsal has no results")

    def launch(self, function: Any, blocks: int, arguments: Sequence[Any]) -> None:
        raise AssertionError("a rehearsal runs no kernel")

    def finish(self) -> None:
        """There is no work to wait for."""


HOST = Place()


def for_host_arrays(target: str) -> Place:
    """Where a target runs a call whose arrays are on the host."""
    place: Place = HOST if target == "llvm" else interrupts.imported(f"tvmops.runtime.{target}").default_stream()
    return place
