"""``TVMOPS_RECORD``: add each distinct call of a program to a workload file."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvmops import dtypes, system
from tvmops.arrays import adapters
from tvmops.arrays.array import Array, row_major
from tvmops.arrays.context import conversions
from tvmops.errors import BadValueError
from tvmops.formats import jsonl
from tvmops.formats.spec import Form
from tvmops.formats.workloads import Named, Several, Shaped, Workload
from tvmops.runtime import kernels, paths
from tvmops.tracing import watching
from tvmops.tracing.functions import OPERATORS, Arguments, Function, Role, plain

#: A detector has other rows at every step. This many shapes stand for all that differ by less than a factor of two.
SIMILAR_SHAPES = 16

_seen: dict[object, set[object]] = collections.defaultdict(set)
_unwritable: set[Path] = set()


def _shaped(array: Array) -> Shaped:
    transposed = array.address is None and array.strides[::-1] == row_major(
        array.shape[::-1], dtypes.ITEMSIZE[array.dtype]
    )
    return Shaped(array.dtype, array.shape, transposed and len(array.shape) > 1)


def describe(function: Function, given: Arguments) -> Workload:
    """The workload of a call that has succeeded."""
    arguments: dict[str, Any] = {}
    tracked, converted = {}, conversions.get() or {}
    for (name, role), value in zip(function.roles.items(), given, strict=False):
        if value is function.signature.parameters[name].default:
            continue
        if role is Role.LIST:
            arrays = [
                adapters.wrap(function.name, name, one) for one in ([value] if adapters.is_array(value) else value)
            ]
            arguments[name], tracked[name] = Several(map(_shaped, arrays)), any(array.tracked for array in arrays)
        elif role is Role.ARRAY and isinstance(value, dict):
            arguments[name] = Named(
                (key, one if type(one) in (int, float) else _shaped(adapters.wrap(function.name, name, one)))
                for key, one in value.items()
                if one is not None
            )
        elif role is Role.ARRAY and not (value is None or type(value) in (int, float)):
            array = adapters.wrap(function.name, name, value)
            arguments[name], tracked[name] = (
                _shaped(array)._replace(dtype=converted.get(id(value), array.dtype)),
                array.tracked,
            )
        else:
            arguments[name] = plain(value)
    if function.formula and any(tracked.values()):
        # A formula has a kernel for each choice of gradients.
        parameters = function.signature.parameters.values()
        arguments["needs"] = tuple(
            tracked.get(one.name, False) for one in parameters if one.kind is not one.KEYWORD_ONLY
        )
    return Workload(function.name, arguments, any(tracked.values()))


def _is_new(function: Function, workload: Workload, forms: frozenset[Form]) -> bool:
    """A number such as a normalizer may change at every step, so it counts only by the kernels that it selects."""
    arrays = {name: value for name, value in workload.arguments.items() if isinstance(value, Shaped)}
    options = {n: v for n, v in workload.arguments.items() if function.roles.get(n) not in (Role.ARRAY, Role.NUMBER)}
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
        with system.appending(path) as file:
            present = [text for _, text in jsonl.lines(path)]
            if present and '"call"' not in present[0].lower():
                raise BadValueError("it holds something other than workloads")
            if _call_on(line) not in map(_call_on, present):
                jsonl.append(file, line)
    except (OSError, BadValueError) as error:
        if path not in _unwritable:
            _unwritable.add(path)
            warnings.warn(f"TVMOPS_RECORD: calls cannot be added to {path}: {error}", RuntimeWarning, stacklevel=4)


def _holder_of(name: str) -> str | None:
    """The user's operator that a workload file means by a function's name."""
    users = (one for one in OPERATORS.values() if one.is_users)
    return next((one.name for one in users if name in (one.name, f"{one.name}_grad", f"{one.name}_and_grad")), None)


def recorded(function: Function) -> Callable[[Arguments], Any] | None:
    """What runs `function` and records the call, if ``TVMOPS_RECORD`` is set now."""
    if not (path := paths.one("TVMOPS_RECORD", os.environ.get("TVMOPS_RECORD", ""))):
        return None
    run = function.run

    def watched(arguments: Arguments) -> Any:
        forms: set[Form] = set()
        conversions.set({})
        with watching.launches(lambda form, _: forms.add(form)):
            result = run(arguments)
        workload = describe(function, arguments)
        if not _is_new(function, workload, frozenset(forms)):
            return result
        if function.formula is None and (holder := _holder_of(function.name)):
            message = f"a call is left out of {path}: your operator {holder} has the name of a built-in one"
            warnings.warn(f"TVMOPS_RECORD: {message}", RuntimeWarning, stacklevel=2)
        else:
            _add(path, workload.line())
        return result

    # A call that is already intercepted is a replay, and not the program's own.
    return lambda given: run(given) if kernels.interceptor.get() else contextvars.copy_context().run(watched, given)
