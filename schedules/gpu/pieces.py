"""A step on each piece of several arrays, in one launch, with a block for each piece.

The table is in the kernel's arguments: OpenCL cannot keep a pointer in memory, and a copy would stall a CUDA stream.
OpenCL's holds a few arrays, among which a block chooses. CUDA's is one large argument, which a block searches.
"""

from __future__ import annotations

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import Knob
from tvmops.lang.graph import MOST_ARGUMENT_ARRAYS, MOST_PACKED_ARRAYS, PIECE, Map, Pieces
from tvmops.schedules.builder import Expr, index, least, pick, quotient
from tvmops.schedules.fields import name_of
from tvmops.schedules.gpu import map as elementwise
from tvmops.schedules.gpu import reduce
from tvmops.schedules.gpu.builder import POINTER, small
from tvmops.schedules.gpu.lean import map as lean_map
from tvmops.schedules.gpu.lean import reduce as lean_reduce
from tvmops.schedules.gpu.lean import streams
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.sizes import Count


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (machine.threads_knob("piece_threads"),)


#: The array that a piece is in: its pointer and offset, its size, and the number of its first piece.
_Found = tuple[Expr, Expr, Expr, Expr]


def _choose(f: Kernel, name: str) -> _Found:
    (pointer, offset), total, first, start = f.address(f"{name}0"), f.slot("size0"), index(0), index(0)
    for number in range(1, MOST_ARGUMENT_ARRAYS):
        start = f.let(start + quotient(f.slot(f"size{number - 1}") + (PIECE - 1), PIECE))
        is_reached, (own_pointer, own_offset) = f.let(f.task >= start), f.address(f"{name}{number}")
        # A variable for it would lose its address space in OpenCL.
        pointer = tirx.call_pure_extern(POINTER, "either", is_reached, own_pointer, pointer)
        pairs = (own_offset, offset), (f.slot(f"size{number}"), total), (start, first)
        offset, total, first = (f.let(pick(is_reached, *pair)) for pair in pairs)
    return pointer, offset, total, first


def _search(f: Kernel) -> _Found:
    # The slots lie one after another, as the fields of a structure do. Only the first stands in the source.
    names = [f"{part}{number}" for number in range(MOST_PACKED_ARRAYS) for part in ("start", "end")]
    table = tirx.Var(f"packed_{len(names)}", "int64")
    f.arguments |= dict.fromkeys(names, ()) | {names[0]: (table,)}

    def cell(number: Expr, part: int) -> Expr:
        return f.let(tirx.call_pure_extern("int64", "packed_cell", table, number * 2 + part))

    # The arrays that end before this piece. Rows that hold none repeat the last end.
    number, before = small(0), index(0)
    for step in (1 << bit for bit in reversed(range(MOST_PACKED_ARRAYS.bit_length()))):
        further = f.let(tirx.Min(number + step, small(MOST_PACKED_ARRAYS)))
        is_before = f.let((end := cell(further - 1, 1)) <= f.task * PIECE)
        number, before = f.let(pick(is_before, further, number)), f.let(pick(is_before, end, before))
    first, start = f.let(quotient(before + (PIECE - 1), PIECE)), cell(number, 0)
    pointer = tirx.call_pure_extern(POINTER, "as_pointer", start & -16)
    return pointer, start & 15, cell(number, 1) - first * PIECE, first


def _begin(program: Program, step: Pieces, role: str) -> Kernel:
    """A kernel in which the step's array and its length are those of the block's piece."""
    f = program.launch(role, Count("pieces"), program.knobs["piece_threads"])
    name, size = name_of(step.array), dtypes.ITEMSIZE[step.array.dtype]
    # A reduction takes the pieces for rows.
    rows_before = index(0) if isinstance(step.step, Map) else f.task
    with f.ahead_of_memory():
        pointer, offset, total, first = _search(f) if "start0" in program.slots else _choose(f, name)
        skipped = f.let((f.task - first) * PIECE)
        count = f.let(least(total - skipped, PIECE))
        f.computed[name] = pointer, f.let(offset + (skipped - rows_before * count) * size)
        f.computed[step.step.axes[-1].name] = (count,)
    return f


def schedule(program: Program, step: Pieces) -> None:
    """Add the launch of `step`."""
    inner, f = step.step, _begin(program, step, "piece")
    if isinstance(inner, Map):
        elementwise.visit(f, inner, f.slot(inner.axes[0].name), index(0), index(1))
    else:
        reduce.one_row_a_block(f, inner)


def schedule_lean(program: Program, step: Pieces) -> None:
    """Add the lean launch of `step`."""
    inner, f = step.step, streams.lean(_begin(program, step, "lean_piece"))
    if isinstance(inner, Map):
        lean_map.visit(f, inner, f.slot(inner.axes[0].name), small(0), small(1))
    else:
        reduce.one_row_a_block(f, inner, lean_reduce.OfOneRow)
