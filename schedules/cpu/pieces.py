"""A step on each piece of many arrays, in one launch. A task looks its piece up, and runs the step's kernel."""

from __future__ import annotations

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import Knob
from tvmops.lang.graph import PIECE, TABLE_COLUMNS, Map, Pieces
from tvmops.schedules.builder import Expr, index, least, quotient
from tvmops.schedules.cpu import map as elementwise
from tvmops.schedules.cpu import reduce
from tvmops.schedules.cpu.builder import Memory
from tvmops.schedules.cpu.machine import Machine
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.sizes import Count


def knobs(step: Pieces, machine: Machine) -> tuple[Knob, ...]:
    """Those of the inner step's template that bear on one piece."""
    offered = elementwise.knobs(machine) if isinstance(step.step, Map) else reduce.knobs(machine)
    return tuple(knob for knob in offered if knob.name not in ("map_task", "reduce_task"))


def _row(f: Kernel) -> dict[str, Expr]:
    """The last row of the table whose first piece is not beyond this task's."""
    table, width, low, high = f.array("table", "int64"), len(TABLE_COLUMNS), f.cell(0), f.cell(f.slot("arrays"))
    with f.repeat_while(high.value - low.value > 1):
        middle = f.let(quotient(low.value + high.value, 2))
        with f.when(table.load(middle * width + TABLE_COLUMNS.index("first_piece")) <= f.task):
            low.set(middle)
        with f.otherwise():
            high.set(middle)
    return {name: table.load(low.value * width + column) for column, name in enumerate(TABLE_COLUMNS)}


def schedule(program: Program, step: Pieces) -> None:
    """Add the launch of `step`."""
    inner, name, dtype = step.step, step.array.source.name, step.array.dtype  # type: ignore[union-attr]
    length, size = inner.axes[-1].name, dtypes.ITEMSIZE[dtype]
    # Each task sets these in its own copy of the frame.
    program.derived |= {name: 0, length: 0}
    kernel = (
        elementwise.kernel(program, inner, Count(length), PIECE)
        if isinstance(inner, Map)
        else reduce.row_kernel(program, inner)
    )

    f = program.kernel("piece")
    f.scratch_bytes, slots, row = kernel.scratch_bytes, [*program.slots, *program.derived], _row(f)
    first, stride = f.let((f.task - row["first_piece"]) * PIECE), row["stride"]
    count, given = f.let(least(row["size"] - first, PIECE)), f.memory(row["address"] + first * stride * size, dtype)
    gathered, address = f.scratch(PIECE, dtype), f.cell(given.address)
    with f.when(tirx.NE(stride, index(1))):
        address.set(gathered.address)
        with f.loop(0, count) as at:
            gathered.store(at, given.load(at * stride))

    frame: Memory = f.memory(f.stack_bytes(8 * len(slots)), "int64")
    f.call("memcpy", frame.address, f.frame, 8 * len(slots))
    frame.store(slots.index(length), count)
    if isinstance(inner, Map):
        frame.store(slots.index(name), address.value)
        f.call(kernel.name, frame.address, 0, f.parameters[2])
        is_written = tirx.const(True) if inner.only_if is None else f.uniform(inner.only_if)
        with f.when(tirx.all(tirx.NE(stride, index(1)), is_written)), f.loop(0, count) as at:
            given.store(at * stride, gathered.load(at))
    else:
        # To the kernel, the piece is the last row of a matrix.
        frame.store(slots.index(name), address.value - f.task * count * size)
        frame.store(slots.index(inner.axes[0].name), f.task + 1)
        f.call(kernel.name, frame.address, f.task, f.parameters[2])
    program.launch(f, Count("pieces"), inner.flush_subnormals)
