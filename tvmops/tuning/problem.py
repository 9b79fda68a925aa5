"""A workload with realistic values and their reference, inside a measuring process."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmops import dtypes, nested, system
from tvmops.arrays.array import Array
from tvmops.checks import suite, suites
from tvmops.checks.accuracy import Band
from tvmops.checks.suite import Values, stored
from tvmops.errors import SetupError
from tvmops.formats.workloads import Shaped, Workload, arrays_in
from tvmops.runtime.places import Place
from tvmops.tracing import functions, replay
from tvmops.tracing.functions import Role
from tvmops.tracing.replay import Replay

#: The bound of a long product allows for the worst inputs. On random ones it would let a block of terms go missing.
_LOOSEST = 1e-5


def _require_memory(workload: Workload) -> None:
    """The system would grant the memory, and kill some process once it is filled."""
    arrays = [array for value in workload.arguments.values() for array in arrays_in(value)]
    # At the least there are both sets of values, and one of them again in float64 for the reference.
    needed = sum(math.prod(array.shape) * (2 * dtypes.ITEMSIZE[array.dtype] + 8) for array in arrays)
    if needed > (memory := system.total_memory()):
        raise SetupError(f"checking it needs at least {needed / 1e9:.3g} GB, and there are {memory / 1e9:.3g} GB")


class Problem:
    """It has two sets of values: one for checking and one for timing.

    Memory is recycled, so a kernel that failed to write could pass on the results of the kernel before it. A run on
    the timing values ahead of each check leaves only wrong ones there.
    """

    def __init__(self, workload: Workload, place: Place) -> None:
        _require_memory(workload)
        operator, function, given, _ = replay.resolve(workload)
        roles, parameters = functions.of(function).roles, inspect.signature(function).parameters
        # A weight or a normalizer of 0 would make every result 0, and the check empty.
        arguments = {
            name: 1.0 if value == 0 and roles[name] is Role.ARRAY else value
            for name, value in given.items()
            if not (value is None and parameters[name].default is None)
        } | {name: value for name, value in workload.arguments.items() if name == "needs"}
        self._workload, self._place = dataclasses.replace(workload, arguments=arguments), place
        self._suite = suites.load(operator.name)
        self.timed = Replay(self._workload, place, self._maker(0))
        self._bands: dict[int, Band] = {}

    def _maker(self, seed: int) -> Callable[[str, Shaped], Values | None]:
        random = np.random.default_rng(seed)

        def make(name: str, array: Shaped) -> Values | None:
            values = self._suite.sample(random, name, {**self._workload.arguments, name: array})
            # A kernel that scales in place is timed over and over, so its factor must not change the magnitudes.
            values = np.array(-1) if name == "grad_output" and not array.shape and not seed else values
            return (
                None
                if values is None
                else np.asarray(stored(values, array.dtype), order="F" if array.transposed else "C")
            )

        return make

    @functools.cached_property
    def checked(self) -> Replay:
        return Replay(self._workload, self._place, self._maker(1))

    def _references(self) -> Sequence[Any]:
        """For each result of `Replay.run`."""
        given, (function, *companions) = dict(self.checked.values), self.checked.operator.functions
        gradient = next(iter(companions), None)
        upstream: Any = given.pop("grad_output", None)
        scale: Any
        scale, _ = given.pop("grad_scale", 1.0), given.pop("needs", None)
        if self.checked.function is gradient and not self._suite.gradient_reads_inputs:
            return self._suite.reference_gradients(upstream, **given)
        # The references take the function's first arguments by position.
        required = [name for name, p in inspect.signature(function).parameters.items() if p.default is p.empty]
        arguments = [nested.each(np.asarray, given.pop(name)) for name in required]
        values = suite.exacts(self._suite.reference(*arguments, **given))
        if self.checked.function is function and upstream is None:
            return [*values, *(self._suite.reference_updates or (lambda *_, **__: ()))(*arguments, **given)]

        def whole(one: Any) -> Values:
            one = suite.real(one)
            return np.broadcast_to(one.reshape(()) if one.size == 1 else one, np.shape(values[0].value))

        upstream = nested.each(whole, scale if upstream is None else upstream)
        gradients = self._suite.reference_gradients(upstream, *arguments, **given)
        return gradients if self.checked.function is gradient else [*values, *gradients]

    def fault(self, results: Sequence[Array | None]) -> str:
        """What is wrong with the results of `checked`, or "" if they are within their bounds."""
        got = {number: replay.get(result) for number, result in enumerate(results) if result is not None}
        if not self._bands:
            with np.errstate(all="ignore"):
                exact = self._references()
            for number, values in got.items():
                dtype = values.dtype.name
                tight = exact[number]._replace(bound=min(exact[number].bound, _LOOSEST))
                self._bands[number] = Band(tight, dtypes.PRECISION.get(dtype, "float64"), dtype)
        for number, values in got.items():
            if misses := self._bands[number].misses(values):
                return f"{misses:,} of the {values.size:,} values of result {number + 1} are outside their bounds"
        return ""
