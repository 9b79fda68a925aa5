"""The steps of a formula's kernels: its result, its gradients, or for a loss the two at once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tvmops import dtypes
from tvmops.lang import values
from tvmops.lang.derivatives import Gradient
from tvmops.lang.field import Field, reachable, where
from tvmops.lang.folding import with_known, without_known_branches
from tvmops.lang.formula import Formula, is_outside_row
from tvmops.lang.graph import Axes, Graph, Map, Reduce, Scalars, Step, cell, cells, position, total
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


def _in_column(column: int, width: int, leaf: Value) -> float | None:
    return {"column": column, "length": width}.get(leaf.operation)


class _Kernel:
    def __init__(self, formula: Formula, slots: Slots, graph: Graph, upstream: str) -> None:
        self.formula, self.slots, self.graph, self._upstream = formula, slots, graph, upstream
        self.axes = graph.axes("rows length" if formula.is_rowwise else "size")
        self.lower = Lowering(graph, self.axes, self._leaf)
        #: The main step's stores, and for each array of any width that is read by columns those of a step before it.
        self.stores: dict[str, Field] = {}
        self._cells: dict[int, dict[str, Field]] = {}
        self._own_axes = {at: (self.axes[0], *graph.axes(f"width_{slots.arrays[at]}")) for at in formula.by_columns}
        self._later: list[Step] = []
        self._sums: tuple[Field, ...] = ()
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
            return reciprocal(graph, graph.operand("normalizer", (), "float64"))
        if operation in ("column", "length"):
            axes = self._own_axes.get(value.constant, self.axes)
            if operation == "length":
                return graph.integer(axes[1].name).astype("float64")
            return position(axes[1]).over(axes).astype(graph.precision)
        return self._cell(*value.constant) if operation == "cell" else None

    def _cell(self, at: int, column: int) -> Field:
        axes, real, name = self._own_axes[at], self.graph.precision, f"cell {at} {column}"
        if self.formula.is_of_cells:
            width = self.formula.widths[at]
            return cell(self._operand(f"in_{self.slots.arrays[at]}", axes), column % width, width)
        index = self.graph.integer(axes[1].name).astype("int32") + column if column < 0 else column
        taken = where(position(axes[1]).equals(index).over(axes), self._operand(f"in_{self.slots.arrays[at]}", axes), 0)
        self._cells.setdefault(at, {})[name] = total(taken, axes[1:]).astype(real)
        return self.graph.temporary(name, axes[:1], real)

    def _gradient_stores(self, at: int, gradient: Field) -> dict[str, Field]:
        """A gradient that is still to be summed or converted must not be rounded to a half type first."""
        name = self.slots.arrays[at]
        wide = {f"wide_{name}": gradient} if self.graph.dtype in dtypes.HALVES else {}
        return {f"d_{name}": self.graph.result(gradient, may_flush=True), **wide}

    def _add_cells(self, at: int, gradient: Value) -> None:
        width, (rows, along), columns = self.formula.widths[at], self._own_axes[at], []
        for column in range(width):
            own = without_known_branches(with_known(gradient, functools.partial(_in_column, column, width)))
            columns.append(self._gradient_stores(at, self.lower(own).over((rows,))))
        self.stores |= {name: cells([column[name] for column in columns], along) for name in columns[0]}

    def add_gradient(self, at: int, gradient: Value) -> None:
        if at not in self._own_axes:
            stores = self._gradient_stores(at, self.lower(gradient).over(self.over(self.formula.arrays[at])))
            self.stores |= stores
            if at in may_fold(self.formula):
                self._folds[list(stores)[-1]] = f"fold_{self.slots.arrays[at]}"
            return
        if self.formula.is_of_cells:
            self._add_cells(at, gradient)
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

    @property
    def _is_flat(self) -> bool:
        """Whether one loop over the elements can write all stores, with no regard for where a row ends."""
        return not (self._folds or self._reduces) and all(field.axes == self.axes for field in self.stores.values())

    @property
    def _reduces(self) -> bool:
        return any(
            field.source and field.source.kind in ("sum", "max", "peak") for field in reachable(self.stores.values())
        )

    def add_loss(self, terms: Field) -> Field:
        """The sum of all `terms`, which `steps` then takes."""
        graph, rows = self.graph, self.axes[:1]
        if self._is_flat or (terms.axes == rows and not self._reduces):
            self._sums = (total(terms),)
            return self._sums[0]
        by_row = terms if terms.axes == rows else total(terms, self.axes[1:], graph.wanted("reduced"))
        self.stores["row loss"] = by_row.astype(graph.precision)
        summed = total(graph.temporary("row loss", rows, graph.precision))
        self._later.append(Map(rows, sums=(summed,), when="reduced"))
        return summed

    def steps(self) -> list[Step]:
        first = [Reduce(self._own_axes[at], stores) for at, stores in self._cells.items()]
        if self._is_flat:
            return [*first, Map(self.axes, self.stores, self._sums, flush_subnormals=True), *self._later]
        along = {name: field for name, field in self.stores.items() if self._reduces or field.axes == self.axes}
        by_row = {name: field for name, field in self.stores.items() if name not in along}
        main = (
            [Reduce(self.axes, along, True, self._folds)] * bool(along),
            [Map(self.axes[:1], by_row, self._sums, flush_subnormals=True)] * bool(by_row),
        )
        return [*first, *main[0], *main[1], *self._later]


def _main_steps(
    formula: Formula, slots: Slots, is_loss: bool, step: str, graph: Graph
) -> tuple[list[Step], list[Field]]:
    """All but a loss's last division, and the sum that it divides."""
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
        return kernel.steps(), []
    if not is_loss:
        kernel.stores["result"] = graph.result(kernel.lower(formula.result).over(axes), may_flush=True)
        return kernel.steps(), []
    weighted = values.where(counts, weight * formula.result, 0)
    kernel.stores["losses"] = graph.result(kernel.lower(weighted * factor).over(axes), may_flush=True)
    if graph.lacks("losses") and "sample_weight" in graph.usage.single:
        # One weight for all can wait for the sum.
        summed = kernel.add_loss(kernel.lower(formula.result).over(axes))
        summed = where(kernel.lower(counts), kernel.lower(weight).astype("float64") * summed, 0)
    else:
        summed = kernel.add_loss(kernel.lower(weighted).over(axes))
    return kernel.steps(), [summed]


