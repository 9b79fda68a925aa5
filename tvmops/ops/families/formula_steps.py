"""The steps of a formula's kernels: its result, its gradients, or for a loss the two at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tvmops import dtypes
from tvmops.lang import values
from tvmops.lang.derivatives import Gradient
from tvmops.lang.field import Field, reachable, where
from tvmops.lang.formula import Formula, is_outside_row
from tvmops.lang.graph import Axes, Graph, Map, Reduce, Scalars, Step, position, total
from tvmops.lang.lowering import Lowering
from tvmops.lang.storage import encode
from tvmops.lang.values import CONDITIONS, Extent, Value, ordered
from tvmops.ops.families.loss_steps import reciprocal


class Slots(NamedTuple):
    """The names that a formula's arrays and numbers have among an entry's parameters, after a prefix."""

    arrays: Sequence[str]
    numbers: dict[str, str]


def may_fold(formula: Formula) -> list[int]:
    """The arrays that are likely to be the same in all rows, such as a norm's weight: see `Reduce.folds`."""
    return formula.whole_rows[1:] if formula.is_rowwise else []


class _Kernel:
    def __init__(self, formula: Formula, slots: Slots, graph: Graph, upstream: str) -> None:
        self.formula, self.slots, self.graph, self._upstream = formula, slots, graph, upstream
        self.axes = graph.axes("rows length" if formula.is_rowwise else "size")
        self.lower = Lowering(graph, self.axes, self._leaf)
        self.divisor = graph.operand("normalizer", (), "float64")
        #: The main step's stores, and for each array that is read by columns those of a step before it.
        self.stores: dict[str, Field] = {}
        self._cells: dict[int, dict[str, Field]] = {}
        self._own_axes = {at: (self.axes[0], *graph.axes(f"width_{slots.arrays[at]}")) for at in formula.by_columns}
        self._later: list[Step] = []
        self._folds: dict[str, str] = {}
        self._operand = functools.cache(graph.operand)

    def over(self, extent: Extent | None) -> Axes:
        return self.axes if extent is Extent.ELEMENT else self.axes[:1]

    def _leaf(self, value: Value) -> Field | None:
        graph, operation = self.graph, value.operation
        if operation == "array":
            return graph.operand(f"in_{self.slots.arrays[value.constant]}", self.over(value.extent))
        if operation == "number":
            return graph.number(f"option_{self.slots.numbers[value.constant]}")
        if operation == "upstream":
            return graph.operand(self._upstream, self.over(value.extent) if self._upstream == "grad_output" else ())
        if operation == "weight":
            return graph.operand("sample_weight", self.over(value.extent))
        if operation == "reciprocal":
            return reciprocal(graph, self.divisor)
        if operation in ("column", "length"):
            axes = self._own_axes.get(value.constant, self.axes)
            if operation == "length":
                return graph.integer(axes[1].name).astype("float64")
            return position(axes[1]).over(axes).astype(graph.precision)
        return self._cell(*value.constant) if operation == "cell" else None

    def _cell(self, at: int, column: int) -> Field:
        axes, real, name = self._own_axes[at], self.graph.precision, f"cell {at} {column}"
        index = self.graph.integer(axes[1].name).astype("int32") + column if column < 0 else column
        taken = where(position(axes[1]).equals(index).over(axes), self._operand(f"in_{self.slots.arrays[at]}", axes), 0)
        self._cells.setdefault(at, {})[name] = total(taken, axes[1:]).astype(real)
        return self.graph.temporary(name, axes[:1], real)

    def _gradient_stores(self, at: int, gradient: Field) -> dict[str, Field]:
        """A gradient that is still to be summed or converted must not be rounded to a half type first."""
        name = self.slots.arrays[at]
        wide = {f"wide_{name}": gradient} if self.graph.dtype in dtypes.HALVES else {}
        return {f"d_{name}": self.graph.result(gradient), **wide}

    def add_gradient(self, at: int, gradient: Value) -> None:
        if at not in self._own_axes:
            stores = self._gradient_stores(at, self.lower(gradient).over(self.over(self.formula.arrays[at])))
            self.stores |= stores
            if at in may_fold(self.formula):
                self._folds[list(stores)[-1]] = f"fold_{self.slots.arrays[at]}"
            return
        # The array has its own width, so a later step spreads the rows' values over its columns.
        axes, kept = self._own_axes[at], {}
        for value in (one for one in ordered([gradient], is_outside_row) if one.extent is Extent.PER_ROW):
            name = f"kept {value.key.hex()[:16]}"
            self.stores[name] = self.lower(values.number(value)).over(axes[:1])
            field = self.graph.temporary(name, axes[:1], self.graph.precision)
            kept[value.key] = field > 0 if value.operation in CONDITIONS else field
        lower = Lowering(self.graph, axes, lambda value: kept[value.key] if value.key in kept else self._leaf(value))
        self._later.append(Map(axes, self._gradient_stores(at, lower(gradient).over(axes)), flush_subnormals=True))

    def steps(self, sums: tuple[Field, ...] = ()) -> list[Step]:
        if not self.formula.is_rowwise:
            return [Map(self.axes, self.stores, sums, flush_subnormals=True)]
        first = [Reduce(self._own_axes[at], stores) for at, stores in self._cells.items()]
        reduces = any(field.source and field.inputs for field in reachable(self.stores.values()))
        along = {name: field for name, field in self.stores.items() if reduces or field.axes == self.axes}
        by_row = {name: field for name, field in self.stores.items() if name not in along}
        main = (
            [Reduce(self.axes, along, True, self._folds)] * bool(along),
            [Map(self.axes[:1], by_row, flush_subnormals=True)] * bool(by_row),
        )
        return [*first, *main[0], *main[1], *self._later]


