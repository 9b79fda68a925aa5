"""Elementwise maps, with or without sums: neighbouring threads take neighbouring vectors, and stride over the array.

The number of blocks depends on the shape alone, and the elements of a thread not on alignment, so sums have fixed bits.
"""

from __future__ import annotations

import functools

from tvm import tirx

from tvmops.formats.spec import Knob
from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Axes, Map
from tvmops.schedules.builder import Cell, Expr, least, pick, quotient
from tvmops.schedules.fields import RUN, Values, cell_of, computed, is_read_by, kind_of, name_of
from tvmops.schedules.gpu import sums
from tvmops.schedules.gpu.builder import small, wide
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.operands import Reader, VectorReader
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.planner import elements
from tvmops.schedules.sizes import Count


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (
        machine.threads_knob("map_threads"),
        Knob("map_vectors", 4, (1, 2, 4, 8, 16)),  # vectors for each thread, until there are this many blocks:
        Knob("map_blocks", 8192, (16, 512, 2048, 8192, 32768)),
    )


class _Rows:
    """The fields of a row or a column at each position of a vector. Those of a row are computed where it begins."""

    def __init__(self, f: Kernel, fields: list[Field], axes: Axes) -> None:
        self._f, self._axes, self._width = f, axes, f.slot(axes[1].name)
        self._columns = [field for field in fields if kind_of(field) == "index"]
        self._current = {
            field: Cell(f, f.arithmetic.carrier(field.dtype)) for field in fields if kind_of(field) != "index"
        }
        inputs = reachable(self._current, stop=lambda field: not field.axes)
        self._readers = {field: Reader(f, field) for field in inputs if field.axes and kind_of(field) == "operand"}

    def _compute(self, row: Expr) -> None:
        f, operands = self._f, {field: reader.at(row) for field, reader in self._readers.items()}

        def supply(field: Field) -> Expr | None:
            if kind_of(field) == "array":
                # The last vector may reach past the last row.
                return f.array(name_of(field), field.dtype).load(least(row, f.slot(self._axes[0].name) - 1))
            return operands.get(field)

        values = f.values(supply)
        for field, cell in self._current.items():
            cell.set(values[field])

    def read(self, position: Expr, lanes: int) -> list[dict[Field, Expr]]:
        f, found = self._f, []
        row = f.cell(quotient(position, self._width))
        column = f.cell(small(position - row.value * self._width))
        self._compute(row.value)
        for lane in range(lanes):
            if lane:
                column.set(column.value + 1)
                with f.when(column.value == small(self._width)):
                    column.set(small(0))
                    row.set(row.value + 1)
                    self._compute(row.value)
            cells = self._current | dict.fromkeys(self._columns, column)
            found.append({field: f.let(cell.value) for field, cell in cells.items()})
        return found


def fields_of(step: Map) -> list[Field]:
    """Those with axes, as far as the ones that the template supplies."""
    roots = [*computed(step.stores.values()), *(total.inputs[0] for total in step.sums)]
    return [field for field in reachable(roots, stop=functools.partial(is_read_by, step)) if field.axes]


def has_cells(step: Map) -> bool:
    return any(kind_of(field) in ("cell", "cells") for field in (*fields_of(step), *step.stores.values()))


def lanes_of(program: Program, step: Map) -> int:
    """The positions that a thread takes at a time. A row of cells is a vector already."""
    return 1 if has_cells(step) else program.lanes


class _RowOfCells:
    """The fields of a `Map` at one row."""

    def __init__(self, f: Kernel, step: Map) -> None:
        self._f, self._read = f, [field for field in fields_of(step) if kind_of(field) in ("cell", "operand")]
        #: For each of those: the operand that it is, or is a cell of.
        self._operands = {field: field.inputs[0] if field.inputs else field for field in self._read}
        self._readers = {operand: Reader(f, operand) for operand in dict.fromkeys(self._operands.values())}

    def at(self, position: Expr, count: Expr) -> list[Values]:
        known = {}
        for field in self._read:
            column, width = cell_of(field) if field.inputs else (0, 1)
            known[field] = self._readers[self._operands[field]].at(position * width + column)
        return [self._f.values(known.get)]


