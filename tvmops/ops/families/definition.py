"""`Definition`: an operator that is a formula, with its public functions and the kernels of each choice of options."""

from __future__ import annotations

import contextlib
import functools
import json
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tvmops.arrays import adapters, validate
from tvmops.arrays.strides import Shape
from tvmops.errors import Error, FormulaError
from tvmops.formats.spec import Entry
from tvmops.lang.formula import Formula
from tvmops.lang.tracing import NUMBER
from tvmops.lang.values import Extent
from tvmops.ops import declaration
from tvmops.ops.declaration import Declared, Takes
from tvmops.ops.families.formula_call import FormulaCall, FormulaLoss
from tvmops.ops.families.formula_kernels import Kernels
from tvmops.ops.families.formula_shapes import misread_scalars
from tvmops.runtime import kernels
from tvmops.tracing import public
from tvmops.tracing.functions import OPERATORS, Arguments, Function, Operator, Role

#: What chooses a kernel: the extent of each array or None, and then each option or `NUMBER`.
Choice: TypeAlias = tuple[Any, ...]
#: The values that checks draw for an array, or that an option may have: real numbers between two, the integers of a
#: range, or some words.
Range: TypeAlias = tuple[float, float] | range | tuple[str, ...]


class Outline(NamedTuple):
    """All of a declaration but its formula."""

    name: str
    #: The positional parameters, the extent of each, and the keyword-only ones.
    arrays: tuple[Parameter, ...]
    extents: tuple[Extent, ...]
    options: tuple[Parameter, ...]
    is_rowwise: bool
    is_loss: bool
    ranges: Mapping[str, Range]
    module: str
    doc: str | None
    is_built_in: bool


def _option(function: str, name: str, value: Any) -> Any:
    if value is None or isinstance(value, str | bool | np.bool_):
        return bool(value) if isinstance(value, np.bool_) else value
    if (
        not isinstance(value, numbers.Real)
        and adapters.is_array(value)
        and (value.shape != () or getattr(value, "requires_grad", False))
    ):
        raise validate.bad_type(function, name, "is an array", "a number; an array is a positional parameter")
    if not (isinstance(value, numbers.Real) or adapters.is_array(value)):
        raise validate.bad_type(
            function, name, f"is {type(value).__name__} {value!r:.40}", "a number, str, bool or None"
        )
    return value if isinstance(value, numbers.Real) and value != value else validate.number(function, name, value)


def _check_of(option: Parameter, outline: Outline) -> declaration.Check:
    allowed: Any = outline.ranges.get(option.name)
    if allowed is None:
        return validate.flag if outline.is_built_in and isinstance(option.default, bool) else _option
    if isinstance(allowed[0], str):
        return functools.partial(validate.choice, choices=allowed)
    low, high = max(allowed[0], -sys.float_info.max), min(allowed[1], sys.float_info.max)
    return lambda function, name, value: validate.number(function, name, _option(function, name, value), low, high)


def _chosen(value: Any) -> Any:
    return value if value is None or isinstance(value, str | bool) else NUMBER


