"""Libraries of device arrays: real ones, and stand-ins whose memory belongs to the emulator."""

import contextlib
import sys
import types
from unittest import mock

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
import torch
from numpy.lib.array_utils import byte_bounds

from emulator import driver
from helpers import require_opencl
from tvmops.runtime import opencl

#: A stream that a library has made current, on the emulator's second device.
DEVICE, STREAM = 1, 0x5EA


def span(values):
    """The bytes that `values` looks at, after one element of padding, and the offset of its first element in them."""
    low, high = byte_bounds(values)
    offset = values.ctypes.data - low + (values.itemsize if low % 16 else 0)
    memory = np.zeros(high - values.ctypes.data + offset, np.uint8)
    np.ndarray(values.shape, values.dtype, memory, offset, values.strides)[...] = values
    return memory, offset


def emulated(values):
    """A copy in the emulator's memory, with the same strides, and misaligned if `values` is."""
    memory, offset = span(values)
    copy = driver.device_bytes(memory.size)
    copy[:] = memory
    return np.ndarray(values.shape, values.dtype, copy, offset, values.strides)


class OpenCl:
    def __init__(self, queue=None):
        self.queue = queue or opencl.default_stream().queue

    def put(self, values):
        memory, offset = span(values)
        data = pyopencl.array.to_device(self.queue, memory).data
        return cl.array.Array(self.queue, values.shape, values.dtype, data=data, offset=offset, strides=values.strides)

    def get(self, array):
        assert array.queue == self.queue
        memory = np.empty(array.base_data.size if array.size else 0, np.uint8)
        if array.size:
            cl.enqueue_copy(self.queue, memory, array.base_data, wait_for=array.events)
        return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)


class CudaArray:
    """An array that offers DLPack and a namespace, and notes the streams that it was asked to serve."""

    library = None

    def __init__(self, values):
        self.values, self.streams, self.device = values, [], contextlib.nullcontext()

    def __dlpack_device__(self):
        return 2, DEVICE

    def __dlpack__(self, stream, **options):
        assert stream > 0, "0 is ambiguous, and -1 asks for no ordering"
        self.streams.append(stream)
        return self.values.__dlpack__(**options)

    def __array_namespace__(self):
        return self.library


class Foreign:
    """A library that tvmops has never heard of."""

    def __init__(self):
        self.module = types.SimpleNamespace(empty=lambda shape, dtype, device: self._empty(shape, dtype))
        self.kind = type("Array", (CudaArray,), {"library": self.module})

    def _empty(self, shape, dtype):
        return self.kind(driver.device_bytes(np.empty(shape, dtype).nbytes).view(dtype).reshape(shape))

    def put(self, values):
        return self.kind(emulated(values))

    def get(self, array):
        assert type(array) is self.kind
        return array.values


class CuPy(Foreign):
    def __init__(self):
        streams = types.SimpleNamespace(get_current_stream=lambda device: types.SimpleNamespace(ptr=STREAM))
        self.module = types.SimpleNamespace(empty=self._empty, cuda=streams)
        self.kind = type("ndarray", (CudaArray,), {"__module__": "cupy"})


class CudaTensor(torch.Tensor):
    """A tensor that claims to be on the emulated GPU, and whose memory the emulator accepts."""

    is_cpu, is_cuda, device = False, True, torch.device("cuda", DEVICE)

    def data_ptr(self):
        storage = self.untyped_storage()
        driver.allow(storage, storage.data_ptr(), storage.nbytes())
        return super().data_ptr()


class Torch:
    def __init__(self, to_device):
        self._to_device = to_device

    def put(self, values):
        if any(stride < 0 for stride in values.strides):
            pytest.skip("PyTorch has no negative strides")
        memory, offset = span(values)
        flat = self._to_device(torch.from_numpy(memory).view(getattr(torch, values.dtype.name)).clone())
        return flat.as_strided(values.shape, [s // values.itemsize for s in values.strides], offset // values.itemsize)

    def get(self, tensor):
        assert tensor.is_cuda
        return tensor.detach().as_subclass(torch.Tensor).cpu().numpy()


class RealCuPy:
    def __init__(self):
        self._cupy = pytest.importorskip("cupy")

    def put(self, values):
        memory, offset = span(values)
        return self._cupy.ndarray(values.shape, values.dtype, self._cupy.asarray(memory).data + offset, values.strides)

    def get(self, array):
        return array.get()


def _emulated_torch(stack):
    empty = torch.empty

    def allocate(shape, dtype, device):
        tensor = empty(shape, dtype=dtype)
        return tensor.as_subclass(CudaTensor) if device == CudaTensor.device else tensor

    stack.enter_context(mock.patch("torch.empty", allocate))
    stack.enter_context(mock.patch("torch._C._cuda_getCurrentRawStream", lambda _: STREAM, create=True))
    return Torch(lambda tensor: tensor.as_subclass(CudaTensor))


def real_torch():
    if not torch.cuda.is_available():
        pytest.skip("needs a build of PyTorch that can use the GPU")
    return Torch(torch.Tensor.cuda)


@contextlib.contextmanager
def opened(name, request):
    """The library of that name, with `put` and `get` between NumPy and its arrays."""
    with contextlib.ExitStack() as stack:
        if name == "pyopencl":
            require_opencl()
            yield OpenCl()
        elif name in ("torch", "cupy"):
            request.getfixturevalue("real_gpu")
            yield real_torch() if name == "torch" else RealCuPy()
        else:
            request.getfixturevalue("emulator").streams[STREAM] = DEVICE
            if name == "cupy-emulated":
                library = CuPy()
                sys.modules["cupy"] = library.module
                stack.callback(sys.modules.pop, "cupy")
                yield library
            else:
                yield _emulated_torch(stack) if name == "torch-emulated" else Foreign()
