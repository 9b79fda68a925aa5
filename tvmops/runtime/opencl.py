"""Build and launch OpenCL kernels through PyOpenCL."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvmops.errors import BadValueError, SetupError
from tvmops.formats.artifact import Artifact
from tvmops.formats.plan import Plan
from tvmops.formats.spec import Entry, Kernel, KernelSpec
from tvmops.runtime import artifact, cache
from tvmops.runtime.bundles import Code
from tvmops.runtime.interpreter import Interpreter
from tvmops.runtime.kernels import OverLimitError
from tvmops.runtime.places import Allocation, Pointer, Stream

try:
    import pyopencl as cl
except ImportError as error:
    raise SetupError("the opencl target needs PyOpenCL: install tvmops with its extra, tvmops[opencl]") from error

_GROUP_SIZES = (256, 128, 64, 32, 16)
#: Some drivers count the work-items of a launch in a signed 32-bit integer.
MOST_ITEMS = 2**31 - 1
_OLD_DRIVER = "this build of PoCL is older than the CPU, so install your system's, such as pocl-opencl-icd"
_PROCESS = os.getpid()
# A kernel object holds its arguments from the moment that they are set until it is queued.
_launching = threading.Lock()


def architectures(group_limit: int, has_float64: bool) -> list[str]:
    """The names of the code that a device with these limits runs, the best first."""
    if group_limit < _GROUP_SIZES[-1]:
        raise SetupError(
            f"the OpenCL device runs work-groups of {group_limit}; expected one that runs {_GROUP_SIZES[-1]}"
        )
    endings = ("", "-nofp64") if has_float64 else ("-nofp64",)
    return [f"group{size}{ending}" for ending in endings for size in _GROUP_SIZES if size <= group_limit]


class ClDevice:
    """One OpenCL `Device` in one context."""

    target = "opencl"

    def __init__(self, context: Any, device: Any) -> None:
        self.context, self._device = context, device
        self.model = device.name.strip()
        self.name = f"{self.model} (OpenCL context {context.int_ptr:#x})"
        self.has_float64 = "cl_khr_fp64" in device.extensions.split()
        self.archs = architectures(min(device.max_work_group_size, device.max_work_item_sizes[0]), self.has_float64)
        self.arch = self.archs[0]
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []

    def _built(self, *code: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            try:
                return cl.Program(self.context, *code).build(self._options, [self._device], cache_dir=False)
            except cl.Error as error:
                cause = _OLD_DRIVER if "unknown target CPU" in str(error) else str(error)[:2000]
                raise SetupError(f"{self.model} could not build a kernel: {cause}") from error

    def _program(self, spec: KernelSpec, source: str) -> Any:
        """The program for `source`, through a cached binary where the driver takes one back."""
        device, fresh = self._device, []

        def build() -> bytes:
            fresh.append(self._built(source))
            return bytes(fresh[0].binaries[fresh[0].devices.index(device)])

        identity = source, self._options, device.platform.version, device.name, device.version, device.driver_version
        binary = cache.fetch(f"{spec.name}.binary", identity, build, Path.read_bytes, ".bin")
        try:
            return fresh[0] if fresh else self._built([device], [binary])
        except SetupError:
            return self._built(source)

    def load(self, spec: KernelSpec) -> Kernel:
        built = artifact.fetch(spec)
        return self._kernel(spec.entry, built.plan, self._program(spec, built.source))

    def adopt(self, entry: Entry, code: Code) -> Kernel:
        built = Artifact.from_bytes(code.artifact())
        return self._kernel(entry, built.plan, self._built(built.source))

    def _kernel(self, entry: Entry, plan: Plan, program: Any) -> Kernel:
        functions = {launch.kernel: cl.Kernel(program, launch.kernel) for launch in plan.launches}
        for launch in plan.launches:
            # A kernel that needs many registers may allow fewer work-items than its device does.
            limit = functions[launch.kernel].get_work_group_info(
                cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device
            )
            if limit < launch.threads:
                message = f"{self.model} runs {entry.name} in work-groups of {limit}, not of {launch.threads}"
                raise OverLimitError(message, architectures(limit, self.has_float64))
        return Interpreter(
            entry,
            plan,
            lambda launch, letters: (functions[launch.kernel], launch.threads, letters),
            lambda threads: MOST_ITEMS // threads,
        )


_device = functools.cache(ClDevice)


class Queue(Stream):
    """A command queue. Each command waits for the one before and for `events`, so the queue may be out of order."""

    device: ClDevice

    def __init__(self, queue: Any) -> None:
        self.queue, self.device = queue, _device(queue.context, queue.device)
        self.events: list[Any] = []

    def _buffer(self, flags: int, size: int, contents: Any = None) -> Allocation:
        if size > (most := self.queue.device.max_mem_alloc_size):
            raise MemoryError(f"tvmops needs {size:,} bytes at once, and {self.device.model} allows {most:,}")
        buffer = cl.Buffer(self.device.context, cl.mem_flags.READ_WRITE | flags, size, contents)
        return Allocation(Pointer(buffer, 0), buffer)

    def allocate(self, size: int) -> Allocation:
        return self._buffer(0, size)

    def upload(self, address: int, size: int) -> Allocation:
        return self._buffer(cl.mem_flags.COPY_HOST_PTR, size, (ctypes.c_char * size).from_address(address))

    def download(self, source: Pointer, address: int, size: int) -> None:
        memory = (ctypes.c_char * size).from_address(address)
        cl.enqueue_copy(self.queue, memory, source.space, src_offset=source.offset, wait_for=self.events)

    def launch(self, function: Any, blocks: int, arguments: Sequence[Any]) -> None:
        kernel, threads, letters = function
        pairs = zip(letters, arguments, strict=True)
        values = [value if letter == "Q" else struct.pack(f"={letter}", value) for letter, value in pairs]
        with _launching:
            for position, value in enumerate(values):
                kernel.set_arg(position, value)
            grid = (blocks * threads,), (threads,)
            self.events = [cl.enqueue_nd_range_kernel(self.queue, kernel, *grid, wait_for=self.events)]

    def finish(self) -> None:
        self.queue.finish()

    def follow(self, other: Stream) -> None:
        assert isinstance(other, Queue)
        self.wait_for(other.events)

    def wait_for(self, events: list[Any]) -> None:
        """Order later work after `events`. Those of another queue never complete unless that is flushed."""
        for event in events:
            if (queue := event.command_queue) is not None and queue != self.queue:
                queue.flush()
        self.events = self.events + events

    def after_entry(self) -> None:
        # Another queue can only wait for events that have been flushed.
        self.queue.flush()


def devices() -> dict[str, Any]:
    """Every OpenCL device by a description of it: GPUs first, and last a PoCL that does not know its CPU."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    found = []
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:
            continue
    found.sort(key=lambda device: (not device.type & cl.device_type.GPU, device.version.endswith("-generic")))
    return {f"{number}: {d.name.strip()} ({d.platform.name.strip()})": d for number, d in enumerate(found)}


@functools.cache
def _default_queue(choice: str) -> Any:
    if not (found := devices()):
        advice = 'install your GPU\'s OpenCL driver, or one for the CPU with pip install "pyopencl[pocl]"'
        raise SetupError(f"the opencl target found no device: {advice}")
    for text, device in found.items():
        number, _, name = text.partition(": ")
        if choice == number or (not choice.isdecimal() and choice.casefold() in name.casefold()):
            return cl.CommandQueue(cl.Context([device]))
    raise BadValueError(f"TVMOPS_OPENCL_DEVICE is {choice!r}; expected a number or part of a name from {list(found)}")


def default_stream() -> Queue:
    """The queue for host arrays, on the device that ``TVMOPS_OPENCL_DEVICE`` names or else on the first."""
    if os.getpid() != _PROCESS:
        raise SetupError("OpenCL does not work after a fork, so start workers with the spawn method")
    return Queue(_default_queue(os.environ.get("TVMOPS_OPENCL_DEVICE", "").strip()))
