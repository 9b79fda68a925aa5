"""The driver's functions, with the checks that NVIDIA's documentation gives for their arguments."""

import contextlib
import ctypes
import functools
import threading
import time
import traceback
import weakref
from ctypes import c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from unittest import mock

import numpy as np

from emulator import header, module
from tvmops.runtime import artifact, cuda, cuda_driver

#: Contexts are numbered from here, by their device.
_CONTEXT = 0x1000
#: Where the stream is among the arguments.
_STREAMS = {"cuLaunchKernel": 8, "cuStreamSynchronize": 0, "cuEventRecord": 1}
_ERRORS = "INVALID_VALUE OUT_OF_MEMORY NOT_INITIALIZED NO_DEVICE INVALID_DEVICE INVALID_IMAGE INVALID_CONTEXT"
_ERRORS += " INVALID_HANDLE NOT_FOUND ILLEGAL_ADDRESS ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS NOT_READY UNKNOWN"
_ERRORS += " STREAM_CAPTURE_UNSUPPORTED STREAM_CAPTURE_IMPLICIT"


@functools.cache
def _error_names():
    return {header.constant(name): name.encode() for name in (f"CUDA_ERROR_{word}" for word in _ERRORS.split())}


class _Failure(Exception):
    pass


def _require(condition, error="INVALID_VALUE"):
    if not condition:
        raise _Failure(error)


def _put(address, kind, value):
    _require(address)
    kind.from_address(address).value = value


_allowed = {}


def allow(owner, address, size):
    """Count this memory as the device's, while `owner` lives."""

    def forbid():
        if _allowed.get(address) == id(owner):
            del _allowed[address]
            module.machine().emulated_forbid(address)

    if size and _allowed.get(address) != id(owner):
        _allowed[address] = id(owner)
        module.machine().emulated_allow(address, size)
        weakref.finalize(owner, forbid)


def device_bytes(size):
    """New device memory: aligned as the driver's is, and full of NaN."""
    whole = np.full(size + 256, 0xFF, np.uint8)
    memory = whole[-whole.ctypes.data % 256 :][:size]
    allow(whole, memory.ctypes.data, size)
    return memory


