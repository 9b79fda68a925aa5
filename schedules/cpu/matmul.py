"""The matrix product: packed panels and a tile of sums in registers, after Goto and van de Geijn.

A task owns one block of the result and packs what it reads, so threads never wait for each other. Blocks follow the
thread count; the order of the additions in an element does not.
"""

from __future__ import annotations

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import Knob
from tvmops.lang.field import Field
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Expr, least, pick, quotient, remainder
from tvmops.schedules.cpu.builder import Memory, spread, zeros
from tvmops.schedules.cpu.machine import CACHE_LINE, Machine
from tvmops.schedules.cpu.packing import Matrix
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.fields import the_one
from tvmops.schedules.sizes import Count


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    is_widest = machine.vector_bytes == 64
    return (
        Knob("matmul_rows", 6, (3, 4, 6, 8, 12)),  # the tile of sums in registers: its rows,
        Knob("matmul_vectors", machine.registers // 8, (1, 2, 4)),  # and its vectors in a row
        Knob("matmul_unroll", 4, (1, 2, 4, 8)),
        Knob("matmul_depth", 512 if is_widest else 256, (64, 128, 192, 256, 384, 512)),  # terms packed together
        Knob("matmul_panel_bytes", 512 if is_widest else 1024, (256, 512, 1024, 2048, 4096)),  # columns kept in L2
        Knob("matmul_block_rows", 528, (96, 192, 264, 528, 1056)),  # the largest block of a task
        Knob("matmul_block_columns", 1024, (512, 1024, 2048)),
        Knob("matmul_pack_left", 0, (0, 1)),  # 0 reads a row-major left factor where it lies, if its type allows
        Knob("matmul_prefetch", 2, (1, 2, 4, 8)),  # rows to read ahead while packing
        Knob("matmul_thread_work", 1 << 19, (1 << 17, 1 << 19, 1 << 21, 1 << 23)),  # products that are worth a thread
    )


def _blocks(program: Program, rows: Count, depth: Count, columns: Count) -> tuple[Count, Count, Count]:
    """The height and the width of a task's block, and the number of tasks."""
    knob = program.knobs
    useful = rows * columns * depth // knob["matmul_thread_work"]
    threads = program.derive("threads", useful.at_most(Count("threads")).at_least(1))
    down = program.derive("down", rows.pieces(knob["matmul_block_rows"]).at_least(1))
    across = program.derive("across", columns.pieces(knob["matmul_block_columns"]).at_least(1))
    # Halve the longer side until every thread has a block, and the last round of blocks is nearly full.
    for _ in range(10):
        count = down * across
        cut = program.derive("cut", count.pieces(threads) * threads * 7 > count * 8)
        tall = program.derive("tall", rows // down > columns // across)
        down = program.derive("down", (cut & tall).pick(down * 2, down))
        across = program.derive("across", (cut > tall).pick(across * 2, across))
    height = program.derive("height", rows.pieces(down).at_least(1).rounded_up(knob["matmul_rows"]))
    width = columns.pieces(across).at_least(1).rounded_up(knob["matmul_vectors"] * program.lanes)
    width = program.derive("width", width)
    return height, width, rows.pieces(height) * columns.pieces(width)


class _Block:
    """The kernel: one block of the result."""

    def __init__(self, f: Kernel, step: Matmul, height: Expr, width: Expr) -> None:
        self.f, self.step, knob = f, step, f.program.knobs
        self.product = the_one("product", step.store)
        self.left, self.right = (Matrix(f, factor) for factor in self.product.inputs)
        dtype = self.product.dtype
        self.lanes, self.tile_rows, self.vectors = f.program.lanes, knob["matmul_rows"], knob["matmul_vectors"]
        self.tile_columns, self.most_terms = self.vectors * self.lanes, knob["matmul_depth"]
        self.line = CACHE_LINE // dtypes.ITEMSIZE[dtype]
        self.panel_columns = knob["matmul_panel_bytes"] // dtypes.ITEMSIZE[dtype]
        # An odd number of cache lines between rows, and between panels, spreads them over the cache's sets.
        self.row_pitch = self.most_terms + self.line
        self.panel_pitch = self.most_terms * self.tile_columns + self.line
        self.slab = f.scratch((knob["matmul_block_rows"] + max(self.lanes, self.tile_rows)) * self.row_pitch, dtype)
        self.panels = f.scratch(self.panel_columns // self.tile_columns * self.panel_pitch, dtype)
        self.partial = f.scratch(knob["matmul_block_rows"] * knob["matmul_block_columns"], dtype)

        rows, self.stride = (f.slot(axis.name) for axis in self.product.axes)
        self.depth = f.slot(self.product.inputs[0].axes[1].name)
        down = f.let(quotient(rows + height - 1, height))
        self.row, self.column = f.let(remainder(f.task, down) * height), f.let(quotient(f.task, down) * width)
        self.rows, self.columns = f.let(least(height, rows - self.row)), f.let(least(width, self.stride - self.column))
        self.packs_left = knob["matmul_pack_left"] or not self.left.is_plain
        self.result = f.array(step.name, step.store.dtype).from_element(self.row * self.stride + self.column)

    def _put_left(self, row: Expr, term: Expr, vector: Expr) -> None:
        self.slab.store(row * self.row_pitch + term, vector)

    def _put_right(self, term: Expr, column: Expr, vector: Expr) -> None:
        shift = self.tile_columns.bit_length() - 1
        at = (column >> shift) * self.panel_pitch + term * self.tile_columns + (column & (self.tile_columns - 1))
        self.panels.store(at, vector)

    def write(self) -> None:
        f = self.f
        # Rows that only fill up the last tile must not hold subnormal numbers, which are slow.
        with f.loop(self.rows * self.row_pitch, (self.rows + self.tile_rows - 1) * self.row_pitch, self.lanes) as at:
            self.slab.store(at, zeros(self.product.dtype, self.lanes))
        with f.loop(0, tirx.max(self.depth, 1), self.most_terms) as first:
            terms, kept = f.let(least(self.most_terms, self.depth - first)), f.cell(0)
            with f.when(tirx.const(True) if self.packs_left else self.left.transposed):
                self.left.pack(self.row, self.rows, first, terms, self._put_left)
            with f.loop(0, self.columns, self.panel_columns) as start:
                columns = f.let(least(self.panel_columns, self.columns - start))
                self.right.pack(first, terms, self.column + start, columns, self._put_right)
                with f.loop(0, self.rows, self.tile_rows) as row, f.loop(0, columns, self.tile_columns) as column:
                    panel = f.let(quotient(column, self.tile_columns) * self.panel_pitch)
                    place = (row, f.let(start + column), panel, f.let(kept.value), first, terms)
                    with f.when(columns - column > self.lanes):
                        self._tile(self.vectors, *place)
                    with f.otherwise():
                        self._tile(1, *place)
                    kept.set(kept.value + self.tile_rows * self.tile_columns)

    def _left_row(self, row: Expr, first: Expr) -> Memory:
        """The terms from `first` on, of a row that may lie past the block."""
        packed = self.slab.from_element(row * self.row_pitch)
        if self.packs_left:
            return packed
        in_place = self.left.address_of(self.row + least(row, self.rows - 1), first)
        return self.f.memory(pick(self.left.transposed, packed.address, in_place), packed.dtype)

    def _tile(self, vectors: int, row: Expr, column: Expr, panel: Expr, kept: Expr, first: Expr, terms: Expr) -> None:
        """Add `terms` terms to one tile. Its sums wait in scratch memory until the last have come."""
        f, lanes, unroll = self.f, self.lanes, self.f.program.knobs["matmul_unroll"]
        left, right = [self._left_row(row + i, first) for i in range(self.tile_rows)], self.panels.from_element(panel)
        partial, last = self.partial.from_element(kept), first + terms >= self.depth
        result = self.result.from_element(row * self.stride + column)
        places = [(i, j * lanes) for i in range(self.tile_rows) for j in range(vectors)]
        sums = {place: f.cell(zeros(self.product.dtype, lanes)) for place in places}
        for i, j in places:
            if j % self.line == 0:
                partial.prefetch(i * self.tile_columns + j)
                with f.when(last):
                    result.prefetch(i * self.stride + j)

        def add(term: Expr) -> None:
            factors = {j: right.load(term * self.tile_columns + j, lanes) for j in range(0, vectors * lanes, lanes)}
            for i in range(self.tile_rows):
                scale = spread(left[i].load(term), lanes)
                for j, factor in factors.items():
                    sums[i, j].set(tirx.op.fma(scale, factor, sums[i, j].value))

        whole = f.let(terms - remainder(terms, unroll))
        with f.loop(0, whole, unroll) as term:
            for offset in range(unroll):
                add(term + offset)
        with f.loop(whole, terms) as term:
            add(term)

        with f.when(first > 0):
            for (i, j), total in sums.items():
                total.set(total.value + partial.load(i * self.tile_columns + j, lanes))
        with f.when(tirx.all(last, row + self.tile_rows <= self.rows, column + vectors * lanes <= self.columns)):
            for (i, j), total in sums.items():
                result.store(i * self.stride + j, self._finished(total.value, result, i * self.stride + j))
        with f.otherwise():
            for (i, j), total in sums.items():
                partial.store(i * self.tile_columns + j, total.value)
            count = f.let(least(vectors * lanes, self.columns - column))
            with f.when(last), f.loop(0, least(self.tile_rows, self.rows - row)) as i, f.loop(0, count, lanes) as j:
                value = self._finished(
                    partial.load(i * self.tile_columns + j, lanes), result, i * self.stride + j, count - j
                )
                result.store(i * self.stride + j, value, count - j)

    def _finished(self, sums: Expr, result: Memory, at: Expr, count: Expr | None = None) -> Expr:
        def supply(field: Field) -> Expr | None:
            return sums if field is self.product else result.load(at, self.lanes, count) if field.source else None

        return self.f.vectors(self.lanes, supply)[self.step.store]


def schedule(program: Program, step: Matmul) -> None:
    """Add the launch of `step`."""
    product = the_one("product", step.store)
    rows, depth, columns = (Count(axis.name) for axis in (*product.inputs[0].axes, product.axes[1]))
    height, width, tasks = _blocks(program, rows, depth, columns)
    f = program.kernel("matmul")
    _Block(f, step, f.slot(height), f.slot(width)).write()
    program.launch(f, tasks)
