"""Run a workload through the public functions, as its program would, without that program's framework."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tvmops import dtypes, system
from tvmops.arrays import device, ndarray, validate
from tvmops.arrays.array import Array, on_host
from tvmops.arrays.context import under_tracer
from tvmops.errors import BadTypeError, BadValueError
from tvmops.formats.spec import Form, Kernel
from tvmops.formats.workloads import Named, Several, Shaped, Word, Workload, arrays_in
from tvmops.nested import each, listed, present
from tvmops.runtime import kernels, older_bundles, places
from tvmops.runtime.places import Allocation, Place, Pointer, Stream
from tvmops.tracing import functions
from tvmops.tracing.call import with_gradient
from tvmops.tracing.functions import OPERATORS, Operator, Role
from tvmops.tracing.stand_in import StandIn

Values: TypeAlias = NDArray[Any]


_FRAMEWORK = StandIn()


def put(place: Place, values: Values) -> Array:
    """`values`, which are contiguous or the transpose of that, in `place`."""
    if not isinstance(place, Stream):
        return ndarray.wrap(values, _FRAMEWORK)
    memory = place.upload(values.ctypes.data, values.nbytes) if values.size else Allocation(Pointer(None, 0), None)
    return device.DeviceArray(
        _FRAMEWORK, memory, values.shape, values.dtype.name, place, memory.pointer, values.strides
    )


def get(array: Array) -> Values:
    """The values of a result."""
    if array.place is not places.HOST:
        array, on_device = on_host(array.shape, array.dtype), array
        device.download(on_device, array)
    return array.view()


def _in_own_case(given: str, names: Iterable[str]) -> str:
    """Files are read in lower case, and a user's names need not be."""
    return given if given in names else next((name for name in names if name.lower() == given.lower()), given)


def _argument(name: str, value: Any, role: Role, default: Any, is_users: bool) -> Any:
    if role is Role.LIST:
        if not (value == () or isinstance(value, Several)):
            raise BadTypeError(f'{name} is {value!r:.40}; expected a list of arrays, such as ["float32[64, 80]"]')
    elif role is not Role.ARRAY:
        if arrays_in(value):
            raise BadTypeError(f"{name} is an array; expected its value")
        if is_users and isinstance(default, str) and isinstance(value, float) and not math.isfinite(value):
            return str(value)
    elif not (value is None or isinstance(value, Shaped | Named) or type(value) in (int, float)):
        raise BadTypeError(f'{name} is {value!r:.40}; expected a type and a shape, such as "float32[64, 80]"')
    return (value.written if is_users and name != "reduction" else str(value)) if isinstance(value, Word) else value


class Resolved(NamedTuple):
    """A workload in the terms of its function."""

    operator: Operator
    function: Callable[..., Any]
    #: In the order of the parameters, so that random values do not depend on that of a file's keys.
    arguments: dict[str, Any]
    #: The arrays that require a gradient.
    tracked: list[str]


def resolve(workload: Workload) -> Resolved:
    """Find the function of a workload, and check that the arguments are that function's."""
    ordered = sorted(OPERATORS.values(), key=lambda one: (one.is_users, one.name))
    known = {function.__name__: (one, function) for one in ordered for function in one.functions}
    if (name := _in_own_case(workload.function, [*known][::-1])) not in known:
        hint = "; name the module of your own operator with --import"
        raise BadValueError(f'"call" is {workload.function!r:.60}; expected one of {", ".join(known)}{hint}')
    operator, function = known[name]
    declared = functions.of(function)
    roles, parameters, found = declared.roles, declared.signature.parameters, {}
    for given, value in workload.arguments.items():
        key = _in_own_case(f"{given}_" if given not in roles and f"{given}_" in roles else given, roles)
        if key not in roles and not (key == "needs" and operator.definition):
            raise BadValueError(f"{name} takes no {given!r:.40}; expected one of {', '.join(roles)}")
        found[key] = (
            _argument(key, value, roles[key], parameters[key].default, operator.is_users) if key in roles else value
        )
    if missing := [key for key in roles if parameters[key].default is inspect.Parameter.empty and key not in found]:
        raise BadValueError(f"{name} needs {' and '.join(missing)}")
    tracked = list(operator.differentiable) if workload.gradient and not declared.is_companion else []
    if "needs" in found and "needs" not in roles:
        needs = validate.several(name, "needs", found["needs"], len(operator.differentiable), "each array")
        tracked = list(itertools.compress(tracked, needs))
    kinds = dtypes.FLOATS if operator.definition else dtypes.ALL
    tracked = [key for key in tracked if any(one.dtype in kinds for one in arrays_in(found.get(key)))]
    return Resolved(operator, function, {key: found[key] for key in roles if key in found}, tracked)