class _Elements:
    """The fields of a `Map` at the positions of one vector."""

    def __init__(self, f: Kernel, step: Map) -> None:
        self._f, self._lanes = f, f.program.lanes
        fields = fields_of(step)
        self._arrays = {
            field: f.array(name_of(field), field.dtype)
            for field in fields
            if kind_of(field) == "array" and field.axes == step.axes
        }
        self._readers = {
            field: VectorReader(f, field, self._lanes)
            for field in fields
            if kind_of(field) == "operand" and field.axes == step.axes
        }
        partial = [field for field in fields if field.axes != step.axes]
        self._rows = _Rows(f, partial, step.axes) if partial else None

    def at(self, position: Expr, count: Expr) -> list[Values]:
        vectors = {field: memory.begin_read(position, count, self._lanes)() for field, memory in self._arrays.items()}
        vectors |= {field: reader.read(position) for field, reader in self._readers.items()}
        rows = self._rows.read(position, self._lanes) if self._rows else [{}] * self._lanes
        return [
            self._f.values((known | {field: vector[lane] for field, vector in vectors.items()}).get)
            for lane, known in enumerate(rows)
        ]


def visit(f: Kernel, step: Map, size: Expr, block: Expr, blocks: Expr) -> list[Cell]:
    """The loop of one of several blocks. It gives this thread's sums, divided by `RUN`."""
    lanes, fields = lanes_of(f.program, step), _RowOfCells(f, step) if has_cells(step) else _Elements(f, step)
    math, terms = f.arithmetic, [total.inputs[0] for total in step.sums]
    totals, stride = [f.zero("float64") for _ in terms], f.let(blocks * (f.threads * lanes))
    end = size if step.only_if is None else pick(f.uniform(step.only_if), size, 0)
    with f.loop((block * f.threads + wide(f.thread)) * lanes, end, stride * (RUN // lanes)) as start:
        runs = [f.zero(term.dtype) for term in terms]
        with f.loop(start, least(start + stride * (RUN // lanes), size), stride) as position:
            count = f.let(small(least(size - position, lanes)))
            vector = fields.at(f.let(position), count)
            for lane, values in enumerate(vector):
                for term, run in zip(terms, runs, strict=True):
                    value = tirx.Select(count > lane, values[term], math.constant(0, term.dtype))
                    # Scaled down, a run cannot overflow where its mean is finite.
                    run.set(math.function("fma", term.dtype, value, math.constant(1 / RUN, term.dtype), run.value))
            f.store_results(step.stores, vector, position, count)
        for term, run, total in zip(terms, runs, totals, strict=True):
            total.set(math.binary(tirx.Add, "float64", total.value, math.convert(run.value, term.dtype, "float64")))
    return totals


def tasks_of(program: Program, step: Map) -> Count:
    """The blocks of `step`."""
    knob, threads = program.knobs, program.knobs["map_threads"]
    most = min(knob["map_blocks"], sums.most_blocks(program, step.sums, threads))
    blocks = elements(step.axes).pieces(threads * lanes_of(program, step) * knob["map_vectors"]).at_most(most)
    return program.derive("tasks", Count(step.when).pick(blocks, 0))


def schedule(program: Program, step: Map) -> None:
    """Add the launch of `step`."""
    size, tasks = program.derive("size", elements(step.axes)), tasks_of(program, step)
    f = program.launch("map", tasks, program.knobs["map_threads"])
    totals = visit(f, step, f.slot(size), f.task, f.slot(tasks))
    sums.Partials(program, step.sums, tasks).leave(f, [total.value for total in totals], RUN)
