"""Copies between layouts, a tile of the last two axes at a time.

Any strides are right. It is fast where the last axis is contiguous in the destination, and in the source either the
same one is or the one before it.
"""

from __future__ import annotations

from tvm import tirx

from tvmops import dtypes
from tvmops.lang.graph import Copy
from tvmops.schedules.builder import Expr, least, quotient, remainder
from tvmops.schedules.cpu.builder import Memory, transpose
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.planner import elements
from tvmops.schedules.sizes import Count

#: Elements in a task, and the width of a tile that is read down its columns, whose cache lines must stay at hand.
_TASK, _STRIDED_COLUMNS = 32768, 128
#: The side of the largest square that is transposed in registers.
_SQUARE = 16
_ARRAYS = ("source", "destination")


def _tile(f: Kernel, step: Copy, source: Memory, destination: Memory, rows: Expr, columns: Expr) -> None:
    (from_row, from_column), (to_row, to_column) = (
        [f.slot(f"{name}_{axis.name}") for axis in step.axes[-2:]] for name in _ARRAYS
    )
    lanes = min(f.program.machine.lanes(step.dtype), _SQUARE)
    with f.when(tirx.all(from_column == 1, to_column == 1, columns >= lanes)), f.loop(0, rows) as row:
        size = columns * dtypes.ITEMSIZE[step.dtype]
        f.call("memcpy", destination.address_of(row * to_row), source.address_of(row * from_row), size)
    with f.otherwise():
        turns = tirx.all(from_row == 1, to_column == 1, rows >= lanes, columns >= lanes)
        with f.when(turns), f.loop(0, rows, lanes) as row, f.loop(0, columns, lanes) as column:
            # The last square of a row or column overlaps the one before, so that none is partial.
            i, j = f.let(least(row, rows - lanes)), f.let(least(column, columns - lanes))
            square = [source.load((j + number) * from_column + i, lanes) for number in range(lanes)]
            for number, vector in enumerate(transpose(f, square)):
                destination.store((i + number) * to_row + j, vector)
        with f.otherwise(), f.loop(0, rows) as row, f.loop(0, columns) as column:
            destination.store(row * to_row + column * to_column, source.load(row * from_row + column * from_column))


def schedule(program: Program, step: Copy) -> None:
    """Add the launch of `step`."""
    rows, columns = (Count(axis.name) for axis in step.axes[-2:])
    is_strided = (Count(f"source_{step.axes[-1].name}") > Count(f"source_{step.axes[-2].name}")) & (rows > 1)
    width = program.derive("width", columns.at_most(is_strided.pick(_STRIDED_COLUMNS, _TASK)).at_least(1))
    height = program.derive("height", rows.at_most(Count(_TASK) // width).at_least(1))
    across, down = program.derive("across", columns.pieces(width)), program.derive("down", rows.pieces(height))
    tiles = program.derive("tiles", elements(step.axes[:-2]) * down * across)
    each = program.derive("each", Count(_TASK) // (width * height))

    f = program.kernel("copy")
    with f.loop(f.task * f.slot(each), least((f.task + 1) * f.slot(each), f.slot(tiles))) as tile:
        rest, corner = f.cell(tile), list[Expr]()
        for count in (across, down, *(Count(axis.name) for axis in step.axes[-3::-1])):
            corner.insert(0, f.let(remainder(rest.value, f.slot(count))))
            rest.set(quotient(rest.value, f.slot(count)))
        corner[-2:] = f.let(corner[-2] * f.slot(height)), f.let(corner[-1] * f.slot(width))
        source, destination = (
            f.array(name, step.dtype).from_element(
                sum(at * f.slot(f"{name}_{axis.name}") for at, axis in zip(corner, step.axes, strict=True))
            )
            for name in _ARRAYS
        )
        left = f.slot(rows) - corner[-2], f.slot(columns) - corner[-1]
        _tile(f, step, source, destination, f.let(least(f.slot(height), left[0])), f.let(least(f.slot(width), left[1])))
    program.launch(f, tiles.pieces(each))
