"""PyTorch tensors. Imported only once the user has passed one."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from tvmops import dtypes
from tvmops.arrays import dlpack
from tvmops.arrays.array import Array, Framework, Shape, made, row_major
from tvmops.arrays.context import Library, Traced, footprint, libraries
from tvmops.arrays.device import DeviceArray
from tvmops.arrays.strides import permuted
from tvmops.errors import BadTypeError, BadValueError
from tvmops.runtime import cuda, pool
from tvmops.runtime.places import Allocation, Place, Pointer

_SELF = cast(Framework, sys.modules[__name__])
TYPES = {name: getattr(torch, name) for name in dtypes.ALL if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in TYPES.items()}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_AUTOCAST = ("float32", *dtypes.HALVES)
# The allocator of PyTorch's compiled code skips the dispatcher, and takes a sixth of the time of ``torch.empty``.
_allocators = torch._C._dynamo.guards
_empty_on_cpu = _allocators._empty_strided_cpu
_grad_enabled, saving_hooks = torch.is_grad_enabled, torch._C._autograd._top_saved_tensors_default_hooks
_tracing_state, _dispatch_modes = torch._C._get_tracing_state, torch._C._len_torch_dispatch_stack


def type_of(tensor: Any) -> str:
    """The name of the type of a dense tensor on the CPU, an NVIDIA GPU or "meta", which may be a tracer's."""
    if any(kind.__name__ == "DTensor" for kind in type(tensor).__mro__):
        raise BadTypeError("is a DTensor; expected a plain tensor, such as its to_local() or full_tensor()")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise BadTypeError(f"is a {'nested' if tensor.is_nested else tensor.layout} tensor; expected a dense one")
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta) or (tensor.is_cuda and torch.version.hip):
        raise BadValueError(f"is on {tensor.device}; expected the CPU or an NVIDIA GPU")
    if tensor.dtype not in _NAMES:
        raise BadTypeError(f"holds {tensor.dtype}; expected real numbers")
    return _NAMES[tensor.dtype]


def _refuse_unusual(tensor: Any) -> None:
    type_of(tensor)
    if isinstance(tensor, FakeTensor) or tensor.is_meta:
        raise Traced("torch_calls")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BadTypeError(f"is a {type(tensor).__name__}, which handles its own operations; expected a plain tensor")


class _CurrentStream(cuda.CudaStream):
    """PyTorch's current stream of a device, with its allocator."""

    def __init__(self, device: Any) -> None:
        # As PyTorch's compiled code finds it, without making an object for the stream.
        self.current_handle = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
        super().__init__(cuda.gpu(device.index), self.current_handle())
        self.torch_device = device

    def renewed(self) -> _CurrentStream:
        return _CurrentStream(self.torch_device)

    def new(self, shape: Shape, dtype: str) -> DeviceArray:
        tensor = torch.empty(shape, dtype=TYPES[dtype], device=self.torch_device)
        made(array := DeviceArray(_SELF, tensor, shape, dtype, self, Pointer(None, tensor.data_ptr())))
        return array

    def allocate(self, size: int) -> Allocation:
        memory = self.new((size,), "uint8")
        return Allocation(memory.start, memory.owner)

    def launch(self, function: cuda.Function, blocks: int, arguments: Sequence[Any]) -> None:
        if noted := footprint.get():
            noted.launches.append((self, function, blocks, arguments))
        super().launch(function, blocks, arguments)

    def finish(self) -> None:
        # A call waits only to copy from or to the host, or for another library.
        if noted := footprint.get():
            noted.has_read_values = True
        super().finish()


def _on_cuda(tensor: Any, shape: Shape, dtype: str) -> Array:
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    strides = None if tensor.is_contiguous() else tuple(step * dtypes.ITEMSIZE[dtype] for step in tensor.stride())
    place, start = _CurrentStream(tensor.device), Pointer(None, tensor.data_ptr())
    tracked = tensor.requires_grad and _grad_enabled()
    return DeviceArray(_SELF, tensor, shape, dtype, place, start, strides, tracked=tracked)


def wrap(tensor: Any) -> Array:
    """`tensor` as an `Array`."""
    if _dispatch_modes():
        raise Traced("torch_calls")
    dtype = _NAMES.get(tensor.dtype, "")
    is_cpu = tensor.is_cpu
    if not (dtype and is_cpu and type(tensor) in _PLAIN):
        _refuse_unusual(tensor)
    try:
        address, shape = tensor.data_ptr(), tuple(tensor.shape)
    except RuntimeError as error:
        _refuse_unusual(tensor)
        raise BadTypeError("has no memory of its own, as under torch.func; expected a plain tensor") from error
    itemsize = dtypes.ITEMSIZE[dtype]
    if address == tensor.storage_offset() * itemsize and 0 not in shape:
        raise BadValueError("has no memory behind it; expected a tensor that holds its values")
    if _tracing_state():
        raise BadValueError("is being traced by torch.jit, which would miss the kernel; expected torch.export")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise BadValueError("has a forward-mode tangent; expected none, as only reverse mode is provided")
    if not is_cpu:
        return _on_cuda(tensor, shape, dtype)
    start = None if tensor.is_neg() or address % itemsize else address
    strides = None if tensor.is_contiguous() or start is None else tuple([step * itemsize for step in tensor.stride()])
    return Array(_SELF, tensor, shape, dtype, start, tensor.requires_grad and _grad_enabled(), strides)


