"""The matrix product: panels in shared memory, and a tile of sums in each thread's registers.

There is a kernel with large tiles and one with small tiles, for results too small to occupy the device with large
ones. Both add an element's terms in the same order. Where even the small tiles are few, a long sum is split among
several blocks, and a last launch adds their parts in order.
"""

from __future__ import annotations

import itertools

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import SIMPLE, Knob
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Expr, quotient
from tvmops.schedules.gpu import pipeline, stages, tensor_cores, warpgroups
from tvmops.schedules.gpu.builder import small, wide
from tvmops.schedules.gpu.machine import VECTOR_BYTES, Machine
from tvmops.schedules.gpu.panels import Block, Panel, Parts, Split, Vector, delivering
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.sizes import Count

#: The fewest terms in a part of a split sum, and the multiple of which a part is, which every panel's depth divides.
_SHORTEST_PART, _PART_STEP = 512, 64
#: The most waves of blocks that a split sum takes, and what storing and adding a part costs, as a number of terms.
_MOST_WAVES, _COST_OF_A_PART = 4, 384
#: The pipeline counts the terms of a part in int32.
_LONGEST_PIPELINED = 2**30


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (
        machine.threads_knob("matmul_threads", most=256),
        Knob("matmul_depth_bytes", 64, (32, 64)),  # the length of a panel's lines
        Knob("matmul_large_from", 96, (1, 32, 96, 256, 1024)),  # the fewest large tiles that are worth using
        Knob("matmul_overlap", 1, (0, 1)),  # whether the next panels are staged in registers during the arithmetic
        Knob("matmul_blocks", 264, (1, 132, 264, 528, 1056)),  # the blocks that run at once, for splitting a sum
        SIMPLE,
    )


def _sides(threads: int) -> tuple[int, int]:
    """A block's threads as a rectangle that is nearly square."""
    down = 1 << (threads.bit_length() - 1) // 2
    return down, threads // down


