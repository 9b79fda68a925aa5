"""The part of the plan that picks a product's regime, and cuts it into tasks.

A factor's **lines** are the left one's rows, or the right one's columns. Kernels take single numbers from one factor,
the **narrow** one, and vectors from the other, the **wide** one. The narrow factor is the left unless they are swapped.
"""

from __future__ import annotations

from typing import NamedTuple

from tvmops import dtypes
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import least, pick, quotient, remainder
from tvmops.schedules.cpu.program import MARGIN, Kernel, Program
from tvmops.schedules.fields import name_of, the_one
from tvmops.schedules.sizes import Count

#: The limits of a block whose wide factor is read where it lies: its narrow lines, its wide ones, and its sums.
DIRECT_HEIGHT, DIRECT_WIDTH, DIRECT_SUMS = 96, 4096, 1 << 16
#: Moving an element takes about as long as this many multiplications.
_MOVE = 16
#: Enough to cut one block for a thousand threads.
_HALVINGS = 11
#: The fewest terms in a part of a sum, and the side of the smallest block that is still efficient.
_SHORTEST_PART, _SMALLEST_SIDE = 512, 64


class Division(NamedTuple):
    """The derived sizes of one product."""

    #: Whether the wide factor is read where it lies, and whether that is the left one.
    is_direct: Count
    is_swapped: Count
    is_small: Count
    #: For the narrow and the wide factor: its lines, and whether the terms of one line are adjacent.
    lines: tuple[Count, Count]
    by_line: tuple[Count, Count]
    #: A sum is cut into `parts`. Where there are several, they wait at the workspace's `offset`.
    parts: Count
    offset: Count
    #: A block's narrow lines and wide lines.
    height: Count
    width: Count
    tasks: Count


def _blocks(
    program: Program, lines: tuple[Count, Count], most: tuple[Count, Count], parts: Count, useful: Count, bias: Count
) -> tuple[Count, Count, Count]:
    """A block's height and width, and the tasks, for at most `useful` threads. Its height counts `bias` times."""
    derive, (rows, columns) = program.derive, lines
    threads = derive("threads", useful.at_most(Count("threads")))
    tile = program.knobs["matmul_rows"], program.knobs["matmul_vectors"] * program.lanes
    down, across = (derive("blocks", own.pieces(side).at_least(1)) for own, side in zip(lines, most, strict=True))
    # Halve the longer side until every thread has a block, and the last round of blocks is nearly full.
    for _ in range(_HALVINGS):
        height = derive("height", rows.pieces(down).at_least(1).rounded_up(tile[0]))
        width = derive("width", columns.pieces(across).at_least(1).rounded_up(tile[1]))
        tasks = derive("tasks", rows.pieces(height) * columns.pieces(width) * parts)
        cut = derive("cut", (tasks < threads) | (tasks.pieces(threads) * threads * 7 > tasks * 8))
        # Halves of whole tiles may be so unequal that one thread would wait for the other.
        weight = derive("weight", (width.rounded_up(2 * tile[1]) * 16 > width * 17).pick(bias * 2, bias))
        tall = derive("tall", cut & (height > tile[0]) & ((height * weight > width) | (width < tile[1] + 1)))
        down, across = (
            derive("down", tall.pick(down * 2, down)),
            derive("across", (cut > tall).pick(across * 2, across)),
        )
    return height, width, tasks


def divide(program: Program, step: Matmul) -> Division:
    """Add the derived sizes of `step` to the plan."""
    knob, derive, product = program.knobs, program.derive, step.product
    rows, depth, columns = (Count(axis.name) for axis in (*product.inputs[0].axes, product.axes[1]))
    left, right = (Count(f"{name_of(the_one('array', factor))}_transposed") for factor in product.inputs)
    # A single line, or a single term, lies in both orders.
    left, right = derive("by_line", (left < 1) | (rows < 2)), derive("by_line", (right > 0) | (columns < 2))
    is_small = derive("small", rows.at_least(depth).at_least(columns) < knob.get("matmul_small_side", -1) + 1)
    few = knob.get("matmul_few_lines", -1)
    # Along a line of the wide factor, each lane has a sum of its own. That needs enough terms, and changes the order.
    has_dots = Count(0) if step.is_steady else depth > 4 * program.lanes - 1
    # A row-major left factor needs no packing anyway, so it is worth swapping for fewer columns.
    swapped = derive("swapped", (columns < rows) & left.pick(has_dots & (columns < few // 2 + 1), columns < few + 1))
    lines = derive("lines", swapped.pick(columns, rows)), derive("lines", swapped.pick(rows, columns))
    narrow, wide = (
        derive("by_line", swapped.pick(right, left) | (depth < 2)),
        derive("by_line", swapped.pick(left, right) & (depth > 1)),
    )
    is_few = lines[0] < few + 1
    direct = derive("direct", wide.pick(has_dots & is_few, is_few | is_small))

    work = depth * rows * columns + (depth * (rows + columns) + rows * columns) * _MOVE
    useful = derive("useful", (work // knob["matmul_thread_work"]).at_least(1))
    # A row-major wide factor is read well only in long runs.
    side = (direct > wide).pick(4 * _SMALLEST_SIDE, _SMALLEST_SIDE)
    efficient = (lines[0].pieces(_SMALLEST_SIDE) * lines[1].pieces(side)).at_least(1)
    wanted = Count(knob.get("matmul_split", 1)).pieces(efficient).at_most(depth // _SHORTEST_PART).at_most(useful)
    parts = derive("parts", wanted.at_least(1))
    size = parts * rows * columns * dtypes.ITEMSIZE[product.dtype] + MARGIN
    offset = program.reserve((parts > 1).pick(size, 0))

    widest = (Count(DIRECT_SUMS) // lines[0].at_least(1).at_most(DIRECT_HEIGHT)).at_most(DIRECT_WIDTH)
    most = direct.pick(DIRECT_HEIGHT, knob["matmul_block_rows"]), direct.pick(widest, knob["matmul_block_columns"])
    # A short sum spends its time on the result, whose rows two threads had better not share.
    bias = derive("bias", ((depth < _SMALLEST_SIDE) > direct).pick(8, 1))
    blocks = _blocks(program, lines, (derive("most", most[0]), derive("most", most[1])), parts, useful, bias)
    return Division(direct, swapped, is_small, lines, (narrow, wide), parts, offset, *blocks)


class Task:
    """A task's block: `rows` narrow lines from `row`, `columns` wide ones from `column`, terms `first` to `end`."""

    def __init__(self, f: Kernel, step: Matmul, division: Division) -> None:
        (narrow, wide), height, width = map(f.slot, division.lines), f.slot(division.height), f.slot(division.width)
        down, across = f.let(quotient(narrow + height - 1, height)), f.let(quotient(wide + width - 1, width))
        self.part, number = f.let(quotient(f.task, down * across)), f.let(remainder(f.task, down * across))
        self.row, self.column = f.let(remainder(number, down) * height), f.let(quotient(number, down) * width)
        self.rows, self.columns = f.let(least(height, narrow - self.row)), f.let(least(width, wide - self.column))
        depth, parts = f.slot(step.product.inputs[0].axes[1].name), f.slot(division.parts)
        # Parts begin at whole cache lines.
        self.first, end = (f.let(quotient(part * depth, parts) & -32) for part in (self.part, self.part + 1))
        self.end = f.let(pick(self.part + 1 < parts, end, depth))
