"""The regime of a few rows, a few columns or small matrices: the wide factor is read once, where it lies."""

from __future__ import annotations

from tvm import tirx

from tvmops import dtypes
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Expr, greatest, least, pick
from tvmops.schedules.cpu.machine import CACHE_LINE
from tvmops.schedules.cpu.matmul import factors, tiles
from tvmops.schedules.cpu.matmul.factors import Words
from tvmops.schedules.cpu.matmul.regimes import DIRECT_HEIGHT, DIRECT_SUMS, Division, Task
from tvmops.schedules.cpu.matmul.results import Result
from tvmops.schedules.cpu.matmul.tiles import Strip
from tvmops.schedules.cpu.program import Kernel, Program

#: The terms of the narrow factor that are at hand together, and those that a small product adds in one run.
_TERMS, _NEAR_RUN = 1024, 64
#: The wide lines whose sums are transposed together, for a product that was swapped.
_TURNED = 64


class _Block:
    """The kernel."""

    def __init__(self, f: Kernel, step: Matmul, division: Division, is_swapped: bool) -> None:
        self._f, self._step, self._division, self._task = f, step, division, Task(f, step, division)
        self._narrow, self._wide = factors.of(f, step, division, is_swapped, False)
        self._dtype, self._width = step.product.dtype, f.program.knobs["matmul_vectors"] * f.program.lanes
        self._line = CACHE_LINE // dtypes.ITEMSIZE[self._dtype]
        # A block's width is rounded up to whole tiles, and a tile of dot products has up to four lines.
        self._sums = f.scratch(DIRECT_SUMS + DIRECT_HEIGHT * (self._width + self._line), self._dtype)
        self._pitch = f.let(((self._task.columns + (self._width - 1)) & -self._width) + self._line)

    def _by_rows(self, strip: Strip, first: Expr) -> None:
        """Add terms of a wide factor whose lines lie side by side. Few of its rows are read at once, as streams."""
        f, task, wide, width = self._f, self._task, self._wide, self._width
        loop = tiles.on_rows(f.program, wide.words, self._step.is_steady)
        edge = f.scratch(_NEAR_RUN * width, wide.memory.dtype)
        is_near = tirx.any(wide.stride <= 4 * width, f.slot(self._division.is_small) > 0)
        run = f.let(pick(is_near, _NEAR_RUN, f.program.knobs["matmul_streams"]))
        with f.loop(0, greatest(strip.words, 1), run) as term:
            count, at = f.let(least(run, strip.words - term)), wide.position(task.column, first + term)
            is_first = pick(term == 0, strip.is_first, 0)
            own = strip._replace(narrow=strip.narrow.from_element(term), words=count, is_first=is_first)
            # The last tile may reach past a row's end, but not past the array's. There it reads a copy.
            is_inside = at + (count - 1) * wide.stride + self._pitch - self._line <= wide.size
            direct = f.let(pick(is_inside, task.columns, task.columns & -width))
            f.call(loop, *own.arguments(), wide.memory.address_of(at), wide.stride, direct)
            with f.when(direct < task.columns):
                with f.loop(0, count) as k, f.loop(0, width, f.program.lanes) as j:
                    source = f.let(least(at + k * wide.stride + direct + j, wide.size - 1))
                    edge.store(k * width + j, wide.memory.load(source, f.program.lanes, wide.size - source))
                f.call(loop, *own._replace(sums=own.sums.from_element(direct)).arguments(), edge.address, width, width)

    def add_up(self) -> None:
        f, task, wide = self._f, self._task, self._wide
        slab = f.scratch((DIRECT_HEIGHT + f.program.lanes) * (_TERMS + self._line), self._dtype)
        # Where one pass serves all the narrow lines, the wide ones need not stay in L1.
        most = f.let(pick(task.rows <= 3, 4 * _TERMS, _TERMS))
        with f.loop(task.first, greatest(task.end, 1), most) as first:
            terms, is_first = f.let(least(most, task.end - first)), pick(first == task.first, 1, 0)
            narrow = self._narrow.as_lines(task.row, task.rows, first, terms, slab, most + self._line)
            strip = Strip(*narrow, task.rows, terms, self._sums, self._pitch, is_first)
            with f.when(wide.by_line == 0):
                self._by_rows(strip, first)
            if not self._step.is_steady:
                with f.otherwise():
                    address = wide.memory.address_of(wide.position(task.column, first))
                    f.call(tiles.dots(f.program, wide.words), *strip.arguments(), address, wide.stride, task.columns)

    def write(self, result: Result) -> None:
        task = self._task
        result.write(task.part, self._sums, self._pitch, task.row, task.rows, task.column, task.columns)

    def write_transposed(self, result: Result) -> None:
        f, task = self._f, self._task
        packer = factors.lines_packer(f.program, Words(self._dtype, self._dtype))
        turned, pitch = (
            f.scratch(_TURNED * DIRECT_HEIGHT, self._dtype),
            f.let((task.rows + (self._line - 1)) & -self._line),
        )
        with f.loop(0, task.columns, _TURNED) as start:
            count, room = f.let(least(_TURNED, task.columns - start)), task.rows * self._pitch
            f.call(packer, self._sums.address_of(start), room, self._pitch, 0, count, task.rows, turned.address, pitch)
            result.write(task.part, turned, pitch, task.column + start, count, task.row, task.rows)


def launch(program: Program, step: Matmul, division: Division) -> None:
    """Add this regime's launches: one for a wide right factor, and one for a wide left factor."""
    for is_swapped in (False, True):
        f = program.kernel("few_columns" if is_swapped else "few_rows")
        block = _Block(f, step, division, is_swapped)
        block.add_up()
        (block.write_transposed if is_swapped else block.write)(Result(f, step, division))
        is_due = division.is_swapped if is_swapped else division.is_direct > division.is_swapped
        program.launch(f, is_due.pick(division.tasks, 0))
