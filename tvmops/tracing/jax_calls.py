"""A call on JAX's tracers. It becomes a custom call through ``jax-tvm-ffi``, and its gradient a second one.

One handler serves all calls, and looks each up by a checksum, which is the same in every process. The call cannot
travel as text: jax-tvm-ffi 0.1.3 frees a string attribute before the handler reads it.
"""

from __future__ import annotations

import functools
import hashlib
import math
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tvmops import dtypes, nested
from tvmops.arrays import ndarray
from tvmops.arrays.adapters import wrap
from tvmops.arrays.array import NUMPY, Array, Shape
from tvmops.arrays.device import DeviceArray
from tvmops.errors import BadTypeError, BadValueError, SetupError
from tvmops.runtime import cuda
from tvmops.runtime.places import Pointer
from tvmops.tracing import staging
from tvmops.tracing.call import with_gradient
from tvmops.tracing.functions import Arguments, Function
from tvmops.tracing.staging import Stage, Staged

try:
    import jax_tvm_ffi
    import tvm_ffi
except ImportError as error:
    raise SetupError("tvmops needs jax-tvm-ffi under JAX's transformations: install its extra, tvmops[jax]") from error

_TARGET = "tvmops"
#: Each call that has been traced, with the shapes and types of its inputs.
_calls: dict[int, tuple[Staged, list[tuple[Shape, str]]]] = {}


def _on_host(buffer: Any, shape: Shape, dtype: str) -> Array:
    size = math.prod(shape) * dtypes.ITEMSIZE[dtype]
    interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (buffer.data_ptr(), False)}
    memory = np.asarray(types.SimpleNamespace(__array_interface__=interface)) if size else np.empty(0, np.uint8)
    return ndarray.wrap(memory.view(dtypes.NUMPY[dtype]).reshape(shape))


def _on_gpu(stream: cuda.CudaStream, buffer: Any, shape: Shape, dtype: str) -> Array:
    return DeviceArray(NUMPY, None, shape, dtype, stream, Pointer(None, buffer.data_ptr()))


def handle(is_on_gpu: bool, key: int, *buffers: Any) -> None:
    """Run a call on XLA's buffers: its arrays, for backward the upstream gradient and residuals, and its outputs."""
    (staged, inputs), array = _calls[key], _on_host
    if is_on_gpu:
        gpu = buffers[0].device
        stream = cuda.DriverStream(cuda.gpu(gpu.index), tvm_ffi.get_raw_stream(gpu) or cuda.LEGACY_STREAM)
        array = functools.partial(_on_gpu, stream)
    arrays = [array(buffer, *described) for buffer, described in zip(buffers, inputs, strict=False)]
    outputs, count = iter(buffers[len(inputs) :]), len(staged.parameters)
    stage = Stage(lambda shape, dtype, _: array(next(outputs), shape, dtype))
    if len(arrays) == count:
        staged.forward(stage, arrays)
    else:
        end = count + len(staged.results)
        staged.backward(stage, arrays[:count], staged.with_gradient(arrays[count:end]), arrays[end:])


for _platform in ("cpu", "gpu"):
    _handler = tvm_ffi.convert(functools.partial(handle, _platform == "gpu"))
    jax_tvm_ffi.register_ffi_target(_TARGET, _handler, ["attrs.key", "args", "rets"], _platform, pass_owned_tensor=True)


def _blank(function: str, name: str, value: Any) -> Array:
    if value.dtype.name not in dtypes.ALL:
        raise BadTypeError(f"{function}: {name} holds {value.dtype}; expected real numbers")
    return staging.blank(value.shape, value.dtype.name)


def _blanks(staged: Staged, values: Sequence[Any]) -> list[Array]:
    return [_blank(staged.name, *named) for named in zip(staged.parameters, values, strict=True)]


