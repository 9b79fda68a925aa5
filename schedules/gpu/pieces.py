"""A step on each piece of several arrays, in one launch, with a block for each piece.

The table is in the kernel's arguments: OpenCL cannot keep a pointer in memory, and a copy would stall a CUDA stream.
"""

from __future__ import annotations

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import Knob
from tvmops.lang.graph import MOST_ARGUMENT_ARRAYS, PIECE, Map, Pieces
from tvmops.schedules.builder import Expr, index, least, pick, quotient
from tvmops.schedules.gpu import map as elementwise
from tvmops.schedules.gpu import reduce
from tvmops.schedules.gpu.builder import POINTER
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.sizes import Count


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (machine.threads_knob("piece_threads"),)


def _find_piece(f: Kernel, step: Pieces, rows_before: Expr) -> None:
    """Make the step's array and its length those of this block's piece, as if that many rows came before it."""
    name, size = step.array.source.name, dtypes.ITEMSIZE[step.array.dtype]  # type: ignore[union-attr]
    with f.ahead_of_memory():
        (pointer, offset), total, first, start = f.address(f"{name}0"), f.slot("size0"), index(0), index(0)
        for number in range(1, MOST_ARGUMENT_ARRAYS):
            start = f.let(start + quotient(f.slot(f"size{number - 1}") + (PIECE - 1), PIECE))
            is_reached, (own_pointer, own_offset) = f.let(f.task >= start), f.address(f"{name}{number}")
            # A variable for it would lose its address space in OpenCL.
            pointer = tirx.call_pure_extern(POINTER, "either", is_reached, own_pointer, pointer)
            pairs = (own_offset, offset), (f.slot(f"size{number}"), total), (start, first)
            offset, total, first = (f.let(pick(is_reached, *pair)) for pair in pairs)
        skipped = f.let((f.task - first) * PIECE)
        count = f.let(least(total - skipped, PIECE))
        f.computed[name] = pointer, f.let(offset + (skipped - rows_before * count) * size)
        f.computed[step.step.axes[-1].name] = (count,)


def schedule(program: Program, step: Pieces) -> None:
    """Add the launch of `step`."""
    inner, f = step.step, program.launch("piece", Count("pieces"), program.knobs["piece_threads"])
    if isinstance(inner, Map):
        _find_piece(f, step, tirx.const(0, "int64"))
        elementwise.visit(f, inner, f.slot(inner.axes[0].name), index(0), index(1))
    else:
        _find_piece(f, step, f.task)
        reduce.one_row_a_block(f, inner)