class Emulator:
    """Stands in for ``libcuda``. `calls` records each function's name, with its stream if it has one."""

    def __init__(self, capability=(8, 0), devices=2, most_blocks=2**31 - 1):
        self._devices, self._initialised = devices, False
        attributes = {"COMPUTE_CAPABILITY_MAJOR": capability[0], "COMPUTE_CAPABILITY_MINOR": capability[1]}
        self._limits = {**attributes, "MAX_GRID_DIM_X": most_blocks}
        # But for sm_90, the least that any GPU from sm_80 on allows.
        self._most_shared_bytes = (227 if capability == (9, 0) else 99) << 10
        self._thread, self._lock = threading.local(), threading.RLock()
        self._sources, self._handles, self.memory, self.calls = {}, [], {}, []
        #: The name of each kernel that was launched.
        self.launched = []
        self._captured = None
        self._pending = []
        #: The device of each stream that a library has made.
        self.streams = {}
        self._symbols = {header.symbol(name): self._exported(name) for name in dir(self) if name.startswith("cu")}
        self._gpu = functools.cache(cuda.Gpu)

        @functools.cache
        def driver():
            with mock.patch.object(cuda_driver, "open_library", lambda: self._symbols):
                return cuda_driver.Driver()

        self._driver = driver

    def learn(self, image, source, arch):
        """The cubin or the PTX that reaches cuModuleLoadData tells which source to run."""
        self._sources[image] = source, arch

    @contextlib.contextmanager
    def installed(self):
        fetch = artifact.fetch

        def watched(spec):
            found = fetch(spec)
            self.learn(found.binary, found.source, spec.arch)
            return found

        with (
            mock.patch.object(cuda_driver, "driver", self._driver),
            mock.patch.object(cuda, "gpu", self._gpu),
            mock.patch.object(artifact, "fetch", watched),
        ):
            yield self

    @contextlib.contextmanager
    def capturing(self, stream):
        """As for a CUDA graph, launches are only kept, and nothing may wait or allocate. It gives their replay."""
        launches = []
        self._captured = stream, launches

        def replay():
            assert not any(launch() for launch in launches)

        try:
            yield replay
        finally:
            self._captured = None

    def _exported(self, name):
        def call(*arguments):
            try:
                _require(self._initialised or name in ("cuInit", "cuGetErrorName"), "NOT_INITIALIZED")
                is_refused = self._captured and name.startswith(("cuMem", "cuStream", "cuEvent"))
                _require(not is_refused, "STREAM_CAPTURE_UNSUPPORTED")
                self.calls.append((name, arguments[_STREAMS[name]] if name in _STREAMS else None))
                with self._lock:
                    return getattr(self, name)(*arguments) or 0
            except _Failure as failure:
                return header.constant(f"CUDA_ERROR_{failure}")
            except Exception:
                traceback.print_exc()
                return header.constant("CUDA_ERROR_UNKNOWN")

        return ctypes.CFUNCTYPE(c_int, *header.parameters(name))(call)

    @property
    def contexts(self):
        """This thread's stack of contexts."""
        return vars(self._thread).setdefault("contexts", [])

    def _current(self, stream=None):
        _require(self.contexts, "INVALID_CONTEXT")
        device = self.contexts[-1] - _CONTEXT
        is_default = stream in (None, header.constant("CU_STREAM_LEGACY"))
        _require(is_default or self.streams.get(stream) == device, "INVALID_HANDLE")
        return device

    def _new_handle(self, address, kind, value):
        self._handles.append((kind, self._current(), value))
        _put(address, c_void_p, len(self._handles))

    def _behind(self, handle, kind):
        _require(handle and self._handles[handle - 1][:2] == (kind, self._current()), "INVALID_HANDLE")
        return self._handles[handle - 1][2]

    def _check_device(self, device):
        _require(0 <= device < self._devices, "INVALID_DEVICE")

    def cuInit(self, flags):
        _require(flags == 0)
        _require(self._devices, "NO_DEVICE")
        self._initialised = True

    def cuGetErrorName(self, error, text):
        _put(text, c_char_p, _error_names()[error])

    def cuDeviceGet(self, device, ordinal):
        self._check_device(ordinal)
        _put(device, c_int, ordinal)

    def cuDeviceGetName(self, name, length, device):
        self._check_device(device)
        _put(name, ctypes.c_char * length, b"Emulated GPU")

    def cuDeviceGetAttribute(self, value, attribute, device):
        self._check_device(device)
        limits = {header.constant(f"CU_DEVICE_ATTRIBUTE_{name}"): limit for name, limit in self._limits.items()}
        _put(value, c_int, limits[attribute])

    def cuDevicePrimaryCtxRetain(self, context, device):
        self._check_device(device)
        _put(context, c_void_p, _CONTEXT + device)

    def cuCtxGetCurrent(self, context):
        _put(context, c_void_p, self.contexts[-1] if self.contexts else None)

    def cuCtxGetDevice(self, device):
        _put(device, c_int, self._current())

    def cuCtxPushCurrent(self, context):
        _require(0 <= (context or 0) - _CONTEXT < self._devices, "INVALID_CONTEXT")
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        self._current()
        _put(context, c_void_p, self.contexts.pop())

    def cuModuleLoadData(self, handle, image):
        start = ctypes.string_at(image, 64)
        candidates = [cubin for cubin in self._sources if cubin[:64] == start]
        known = [self._sources[c] for c in candidates if ctypes.string_at(image, len(c)) == c]
        _require(known, "INVALID_IMAGE")
        (source, arch), (major, minor, _) = known[0], self._limits.values()
        built = divmod(int(arch.partition("_")[2]), 10)
        _require(built <= (major, minor) and (built[0] == major or arch.startswith("compute")), "NO_BINARY_FOR_GPU")
        self._new_handle(handle, "module", module.load(self.edit(source), arch))

    def edit(self, source):
        """A test can plant a fault here."""
        return source

    def cuModuleGetFunction(self, handle, loaded, name):
        function = self._behind(loaded, "module").get(ctypes.string_at(name).decode())
        _require(function, "NOT_FOUND")
        self._new_handle(handle, "function", function)

    def cuFuncSetAttribute(self, handle, attribute, value):
        assert attribute == header.constant("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"), "not emulated"
        _require(value <= self._most_shared_bytes)
        self._behind(handle, "function").most_shared_bytes = value

    def cuLaunchKernel(self, handle, *arguments):
        blocks, grid_y, grid_z, threads, block_y, block_z, dynamic_bytes, stream, pointers, extra = arguments
        function, settings = self._behind(handle, "function"), {}
        self._current(stream)
        _require(1 <= blocks <= self._limits["MAX_GRID_DIM_X"] and 1 <= threads <= function.most_threads)
        _require(not (pointers and extra) and dynamic_bytes <= function.most_shared_bytes)
        assert (grid_y, grid_z, block_y, block_z, pointers) == (1, 1, 1, 1, None), "not emulated"
        while (key := c_size_t.from_address(extra).value) != header.constant("CU_LAUNCH_PARAM_END_AS_INT"):
            settings[key], extra = c_size_t.from_address(extra + 8).value, extra + 16
        buffer, size = (
            settings[header.constant(f"CU_LAUNCH_PARAM_BUFFER_{key}_AS_INT")] for key in ("POINTER", "SIZE")
        )
        _require(c_size_t.from_address(size).value == function.parameter_bytes <= 32764)
        self.launched.append(function.name)
        parameters = ctypes.string_at(buffer, function.parameter_bytes)
        launch = functools.partial(function.run, parameters, blocks, threads, dynamic_bytes)
        if self._captured is None:
            return launch()
        _require(stream == self._captured[0], "STREAM_CAPTURE_IMPLICIT")
        return self._captured[1].append(launch)

    def cuMemAlloc(self, address, size):
        self._current()
        _require(size)
        _require(size < 2**34, "OUT_OF_MEMORY")
        memory = device_bytes(size)
        self.memory[memory.ctypes.data] = memory
        _put(address, c_uint64, memory.ctypes.data)

    def cuMemFree(self, address):
        self._current()
        _require(self.memory.pop(address, None) is not None)

    def _copy(self, destination, source, size, stream, on_device):
        self._current(stream)
        _require(module.machine().emulated_is_device_memory(on_device, size))
        ctypes.memmove(destination, source, size)

    def cuMemcpyHtoDAsync(self, destination, source, size, stream):
        self._copy(destination, source, size, stream, destination)

    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        self._copy(destination, source, size, stream, source)

    def cuStreamSynchronize(self, stream):
        self._current(stream)

    def cuEventCreate(self, handle, flags):
        assert flags == header.constant("CU_EVENT_DEFAULT"), "not emulated"
        self._new_handle(handle, "event", {})

    def cuEventRecord(self, event, stream):
        self._current(stream)
        self._behind(event, "event").update(time=time.perf_counter(), is_reached=False)
        self._pending.append(self._behind(event, "event"))

    def cuEventSynchronize(self, event):
        """Kernels run as they are launched, but an event counts as reached only once it or a later one is awaited."""
        awaited = self._behind(event, "event")
        while awaited and not awaited["is_reached"]:
            self._pending.pop(0)["is_reached"] = True

    def cuEventElapsedTime(self, milliseconds, *events):
        start, end = (self._behind(event, "event") for event in events)
        _require(start and end, "INVALID_HANDLE")
        _require(start["is_reached"] and end["is_reached"], "NOT_READY")
        _put(milliseconds, c_float, 1e3 * (end["time"] - start["time"]))

    def cuEventDestroy(self, event):
        self._behind(event, "event")
        self._handles[event - 1] = ()
