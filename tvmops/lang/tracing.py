"""Run a user's function on `Value`s, and name the user's line in whatever goes wrong."""

from __future__ import annotations

import dis
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvmops.errors import FormulaError, also
from tvmops.lang import values
from tvmops.lang.formula import Formula, array
from tvmops.lang.values import REDUCTIONS, Extent, Tracing, Value, ordered

#: In a formula, and again in its manual gradient: in all, and in a chain where each needs the one before.
MOST_REDUCTIONS, MOST_IN_A_CHAIN = 32, 6
#: Stands for an option that is a run-time number.
NUMBER = ...
_LIBRARIES = {"tvmops", "numpy", "torch", "jax", "scipy", *sys.stdlib_module_names} - {"__main__"}


def _at(name: str, file: str, line: int, message: str) -> FormulaError:
    text = linecache.getline(file, line).strip()
    return FormulaError(f'{name}: File "{file}", line {line}: {message}' + (f"\n    {text}" if text else ""))


def mistake(name: str, function: Callable[..., Any], message: str, is_return: bool = False) -> FormulaError:
    """An error at the first line of `function`, or at its return statement if it has only one."""
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return FormulaError(f"{name}: {message}")
    returns = {one.positions.lineno for one in dis.get_instructions(code) if one.positions and "RETURN_" in one.opname}
    return _at(
        name, code.co_filename, (is_return and len(returns) == 1 and returns.pop()) or code.co_firstlineno, message
    )


def _is_library(scope: dict[str, Any]) -> bool:
    """The second kind of scope is that of an operator's function."""
    return str(scope.get("__name__")).partition(".")[0] in _LIBRARIES or "__enter" in scope


def _advised(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, FormulaError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return str(cause)
    has_axis = isinstance(error, TypeError) and re.match(r"(sum|mean|max|logsumexp)\(\) (got|takes)", str(error))
    advice = "; it takes no axis, as it reduces the row, and lang.maximum compares two values"
    return f"{type(error).__name__}: {error}" + advice * bool(has_axis)


def _run(name: str, function: Callable[..., Any], traced: Tracing, /, *arguments: Any, **options: Any) -> Any:
    token = values.tracing.set(traced)
    try:
        return function(*arguments, **options)
    except Exception as error:
        message = _advised(error)
        frames = list(traceback.walk_tb(error.__traceback__))[1:]
        own = getattr(inspect.unwrap(function), "__globals__", None)
        users = [
            (frame.f_code.co_filename, line)
            for frame, line in frames
            if frame.f_globals is own or not _is_library(frame.f_globals)
        ]
        located = _at(name, *users[-1], message) if users else mistake(name, function, message)
        raise also(located, *[NameError] * isinstance(error, NameError)) from error
    finally:
        values.tracing.reset(token)


def _returned(name: str, function: Callable[..., Any], value: Any, expected: str) -> Value:
    try:
        found = values.number(value)
    except FormulaError:
        came = "nothing" if value is None else f"a {type(value).__name__}"
        raise mistake(name, function, f"it returns {came}; return {expected}", is_return=True) from None
    return found


def _check_reductions(name: str, function: Callable[..., Any], roots: Sequence[Value]) -> None:
    chains: dict[bytes, int] = {}
    every = ordered(roots)
    for value in every:
        chains[value.key] = (value.operation in REDUCTIONS) + max((chains[a.key] for a in value.arguments), default=0)
    if sum(value.operation in REDUCTIONS for value in every) > MOST_REDUCTIONS:
        raise mistake(
            name, function, f"it has over {MOST_REDUCTIONS} reductions and columns; split it into two operators"
        )
    if max(chains.values(), default=0) > MOST_IN_A_CHAIN:
        raise mistake(
            name, function, f"it has over {MOST_IN_A_CHAIN} reductions in a chain; split it into two operators"
        )


def trace(
    name: str,
    function: Callable[..., Any],
    gradient: Callable[..., Any] | None,
    is_rowwise: bool,
    arrays: Sequence[Extent | None],
    options: Mapping[str, Any],
) -> Formula:
    """The formula of `function` and of its manual `gradient`, for these arrays and options."""
    arguments = [None if extent is None else array(position, extent) for position, extent in enumerate(arrays)]
    numbers = tuple(key for key, value in options.items() if value is NUMBER)
    seen, traced = {**options, **{key: Value("number", constant=key) for key in numbers}}, Tracing(is_rowwise)
    result = _run(name, function, traced, *arguments, **seen)
    if any(arrays[at] is not Extent.PER_ROW for at in traced.per_row):
        declared = [Extent.PER_ROW if at in traced.per_row else extent for at, extent in enumerate(arrays)]
        return trace(name, function, gradient, is_rowwise, declared, options)
    result = _returned(name, function, result, "one value that is computed from the arguments")
    _check_reductions(name, function, [result])
    formula = Formula(is_rowwise, tuple(arrays), numbers, result, widths=traced.widths)
    if gradient is None:
        return formula

    given = _run(name, gradient, Tracing(is_rowwise, widths=traced.widths), formula.upstream, *arguments, **seen)
    given = tuple(given) if isinstance(given, tuple | list) else (given,)
    expected = f"a value or None for each of the {len(arrays)} arrays"
    if len(given) != len(arrays) or all(one is None for one in given):
        came = "no gradient" if len(given) == len(arrays) else f"{len(given)} value{'s' * (len(given) != 1)}"
        raise mistake(name, gradient, f"it returns {came}; return {expected}", is_return=True)
    manual = tuple(
        None if one is None or extent is None else _returned(name, gradient, one, expected)
        for one, extent in zip(given, arrays, strict=True)
    )
    if any(one is not None and extent and one.extent > extent for one, extent in zip(manual, arrays, strict=True)):
        message = "it returns a row for an argument with one value for each row; return its lang.sum"
        raise mistake(name, gradient, message, is_return=True)
    _check_reductions(name, gradient, [one for one in manual if one is not None])
    return Formula(is_rowwise, tuple(arrays), numbers, result, manual, traced.widths)
