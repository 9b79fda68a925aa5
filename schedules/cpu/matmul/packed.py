"""The regime of large products, after Goto and van de Geijn: strips of the left factor meet packed panels in L2."""

from __future__ import annotations

import itertools

from tvm import tirx

from tvmops import dtypes
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Expr, greatest, least, pick, quotient
from tvmops.schedules.cpu.builder import Memory
from tvmops.schedules.cpu.machine import CACHE_LINE
from tvmops.schedules.cpu.matmul import factors, pairs
from tvmops.schedules.cpu.matmul.regimes import Division, Task
from tvmops.schedules.cpu.matmul.results import Result
from tvmops.schedules.cpu.matmul.tiles import Strip, Tiles
from tvmops.schedules.cpu.program import Kernel, Program

#: A short sum has up to so many times the usual columns packed together, which are then written in longer runs.
_WIDEST = 4


class _Lookahead:
    """Brings a block of a factor into L2 a few cache lines at a time, while the block before it is multiplied.

    Packing would otherwise wait for memory. Asking for a whole tile's share at once would stall the tile instead.
    """

    def __init__(self, f: Kernel, factor: factors.Factor, line: Expr, lines: Expr, term: Expr, terms: Expr) -> None:
        self._factor, self._count, first = factor, f.program.knobs["matmul_lookahead"], factor.position(line, term)
        self._run, self._at = f.cell(first), f.cell(0)
        self._length = f.let(pick(factor.by_line > 0, terms, lines))
        self._last_run = f.let(first + (pick(factor.by_line > 0, lines, terms) - 1) * factor.stride)

    def step(self) -> None:
        """Ask for the next cache lines. At the end of the block, it stays in the last run."""
        memory, run, at = self._factor.memory, self._run, self._at
        line = CACHE_LINE // dtypes.ITEMSIZE[memory.dtype]
        for number in range(self._count):
            memory.prefetch(run.value + at.value + number * line, level=2)
        at.set(at.value + self._count * line)
        run.set(least(run.value + pick(at.value < self._length, 0, self._factor.stride), self._last_run))
        at.set(pick(at.value < self._length, at.value, 0))


