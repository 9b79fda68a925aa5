"""`elementwise` and `rowwise`, which make an operator of a formula."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any, Protocol, cast, overload

from tvmops.errors import BadTypeError, Error, FormulaError
from tvmops.lang import tracing
from tvmops.lang.formula import Formula
from tvmops.lang.values import Extent
from tvmops.ops.families.definition import Choice, Definition, Outline, Range

#: A kernel for OpenCL has room for the arguments of no more.
MOST_ARRAYS, MOST_OPTIONS = 8, 16
_KEYWORDS = ("out", "needs", "reduction", "normalizer", "sample_weight", "grad_output", "grad_scale", "__enter")


class Operator(Protocol):
    """What the decorators give: a function with the formula's parameters, and then ``target`` and ``out``."""

    __name__: str

    def __call__(self, *arrays: Any, **options: Any) -> Any: ...

    def grad(
        self, grad_output: Any, *arrays: Any, needs: Sequence[bool] | None = None, **options: Any
    ) -> tuple[Any, ...]:
        """The gradient of each array, or None where it has none or `needs` leaves it out."""

    def and_grad(self, *arrays: Any, grad_scale: Any = 1.0, **options: Any) -> tuple[Any, tuple[Any, ...]]:
        """For a loss: the loss, and `grad_scale` times the gradients of its sum."""

    def gradient(self, formula: Callable[..., Any]) -> Callable[..., Any]:
        """Use `formula` for the gradients. It takes the upstream gradient, the arrays and the options."""


def _fault(parameter: Parameter, is_rowwise: bool) -> str:
    name, default, is_option = parameter.name, parameter.default, parameter.kind is Parameter.KEYWORD_ONLY
    if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        return f"it takes {parameter}; name each array and each option"
    if name in _KEYWORDS or (name == "target" and is_option):
        return f"a parameter is named {name}, which is a keyword of every operator; choose another name"
    if "PerRow" in str(parameter.annotation) and (is_option or not is_rowwise):
        return f"{name} is annotated lang.PerRow, which is for a positional parameter of a tvmops.rowwise formula"
    if default is None or default is Parameter.empty:
        return ""
    if is_option:
        is_plain = isinstance(default, numbers.Real | str)
        return "" if is_plain else f"the option {name} is {default!r:.40}; expected a number, str, bool or None"
    if isinstance(default, str | bool) or not isinstance(default, numbers.Real):
        return f"{name} is positional and so an array, and its default is {default!r:.40}; put * before the options"
    return ""


def _is_range(given: Any) -> bool:
    if isinstance(given, range):
        return len(given) > 0
    is_pair = (
        isinstance(given, tuple | list) and len(given) == 2 and all(isinstance(one, numbers.Real) for one in given)
    )
    return is_pair and -1e38 < given[0] <= given[1] < 1e38


def _is_allowed(default: Any, given: Any) -> bool:
    """Whether `given` is an option's words, or its least and greatest number, and takes in its default."""
    if not isinstance(given, tuple | list):
        return False
    if all(isinstance(one, str) for one in given):
        return default in given
    is_pair = len(given) == 2 and all(isinstance(one, numbers.Real) for one in given) and given[0] <= given[1]
    is_number = isinstance(default, numbers.Real) and not isinstance(default, bool)
    return is_pair and (default in (None, Parameter.empty) or (is_number and given[0] <= default <= given[1]))


def _outline(formula: Callable[..., Any], is_rowwise: bool, is_loss: bool, ranges: Mapping[str, Range]) -> Outline:
    name, parameters = formula.__name__, list(inspect.signature(formula).parameters.values())
    arrays = [one for one in parameters if one.kind is not Parameter.KEYWORD_ONLY]
    options, names = parameters[len(arrays) :], [one.name for one in arrays]
    faults = [_fault(one, is_rowwise) for one in parameters]
    if not 1 <= len(arrays) <= MOST_ARRAYS or len(options) > MOST_OPTIONS:
        expected = f"1 to {MOST_ARRAYS} arrays and at most {MOST_OPTIONS} options"
        faults.append(f"it takes {len(arrays)} arrays and {len(options)} options; expected {expected}")
    if {"target", "target_"} <= {one.name for one in parameters}:
        faults.append("parameters are named target and target_, which is how the first is listed; choose another name")
    defaults = {one.name: one.default for one in options}
    for key, given in ranges.items():
        if key in defaults and not _is_allowed(defaults[key], given):
            faults.append(f"ranges has {key!r}: {given!r:.40}; expected (low, high) or words, with the default in them")
        elif key not in defaults and (key not in names or not _is_range(given)):
            faults.append(
                f"ranges has {key!r:.40}: {given!r:.40}; expected an array's name, with (low, high) or a range"
            )
    if fault := next(filter(None, faults), ""):
        raise tracing.mistake(name, formula, fault)

    def listed(key: str) -> str:
        return "target_" if key == "target" else key

    return Outline(
        name,
        tuple(Parameter(listed(one.name), Parameter.POSITIONAL_OR_KEYWORD, default=one.default) for one in arrays),
        tuple(Extent.PER_ROW if "PerRow" in str(one.annotation) else Extent.ELEMENT for one in arrays),
        tuple(one.replace(annotation=Parameter.empty) for one in options),
        is_rowwise,
        is_loss,
        {listed(key): given for key, given in ranges.items()},
        getattr(formula, "__module__", None) or "__main__",
        inspect.getdoc(formula),
        Path(getattr(getattr(formula, "__code__", None), "co_filename", "")).parent == Path(__file__).parent,
    )