class Definition:
    """`trace` gives the formula of a `Choice`."""

    def __init__(self, outline: Outline, trace: Callable[[Choice], Formula]) -> None:
        self.outline, self.trace, self.names = outline, trace, tuple(one.name for one in outline.arrays)
        self.is_built_in = outline.is_built_in
        self._kernels: dict[Choice, Kernels] = {}
        #: For each choice that has been traced: options that lead to it.
        self.examples: dict[Choice, dict[str, Any]] = {}
        #: An option without a default is taken to be a number.
        self._defaults = {one.name: 1.0 if one.default is one.empty else one.default for one in outline.options}
        self.usual = self._choice(dict.fromkeys(self.names, 1.0) | self._defaults)
        self.functions = self._functions()

    def _functions(self) -> tuple[Callable[..., Any], ...]:
        outline, base = self.outline, FormulaLoss if self.outline.is_loss else FormulaCall
        further = declaration.keywords(base.prepare)
        inputs = (*self.names, *["sample_weight", "normalizer"] * outline.is_loss)
        kind = type(
            base.__name__, (base,), {"inputs": inputs, "differentiable": len(self.names), "specialise": self.specialise}
        )
        array = Takes(Role.ARRAY, validate.operand)
        declared = [
            Declared(one.replace(annotation="Any"), array, at > 0 and not self.is_built_in)
            for at, one in enumerate(outline.arrays)
        ]
        for one in outline.options:
            role = Role.OPTION if isinstance(one.default, str | bool) else Role.NUMBER
            text = type(one.default).__name__ if role is Role.OPTION else "float" if _chosen(one.default) else "Any"
            declared.append(Declared(one.replace(annotation=text), Takes(role, _check_of(one, outline))))
        docs = {
            "": outline.doc,
            "_grad": f"A tuple with the gradient of `{outline.name}` by each array, or None where it has none.",
            "_and_grad": f"The loss `{outline.name}`, and a tuple of the gradients of its sum, times `grad_scale`.",
        }
        found = []
        for suffix in list(docs)[: 2 + outline.is_loss]:
            function = declaration.function_of(outline.name, suffix, kind, [*declared, *further])
            function.formula = None if self.is_built_in else self._identifier(function)
            found.append(public.public(function, outline.module, docs[suffix]))
        return tuple(found)

    def _identifier(self, function: Function) -> Callable[[Arguments], str]:
        def identify(arguments: Arguments) -> str:
            given = function.named(arguments)
            return f"{self.specialise(given).formula.digest} {self.outline.is_loss}"

        return identify

    def register(self) -> None:
        """Make it the operator that commands know by its name."""
        OPERATORS[self.outline.name] = Operator(self.outline.name, self.functions, self.entries, self.names, self)

    def _choice(self, given: Mapping[str, Any], by_row: set[int] | frozenset[int] = frozenset()) -> Choice:
        pairs = enumerate(zip(self.names, self.outline.extents, strict=True))
        arrays = [None if given[name] is None else Extent.PER_ROW if at in by_row else own for at, (name, own) in pairs]
        return (*arrays, *[_chosen(given[one.name]) for one in self.outline.options])

    def _text(self, choice: Choice) -> str:
        """How `choice` differs from the usual one, as JSON. A number is an empty list."""
        triples = zip((*self.names, *self._defaults), choice, self.usual, strict=True)
        changed: dict[str, Any] = {name: [] if own is NUMBER else own for name, own, usual in triples if own != usual}
        return json.dumps(changed, separators=(",", ":"))

    def choose(self, text: str) -> None:
        """Trace the choice that `_text` has given."""
        changed, count = json.loads(text), len(self.names)
        choice = [
            changed.get(name, usual) for name, usual in zip((*self.names, *self._defaults), self.usual, strict=True)
        ]
        self._traced(
            (
                *(one and Extent(one) for one in choice[:count]),
                *(NUMBER if one == [] else one for one in choice[count:]),
            )
        )

    def _traced(self, choice: Choice, given: Mapping[str, Any] | None = None) -> Kernels:
        if (found := self._kernels.get(choice)) is None:
            outline, formula = self.outline, self.trace(choice)
            found = Kernels(outline.name, self.names, formula, outline.is_loss, self._text(choice), self.is_built_in)
            found = self._kernels.setdefault(choice, found)
            numbers = given if given and choice != self.usual else self._defaults
            self.examples[choice] = {
                name: own if own is not NUMBER else numbers[name] if _chosen(numbers[name]) is NUMBER else 1.0
                for name, own in zip(self._defaults, choice[len(self.names) :], strict=True)
            }
        return found

    def specialise(self, given: Mapping[str, Any], shapes: Sequence[Shape] = ()) -> Kernels:
        """The kernels for these arguments. The arrays' `shapes` show which are to be one value for each row."""
        found = self._traced(self._choice(given), given)
        if any(shapes) and (scalars := misread_scalars(found.formula, shapes)):
            try:
                return self._traced(self._choice(given, scalars), given)
            except FormulaError:
                name, expected = self.names[min(scalars)], "a last axis, which is the row"
                raise validate.bad_value(self.outline.name, name, "has no axes", expected) from None
        return found

    def forget(self) -> None:
        """Trace again, as the formula has gained a manual gradient."""
        self._kernels.clear()
        self.examples.clear()
        kernels.prepared.clear()

    def formulas(self) -> dict[Choice, Formula]:
        """That of the default options first, then with each other bool or listed word, and any that have been used."""
        needs_options = any(one.default is one.empty for one in self.outline.options)
        with contextlib.suppress(Error) if needs_options or self._kernels else contextlib.nullcontext():
            self._traced(self.usual)
            # An array that may be left out has kernels for that too.
            defaults = {one.name: None if one.default is None else 1.0 for one in self.outline.arrays}
            if any(value is not None for value in defaults.values()):
                self._traced(self._choice(defaults | self._defaults))
        for name, default in self._defaults.items():
            words = self.outline.ranges.get(name, ()) if isinstance(default, str) else ()
            for value in [not default] if isinstance(default, bool) else words:
                with contextlib.suppress(Error):
                    self._traced(self._choice(dict.fromkeys(self.names, 1.0) | self._defaults | {name: value}))
        return {choice: self._kernels[choice].formula for choice in sorted(self._kernels, key=self.usual.__ne__)}

    def entries(self) -> Sequence[Entry]:
        """Those of `formulas`."""
        return list(dict.fromkeys(entry for choice in self.formulas() for entry in self._kernels[choice].entries))


def portable() -> list[tuple[Outline, dict[Choice, Formula], dict[Choice, dict[str, Any]]]]:
    """The users' operators as plain data, which a worker process can `install` without their source."""
    found = []
    for definition in (one.definition for one in OPERATORS.values() if one.is_users):
        with contextlib.suppress(Error):
            found.append((definition.outline, definition.formulas(), dict(definition.examples)))
    return found


def install(operators: list[tuple[Outline, dict[Choice, Formula], dict[Choice, dict[str, Any]]]]) -> None:
    """Define what `portable` has given in another process."""
    for outline, formulas, examples in operators:

        def trace(choice: Choice, name: str = outline.name, formulas: dict[Choice, Formula] = formulas) -> Formula:
            if choice not in formulas:
                raise validate.bad_value(
                    name, "an option", "has a value that the main process has not used", "one that it has"
                )
            return formulas[choice]

        definition = Definition(outline, trace)
        for choice in formulas:
            definition._traced(choice, examples[choice])
        definition.register()
