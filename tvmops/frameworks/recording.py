"""``TVMOPS_RECORD``: add each distinct call of a program to a workload file."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import functools
import inspect
import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from tvmops import dtypes, frameworks
from tvmops.errors import BadValueError
from tvmops.frameworks import watching
from tvmops.frameworks.array import Array, row_major
from tvmops.runtime import jsonl, kernels, paths
from tvmops.runtime.spec import Form
from tvmops.runtime.workloads import ARRAY, LIST, Several, Shaped, Workload

P = ParamSpec("P")
T = TypeVar("T")

#: A detector has other rows at every step. This many shapes stand for all that differ by less than a factor of two.
SIMILAR_SHAPES = 16

_NUMBERS = (ARRAY, "float", "float | None")
_seen: dict[object, set[object]] = collections.defaultdict(set)
_unwritable: set[Path] = set()


def _shaped(array: Array) -> Shaped:
    transposed = array.address is None and array.strides[::-1] == row_major(
        array.shape[::-1], dtypes.ITEMSIZE[array.dtype]
    )
    return Shaped(array.dtype, array.shape, transposed and len(array.shape) > 1)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    value = value.item() if hasattr(value, "item") else value
    # JSON has no place for a fraction, or for NumPy's long double.
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, int) else value


def describe(function: Callable[..., Any], given: Mapping[str, Any]) -> Workload:
    """The workload of a call that has succeeded. A parameter takes arrays if it is annotated as ``Any``."""
    arguments: dict[str, Any] = {}
    gradient, converted = False, frameworks.conversions.get() or {}
    for name, value in given.items():
        if name in ("target", "out"):
            continue
        if function.__annotations__[name] == LIST:
            listed = [value] if frameworks.is_array(value) else value
            arrays = [frameworks.wrap(function.__name__, name, one) for one in listed]
            arguments[name], gradient = Several(map(_shaped, arrays)), any(array.tracked for array in arrays)
        elif function.__annotations__[name] == ARRAY and not (value is None or type(value) in (int, float)):
            array = frameworks.wrap(function.__name__, name, value)
            arguments[name] = _shaped(array)._replace(dtype=converted.get(id(value), array.dtype))
            gradient = gradient or array.tracked
        else:
            arguments[name] = _plain(value)
    return Workload(function.__name__, arguments, gradient)


def _is_new(function: Callable[..., Any], workload: Workload, forms: frozenset[Form]) -> bool:
    """A number such as a normalizer may change at every step, so it counts only by the kernels that it selects."""
    arrays = {name: value for name, value in workload.arguments.items() if isinstance(value, Shaped)}
    options = {n: v for n, v in workload.arguments.items() if function.__annotations__[n] not in _NUMBERS}
    similar = {name: (a.dtype, a.transposed, math.prod(a.shape).bit_length()) for name, a in arrays.items()}
    shapes = _seen[workload.function, workload.gradient, forms, frozenset((options | similar).items())]
    if len(shapes) >= SIMILAR_SHAPES or (key := frozenset(arrays.items())) in shapes:
        return False
    shapes.add(key)
    return True


@functools.cache
def _call_on(line: str) -> str | None:
    """What identifies the call on a line, whatever count a user has given it."""
    try:
        return dataclasses.replace(Workload.from_fields(jsonl.parse(line)), calls=1).key()
    except BadValueError:
        return None


def _add(path: Path, line: str) -> None:
    try:
        # One line beyond the reader's limits would make it refuse the whole file.
        Workload.from_fields(jsonl.parse(line))
    except BadValueError as error:
        warnings.warn(f"TVMOPS_RECORD: a call is left out of {path}: {error}", RuntimeWarning, stacklevel=4)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with jsonl.locked(path) as file:
            present = [text for _, text in jsonl.lines(path)]
            if present and '"call"' not in present[0].lower():
                raise BadValueError("it holds something other than workloads")
            if _call_on(line) not in map(_call_on, present):
                jsonl.append(file, line)
    except (OSError, BadValueError) as error:
        if path not in _unwritable:
            _unwritable.add(path)
            warnings.warn(f"TVMOPS_RECORD: calls cannot be added to {path}: {error}", RuntimeWarning, stacklevel=4)


def recorded(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, which records its calls if ``TVMOPS_RECORD`` is set now. Otherwise calls pay nothing."""
    if not (path := paths.one("TVMOPS_RECORD", os.environ.get("TVMOPS_RECORD", ""))):
        return function
    signature = inspect.signature(function)

    def watched(*arguments: P.args, **options: P.kwargs) -> T:
        forms: set[Form] = set()
        frameworks.conversions.set({})
        try:
            bound = signature.bind(*arguments, **options)
        except TypeError:
            return function(*arguments, **options)
        with watching.launches(lambda form, _: forms.add(form)):
            result = function(*bound.args, **bound.kwargs)
        workload = describe(function, bound.arguments)
        if _is_new(function, workload, frozenset(forms)):
            _add(path, workload.line())
        return result

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        # A call that is already intercepted is a replay, and not the program's own.
        if kernels.interceptor.get():
            return function(*arguments, **options)
        return contextvars.copy_context().run(watched, *arguments, **options)

    return call