_is_nested = operator.attrgetter("is_nested")


def _guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Dynamo's test covers classes, types, shapes and strides, and each mode that changes how PyTorch dispatches."""
    sizes, strides = [list(one.shape) for one in tensors], [list(one.stride()) for one in tensors]
    check = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    kind = "cpu" if tensors[0].is_cpu else "cuda"
    records, lower = _grad_enabled(), torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)

    def holds(*given: Any) -> bool:
        try:
            # On a nested tensor, the test would end the process.
            if any(map(_is_nested, given)):
                return False
        except AttributeError:
            return False
        return bool(
            check(*given)
            and _grad_enabled() is records
            and forward_ad._current_level < 0
            and not (records and saving_hooks(False))
            and (not lower or torch.get_autocast_dtype(kind) is lower)
        )

    return holds


def _large(shape: Shape, strides: Shape, dtype: Any) -> Any:
    """A tensor on the CPU whose elements leave no gaps, in the pool's memory."""
    if not pool.limit():
        return _empty_on_cpu(shape, strides, dtype)
    # Not as a view, which autograd would not let the user change in place. Nor through a storage object, which
    # counts as a second owner: autograd would then add another gradient to this one in a copy.
    return torch.frombuffer(pool.empty(math.prod(shape) * dtype.itemsize), dtype=dtype).as_strided_(shape, strides)


def _maker(like: Any) -> Callable[[], Any]:
    """On CUDA it allocates on the current device, which a prepared call has found to be its own."""
    on_cpu = _empty_on_cpu if like.nbytes < pool.SMALLEST else _large
    allocator = on_cpu if like.is_cpu else _allocators._empty_strided_cuda
    return functools.partial(allocator, tuple(like.shape), like.stride(), like.dtype)


_LIBRARY = Library(
    _guard, torch.Tensor.data_ptr, lambda tensor: tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize, _maker
)
libraries.update(dict.fromkeys(_PLAIN, _LIBRARY))


def view(array: Array) -> NDArray[Any]:
    # Through DLPack, because Tensor.numpy() would leave the user's tensor unable to be resized.
    return dlpack.wrap(array.owner.detach().resolve_neg()).view()


@functools.lru_cache(maxsize=256)
def _contiguous(shape: Shape, dtype: str) -> tuple[int, Shape]:
    """The bytes of such a tensor, and its strides in elements."""
    return math.prod(shape) * dtypes.ITEMSIZE[dtype], row_major(
        tuple(max(size, 1) for size in shape) if 0 in shape else shape, 1
    )


def empty(shape: Shape, dtype: str, like: Array) -> Array:
    if isinstance(like.place, _CurrentStream):
        return like.place.new(shape, dtype)
    size, strides = _contiguous(shape, dtype)
    tensor = (_empty_on_cpu if size < pool.SMALLEST else _large)(shape, strides, TYPES[dtype])
    return made(Array(_SELF, tensor, shape, dtype, tensor.data_ptr()))


def empty_in_order(shape: Shape, dtype: str, like: Array, order: Shape) -> Array:
    """A new tensor that is contiguous with its axes in `order`."""
    array = empty(permuted(shape, order), dtype, like)
    strides = permuted(array.strides, tuple(map(order.index, range(len(order)))))
    array.owner.as_strided_(shape, [stride // dtypes.ITEMSIZE[dtype] for stride in strides])
    view = array.viewed(shape, strides)
    view.framework, view.owner = _SELF, array.owner
    return view


def result(array: Array) -> Any:
    return array.owner


def mark_written(owners: Sequence[Any], place: Place) -> None:
    # It passes over inference tensors, which have no version.
    torch.autograd.graph.increment_version(owners)


def is_autocasting(array: Array) -> bool:
    return bool(torch.is_autocast_enabled("cpu" if array.owner.is_cpu else "cuda"))


def autocast_type(array: Array, rule: str) -> str:
    """The type in which autocast hands `array` to an operator that runs in "float32" or in the "lower" precision.

    A "norm" runs in float32 on CUDA, and is left alone on the CPU.
    """
    kind = "cpu" if array.owner.is_cpu else "cuda"
    is_left_alone = array.dtype not in _AUTOCAST or array.owner.is_meta or (rule, kind) == ("norm", "cpu")
    if is_left_alone or not torch.is_autocast_enabled(kind):
        return array.dtype
    return _NAMES[torch.get_autocast_dtype(kind)] if rule == "lower" else "float32"


def autocast(array: Array, rule: str) -> Array:
    dtype = autocast_type(array, rule)
    return array if dtype == array.dtype else wrap(array.owner.to(TYPES[dtype]))
