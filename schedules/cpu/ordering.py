"""Sort rows into those that count and the rest, and move rows by that order."""

from __future__ import annotations

from tvmops.lang.graph import Move, Partition
from tvmops.schedules.builder import index, least, pick
from tvmops.schedules.cpu.builder import zeros
from tvmops.schedules.cpu.program import Program
from tvmops.schedules.fields import name_of, the_one
from tvmops.schedules.sizes import Count

#: Elements that a task should move.
_TASK = 32768


def partition(program: Program, step: Partition) -> None:
    """Add the one task of `step`."""
    f = program.kernel("partition")
    flags, order, slot = f.array(step.flags, "int32"), f.array("order", "int64"), f.array("slot", "int64")
    placed = f.cell(0)
    for is_kept in (True, False):
        with f.loop(0, f.slot(step.axis.name)) as row, f.when(flags.load(row) >= 0 if is_kept else flags.load(row) < 0):
            order.store(placed.value, row)
            slot.store(row, placed.value if is_kept else index(-1))
            placed.set(placed.value + 1)
        if is_kept:
            f.array("kept", "int64").store(0, placed.value)
    program.launch(f, Count(1))


def move(program: Program, step: Move) -> None:
    """Add the launch of `step`."""
    rows, columns = (Count(axis.name) for axis in step.axes)
    each = program.derive("each", (Count(_TASK) // columns.at_least(1)).at_least(1))
    f, lanes, given = program.kernel("move"), program.lanes, the_one("array", step.store)
    width, limit = f.slot(columns), f.uniform(step.limit)
    with f.loop(f.task * f.slot(each), least((f.task + 1) * f.slot(each), f.slot(rows))) as row:
        other = f.array("order", "int64").load(row)
        source = f.array(name_of(given), given.dtype).from_element((row if step.scatters else other) * width)
        destination = f.array(step.name, step.store.dtype).from_element((other if step.scatters else row) * width)
        with f.loop(0, pick(row < limit, width, 0), lanes) as at:
            values = f.vectors(lanes, {given: source.load(at, lanes, width - at)}.get)
            destination.store(at, values[step.store], width - at)
        with f.loop(0, pick(row < limit, 0, width), lanes) as at:
            destination.store(at, zeros(step.store.dtype, lanes), width - at)
    program.launch(f, rows.pieces(each))
