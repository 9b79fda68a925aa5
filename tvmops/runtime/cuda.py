"""Load cubins and launch them through the driver."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_uint64, c_void_p
from typing import Any

from tvmops.errors import SetupError
from tvmops.formats.artifact import Artifact
from tvmops.formats.plan import Launch
from tvmops.formats.spec import Entry, Kernel, KernelSpec
from tvmops.runtime import artifact, cuda_driver
from tvmops.runtime.bundles import Code
from tvmops.runtime.interpreter import Interpreter
from tvmops.runtime.interrupts import Released
from tvmops.runtime.places import Allocation, Pointer, Stream

#: The handle of the stream that work goes to when nobody has chosen one.
LEGACY_STREAM = 1
_OLDEST = 75
#: The most bytes of a kernel's parameters, and of shared memory that a kernel gets without asking.
_MOST_PARAMETERS, _USUAL_SHARED = 32764, 48 << 10


class _Parameters(threading.local):
    """Where a thread packs those of a launch, after their size. The driver has copied them when the launch returns."""

    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(8 + _MOST_PARAMETERS)
        start = ctypes.addressof(memory)
        keys = cuda_driver.LAUNCH_PARAM_BUFFER_POINTER, start + 8, cuda_driver.LAUNCH_PARAM_BUFFER_SIZE, start
        #: That memory, and the last argument of a launch, which points to it.
        self.pair = memory, (c_void_p * 5)(*keys, cuda_driver.LAUNCH_PARAM_END)
        #: Where the driver writes the current context, and the argument that tells it so.
        self.context = (context := c_void_p()), ctypes.byref(context)


PARAMETERS = _Parameters()


class Function:
    """A kernel of a module that is loaded. `letters` are its parameters, in the notation of `struct`."""

    def __init__(self, device: Gpu, module: c_void_p, launch: Launch, letters: str) -> None:
        self.device, self.handle, self.threads, self.shared_bytes = device, c_void_p(), launch.threads, launch.scratch
        self.letters, self.size, self.layout = letters, 8 * len(letters), struct.Struct(f"=Q{letters}")
        device.call("cuModuleGetFunction", ctypes.byref(self.handle), module, launch.kernel.encode())
        if self.shared_bytes > _USUAL_SHARED:
            device.call("cuFuncSetAttribute", self.handle, cuda_driver.MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes)


class Gpu:
    """One CUDA `Device`, in the primary context that all frameworks share."""

    target, has_float64 = "cuda", True

    def __init__(self, ordinal: int) -> None:
        self.name, self.driver = f"cuda:{ordinal}", cuda_driver.driver()
        handle, model = self.driver.get("cuDeviceGet", c_int, ordinal), ctypes.create_string_buffer(256)
        self.driver.call("cuDeviceGetName", model, len(model), handle)
        self.model = model.value.decode(errors="replace")
        wanted = cuda_driver.COMPUTE_CAPABILITY_MAJOR, cuda_driver.COMPUTE_CAPABILITY_MINOR, cuda_driver.MAX_GRID_DIM_X
        major, minor, self._most_blocks = (self.driver.get("cuDeviceGetAttribute", c_int, a, handle) for a in wanted)
        if 10 * major + minor < _OLDEST:
            raise SetupError(f"{self.model} has compute capability {major}.{minor}; the cuda target needs 7.5 or later")
        self.arch = f"sm_{major}{minor}"
        # A cubin runs on later cards of its major number, and the driver compiles PTX for any later card.
        self.archs = [f"sm_{major}{older}" for older in range(minor, -1, -1)]
        self.archs += [f"compute_{older}" for older in range(10 * major + minor, _OLDEST - 1, -1)]
        self._context = self.driver.get("cuDevicePrimaryCtxRetain", c_void_p, handle)
        self._get_context = self.driver.unchecked("cuCtxGetCurrent")

    def is_current(self) -> bool:
        """Whether this thread is in the device's context."""
        context, reference = PARAMETERS.context
        return not self._get_context(reference) and context.value == self._context

    def call(self, name: str, *arguments: Any) -> None:
        """Call the driver in this device's context, and leave the thread's own as it was."""
        if self.is_current():
            self.driver.call(name, *arguments)
            return
        self.driver.call("cuCtxPushCurrent", self._context)
        try:
            self.driver.call(name, *arguments)
        finally:
            self.driver.get("cuCtxPopCurrent", c_void_p)

    def releasing(self, *calls: tuple[str, Any]) -> list[Callable[[], int]]:
        """The steps with which a `Released` object makes `calls` in this device's context."""
        push, pop = ("cuCtxPushCurrent", self._context), ("cuCtxPopCurrent", ctypes.byref(c_void_p()))
        return [self.driver.deferred(*call) for call in (push, *calls, pop)]

    def load(self, spec: KernelSpec) -> Kernel:
        return self._kernel(spec.entry, artifact.fetch(spec))

    def adopt(self, entry: Entry, code: Code) -> Kernel:
        return self._kernel(entry, Artifact.from_bytes(code.artifact()))

    def _kernel(self, entry: Entry, built: Artifact) -> Kernel:
        module = c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), built.binary)
        return Interpreter(entry, built.plan, functools.partial(Function, self, module), lambda _: self._most_blocks)


