"""Sort rows into those that count and the rest, and move rows by that order. The host never learns how many count."""

from __future__ import annotations

from tvmops.formats.spec import Knob
from tvmops.lang.graph import Move, Partition
from tvmops.schedules.builder import index, least, pick, quotient
from tvmops.schedules.fields import name_of, the_one
from tvmops.schedules.gpu.builder import wide
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.program import Program
from tvmops.schedules.sizes import Count


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of both templates."""
    return (machine.threads_knob("order_threads"),)


def partition(program: Program, step: Partition) -> None:
    """Add the one block of `step`. Each thread takes a run of positions, and learns what the runs before it keep."""
    f = program.launch("partition", Count(1), program.knobs["order_threads"])
    flags, order, slot = f.array(step.flags, "int32"), f.array("order", "int64"), f.array("slot", "int64")
    size, thread = f.slot(step.axis.name), f.let(wide(f.thread))
    run = f.let(quotient(size + (f.threads - 1), f.threads))
    start, end = f.let(thread * run), f.let(least((thread + 1) * run, size))

    own, counts = f.cell(0), f.shared(f.threads, "int64")
    with f.loop(start, end) as row:
        own.set(own.value + pick(flags.load(row) >= 0, 1, 0))
    counts.store(thread, own.value)
    f.barrier()

    before, kept = f.cell(0), f.cell(0)
    with f.loop(0, f.threads) as other:
        count = counts.load(other)
        before.set(before.value + pick(other < thread, count, 0))
        kept.set(kept.value + count)
    with f.loop(start, end) as row:
        is_kept = f.let(flags.load(row) >= 0)
        order.store(pick(is_kept, before.value, kept.value + row - before.value), row)
        slot.store(row, pick(is_kept, before.value, -1))
        before.set(before.value + pick(is_kept, 1, 0))
    with f.when(f.thread == 0):
        f.array("kept", "int64").store(index(0), kept.value)


def move(program: Program, step: Move) -> None:
    """Add the launch of `step`, with a block for each row."""
    (rows, columns), given = step.axes, the_one("array", step.store)
    f = program.launch("move", Count(columns.name).pick(Count(rows.name), 0), program.knobs["order_threads"])
    width, other = f.slot(columns.name), f.array("order", "int64").load(f.task)
    source, destination = (f.task, other) if step.scatters else (other, f.task)
    with f.loop(wide(f.thread), width, f.threads) as column:
        value = f.zero(step.store.dtype)
        with f.when(f.task < f.uniform(step.limit)):
            element = f.array(name_of(given), given.dtype).load(source * width + column)
            value.set(f.values({given: element}.get)[step.store])
        f.array(step.name, step.store.dtype).store(destination * width + column, value.value)