class Replay:
    """A workload with its arrays in `place`. `make` gives the values of an array by its name, or None to leave it out.

    The upstream gradient of a backward pass is made as ``grad_output``.
    """

    def __init__(self, workload: Workload, place: Place, make: Callable[[str, Shaped], Values | None]) -> None:
        self._place, self._make = place, make
        self.operator, self.function, arguments, tracked = resolve(workload)
        made = {name: self._made(name, value) for name, value in arguments.items()}
        #: The arguments, and after a run the upstream gradient, as NumPy arrays.
        self.values = {name: value for name, value in made.items() if value is not None or arguments[name] is None}
        self._arguments = {name: each(self._put, value) for name, value in self.values.items()}
        self._first = next(iter(functions.of(self.function).roles))
        arrays = present([self._arguments.get(name) for name in tracked])
        self.has_backward = bool(arrays)
        for array in arrays:
            array.tracked = True
        self._upstream: Any = None

    def _made(self, name: str, value: Any) -> Any:
        if isinstance(value, Several):
            return [self._make(name, array) for array in value]
        if isinstance(value, Named):
            return {key: self._made(name, one) for key, one in value.items()}
        return self._make(name, value) if isinstance(value, Shaped) else value

    def _put(self, value: Any) -> Any:
        return put(self._place, value) if isinstance(value, np.ndarray) else value

    def run(self, backward_passes: int = 1, keep_inputs: bool = True) -> list[Array | None]:
        """The function's results, and then the arrays that it has changed or the gradients of a backward pass."""
        if functions.of(self.function).is_in_place:
            changed = [self._put(values.copy("K") if keep_inputs else values) for values in self.values[self._first]]
            return [self.function(**self._arguments | {self._first: changed}), *changed]
        returned = self.function(**self._arguments)
        if not self.has_backward:
            return listed(returned)
        result, backward = returned.forward(), returned.backward
        if self._upstream is None:
            like = with_gradient(result, returned.call.without_gradient)
            self.values["grad_output"] = each(lambda one: self._make("grad_output", Shaped(one.dtype, one.shape)), like)
            self._upstream = each(self._put, self.values["grad_output"])
        return [*listed(result), *[backward(self._upstream) for _ in range(backward_passes)][-1]]


class Launched(NamedTuple):
    """One run of an entry."""

    form: Form
    sizes: Mapping[str, int]

    @staticmethod
    def of(form: Form, slots: Sequence[Any]) -> Launched:
        """From the arguments of its kernel."""
        return Launched(form, dict(zip(form.entry.sizes, slots[isinstance(slots[0], Stream) :], strict=False)))


_MOST_LAUNCHES = 1_000_000


def _blank(name: str, array: Shaped) -> Values:
    # Pages of zeros that nothing touches take no memory. An upstream gradient of 1 would skip a kernel.
    order = "F" if array.transposed else "C"
    size = math.prod(array.shape) * dtypes.ITEMSIZE[array.dtype]
    pages = system.fresh_pages(size, is_reserved=False) if size > 1 << 26 else bytearray(size)
    values: Values = np.ndarray(array.shape, dtypes.NUMPY[array.dtype], pages, order=order)  # type: ignore[arg-type]
    if name == "grad_output" and not array.shape:
        values[...] = 2
    return values


def rehearse(workload: Workload, target: str, backward_passes: int = 1, is_older: bool = False) -> list[Launched]:
    """The launches that a workload makes on `target`. This needs no device and runs no kernel, but checks the call.

    With `is_older`, they are those that it makes with a bundle of the first release.
    """
    launched: list[Launched] = []

    def supply(form: Form, _: kernels.Device) -> Kernel:
        def kernel(*slots: Any) -> int:
            if len(launched) >= _MOST_LAUNCHES:
                raise BadValueError(f"the call is too large; expected at most {_MOST_LAUNCHES:,} launches")
            launched.append(Launched.of(form, slots))
            return 0

        return kernel

    place = f"{workload.origin}: " if workload.origin else ""
    try:
        with kernels.intercepted(supply), older_bundles.forcing(is_older):
            Replay(workload, places.HOST if target == "llvm" else places.AbsentDevice(target), _blank).run(
                backward_passes, keep_inputs=False
            )
    except (BadTypeError, BadValueError) as error:
        raise type(error)(f"{place}{error}") from None
    except (MemoryError, OverflowError, OSError, ValueError) as error:
        # NumPy's way to say that a result's size exceeds an address.
        if isinstance(error, ValueError) and "too big" not in str(error):
            raise
        raise BadValueError(f"{place}the arrays are larger than this machine's memory; expected smaller ones") from None
    return launched


def rehearse_every_way(workload: Workload, target: str) -> list[Launched]:
    """With the launches of a second backward pass and of a traced program, which may take other kernels.

    For llvm there are also those of the first release, whose C functions a program may call.
    """
    launched = rehearse(workload, target, backward_passes=2)
    launched += rehearse(workload, target, is_older=True) if target == "llvm" else []
    token = under_tracer.set(True)
    try:
        return launched + rehearse(workload, target)
    finally:
        under_tracer.reset(token)


def _types(workload: Workload, target: str) -> set[str]:
    """The type that a workload is in, if it launches a kernel. Kernels of wider types may take part in a call."""
    found = {form.dtype for form, _ in rehearse(workload, target) if not form.entry.is_shared}
    return {dtype for dtype in found if dtypes.ITEMSIZE[dtype] == min(map(dtypes.ITEMSIZE.__getitem__, found))}


def select(
    workloads: Sequence[Workload], operators: Sequence[str], types: Sequence[str], target: str
) -> list[Workload]:
    """The workloads that call one of these operators on one of these types."""
    return [one for one in workloads if _types(one, target) & set(types) and resolve(one)[0].name in operators]


def none_selected(
    workloads: Sequence[Workload], operators: Sequence[str], types: Sequence[str], target: str
) -> BadValueError:
    """The error for workloads from files, of which none gives a kernel of these operators and types any work."""
    files = ", ".join(dict.fromkeys(workload.origin.rpartition(":")[0] for workload in workloads))
    called = sorted({resolve(workload)[0].name for workload in workloads})
    if set(called).isdisjoint(operators):
        return BadValueError(f"{files}: no workload calls {' or '.join(operators)}; they call {', '.join(called)}")
    present = {dtype for one in workloads if resolve(one)[0].name in operators for dtype in _types(one, target)}
    which = "" if set(called) <= set(operators) else f" of {' or '.join(name for name in called if name in operators)}"
    if present and present.isdisjoint(types):
        are = ", ".join(sorted(present))
        return BadValueError(f"{files}: no workload{which} is in {' or '.join(types)}; they are in {are}")
    return BadValueError(f"{files}: the workloads{which} have only empty arrays; expected some elements")