def steps(formula: Formula, slots: Slots, is_loss: bool, step: str, graph: Graph) -> list[Step]:
    """The compute of the entry `step`: "forward", "gradient" or "both". The variant has a 1 for each gradient."""
    kernel = _Kernel(formula, slots, graph, "grad_output" if step == "gradient" else "grad_scale")
    axes, upstream = kernel.over(formula.extent), Gradient(formula.upstream)
    weight, factor = Value("weight", extent=formula.extent), Value("reciprocal")
    # What has no weight reaches no result, whatever it holds.
    counts = weight * (factor != 0) != 0
    if step != "forward":
        upstream = Gradient(formula.upstream * factor * weight, (counts,)) if is_loss else upstream
        for at, (needed, gradient) in enumerate(zip(graph.variant, formula.gradients_for(upstream), strict=True)):
            if needed == "1" and gradient is not None:
                kernel.add_gradient(at, gradient)
    if step == "gradient":
        return kernel.steps()
    if not is_loss:
        kernel.stores["result"] = graph.result(kernel.lower(formula.result).over(axes))
        return kernel.steps()

    weighted = values.where(counts, weight * formula.result, 0)
    kernel.stores["losses"] = graph.result(kernel.lower(weighted * factor).over(axes))
    terms, last = kernel.lower(weighted).over(axes), list[Step]()
    if formula.is_rowwise:
        by_row = total(terms, axes[1:], graph.wanted("reduced")).astype(graph.precision) if axes[1:] else terms
        kernel.stores["row loss"], terms = by_row, graph.temporary("row loss", axes[:1], graph.precision)
    summed = total(terms)
    last += [Map(axes[:1], sums=(summed,), when="reduced")] * formula.is_rowwise
    reduced = where(kernel.divisor.equals(0), 0, summed / kernel.divisor).astype(graph.precision)
    return [*kernel.steps((summed,)), *last, Scalars({"reduced": reduced})]


def sums(graph: Graph) -> list[Step]:
    """The sums over the middle axis, in whichever types are wanted."""
    axes = graph.axes("outer length inner")
    summed = total(graph.array("terms", axes), axes[1:2])
    return [Reduce(axes, {f"as_{dtype}": encode(summed, dtype) for dtype in dtypes.FLOATS})]
