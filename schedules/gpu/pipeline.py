"""The matrix product of half types from sm_80, for factors whose lines all begin at multiples of 16 bytes.

``cp.async`` fills a ring of stages in shared memory, several steps ahead. ``ldmatrix`` brings fragments from there,
one step ahead, and ``mma.sync`` multiplies them. Panels keep the order that they have in memory, and each pair of
orders has its own loop.
"""

from __future__ import annotations

from tvmops.formats.spec import Knob
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Cell, Expr
from tvmops.schedules.gpu.builder import new_words, small
from tvmops.schedules.gpu.machine import VECTOR_BYTES
from tvmops.schedules.gpu.panels import Block, Parts
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.gpu.stages import LANES, Ring, Share, stage_bytes
from tvmops.schedules.gpu.tensor_cores import SMALL_TILE
from tvmops.schedules.gpu.tile_results import Results

KNOBS = (
    Knob("pipeline_stages", 4, (2, 3, 4, 5, 6)),  # as far as they fit
    Knob("pipeline_terms", 32, (32, 64)),  # the depth of a stage
    Knob("pipeline_warps", 4, (4, 8)),  # of a large tile
)
#: The shared memory that every GPU from sm_80 on gives a block.
_MOST_BYTES = 96 << 10
#: The side of a fragment.
_SIDE = 16


def threads(program: Program, scale: int) -> int:
    return 32 * (program.knobs["pipeline_warps"] if scale > 1 else 4)


class _Fragments:
    """Those of one factor that a warp takes, from its `first_line` on.

    `mma.sync` wants the quarters of a left fragment down the lines first, and those of a right one along the terms.
    """

    def __init__(self, f: Kernel, share: Share, first_line: Expr) -> None:
        self._f, self._share, lane = f, share, f.thread & 31
        line, term = ((lane >> 3) & 1, lane >> 4)[:: -1 if share.factor.side else 1]
        line = (first_line >> 3) + line
        row, vector = (line, term) if share.by_line else (term, line)
        #: That of the row which this lane names, in the first fragment.
        self._offset = f.let(share.offset(row * 8 + (lane & 7), vector))

    def load(self, words: list[Cell], stage: Expr, line: int, term: int) -> None:
        """Load the fragment that lies so many lines and terms from the first."""
        by_line = self._share.by_line
        row, column = (line, term) if by_line else (term, line)
        offset = (self._offset ^ column // LANES * VECTOR_BYTES) + row * self._share.row_bytes
        self._f.call("load_rows" if by_line else "load_columns", stage + offset, *(word.value for word in words))


class _Tile:
    """A block's tile. Its warps stand in two rows."""

    def __init__(self, f: Kernel, step: Matmul, scale: int, parts: Parts) -> None:
        self._f, self._terms, side = f, f.program.knobs["pipeline_terms"], scale * SMALL_TILE[0]
        self.block, across = Block(f, step, side, side, parts), f.threads // 64
        size = stage_bytes(self.block, self._terms)
        self._stages = min(f.program.knobs["pipeline_stages"], _MOST_BYTES // size)
        f.extra_bytes = self._stages * size
        #: For each factor: a warp's fragments, and its first line.
        self._counts, warp = (side // 2 // _SIDE, side // across // _SIDE), f.thread >> 5
        places = (warp >> across.bit_length() - 1, warp & across - 1)
        firsts = [f.let(place * (count * _SIDE)) for place, count in zip(places, self._counts, strict=True)]
        self.results = Results(f, self.block, firsts, self._counts[0], 2 * self._counts[1])

    def accumulate(self, orders: tuple[bool, ...]) -> None:
        f, terms = self._f, self._terms
        ring = Ring(f, self.block, orders, terms, self._stages)
        sources = [_Fragments(f, *pair) for pair in zip(ring.shares, self.results.firsts, strict=True)]
        fragments = [[[new_words(f) for _ in range(count)] for count in self._counts] for _ in range(2)]

        def await_stage() -> None:
            # After the barrier every thread's copies of this stage are there, and nobody reads the one before it.
            f.call("await_copies", small(self._stages - 2))
            f.barrier()

        def load(number: int) -> None:
            for source, own in zip(sources, fragments[number % 2], strict=True):
                for line, words in enumerate(own):
                    source.load(words, ring.read.value, line * _SIDE, number * _SIDE % terms)

        with f.rolled(small((self._stages - 1) * terms), 0, terms) as first:
            ring.fill(first)
        await_stage()
        load(0)
        with f.rolled(ring.depth, 0, terms) as first:
            for number in range(terms // _SIDE):
                if number == terms // _SIDE - 1:
                    await_stage()
                    ring.advance(ring.read)
                load(number + 1)
                if number == 0:
                    ring.fill(first + (self._stages - 1) * terms)
                left, right = fragments[number % 2]
                for (i, j), sums in self.results.sums.items():
                    cells = (*sums, *left[i], *right[j // 2][j % 2 * 2 :][:2])
                    f.call(f"multiply_{f.program.dtype}", *(cell.value for cell in cells))


def write(f: Kernel, step: Matmul, scale: int, parts: Parts) -> None:
    """The kernel for tiles that are `scale` times the small ones."""
    tile = _Tile(f, step, scale, parts)
    tile.block.in_each_order(tile.accumulate)
    tile.results.store()
