"""Write finished sums to the result, through the step's formula. The parts of a sum that was cut are joined first."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Expr, greatest, least, pick, quotient, remainder
from tvmops.schedules.cpu.builder import Memory
from tvmops.schedules.cpu.matmul.regimes import Division
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.fields import kind_of, name_of
from tvmops.schedules.sizes import Count

#: The most elements that a task joins.
_JOINED = 4096
#: From sums, their place in the result as a row and a column, and the count of lanes that exist, to what is stored.
_Formula = Callable[[Expr, Expr, Expr, "Expr | None"], Expr]


class Result:
    """The result of a step, as a kernel writes it."""

    def __init__(self, f: Kernel, step: Matmul, division: Division) -> None:
        self._f, self._step, self._lanes = f, step, f.program.lanes
        self._memory = f.array(step.name, step.store.dtype)
        self.rows, self.columns = (f.slot(axis.name) for axis in step.product.axes)
        self.parts = f.workspace(division.offset, step.product.dtype)
        beside = reachable([step.store], stop=lambda field: field is step.product)
        self._reads_itself = any(kind_of(field) == "array" and name_of(field) == step.name for field in beside)
        #: Whether a task's sums are whole, and not one part of each.
        self.is_whole = f.slot(division.parts) == 1

    def _formula(self, sums: Expr, row: Expr, column: Expr, count: Expr | None) -> Expr:
        def supply(field: Field) -> Expr | None:
            if field is self._step.product or not field.source:
                return sums if field.source else None
            at = row * self.columns + column if field.axes[1:] else column
            return self._f.array(name_of(field), field.dtype).load(at, self._lanes, count)

        return self._f.vectors(self._lanes, supply)[self._step.store]

    def store(self, row: Expr, column: Expr, sums: Expr) -> None:
        """Write one vector of whole sums."""
        self._memory.store(row * self.columns + column, self._formula(sums, row, column, None))

    def prefetch(self, row: Expr, column: Expr) -> None:
        self._memory.prefetch(row * self.columns + column)

    def _write(self, target: Memory, formula: _Formula, sums: Memory, pitch: Expr, *block: Expr) -> None:
        f, lanes, (row, rows, column, columns) = self._f, self._lanes, block
        with f.loop(0, rows) as i:
            own, out = sums.from_element(i * pitch), target.from_element((row + i) * self.columns + column)

            def value(j: Expr, count: Expr | None = None) -> Expr:
                return formula(own.load(j, lanes), row + i, column + j, count)

            done = f.cell(0)
            with f.repeat_while(done.value + lanes <= columns):
                out.store(done.value, value(done.value))
                done.set(done.value + lanes)
            with f.when(done.value < columns):
                # A masked store is slow on many CPUs. So the last vector ends with the row, or spills into the next.
                with f.when(tirx.all(not self._reads_itself, columns >= lanes)):
                    out.store(columns - lanes, value(columns - lanes))
                with f.otherwise():
                    room = columns if self._reads_itself else pick(columns == self.columns, rows - i, 1) * columns
                    out.store(done.value, value(done.value, columns - done.value), room - done.value)

    def finish(self, sums: Memory, pitch: Expr, *block: Expr) -> None:
        """Write whole sums, whose rows are `pitch` apart. `block` is a first row, rows, a first column and columns."""
        self._write(self._memory, self._formula, sums, pitch, *block)

    def write(self, part: Expr, sums: Memory, pitch: Expr, *block: Expr) -> None:
        """`finish`, or else keep the sums of one part until all are joined."""
        with self._f.when(self.is_whole):
            self.finish(sums, pitch, *block)
        with self._f.otherwise():
            own = self.parts.from_element(part * self.rows * self.columns)
            self._write(own, lambda sums, *_: sums, sums, pitch, *block)


def launch_join(program: Program, step: Matmul, division: Division) -> None:
    """Add the launch that adds up the parts, in their order. A task takes whole rows, or a piece of one."""
    f, lanes = program.kernel("join"), program.lanes
    result, sums = Result(f, step, division), f.scratch(_JOINED, step.product.dtype)
    across = f.let(quotient(result.columns + (_JOINED - 1), _JOINED))
    height = f.let(greatest(quotient(_JOINED, result.columns), 1))
    row, column = f.let(quotient(f.task, across) * height), f.let(remainder(f.task, across) * _JOINED)
    rows, columns = f.let(least(height, result.rows - row)), f.let(least(_JOINED, result.columns - column))
    with f.loop(0, f.slot(division.parts)) as part:
        own = result.parts.from_element((part * result.rows + row) * result.columns + column)
        with f.loop(0, rows * columns, lanes) as at:
            total = f.cell(own.load(at, lanes))
            with f.when(part > 0):
                total.set(total.value + sums.load(at, lanes))
            sums.store(at, total.value)
    result.finish(sums, columns, row, rows, column, columns)

    all_rows, all_columns = (Count(axis.name) for axis in step.product.axes)
    tasks = all_rows.pieces((Count(_JOINED) // all_columns.at_least(1)).at_least(1)) * all_columns.pieces(_JOINED)
    program.launch(f, (division.parts > 1).pick(tasks, 0))