def _write(f: Kernel, step: Matmul, vectors: int, parts: Parts, /) -> None:
    """A thread owns `vectors` by `vectors` squares of sums. They lie apart, so that a warp's reads do not conflict."""
    dtype = step.product.dtype
    lanes, (down, across) = VECTOR_BYTES // dtypes.ITEMSIZE[dtype], _sides(f.threads)
    terms = f.program.knobs["matmul_depth_bytes"] // dtypes.ITEMSIZE[dtype]
    block = Block(f, step, down * vectors * lanes, across * vectors * lanes, parts)
    panels = [Panel(f, factor, terms) for factor in (block.left, block.right)]
    tiles = {panel: f.shared(terms * (panel.lines + lanes), dtype) for panel in panels}
    starts = {
        panels[0]: [f.let((tirx.Div(f.thread, small(across)) + n * down) * lanes) for n in range(vectors)],
        panels[1]: [f.let(((f.thread & (across - 1)) + n * across) * lanes) for n in range(vectors)],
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
            left, right = (factors(panel, term) for panel in panels)
            for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
                sums[i][j].set(f.arithmetic.function("fma", dtype, a, b, sums[i][j].value))

    block.accumulate(panels, put, multiply)
    for i, row in enumerate(sums):
        for j, column in enumerate(starts[panels[1]]):
            values = [total.value for total in row[j * lanes : (j + 1) * lanes]]
            block.store(starts[panels[0]][i // lanes] + i % lanes, column, values)


def _depth(step: Matmul) -> Count:
    return Count(step.product.inputs[0].axes[1].name)


def _may_split(program: Program, step: Matmul) -> bool:
    return not step.is_steady and not program.knobs[SIMPLE.name]


def _best_parts(program: Program, tiles: Count, depth: Count) -> Count:
    """The device runs blocks in waves. Of the splits that just fill one or more, this is the one that ends first."""
    wave, best = program.knobs["matmul_blocks"], Count(1)
    least = program.derive("cost", tiles.pieces(wave) * depth)
    for waves in range(1, _MOST_WAVES + 1):
        parts = (Count(waves * wave) // tiles.at_least(1)).at_most(depth // _SHORTEST_PART).at_least(1)
        parts = program.derive("parts", parts)
        cost = program.derive("cost", (tiles * parts).pieces(wave) * (depth // parts + _COST_OF_A_PART))
        best, least = (
            program.derive("best", (cost < least).pick(parts, best)),
            program.derive("cost", cost.at_most(least)),
        )
    return best


def _split(program: Program, step: Matmul, tiles: Count) -> Parts:
    if not _may_split(program, step):
        return None
    (rows, columns), depth = (Count(axis.name) for axis in step.product.axes), _depth(step)
    wanted = _best_parts(program, tiles, depth)
    each = program.derive("part", depth.pieces(wanted).rounded_up(_PART_STEP).at_least(_PART_STEP))
    count = program.derive("parts", depth.pieces(each).at_least(1))
    size = count * rows * columns * dtypes.ITEMSIZE[step.product.dtype]
    return Split(count, each, program.reserve((count > 1).pick(size, 0)))


def _join(program: Program, step: Matmul, parts: Split) -> None:
    """Add the launch in which each thread adds up the parts of one result."""
    (rows, columns), dtype, threads = step.product.axes, step.product.dtype, program.knobs["matmul_threads"]
    size = program.derive("size", Count(rows.name) * Count(columns.name))
    f = program.launch("join", (parts.number > 1).pick(size.pieces(threads), 0), threads)
    at, total = f.let(f.task * f.threads + wide(f.thread)), f.zero(dtype)
    row = f.let(quotient(at, f.slot(columns.name)))
    with f.when(row < f.counted(rows, step.limits)):
        with f.loop(0, f.slot(parts.number)) as part:
            more = f.workspace(parts.offset, dtype).load(part * f.slot(size) + at)
            total.set(f.arithmetic.binary(tirx.Add, dtype, total.value, more))
        delivering(f, step, at, f.let(at - row * f.slot(columns.name)), 1, small(1))([total.value])


def _may_pipeline(step: Matmul, machine: Machine) -> bool:
    return machine.has_pipeline and tensor_cores.takes(step, machine, in_pieces=False)


def own_knobs(step: Matmul, machine: Machine) -> tuple[Knob, ...]:
    """The further choices of a product that may be pipelined."""
    return (*pipeline.KNOBS, *warpgroups.KNOBS * machine.has_warpgroups) if _may_pipeline(step, machine) else ()


def schedule(program: Program, step: Matmul) -> None:
    """Add the launches of `step`."""
    product, is_simple = step.product, program.knobs[SIMPLE.name]
    if on_tensor_cores := tensor_cores.takes(step, program.machine, in_pieces=not is_simple):
        threads, sides = tensor_cores.THREADS, tensor_cores.SMALL_TILE
    else:
        threads = program.knobs["matmul_threads"]
        down, across = (side * VECTOR_BYTES // dtypes.ITEMSIZE[product.dtype] for side in _sides(threads))
        sides = down, across
    rows, columns = (Count(axis.name) for axis in product.axes)
    tiles = {scale: rows.pieces(scale * sides[0]) * columns.pieces(scale * sides[1]) for scale in (1, 2)}
    half_empty = (rows < sides[0] + 1) | (columns < sides[1] + 1)
    most_parts = (_depth(step) // (2 * _SHORTEST_PART)).at_least(1) if _may_split(program, step) else 1
    use_small = program.derive("small", half_empty | (tiles[2] * most_parts < program.knobs["matmul_large_from"]))
    chosen = program.derive("tiles", use_small.pick(tiles[1], tiles[2]))
    parts = _split(program, step, chosen)
    blocks = chosen * (parts.number if parts else 1)
    may_pipeline = not is_simple and _may_pipeline(step, program.machine)
    is_short = _depth(step) < _LONGEST_PIPELINED
    is_pipelined = program.derive("pipelined", stages.fits(step) & is_short if may_pipeline else Count(0))
    for scale, name, tasks in ((1, "small", use_small.pick(blocks, 0)), (2, "large", use_small.pick(0, blocks))):
        if scale > 1 and may_pipeline and (width := program.knobs.get(warpgroups.COLUMNS.name)):
            own = rows.pieces(warpgroups.ROWS) * columns.pieces(width) * (parts.number if parts else 1)
            f = program.launch("large_groups", (is_pipelined & tasks).pick(own, 0), warpgroups.THREADS)
            warpgroups.write(f, step, parts)
        elif may_pipeline:
            f = program.launch(f"{name}_pipeline", is_pipelined.pick(tasks, 0), pipeline.threads(program, scale))
            pipeline.write(f, step, scale, parts)
        f = program.launch(f"{name}_tiles", is_pipelined.pick(0, tasks), threads)
        (tensor_cores.write if on_tensor_cores else _write)(f, step, scale, parts)
    if parts:
        _join(program, step, parts)