class _Block:
    """The kernel."""

    def __init__(self, f: Kernel, step: Matmul, division: Division) -> None:
        knob, self._lanes = f.program.knobs, f.program.lanes
        self._f, self._step, self._task, self._result = f, step, Task(f, step, division), Result(f, step, division)
        are_pairs = pairs.are_possible(step, f.program.machine) and bool(knob.get("matmul_pairs", 1))
        self._left, self._right = factors.of(f, step, division, False, are_pairs)
        self._words, self._depth = self._left.words, knob["matmul_depth"]
        self._tile_rows, self._tile_columns = knob["matmul_rows"], knob["matmul_vectors"] * self._lanes
        dtype, size = self._words.dtype, dtypes.ITEMSIZE[self._words.dtype]
        # An odd number of cache lines between rows, and between panels, spreads them over the cache's sets.
        self._line, usual = CACHE_LINE // size, knob["matmul_panel_bytes"] // size
        self._slab = f.scratch((knob["matmul_block_rows"] + self._lanes) * (self._depth + self._line), dtype)
        self._panels = f.scratch(usual * self._depth + _WIDEST * usual // self._tile_columns * self._line, dtype)
        rounds = -(-knob["matmul_block_columns"] // usual)
        self._sums = f.scratch(knob["matmul_block_rows"] * rounds * (usual + self._line), step.product.dtype)

        words = self._words.count(self._task.end - self._task.first)
        self._is_single = words <= self._depth
        # Packing writes whole squares.
        held = f.let((least(greatest(words, 1), self._depth) + (self._lanes - 1)) & -self._lanes)
        self._panel_pitch = f.let(held * self._tile_columns + self._line)
        self._together = f.let(least(quotient(self._depth, held), _WIDEST) * usual)

    def write(self) -> None:
        f, task, most_terms = self._f, self._task, self._depth * self._words.terms
        packer, always = factors.panels_packer(f.program, self._right.words), f.program.knobs["matmul_pack_left"] > 0
        with f.loop(task.first, greatest(task.end, 1), most_terms) as first:
            terms, kept = f.let(least(most_terms, task.end - first)), f.cell(0)
            words, is_first = f.let(self._words.count(terms)), f.let(pick(first == task.first, 1, 0))
            slab = self._slab, self._depth + self._line
            narrow, pitch = self._left.as_lines(task.row, task.rows, first, terms, *slab, always)
            with f.loop(0, task.columns, self._together) as start:
                column, columns = f.let(task.column + start), f.let(least(self._together, task.columns - start))
                sums_pitch = f.let(((columns + (self._tile_columns - 1)) & -self._tile_columns) + self._line)
                self._right.pack(packer, column, columns, first, terms, self._panels, self._panel_pitch)
                ahead = self._lookahead(start + columns, first, terms)
                with f.loop(0, task.rows, self._tile_rows) as i:
                    rows, sums = f.let(least(self._tile_rows, task.rows - i)), self._sums.from_element(kept.value)
                    strip = Strip(narrow.from_element(i * pitch), pitch, rows, words, sums, sums_pitch, is_first)
                    self._strip(strip, f.let(task.row + i), column, columns, first + terms >= task.end, ahead)
                    # Sums that wait for no further terms all take the same place, which stays in L1.
                    kept.set(pick(self._is_single, 0, kept.value + rows * sums_pitch))

    def _lookahead(self, done: Expr, first: Expr, terms: Expr) -> _Lookahead:
        """For the panels that follow once `done` columns have had these terms. After the last, it is one column."""
        f, task = self._f, self._task
        goes_deeper = tirx.all(done >= task.columns, first + terms < task.end)
        start = f.let(pick(done < task.columns, done, pick(goes_deeper, 0, task.columns - 1)))
        first, columns = f.let(pick(goes_deeper, first + terms, first)), least(self._together, task.columns - start)
        return _Lookahead(f, self._right, task.column + start, columns, first, least(terms, task.end - first))

    def _strip(self, strip: Strip, row: Expr, column: Expr, columns: Expr, is_last: Expr, ahead: _Lookahead) -> None:
        """Whole tiles of finished sums go from the registers to the result. The others go through scratch memory."""
        f, result, lanes, width = self._f, self._result, self._lanes, self._tile_columns
        tiles, tallest = Tiles(f, f.program, self._words, strip, self._step.is_steady), self._tile_rows
        # What is left is at least a vector wide, so that it needs no masked store.
        whole = pick((columns & (width - 1)) == 0, columns, greatest(columns - lanes, 0) & -width)
        fused = f.let(pick(tirx.all(is_last, result.is_whole, strip.rows == tallest), whole, 0))
        panel = f.cell(0)
        cache_lines = list(itertools.product(range(tallest), range(0, width, self._line)))
        with f.loop(0, columns, width) as j:
            wide = self._panels.from_element(panel.value)

            def read(word: Expr, lane: int, wide: Memory = wide) -> Expr:
                return wide.load(word * width + lane, lanes)

            with f.when(strip.is_first == 0):
                for i, lane in cache_lines:
                    strip.sums.prefetch(i * strip.sums_pitch + j + lane)
            with f.when(tirx.all(j < fused, strip.words > self._line)):
                for i, lane in cache_lines:
                    result.prefetch(row + i, column + j + lane)
            with f.when(tirx.all(strip.rows == tallest, columns - j > (lanes if width > lanes else 0))):
                tile = tiles.outer(0, j, (tallest, width), f.program.knobs["matmul_unroll"], read, ahead.step)
                with f.when(j < fused):
                    for (i, lane), total in tile.items():
                        result.store(row + i, column + j + lane, total.value)
                with f.otherwise():
                    tiles.keep(0, j, tile)
            with f.otherwise():
                for height in range(tallest, 0, -1):
                    with f.when(strip.rows == height):
                        tiles.keep(0, j, tiles.outer(0, j, (height, lanes if height == tallest else width), 1, read))
            panel.set(panel.value + self._panel_pitch)
        with f.when(tirx.all(is_last, fused < columns)):
            block = row, strip.rows, column + fused, f.let(columns - fused)
            result.write(self._task.part, strip.sums.from_element(fused), strip.sums_pitch, *block)


def launch(program: Program, step: Matmul, division: Division) -> None:
    """Add this regime's launch."""
    f = program.kernel("packed")
    _Block(f, step, division).write()
    program.launch(f, division.is_direct.pick(0, division.tasks))
