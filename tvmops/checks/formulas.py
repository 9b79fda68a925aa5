"""The suite of an operator that is a formula: its reference is the formula itself, in float64."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops import dtypes, ops
from tvmops.checks import formula_peer
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored
from tvmops.errors import BadValueError
from tvmops.lang import evaluation
from tvmops.lang.derivatives import Gradient
from tvmops.lang.evaluation import Bounded, Bounds
from tvmops.lang.formula import Formula
from tvmops.lang.primitives import ROUNDING, SUM_BOUNDS
from tvmops.lang.values import Extent, Value, ordered, where
from tvmops.ops.families import formula_shapes
from tvmops.ops.families.definition import Choice, Definition

#: The rows and their length in the cases. They reach the loops for short and long rows, and those that cut a row.
_SHAPES = (((37,), 91), ((3, 5), 7), ((2,), 70_001), ((301,), 3), ((259,), 300))
_BENCHMARK = (4096, 1024)


def _summed(terms: Bounded, full: tuple[int, ...], shape: tuple[int, ...], is_wide: bool) -> Bounded:
    """Over the axes along which `shape` is broadcast to `full`."""
    value, error = (np.broadcast_to(part, full) for part in terms)
    own = (1,) * (len(full) - len(shape)) + shape
    if not (axes := tuple(axis for axis, size in enumerate(own) if size != full[axis])):
        return Bounded(value.reshape(shape), error.reshape(shape))
    error = error + SUM_BOUNDS[is_wide] * np.where(np.isfinite(value), np.abs(value), 0)
    return Bounded(value.sum(axes).reshape(shape), error.sum(axes).reshape(shape))


def _exact(found: Bounded, precision: str) -> Exact:
    """The few roundings that are added stand for the last steps, such as scaling a gradient or storing it."""
    size = np.where(np.isfinite(found.value), np.abs(found.value), 0)
    allowed = np.nan_to_num(found.error, nan=np.inf, posinf=np.inf) + 4 * ROUNDING[precision == "float64"] * size
    return Exact(found.value, np.maximum(size, allowed * 1e5), allowed=allowed + 4 * np.finfo(precision).tiny)


class _Call:
    """The arguments of one call, in float64."""

    def __init__(self, definition: Definition, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        outline = definition.outline
        self.given = {one.name: one.default for one in (*outline.arrays, *outline.options)}
        self.given |= dict(zip(definition.names, arguments, strict=False)) | dict(options)
        self.arrays = [self.given[name] for name in definition.names]
        own = [np.shape(one) for one in self.arrays]
        self.formula = definition.specialise(self.given, own).formula
        first = next((one.dtype.name for one in self.arrays if isinstance(one, np.ndarray)), "float64")
        self.precision = dtypes.PRECISION.get(first, "float32")
        self.shapes = formula_shapes.of(outline.name, definition.names, self.formula, own, self.precision)
        self.length = self.shapes.sizes[1] if self.formula.is_rowwise else 1
        self.upstream: Any = 1.0
        self.is_reduced = options.get("reduction", "none") != "none"
        count = np.prod(self.shapes.result) if options.get("reduction") == "mean" else 1
        divisor = float(np.reshape(count if options.get("normalizer") is None else options["normalizer"], ()))
        self._reciprocal, self._weight = np.float64(divisor and 1 / divisor), options.get("sample_weight")
        weight, factor = Value("weight", extent=self.formula.extent), Value("reciprocal")
        counts = weight * factor != 0
        self.result = (
            where(counts, weight * self.formula.result * factor, 0) if outline.is_loss else self.formula.result
        )
        upstream = self.formula.upstream
        self.seed = Gradient(upstream * factor * weight, (counts,)) if outline.is_loss else Gradient(upstream)

    def leaf(self, value: Value, convert: Callable[[Any], Any] = real) -> Any:
        """A value for each row gets a last axis of 1."""
        operation, at = value.operation, value.constant
        if operation in ("column", "length"):
            length = self.length if at is None else self.shapes.full[at][-1]
            return convert(np.arange(length) if operation == "column" else length)
        if operation == "cell":
            return convert(np.asarray(self.arrays[at[0]])[..., at[1], None])
        if operation == "array":
            given = self.arrays[at]
        else:
            others = {"upstream": self.upstream, "weight": self._weight, "reciprocal": self._reciprocal}
            given = self.given[at] if operation == "number" else others[operation]
        given = convert(1 if given is None else given)
        return given[..., None] if value.extent is Extent.PER_ROW else given

    def bounded(self, roots: Sequence[Value]) -> list[Bounded]:
        return Bounds(self.precision, self.length, self.leaf)(roots)

    def summed(self, terms: Bounded, extent: Extent | None, full: tuple[int, ...], shape: tuple[int, ...]) -> Bounded:
        if extent is Extent.PER_ROW:
            terms = Bounded(*(np.broadcast_to(part, (*full, 1))[..., 0] for part in terms))
        return _summed(terms, full, shape, self.precision == "float64")

    def needed(self) -> list[int]:
        """The arrays that get a gradient."""
        triples = zip(
            self.arrays, self.formula.gradients, self.given.get("needs") or itertools.repeat(True), strict=False
        )
        is_float = (
            isinstance(one, np.ndarray) and one.dtype.name in dtypes.FLOATS and own is not None and needed
            for one, own, needed in triples
        )
        return [at for at, found in enumerate(is_float) if found]


def _reference(definition: Definition, /, *arguments: Any, **options: Any) -> Exact:
    call = _Call(definition, arguments, options)
    (result,), full = call.bounded([call.result]), call.shapes.result
    return _exact(call.summed(result, call.formula.extent, full, () if call.is_reduced else full), call.precision)


def _gradients(
    definition: Definition, grad_output: Any, /, *arguments: Any, **options: Any
) -> tuple[Exact | None, ...]:
    """The derived gradients. A manual one may differ from them by the errors of both."""
    call, found = _Call(definition, arguments, options), dict[int, Exact]()
    call.upstream, derived, used = grad_output, call.formula.derived(call.seed), call.formula.gradients_for(call.seed)
    for at in call.needed():
        exact, own = call.bounded([derived[at], used[at]])  # type: ignore[list-item]
        # The derived one is evaluated in float64, whatever the kernel's arithmetic.
        share = 0 if call.formula.manual is None else 1 if call.precision == "float64" else 1e-8
        terms = Bounded(exact.value, own.error + (share * exact.error if share else 0))
        extent, shape = call.formula.arrays[at], call.arrays[at].shape
        narrowest = call.precision if call.arrays[at].dtype == np.float64 else "float32"
        found[at] = _exact(call.summed(terms, extent, call.shapes.full[at], shape), narrowest)
    return tuple(map(found.get, range(len(call.arrays))))


def _labels(formula: Formula) -> set[int]:
    """The arrays that name a column, which their comparison with `column` shows."""
    pairs = (value.arguments for value in ordered([formula.result]) if value.operation == "==")
    return {
        b.constant
        for pair in pairs
        for a, b in (pair, pair[::-1])
        if a.operation == "column" and b.operation == "array"
    }


def _drawn(definition: Definition, formula: Formula, random: Any, at: int, shape: tuple[int, ...], length: int) -> Any:
    """Values for an array, in float32 or as integers."""
    given: Any = definition.outline.ranges.get(definition.names[at])
    if at in _labels(formula) and not isinstance(given, range):
        given = range(length)
    if isinstance(given, range):
        return given.start + given.step * random.integers(0, len(given), shape)
    return (
        random.standard_normal(shape, np.float32)
        if given is None
        else given[0] + (given[1] - given[0]) * random.random(shape, np.float32)
    )


def _arrays(
    definition: Definition, choice: Choice, random: Any, lead: tuple[int, ...], length: int, shared: Sequence[int] = ()
) -> list[Any]:
    """One for each parameter. Those in the `shared` positions are the same in every row."""
    found, formula = list[Any](), definition.formulas()[choice]
    fixed = [formula.widths[at] for at in formula.whole_rows if at in formula.widths]
    length = fixed[0] if fixed else max(length, formula.fewest_columns.get(None, 0))
    for at, extent in enumerate(formula.arrays):
        is_scalar = choice[at] is not definition.outline.extents[at]
        last = () if extent is Extent.PER_ROW else (formula.fewest_columns.get(at, length),)
        shape = () if is_scalar else (*(() if at in shared else lead), *last)
        found.append(None if extent is None else _drawn(definition, formula, random, at, shape, length))
    return found


def _another(definition: Definition, name: str, value: float) -> float:
    low, high = definition.outline.ranges.get(name, (-math.inf, math.inf))
    return float(np.clip(0.75 * value or 0.25, low, high))


def _cases(definition: Definition, random: Random, dtype: str) -> Iterator[Case]:
    for choice, formula in definition.formulas().items():
        first = [one is not None for one in formula.gradients].index(True)
        later = [at for at, extent in enumerate(formula.arrays) if extent is not None][1:]
        for number, (lead, length) in enumerate((*_SHAPES, _SHAPES[0], *_SHAPES[:1] * bool(later))):
            shared = later if number in (1, 4) else [first] if number > len(_SHAPES) else []
            arrays = _arrays(definition, choice, random, lead, length, shared)
            # Integers come as floats in some cases, and so have a gradient.
            types = [
                dtype
                if one is not None and (np.asarray(one).dtype == np.float32 or not at)
                else dtypes.PRECISION[dtype]
                if number in (0, 4)
                else "int64"
                for at, one in enumerate(arrays)
            ]
            arguments = tuple(None if one is None else stored(one, own) for one, own in zip(arrays, types, strict=True))
            options = dict(definition.examples[choice])
            if number in (1, 3):
                # A gradient that forgets an option is often right for its default.
                options |= {name: _another(definition, name, options[name]) for name in formula.numbers}
            if number == len(_SHAPES):
                options["needs"] = tuple(at == first for at in range(len(arrays)))
            if definition.outline.is_loss:
                options["reduction"] = ("none", "mean", "sum")[number % 3]
                if number in (0, 1, 3):
                    shape = _Call(definition, arguments, options).shapes.result
                    options["sample_weight"] = np.asarray(
                        random.uniform(0.5, 2, shape) * (random.random(shape) < 0.9), np.float32
                    )
            case = Case(arguments, options)
            if not number and not np.isfinite(_reference(definition, *arguments, **options).value).mean() >= 0.25:
                example = f'ranges={{"{definition.names[0]}": (0.1, 0.9)}}'
                raise BadValueError(
                    f"{definition.outline.name}: most results are NaN or infinite on random inputs; "
                    f"declare where its arrays lie, as in {example}"
                )
            yield case


def _sample(definition: Definition, random: Random, name: str, arguments: Mapping[str, Any]) -> Values:
    shape = tuple(map(int, arguments[name].shape))
    if name not in definition.names:
        return random.uniform(0.5, 1.5, shape)
    given = {one.name: one.default for one in (*definition.outline.arrays, *definition.outline.options)} | dict(
        arguments
    )
    formula = definition.specialise(given).formula
    lengths = [getattr(given[definition.names[at]], "shape", ())[-1:] for at in formula.whole_rows]
    values = np.asarray(
        _drawn(definition, formula, random, definition.names.index(name), shape, max([1, *itertools.chain(*lengths)]))
    )
    return values if arguments[name].dtype in dtypes.FLOATS or values.dtype.kind == "i" else np.abs(values)


def _numpy_formula(
    definition: Definition, /, *arguments: Any, **options: Any
) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    call = _Call(definition, arguments, options)

    def step(value: Value, *given: Any) -> Any:
        if value.arguments:
            return evaluation.in_numpy(value, given, call.length)
        return (
            value.constant
            if value.operation == "constant"
            else call.leaf(value, lambda one: np.asarray(one, np.float32))
        )

    def computed(root: Any, extent: Extent | None, full: tuple[int, ...]) -> Any:
        (found,) = evaluation.evaluated([root], step)
        return np.broadcast_to(found, (*full, 1))[..., 0] if extent is Extent.PER_ROW else np.broadcast_to(found, full)

    def backward(grad_output: Values) -> tuple[Values, ...]:
        call.upstream, gradients = grad_output, call.formula.gradients_for(call.seed)
        return (computed(gradients[0], call.formula.arrays[0], call.shapes.full[0]),)

    result = computed(call.result, call.formula.extent, call.shapes.result)
    return result.sum() if call.is_reduced else result, backward


def suite_of(definition: Definition) -> Suite:
    """Its benchmark takes the gradient of the first array. The peers run the same operations one after another."""
    if not (formulas := definition.formulas()):
        raise BadValueError(
            f"{definition.outline.name} has an option without a default, so only calls and workload files can run it"
        )
    (choice, formula), outline = next(iter(formulas.items())), definition.outline
    options = definition.examples[choice] | ({"reduction": "mean"} if outline.is_loss else {})

    def make(random: Random, shape: tuple[int, ...]) -> tuple[Any, ...]:
        return tuple(_arrays(definition, choice, random, shape[:1], shape[1]))

    shape = _BENCHMARK if formula.whole_rows else (_BENCHMARK[0] * 64, max(formula.fewest_columns.values(), default=1))
    in_torch = formula_peer.in_torch(formula)

    def torch_formula(torch: Any, *arrays: Any, reduction: str = "none", **given: Any) -> Any:
        result = in_torch(torch, arrays, given)
        return result if reduction == "none" else result.sum() if reduction == "sum" else result.mean()

    return Suite(
        cases=functools.partial(_cases, definition),
        reference=functools.partial(_reference, definition),
        reference_gradients=functools.partial(_gradients, definition),
        benchmarks=(Benchmark(outline.name, shape, make, 1, 1.5, options),),
        torch_formula=torch_formula,
        numpy_formula=functools.partial(_numpy_formula, definition),
        differentiable=int(
            formula.gradients[0] is not None and not isinstance(outline.ranges.get(definition.names[0]), range)
        ),
        sample=functools.partial(_sample, definition),
    )


def built_in(name: str, *benchmarks: Benchmark, **changes: Any) -> Suite:
    """The suite of a built-in formula, with benchmarks of its own and any other `changes`."""
    return dataclasses.replace(suite_of(ops.catalogue()[name].definition), benchmarks=benchmarks, **changes)