def steps(formula: Formula, slots: Slots, is_loss: bool, step: str, graph: Graph) -> list[Step]:
    """The compute of the entry `step`: "forward", "gradient" or "both". The variant has a 1 for each gradient."""
    found, sums = _main_steps(formula.with_squares if graph.usage.squares else formula, slots, is_loss, step, graph)
    # A power costs a CPU as much as the rest of a focal loss, and is nearly always a square: that gets its own loop.
    if formula.exponents and graph.is_for_cpu and len(found) == 1 and isinstance(general := found[0], Map):
        (squared,), further = _main_steps(formula.with_squares, slots, is_loss, step, graph)
        tests = (graph.number(f"option_{slots.numbers[name]}").equals(2) for name in formula.exponents)
        are_squares = functools.reduce(operator.and_, tests)
        assert isinstance(squared, Map)
        found = [replace(squared, only_if=are_squares), replace(general, only_if=~are_squares)]
        sums = [where(are_squares, *pair) for pair in zip(further, sums, strict=True)]
    if not sums:
        return found
    divisor, (summed,) = graph.operand("normalizer", (), "float64"), sums
    return [*found, Scalars({"reduced": where(divisor.equals(0), 0, summed / divisor).astype(graph.precision)})]


def sums(graph: Graph) -> list[Step]:
    """The sums over the middle axis, in whichever types are wanted."""
    axes = graph.axes("outer length inner")
    summed = total(graph.array("terms", axes), axes[1:2])
    return [Reduce(axes, {f"as_{dtype}": encode(summed, dtype) for dtype in dtypes.FLOATS})]
