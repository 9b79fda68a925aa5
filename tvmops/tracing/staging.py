"""A call as tracers want it: a pure function from a flat list of arrays to another, and a second one for backward.

The shapes of the outputs come from running the public function itself, on blank arrays and with kernels that do
nothing. So a tracer needs to know no operator, and bad arguments are refused while it traces.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tvmops import nested
from tvmops.arrays import device
from tvmops.arrays.adapters import is_array
from tvmops.arrays.array import Array, Shape
from tvmops.arrays.context import under_tracer
from tvmops.errors import BadValueError
from tvmops.runtime import kernels, places
from tvmops.tracing.call import with_gradient
from tvmops.tracing.functions import FUNCTIONS, Arguments, Function, Role, plain
from tvmops.tracing.stand_in import Passes, StandIn

_ABSENT = places.AbsentDevice("traced")


def blank(shape: Shape, dtype: str, owner: Any = None) -> Array:
    """An array without values, which stands for `owner`."""
    array = device.scratch(_ABSENT, shape, dtype)
    array.owner = owner
    return array


class Stage(StandIn):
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

    def is_autocasting(self, array: Array) -> bool:
        return self.autocasting

    def autocast(self, array: Array, rule: str) -> Array:
        if (dtype := self._autocast_type(array, rule)) == array.dtype:
            return array
        self.casts[array] = dtype
        return self.adopt(blank(array.shape, dtype, array.owner), array.tracked)


def names_of(results: Any) -> list[str]:
    """`Staged.results`."""
    return list(results) if isinstance(results, dict) else [""] * len(nested.present(results))


def by_name(upstream: Any) -> dict[str, Any]:
    """An upstream gradient by those names."""
    return upstream if isinstance(upstream, dict) else {"": upstream}


class Staged(NamedTuple):
    """A call without its arrays."""

    function: Function
    options: Mapping[str, Any]
    #: For each array: its parameter, and whether it needs a gradient. The parameter is repeated for a list, and for a
    #: dict it is followed by a dot and the name.
    parameters: Sequence[str]
    tracked: Sequence[bool] = ()
    autocasting: bool = False
    #: Once the call has been accepted: the names of its results, which are "" unless they come in a dict.
    results: Sequence[str] = ("",)

    @staticmethod
    def split(function: Function, arguments: Arguments, numbers: Any = int | float) -> tuple[Staged, list[Any]]:
        """A call without ``out``, and what stands in the places of its arrays, other than None and `numbers`."""

        def is_plain(value: Any) -> bool:
            return value is None or isinstance(value, numbers)

        options, named = function.named(arguments), []
        del options["out"]
        for key, role in function.roles.items():
            if role is Role.LIST:
                named += [(key, one) for one in ([options[key]] if is_array(options[key]) else options[key])]
                options[key] = []
            elif role is Role.ARRAY and isinstance(items := options[key], dict):
                options[key] = {name: one for name, one in items.items() if is_plain(one)}
                named += [(f"{key}.{name}", one) for name, one in items.items() if not is_plain(one)]
            elif role is Role.ARRAY and not is_plain(options[key]):
                named.append((key, options.pop(key)))
        return Staged(function, options, [key for key, _ in named]), [value for _, value in named]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_text(text: str) -> Staged:
        """Undo `text`. A user's function must have been defined, with the same formula."""
        name, formula, *fields = json.loads(text)
        for function in reversed(FUNCTIONS):
            staged = Staged(function, *fields)
            names = {*staged.options, *(key.partition(".")[0] for key in staged.parameters), "out"}
            if function.name == name and names == set(function.signature.parameters) and staged._formula() == formula:
                return staged
        raise BadValueError(f"{name}: this program was traced with a formula that no operator has now; trace it again")

    def _formula(self) -> str:
        formula = self.function.formula
        return formula(self.function.ordered(self.arguments(self.parameters))) if formula else ""

    def text(self) -> str:
        """The call, in the same words in every process. It must have been accepted."""
        options = {key: plain(value) for key, value in self.options.items()}
        return json.dumps([self.name, self._formula(), options, *self[2:]], separators=(",", ":"))

    @property
    def name(self) -> str:
        return self.function.name

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Undo `split`."""
        arguments = dict(self.options)
        for parameter, array in zip(self.parameters, arrays, strict=True):
            key, is_named, name = parameter.partition(".")
            if is_named:
                arguments[key] = {**arguments[key], name: array}
            else:
                arguments[key] = [*arguments[key], array] if key in self.options else array
        return arguments

    def with_gradient(self, results: Sequence[Any]) -> Any:
        """From a value for each of the `results`: those that have a gradient, in the form of an upstream gradient."""
        named = dict(zip(self.results, results, strict=True)) if self.results[0] else tuple(results)
        return with_gradient(named, self.function.without_gradient)

    @contextlib.contextmanager
    def _running(self, stage: Stage, arrays: Sequence[Array]) -> Iterator[dict[str, Any]]:
        tracked = self.tracked or [False] * len(arrays)
        arguments = self.arguments([stage.adopt(*pair) for pair in zip(arrays, tracked, strict=True)])
        stage.autocasting, token = self.autocasting, under_tracer.set(True)
        with contextlib.ExitStack() as stack:
            stack.callback(stage.close)
            stack.callback(under_tracer.reset, token)
            if arrays[0].place is _ABSENT:
                stack.enter_context(kernels.intercepted(lambda *_: lambda *_: 0))
                arguments["target"] = None
            yield arguments

    def forward(self, stage: Stage, arrays: Sequence[Array]) -> tuple[Any, list[Array]]:
        """The function's result, and the residuals for `backward`."""
        with self._running(stage, arrays) as arguments:
            results = self.function.run(self.function.ordered(arguments))
            # With a target of its own, a call may keep its residuals where the tracer has no arrays.
            results = results.forward(self.options.get("target") is None) if isinstance(results, Passes) else results
        return results, [array for array in stage.made if array not in nested.present(results)]

    def backward(self, stage: Stage, arrays: Sequence[Array], upstream: Any, residuals: Sequence[Array]) -> list[Array]:
        """The gradient of each tracked array."""
        with self._running(stage, arrays) as arguments:
            passes = self.function.run(self.function.ordered(arguments))
            passes.call.residuals = tuple(passes.call.take("a residual", one) for one in residuals)
            return nested.present(passes.backward(nested.each(stage.adopt, upstream)))
