"""The matrix product of half types from sm_80, for factors whose lines all begin at multiples of 16 bytes.

``cp.async`` fills a ring of stages in shared memory, several steps ahead. ``ldmatrix`` brings fragments from there,
one step ahead, and ``mma.sync`` multiplies them. Panels keep the order that they have in memory, and each pair of
orders has its own loop.
"""

from __future__ import annotations

import contextlib
import itertools

from tvm import tirx

from tvmops.formats.plan import MISALIGNMENT
from tvmops.formats.spec import Knob
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Cell, Expr, greatest, least, pick
from tvmops.schedules.fields import name_of, the_one
from tvmops.schedules.gpu.builder import new_words, small, wide
from tvmops.schedules.gpu.machine import VECTOR_BYTES
from tvmops.schedules.gpu.panels import Block, Factor, Parts
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.gpu.tensor_cores import SMALL_TILE
from tvmops.schedules.sizes import Count, combine

KNOBS = (
    Knob("pipeline_stages", 4, (2, 3, 4, 5, 6)),  # as far as they fit
    Knob("pipeline_terms", 32, (32, 64)),  # the depth of a stage
    Knob("pipeline_warps", 4, (4, 8)),  # of a large tile
)
#: The shared memory that every GPU from sm_80 on gives a block.
_MOST_BYTES = 96 << 10
#: The elements in a vector, the side of a fragment, and the gap that spreads the rows of sums over the banks.
_LANES, _SIDE, _PADDING = 8, 16, 8


def fits(step: Matmul) -> Count:
    """Whether the factors of a call are aligned. One without elements has no address."""
    tests = []
    for field in step.product.inputs:
        name = name_of(the_one("array", field))
        pitch = Count(f"{name}_transposed").pick(*(Count(axis.name) for axis in field.axes))
        tests += [Count(name), Count(name + MISALIGNMENT).equals(0), pitch.rounded_up(_LANES).equals(pitch)]
    return combine("&&", *tests)


def threads(program: Program, scale: int) -> int:
    return 32 * (program.knobs["pipeline_warps"] if scale > 1 else 4)


