"""The matrix product: panels in shared memory, and a tile of sums in each thread's registers.

There is a kernel with large tiles and one with small tiles, for results too small to occupy the device with large
ones. Both add an element's terms in the same order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import Knob
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Expr
from tvmops.schedules.gpu import tensor_cores
from tvmops.schedules.gpu.builder import small
from tvmops.schedules.gpu.machine import VECTOR_BYTES, Machine
from tvmops.schedules.gpu.panels import Block, Panel, Vector
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.sizes import Count


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (
        machine.threads_knob("matmul_threads", most=256),
        Knob("matmul_depth_bytes", 64, (32, 64)),  # the length of a panel's lines
        Knob("matmul_large_from", 96, (1, 32, 96, 256, 1024)),  # the fewest large tiles that are worth using
        Knob("matmul_overlap", 1, (0, 1)),  # whether the next panels are staged in registers during the arithmetic
    )


def _sides(threads: int) -> tuple[int, int]:
    """A block's threads as a rectangle that is nearly square."""
    down = 1 << (threads.bit_length() - 1) // 2
    return down, threads // down


def _write(f: Kernel, step: Matmul, vectors: int, /) -> None:
    """A thread owns `vectors` by `vectors` squares of sums. They lie apart, so that a warp's reads do not conflict."""
    dtype = step.product.dtype
    lanes, (down, across) = VECTOR_BYTES // dtypes.ITEMSIZE[dtype], _sides(f.threads)
    terms = f.program.knobs["matmul_depth_bytes"] // dtypes.ITEMSIZE[dtype]
    block = Block(f, step, down * vectors * lanes, across * vectors * lanes, terms)
    tiles = {panel: f.shared(terms * (panel.lines + lanes), dtype) for panel in (block.left, block.right)}
    starts = {
        block.left: [f.let((tirx.Div(f.thread, small(across)) + n * down) * lanes) for n in range(vectors)],
        block.right: [f.let(((f.thread & (across - 1)) + n * across) * lanes) for n in range(vectors)],
    }
    sums = [[f.zero(dtype) for _ in range(vectors * lanes)] for _ in range(vectors * lanes)]

    def put(panel: Panel, vector: Vector) -> None:
        tile, pitch, values = tiles[panel], panel.lines + lanes, panel.decoded(vector)
        at = f.let(vector.term * pitch + vector.line)
        with f.when(panel.by_line):
            for number, value in enumerate(values):
                tile.store(at + number * pitch, value)
        with f.otherwise():
            for first in range(0, len(values), lanes):
                tile.store_words(at + first, tile.pack(values[first : first + lanes]))

    def factors(panel: Panel, term: Expr) -> list[Expr]:
        loaded = [tiles[panel].load_words(term * (panel.lines + lanes) + start) for start in starts[panel]]
        return [value for words in loaded for value in tiles[panel].unpack(words)]

    def multiply() -> None:
        with f.unrolled(terms) as term:
            left, right = factors(block.left, term), factors(block.right, term)
            for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
                sums[i][j].set(f.arithmetic.function("fma", dtype, a, b, sums[i][j].value))

    block.accumulate(put, multiply)
    for i, row in enumerate(sums):
        for j, column in enumerate(starts[block.right]):
            values = [total.value for total in row[j * lanes : (j + 1) * lanes]]
            block.store(starts[block.left][i // lanes] + i % lanes, column, values)


def schedule(program: Program, step: Matmul) -> None:
    """Add the launches of `step`."""
    product = step.product
    write: Callable[[Kernel, Matmul, int], None]
    if step.factor_types == {program.dtype} and program.dtype in program.machine.tensor_types:
        write, threads, sides = tensor_cores.write, tensor_cores.THREADS, tensor_cores.SMALL_TILE
    else:
        write, threads = _write, program.knobs["matmul_threads"]
        down, across = (side * VECTOR_BYTES // dtypes.ITEMSIZE[product.dtype] for side in _sides(threads))
        sides = down, across
    rows, columns = (Count(axis.name) for axis in product.axes)
    tiles = {scale: rows.pieces(scale * sides[0]) * columns.pieces(scale * sides[1]) for scale in (1, 2)}
    half_empty = (rows < sides[0] + 1) | (columns < sides[1] + 1)
    use_small = program.derive("small", half_empty | (tiles[2] < program.knobs["matmul_large_from"]))
    write(program.launch("small_tiles", use_small.pick(tiles[1], 0), threads), step, 1)
    write(program.launch("large_tiles", use_small.pick(0, tiles[2]), threads), step, 2)