def _buffer(array: Array) -> Any:
    """JAX may have no 64-bit types, so an array of one travels as pairs of words."""
    if jax.dtypes.canonicalize_dtype(dtypes.NUMPY[array.dtype]) != dtypes.NUMPY[array.dtype]:
        return jax.ShapeDtypeStruct((*array.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(array.shape, dtypes.NUMPY[array.dtype])


def _result(array: Array, value: Any) -> Any:
    """Where JAX has no int64, classes come as int32, which is the first word of each pair."""
    return value if value.shape == array.shape else jax.lax.bitcast_convert_type(value[..., 0], np.int32)


def _custom_call(staged: Staged, stage: Stage, blanks: Sequence[Array], values: Sequence[Any]) -> dict[Array, Any]:
    """The value of each array that the call has made on `blanks`."""
    if not stage.made:
        return {}
    shapes = [(one.shape, one.dtype) for one in blanks]
    key = int.from_bytes(hashlib.sha256(repr((staged.text(), shapes)).encode()).digest()[:8], signed=True)
    _calls[key] = staged, shapes
    run = jax.ffi.ffi_call(_TARGET, [*map(_buffer, stage.made)], vmap_method="sequential")
    once = jax.custom_jvp(functools.partial(run, key=np.int64(key)))

    @once.defjvp  # type: ignore[untyped-decorator]
    def _(*_: Any) -> Any:
        raise BadValueError(f"{staged.name}: a second derivative was asked for; only the first is provided")

    return dict(zip(stage.made, once(*values), strict=True))


def _forward(staged: Staged, values: Sequence[Any]) -> tuple[Any, list[Array], list[Any]]:
    """The results, and the residuals as blanks and as values."""
    stage, blanks = Stage.for_blanks(), _blanks(staged, values)
    results, residuals = staged.forward(stage, blanks)
    made = _custom_call(staged, stage, blanks, values)
    return nested.each(lambda one: _result(one, made[one]), results), residuals, [made[one] for one in residuals]


def call(public: Function, arguments: Arguments) -> Any:
    """The result of a public function."""
    name = public.name
    if public.is_in_place or arguments[-1] is not None:
        written = "arrays" if public.is_in_place else "out"
        raise BadValueError(f"{name}: {written} would be written, and JAX's arrays cannot be; expected NumPy's")
    staged, arrays = Staged.split(public, arguments)

    def forward(*primals: Any) -> tuple[Any, Any]:
        values = [primal.value for primal in primals]
        tracked = staged._replace(tracked=[one.perturbed and one.value.dtype.name in dtypes.FLOATS for one in primals])
        results, blanks, residuals = _forward(tracked, values)
        return results, jax.tree_util.Partial(functools.partial(gradients, tracked, blanks), values, residuals)

    def gradients(tracked: Staged, kept: list[Array], values: Any, residuals: Any, upstream: Any) -> tuple[Any, ...]:
        given = staging.by_name(with_gradient(upstream, public.without_gradient))
        given = {key: one for key, one in given.items() if not isinstance(one, jax.custom_derivatives.SymbolicZero)}
        if not (any(tracked.tracked) and given):
            return (None,) * len(values)
        tracked, stage, blanks = tracked._replace(results=list(given)), Stage.for_blanks(), _blanks(staged, values)
        upstreams = [_blank(name, "its gradient", one) for one in given.values()]
        found = iter(tracked.backward(stage, blanks, tracked.with_gradient(upstreams), kept))
        made = _custom_call(tracked, stage, [*blanks, *upstreams, *kept], [*values, *given.values(), *residuals])
        return tuple(made[next(found)] if needed else None for needed in tracked.tracked)

    function = jax.custom_vjp(lambda *values: _forward(staged, values)[0])
    function.defvjp(forward, lambda finish, upstream: finish(upstream), symbolic_zeros=True)
    pairs = zip(staged.parameters, arrays, strict=True)
    return function(*(v if isinstance(v, jax.Array) else jax.numpy.asarray(wrap(name, k, v).view()) for k, v in pairs))