class _Panel:
    """One factor's share of each stage, from `start` bytes into it. It has rows of vectors, as the factor does.

    A vector's place in its row is swizzled, so that those of eight rows which `ldmatrix` reads lie in different banks.
    """

    def __init__(self, f: Kernel, factor: Factor, by_line: bool, terms: int, start: int, first_term: Expr) -> None:
        self._f, self._factor, self._by_line, self._start = f, factor, by_line, start
        self._rows, length = (factor.lines, terms) if by_line else (terms, factor.lines)
        self._vectors = length // _LANES
        self._row, vector = f.let(f.thread >> self._vectors.bit_length() - 1), f.let(f.thread & self._vectors - 1)
        self._to, self._column = f.let(self._offset(self._row, vector)), f.let(vector * _LANES)
        self._pitch = factor.depth if by_line else factor.extent
        row, column = (factor.first_line, first_term) if by_line else (first_term, factor.first_line)
        self._at = f.cell((row + wide(self._row)) * self._pitch + column + wide(self._column))
        self._step = f.let(wide(small(terms)) if by_line else self._pitch * terms)
        self._lines_left = f.let(small(greatest(least(factor.line_count - factor.first_line, factor.lines), 0)))

    def _offset(self, row: Expr, vector: Expr) -> Expr:
        # Rows of four vectors lie two to a line of the banks.
        swizzle = row & 7 if self._vectors > 4 else (row >> 1) & 3
        return (row * self._vectors + (vector ^ swizzle)) * VECTOR_BYTES + self._start

    def copy(self, stage: Expr, terms_left: Expr) -> None:
        """Start to fill a stage with the next terms, of which `terms_left` count. All else becomes 0."""
        f, factor, rows_at_once = self._f, self._factor, self._f.threads // self._vectors
        rows, columns = (self._lines_left, terms_left) if self._by_line else (terms_left, self._lines_left)
        size = pick(self._column < columns, small(VECTOR_BYTES), small(0))
        if self._by_line and factor.has_limited_depth:
            size = tirx.Max(tirx.Min(columns - self._column, small(_LANES)), small(0)) * 2
        for first in range(0, self._rows, rows_at_once):
            source = factor.memory.pointer_to(self._at.value + self._pitch * first)
            to = stage + self._to + first * self._vectors * VECTOR_BYTES
            f.call("copy_later", to, source, pick(self._row + first < rows, size, small(0)))
        self._at.set(self._at.value + self._step)

    def lane_offset(self, first_line: Expr) -> Expr:
        """That of the row which this lane names, in the warp's first fragment.

        `mma.sync` wants the quarters of a left fragment down the lines first, and those of a right one along the terms.
        """
        lane = self._f.thread & 31
        line, term = ((lane >> 3) & 1, lane >> 4)[:: -1 if self._factor.side else 1]
        line = (first_line >> 3) + line
        row, vector = (line, term) if self._by_line else (term, line)
        return self._f.let(self._offset(row * 8 + (lane & 7), vector))

    def load(self, words: list[Cell], stage: Expr, lane_offset: Expr, line: int, term: int) -> None:
        """Load the fragment that lies so many lines and terms from the warp's first."""
        row, column = (line, term) if self._by_line else (term, line)
        offset = (lane_offset ^ column // _LANES * VECTOR_BYTES) + row * self._vectors * VECTOR_BYTES
        self._f.call("load_rows" if self._by_line else "load_columns", stage + offset, *(word.value for word in words))


class _Tile:
    """A block's tile. Its warps stand in two rows."""

    def __init__(self, f: Kernel, step: Matmul, scale: int, parts: Parts) -> None:
        self._f, self._terms, self._side = f, f.program.knobs["pipeline_terms"], scale * SMALL_TILE[0]
        self.block, across = Block(f, step, self._side, self._side, parts), f.threads // 64
        self._panel_bytes = 2 * self._side * self._terms
        self._stages = min(f.program.knobs["pipeline_stages"], _MOST_BYTES // (2 * self._panel_bytes))
        f.extra_bytes = max(self._stages * 2 * self._panel_bytes, self._side // 2 * (self._side + _PADDING) * 4)
        #: For each factor: a warp's fragments, and its first line.
        self._counts, warp = (self._side // 2 // _SIDE, self._side // across // _SIDE), f.thread >> 5
        places = (warp >> across.bit_length() - 1, warp & across - 1)
        self._firsts = [f.let(place * (count * _SIDE)) for place, count in zip(places, self._counts, strict=True)]
        #: By their place among the warp's 16 by 8 results.
        self._sums = {
            place: [f.zero("float32") for _ in range(4)]
            for place in itertools.product(range(self._counts[0]), range(2 * self._counts[1]))
        }

    def accumulate(self, orders: tuple[bool, ...]) -> None:
        f, terms, block, stage_bytes = self._f, self._terms, self.block, 2 * self._panel_bytes
        pairs = zip((block.left, block.right), orders, strict=True)
        panels = [_Panel(f, one, order, terms, one.side * self._panel_bytes, block.first_term) for one, order in pairs]
        offsets = [panel.lane_offset(first) for panel, first in zip(panels, self._firsts, strict=True)]
        fragments = [[[new_words(f) for _ in range(count)] for count in self._counts] for _ in range(2)]
        read, written = f.cell(small(0)), f.cell(small(0))
        depth = f.let(small(greatest(block.end_term - block.first_term, 0)))

        def advance(stage: Cell) -> None:
            stage.set(pick(stage.value == (self._stages - 1) * stage_bytes, small(0), stage.value + stage_bytes))

        def copy(first: Expr) -> None:
            for panel in panels:
                panel.copy(written.value, f.let(depth - first))
            f.call("commit_copies")
            advance(written)

        def await_stage() -> None:
            # After the barrier every thread's copies of this stage are there, and nobody reads the one before it.
            f.call("await_copies", small(self._stages - 2))
            f.barrier()

        def load(number: int) -> None:
            for panel, offset, own in zip(panels, offsets, fragments[number % 2], strict=True):
                for line, words in enumerate(own):
                    panel.load(words, read.value, offset, line * _SIDE, number * _SIDE % terms)

        with f.rolled(small((self._stages - 1) * terms), 0, terms) as first:
            copy(first)
        await_stage()
        load(0)
        with f.rolled(depth, 0, terms) as first:
            for number in range(terms // _SIDE):
                if number == terms // _SIDE - 1:
                    await_stage()
                    advance(read)
                load(number + 1)
                if number == 0:
                    copy(first + (self._stages - 1) * terms)
                left, right = fragments[number % 2]
                for (i, j), sums in self._sums.items():
                    cells = (*sums, *left[i], *right[j // 2][j % 2 * 2 :][:2])
                    f.call(f"multiply_{f.program.dtype}", *(cell.value for cell in cells))

    def store(self) -> None:
        """Half of each warp's rows at a time go through shared memory, so that a thread has eight neighbouring sums."""
        f, side, lane, pitch = self._f, self._side, self._f.thread & 31, 4 * (self._side + _PADDING)
        own = f.let(((self._firsts[0] >> 1) + (lane >> 2)) * pitch + (self._firsts[1] + (lane & 3) * 2) * 4)
        count, quarter, vectors = self._counts[0] // 2, side // 4, side // _LANES
        f.call("await_copies", small(0))
        for half in range(2):
            f.barrier()
            for (i, j), sums in self._sums.items():
                for lower in range(2) if i // count == half else ():
                    at = own + ((i % count * _SIDE + lower * 8) * pitch + j * 8 * 4)
                    f.call("put_sums", at, sums[2 * lower].value, sums[2 * lower + 1].value)
            f.barrier()
            with f.rolled(small(side // 2 * vectors), f.thread, f.threads) as number:
                row, column = f.let(number >> vectors.bit_length() - 1), f.let((number & vectors - 1) * _LANES)
                words = [word.value for _ in range(2) for word in new_words(f)]
                for first in (0, 4):
                    f.call("get_sums", row * pitch + (column + first) * 4, *words[first : first + 4])
                values = [f.let(f.arithmetic.reinterpret(word, "float32")) for word in words]
                self.block.store(row + (row & quarter) + half * quarter, column, values)


def write(f: Kernel, step: Matmul, scale: int, parts: Parts) -> None:
    """The kernel for tiles that are `scale` times the small ones."""
    tile = _Tile(f, step, scale, parts)
    with contextlib.ExitStack() as otherwise:
        *others, last = itertools.product((True, False), repeat=2)
        for orders in others:
            with f.when(tile.block.has_orders(orders)):
                tile.accumulate(orders)
            otherwise.enter_context(f.otherwise())
        tile.accumulate(last)
    tile.store()
