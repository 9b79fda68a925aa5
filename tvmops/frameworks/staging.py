"""A call as tracers want it: a pure function from a flat list of arrays to another, and a second one for backward.

The shapes of the outputs come from running the public function itself, on blank arrays and with kernels that do
nothing. So a tracer needs to know no operator, and bad arguments are refused while it traces.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tvmops.frameworks import device, is_array
from tvmops.frameworks.array import Array, Shape
from tvmops.frameworks.call import Call, Inputs, under_tracer
from tvmops.frameworks.public import FUNCTIONS
from tvmops.runtime import kernels, places
from tvmops.runtime.workloads import ARRAY, LIST

_NOWHERE = places.Nowhere("traced")


@functools.cache
def signature(name: str) -> inspect.Signature:
    """That of a public function. A parameter takes an array if it is annotated as ``Any``."""
    return inspect.signature(FUNCTIONS[name])


def blank(shape: Shape, dtype: str, owner: Any = None) -> Array:
    """An array without values, which stands for `owner`."""
    array = device.scratch(_NOWHERE, shape, dtype)
    array.owner = owner
    return array


def leaves(results: Any) -> list[Any]:
    """The arrays in a function's result, which may be nested in tuples."""
    if isinstance(results, tuple):
        return [leaf for item in results for leaf in leaves(item)]
    return [] if results is None else [results]


def rebuilt(results: Any, replace: Callable[[Any], Any]) -> Any:
    """A function's result with each array replaced."""
    if isinstance(results, tuple):
        return tuple(rebuilt(item, replace) for item in results)
    return None if results is None else replace(results)


class Stage:
    """The framework of every array during one staged call. It notes the arrays that the call makes.

    `allocate` makes them. `autocast_type` is that of a framework with autocast, for a call on blank arrays.
    """

    def __init__(
        self,
        allocate: Callable[[Shape, str, Array], Array],
        autocast_type: Callable[[Array, str], str] = lambda array, _: array.dtype,
    ) -> None:
        self._allocate, self._autocast_type = allocate, autocast_type
        self._frameworks: dict[Array, Any] = {}
        self.made: list[Array] = []
        #: The inputs that autocast converts, and to what.
        self.casts: dict[Array, str] = {}
        self.autocasting = False
        self.record: Callable[[Call, Inputs], Any]

    @staticmethod
    def for_blanks(*autocast_type: Callable[[Array, str], str]) -> Stage:
        """Each new array stands for the owner of the input whose kind and device it has."""
        return Stage(lambda shape, dtype, like: blank(shape, dtype, like.owner), *autocast_type)

    def adopt(self, array: Array, tracked: bool = False) -> Array:
        self._frameworks.setdefault(array, array.framework)
        array.framework, array.tracked = self, tracked
        return array

    def close(self) -> None:
        """Undo `adopt`, whose cycle of references would keep the arrays' memory until the next collection."""
        for array, framework in self._frameworks.items():
            array.framework = framework
        self._frameworks.clear()

    def view(self, array: Array) -> NDArray[Any]:
        values: NDArray[Any] = self._frameworks[array].view(array)
        return values

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        self.made.append(self.adopt(self._allocate(shape, dtype, like)))
        return self.made[-1]

    def result(self, array: Array) -> Array:
        return array

    def mark_written(self, array: Array) -> None:
        """The tracer knows from the operator's declaration what it writes."""

    def is_autocasting(self, array: Array) -> bool:
        return self.autocasting

    def autocast(self, array: Array, rule: str) -> Array:
        if (dtype := self._autocast_type(array, rule)) == array.dtype:
            return array
        self.casts[array] = dtype
        return self.adopt(blank(array.shape, dtype, array.owner), array.tracked)


class Staged(NamedTuple):
    """A call without its arrays."""

    name: str
    options: Mapping[str, Any]
    #: For each array: its parameter, which is repeated for a list, and whether it needs a gradient.
    parameters: Sequence[str]
    tracked: Sequence[bool] = ()
    autocasting: bool = False

    @staticmethod
    def split(name: str, arguments: Mapping[str, Any], numbers: Any = int | float) -> tuple[Staged, list[Any]]:
        """A call, and what stands in the places of its arrays, other than None and `numbers`."""
        options, named = dict(arguments), []
        for key, value in arguments.items():
            annotation = signature(name).parameters[key].annotation
            if annotation == LIST:
                named += [(key, one) for one in ([value] if is_array(value) else value)]
                options[key] = []
            elif annotation == ARRAY and key != "out" and not (value is None or isinstance(value, numbers)):
                named.append((key, options.pop(key)))
        return Staged(name, options, [key for key, _ in named]), [value for _, value in named]

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Undo `split`."""
        arguments = dict(self.options)
        for key, array in zip(self.parameters, arrays, strict=True):
            arguments[key] = [*arguments[key], array] if key in self.options else array
        return arguments

    @contextlib.contextmanager
    def _running(self, stage: Stage, arrays: Sequence[Array]) -> Iterator[dict[str, Any]]:
        tracked = self.tracked or [False] * len(arrays)
        arguments = self.arguments([stage.adopt(*pair) for pair in zip(arrays, tracked, strict=True)])
        stage.autocasting, token = self.autocasting, under_tracer.set(True)
        with contextlib.ExitStack() as stack:
            stack.callback(stage.close)
            stack.callback(under_tracer.reset, token)
            if arrays[0].place is _NOWHERE:
                stack.enter_context(kernels.intercepted(lambda *_: lambda *_: 0))
                arguments["target"] = None
            yield arguments

    def forward(self, stage: Stage, arrays: Sequence[Array]) -> tuple[Any, list[Array]]:
        """The function's result, and the residuals for `backward`."""
        # With a target of its own, a call may keep its residuals where the tracer has no arrays.
        stage.record = lambda call, inputs: call.forward(inputs, None, self.options.get("target") is None)
        with self._running(stage, arrays) as arguments:
            results = FUNCTIONS[self.name](**arguments)
        return results, [array for array in stage.made if array not in leaves(results)]

    def backward(
        self, stage: Stage, arrays: Sequence[Array], upstream: Array, residuals: Sequence[Array]
    ) -> list[Array]:
        """The gradient of each tracked array."""

        def record(call: Call, inputs: Inputs) -> Any:
            needs = [value is not None and value.tracked for value in inputs[: call.differentiable]]
            call.residuals = tuple(map(call.take, ["a residual"] * len(residuals), residuals))
            return call.backward(stage.adopt(upstream), lambda: inputs, needs)

        stage.record = record
        try:
            with self._running(stage, arrays) as arguments:
                return leaves(FUNCTIONS[self.name](**arguments))
        finally:
            del stage.record