gpu = functools.cache(Gpu)


class CudaStream(Stream):
    """A stream of `device`. A subclass takes memory from the library that owns the call's arrays."""

    device: Gpu

    def __init__(self, device: Gpu, handle: int) -> None:
        self.device, self.handle = device, handle
        #: Whether an array's library works on another stream, and so must not go on before our kernels are done.
        self.waits = False

    def upload(self, address: int, size: int) -> Allocation:
        copy = self.allocate(size)
        # The driver reads pageable memory before it returns, but page-locked memory only when the stream gets there.
        self.device.call("cuMemcpyHtoDAsync", copy.pointer.offset, address, size, self.handle)
        self.finish()
        return copy

    def download(self, source: Pointer, address: int, size: int) -> None:
        self.device.call("cuMemcpyDtoHAsync", address, source.offset, size, self.handle)
        self.finish()

    def as_arguments(self, address: Any) -> tuple[Any, int]:
        return (address.offset & -16, address.offset & 15) if address and address.offset else (0, -1)

    def launch(self, function: Function, blocks: int, arguments: Sequence[Any]) -> None:
        parameters, extra = PARAMETERS.pair
        function.layout.pack_into(parameters, 0, function.size, *arguments)
        shape = blocks, 1, 1, function.threads, 1, 1, function.shared_bytes
        self.device.call("cuLaunchKernel", function.handle, *shape, self.handle, None, extra)

    def finish(self) -> None:
        self.device.call("cuStreamSynchronize", self.handle)

    def follow(self, other: Stream) -> None:
        assert isinstance(other, CudaStream)
        self.waits |= other.waits
        if (other.handle or LEGACY_STREAM) != (self.handle or LEGACY_STREAM):
            other.finish()
            self.waits = True

    def after_entry(self) -> None:
        if self.waits:
            self.finish()


class _Block(Released):
    """Memory from the driver."""

    def __init__(self, stream: CudaStream, size: int) -> None:
        address = c_uint64()
        stream.device.call("cuMemAlloc", ctypes.byref(address), size)
        self.address = address.value
        super().__init__(*stream.device.releasing(("cuStreamSynchronize", stream.handle), ("cuMemFree", self.address)))


class DriverStream(CudaStream):
    """It takes memory from the driver, where no library offers an allocator."""

    def allocate(self, size: int) -> Allocation:
        block = _Block(self, size)
        return Allocation(Pointer(None, block.address), block)


class TimedStream(CudaStream):
    """A stream with a stopwatch. Entries that run on it one after another share one workspace."""

    def __init__(self, stream: CudaStream) -> None:
        super().__init__(stream.device, stream.handle)
        self._stream = stream
        self._workspace: tuple[int, Allocation] | None = None
        self._events = c_void_p(), c_void_p()
        for event in self._events:
            self.device.call("cuEventCreate", ctypes.byref(event), 0)
        self._cleanup = Released(*self.device.releasing(*(("cuEventDestroy", event) for event in self._events)))

    def allocate(self, size: int) -> Allocation:
        if self._workspace is None or self._workspace[0] < size:
            self._workspace = size, self._stream.allocate(size)
        return self._workspace[1]

    def seconds(self, work: Callable[[], object], repeats: int) -> float:
        """The device's mean time for what `work` queues on this stream.

        One more run comes first. It allocates the workspace, and keeps the device busy while the others are queued.
        """
        (start, end), milliseconds = self._events, c_float()
        work()
        self.device.call("cuEventRecord", start, self.handle)
        for _ in range(repeats):
            work()
        self.device.call("cuEventRecord", end, self.handle)
        self.device.call("cuEventSynchronize", end)
        self.device.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
        return milliseconds.value / 1e3 / repeats


def default_stream() -> CudaStream:
    """The stream for host arrays, on the thread's current device or else on the first."""
    driver = cuda_driver.driver()
    ordinal = driver.get("cuCtxGetDevice", c_int) if driver.get("cuCtxGetCurrent", c_void_p) else 0
    return DriverStream(gpu(ordinal), LEGACY_STREAM)