def _define(formula: Callable[..., Any], is_rowwise: bool, is_loss: bool, ranges: Mapping[str, Range]) -> Operator:
    outline, manual = _outline(formula, is_rowwise, is_loss, ranges), list[Callable[..., Any]]()

    def trace(choice: Choice, gradient: Callable[..., Any] | None = None) -> Formula:
        count, gradient = len(outline.arrays), gradient or next(iter(manual), None)
        options = dict(zip((one.name for one in outline.options), choice[count:], strict=True))
        return tracing.trace(outline.name, formula, gradient, is_rowwise, choice[:count], options)

    def check(gradient: Callable[..., Any] | None = None) -> None:
        """Report a mistake now. Python's own errors wait for a call, as a helper may not be defined yet."""
        try:
            if not outline.is_built_in and all(one.default is not one.empty for one in outline.options):
                trace(definition.usual, gradient)
        except FormulaError as error:
            if error.__cause__ is None or isinstance(error.__cause__, Error):
                raise

    def set_gradient(gradient: Callable[..., Any]) -> Callable[..., Any]:
        try:
            inspect.signature(gradient).bind(0, *outline.arrays, **{one.name: 0 for one in outline.options})
        except TypeError:
            bare = inspect.Signature(
                [Parameter(one.name, one.kind) for one in inspect.signature(formula).parameters.values()]
            )
            message = f"its gradient has other parameters than it needs; write (grad_output, {str(bare)[1:]}"
            raise tracing.mistake(outline.name, gradient, message) from None
        check(gradient)
        manual[:] = [gradient]
        definition.forget()
        # A gradient of the operator's own name would otherwise take its place.
        return operator if getattr(gradient, "__name__", "") == outline.name else gradient

    definition = Definition(outline, trace)
    check()
    definition.register()
    operator, *companions = definition.functions
    operator.__qualname__ = getattr(formula, "__qualname__", outline.name)
    for key, companion in zip(("grad", "and_grad"), companions, strict=False):
        companion.__qualname__ = companion.__name__ if definition.is_built_in else f"{operator.__qualname__}.{key}"
        setattr(operator, key, companion)
    operator.gradient = set_gradient  # type: ignore[attr-defined]
    return cast(Operator, operator)


def _decorator(name: str, formula: Any, loss: Any, ranges: Any) -> Any:
    if formula is None:
        return lambda given: _decorator(name, given or 0, loss, ranges)
    if not (callable(formula) and isinstance(getattr(formula, "__name__", None), str)):
        raise BadTypeError(f"{name}: the formula is {formula!r:.40}; expected a function with a name")
    if not isinstance(loss, bool) or not isinstance(ranges, Mapping | None):
        raise BadTypeError(
            f"{name}: loss is {loss!r:.40} and ranges {ranges!r:.40}; expected a bool, and a dict or None"
        )
    return _define(formula, name == "rowwise", loss, ranges or {})


@overload
def elementwise(
    formula: Callable[..., Any], /, *, loss: bool = False, ranges: Mapping[str, Range] | None = None
) -> Operator: ...
@overload
def elementwise(
    *, loss: bool = False, ranges: Mapping[str, Range] | None = None
) -> Callable[[Callable[..., Any]], Operator]: ...
def elementwise(formula: Any = None, /, *, loss: bool = False, ranges: Mapping[str, Range] | None = None) -> Any:
    """Make an operator of a formula for one element. Its positional parameters are arrays, which broadcast.

    `loss` adds ``reduction``, ``normalizer``, ``sample_weight`` and ``and_grad``. `ranges` tells ``verify``, ``bench``
    and ``tune`` what to draw for an array: ``(low, high)``, or a ``range`` of integers. For an option it is what a call
    may give: ``(low, high)``, or a tuple of words.

    >>> from tvmops import lang
    >>> @elementwise
    ... def leaky_relu(x, *, slope=0.01):
    ...     return lang.where(x > 0, x, slope * x)
    >>> leaky_relu([-2.0, 3.0], slope=0.5), leaky_relu.grad(1.0, [-2.0, 3.0])
    (array([-1.,  3.]), (array([0.01, 1.  ]),))
    """
    return _decorator("elementwise", formula, loss, ranges)


@overload
def rowwise(
    formula: Callable[..., Any], /, *, loss: bool = False, ranges: Mapping[str, Range] | None = None
) -> Operator: ...
@overload
def rowwise(
    *, loss: bool = False, ranges: Mapping[str, Range] | None = None
) -> Callable[[Callable[..., Any]], Operator]: ...
def rowwise(formula: Any = None, /, *, loss: bool = False, ranges: Mapping[str, Range] | None = None) -> Any:
    """Make an operator of a formula for one row, the last axis. It returns a row, or one value for each row.

    The other axes broadcast. `loss` and `ranges` are as for `elementwise`.

    >>> from tvmops import lang
    >>> @rowwise
    ... def centred(x):
    ...     return x - lang.mean(x)
    >>> centred([[1.0, 2.0, 6.0]])
    array([[-2., -1.,  3.]])
    """
    return _decorator("rowwise", formula, loss, ranges)
