"""Find the library of an argument, and wrap it as an `Array`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.arrays import ndarray
from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.context import Traced, conversions
from tvmops.errors import BadTypeError, BadValueError

_adapters: dict[type, Callable[[Any], Array]] = {np.ndarray: ndarray.wrap}
_TENSORS = "tvmops.arrays.tensor"


def _convert(value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise BadTypeError("is a masked array, whose mask would be lost; expected a plain one, such as its filled()")
    try:
        values = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadValueError(
            f"is a {type(value).__name__} that NumPy cannot convert ({error}); expected an array"
        ) from error
    if values.dtype.kind in "OSU":
        raise BadTypeError(f"is {type(value).__name__} {value!r:.40}; expected an array of real numbers")
    return ndarray.wrap(values)


def _opencl_array() -> Any:
    return getattr(sys.modules.get("pyopencl.array"), "Array", ())


def _jax_tracer() -> Any:
    return getattr(sys.modules.get("jax.core"), "Tracer", ())


def is_array(value: Any) -> bool:
    """Whether `value` is some library's array, and not something to convert to one."""
    return hasattr(value, "__dlpack__") or isinstance(value, (Array, _opencl_array(), _jax_tracer()))


def _refuse_tracer(_: Any) -> Array:
    raise Traced("jax_calls")


def _adapter(kind: type) -> Callable[[Any], Array]:
    if issubclass(kind, Array):
        return lambda array: array
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        from tvmops.arrays import tensor

        return tensor.wrap
    if issubclass(kind, _jax_tracer()):
        return _refuse_tracer
    if issubclass(kind, getattr(sys.modules.get("paddle"), "Tensor", ())):
        from tvmops.arrays import dlpack

        return dlpack.wrap_paddle
    if issubclass(kind, _opencl_array()):
        from tvmops.arrays import cl_array

        return cl_array.wrap
    if hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray | np.generic):
        from tvmops.arrays import dlpack

        return dlpack.wrap
    return _convert


def wrap(function: str, name: str, value: Any) -> Array:
    """The argument `name` of `function`, as an `Array`."""
    kind = type(value)
    if kind not in _adapters:
        _adapters[kind] = _adapter(kind)
    try:
        return _adapters[kind](value)
    except (BadTypeError, BadValueError) as error:
        raise type(error)(f"{function}: {name} {error}") from error.__cause__


def is_tensor(array: Array) -> bool:
    """Whether `array` is PyTorch's."""
    return array.framework is sys.modules.get(_TENSORS)


def is_autocasting(array: Array) -> bool:
    """Whether `array` is a tensor on a device for which PyTorch's autocast is on."""
    ask = getattr(array.framework, "is_autocasting", None)
    return ask is not None and bool(ask(array))


def autocast(array: Array, rule: str) -> Array:
    """`array`, converted if PyTorch's autocast is on and would convert it: see `tensor.autocast_type`."""
    convert = getattr(array.framework, "autocast", None)
    converted: Array = convert(array, rule) if convert else array
    if converted is not array and (noted := conversions.get()) is not None:
        noted[id(array.owner)] = converted.dtype
    return converted


def refuse_tracked(function: str, names: tuple[str, ...], inputs: Inputs) -> None:
    """Raise if autograd expects a gradient for one of `inputs`."""
    for name, value in zip(names, inputs, strict=True):
        if isinstance(value, Array) and value.tracked:
            raise BadValueError(
                f"{function}: {name} requires a gradient, which this function does not provide for it; "
                "expected it detached, as by detach(), torch.no_grad() or jax.lax.stop_gradient"
            )
