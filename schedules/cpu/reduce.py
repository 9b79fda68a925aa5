"""Reductions over the middle axis of ``(outer, length, inner)``.

A task takes a tile of results. Usually it makes every pass over the tile's input, while that is in cache. Where the
results are few and the axis is long, the axis is cut into chunks as well, and each pass is a launch of its own.
The cuts depend on the shape alone, so results have the same bits on any number of threads. A steady step never cuts
its axis, and takes every row through the same code.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from tvm import tirx

from tvmops.formats.spec import Knob
from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import FOLD, LONGEST_FOLDED, PIECE, Reduce, Shortcut
from tvmops.schedules import passes
from tvmops.schedules.builder import Expr, least, pick, quotient, remainder
from tvmops.schedules.cpu import turning
from tvmops.schedules.cpu.builder import Memory, first_lanes, zeros
from tvmops.schedules.cpu.machine import Machine
from tvmops.schedules.cpu.operands import Reader
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.cpu.sweeps import Sweep, extents
from tvmops.schedules.cpu.tiles import LONGEST_STAGED, SHORT, Tile, TileReader
from tvmops.schedules.cpu.vectorise import Vectors, memory_type, to_memory
from tvmops.schedules.fields import COMBINE, kind_of, name_of
from tvmops.schedules.passes import Pass
from tvmops.schedules.planner import elements
from tvmops.schedules.sizes import Count

#: Tasks to aim for when the axis is cut, and the fewest rows in a chunk, which keeps the partial results small.
_ENOUGH_TASKS, _SHORTEST_CHUNK = 256, 256
#: A step that writes elements too gains more from keeping a row in cache, and so makes do with fewer tasks.
_ENOUGH_WRITING_TASKS = 32


def knobs(machine: Machine, is_steady: bool = False) -> tuple[Knob, ...]:
    """The choices of this template. For a steady step, none of them changes a bit."""
    if is_steady:
        kept = (knob for knob in knobs(machine) if knob.name in ("reduce_tile", "reduce_task", "reduce_prefetch"))
        return Knob("reduce_vectors", 2, (2,)), *kept
    return (
        Knob("reduce_vectors", 4, (1, 2, 4)),  # vectors in flight along a row
        Knob("reduce_rows", 8, (4, 8, 16)),  # rows that are read side by side, when reducing across them
        Knob("reduce_tile", 1024, (256, 512, 1024, 2048)),  # the most results that a task keeps
        Knob("reduce_task", 32768, (8192, 16384, 32768, 65536, 262144)),  # elements that a task should read
        Knob("reduce_prefetch", 4096, (0, 512, 1024, 2048, 4096, 8192)),  # bytes to read ahead
        Knob("reduce_width", 3, (2, 3, 4, 5, 6, 7, 8), is_width=True),  # such rows are taken apart by shuffles
        Knob("reduce_short", 128, (SHORT, 48, 96, turning.LONGEST)),  # the longest rows that are taken many at once
        Knob("reduce_stream_megabytes", 16, (4, 16, 64, 1 << 20)),  # elements from this size on bypass the caches
    )


class _Cuts(NamedTuple):
    """A tile is `outers` by `inners` results, and spans all of the inner axis or one position of the outer."""

    outers: Count
    inners: Count
    tiles: Count
    chunk: Count
    chunks: Count


def _cut(program: Program, step: Reduce, is_staged: bool) -> _Cuts:
    outer, length, inner = passes.extents(step)
    capacity, work = program.knobs["reduce_tile"], Count(program.knobs["reduce_task"])
    inners = program.derive("inners", inner.at_most(capacity).at_least(1))
    outers = program.derive("outers", (work // (length.at_least(1) * inners)).at_most(Count(capacity) // inners))
    outers = program.derive("outers", (inner > capacity).pick(1, outers.at_least(1)))
    group = turning.MOST_ROWS
    outers = program.derive("outers", (outers > 2 * group).pick(outers // group * group, outers))
    if step.folds:
        folds = functools.reduce(operator.or_, map(Count, step.folds.values()))
        outers = program.derive("outers", folds.pick((outers // FOLD).at_least(1) * FOLD, outers))
    # An empty axis leaves nothing to write, however long the others are, unless there are results.
    tiles = outer.pieces(outers) * inner.pieces(inners)
    tiles = program.derive("tiles", tiles if passes.result_stores(step) else length.pick(tiles, 0))
    writes = len(passes.result_stores(step)) < len(step.stores)
    wanted = Count(_ENOUGH_WRITING_TASKS if writes else _ENOUGH_TASKS).pieces(tiles.at_least(1))
    chunk = length.pieces(wanted).at_least(work // inners).rounded_up(_SHORTEST_CHUNK).at_least(_SHORTEST_CHUNK)
    chunk = folds.pick(LONGEST_FOLDED, chunk) if step.folds else chunk
    chunk = length.at_least(1) if step.is_steady else chunk
    chunk = program.derive("chunk", chunk.at_most(LONGEST_STAGED) if is_staged else chunk)
    return _Cuts(outers, inners, tiles, chunk, program.derive("chunks", length.pieces(chunk).at_least(1)))


class _Template:
    def __init__(self, program: Program, step: Reduce, cuts: _Cuts | None = None) -> None:
        found = [
            field
            for field in reachable(step.stores.values(), lambda field: not field.axes)
            if kind_of(field) == "operand"
        ]
        self.operands = [field for field in found if field.axes == step.axes]
        self.row_operands = [field for field in found if field.axes == step.axes[:1]]
        self.program, self.step, self.cuts = program, step, cuts or _cut(program, step, bool(self.operands))
        self.capacity = program.knobs["reduce_tile"]
        self.passes = passes.of(step)
        self.longest_short = SHORT if self.operands or step.is_steady else program.knobs["reduce_short"]
        # Only a tile that has operands is sure to fit the scratch memory.
        self.kept = passes.worth_keeping(step, self.passes) if self.operands else []
        self.results = program.derive("results", elements(step.axes[::2]))
        size = (self.cuts.chunks > 1).pick(self.cuts.chunks * self.results * 8, 0)
        self.partials = {field: program.reserve(size) for work in self.passes for field in work.reductions}

    def _begin(self, role: str, chunked: bool) -> tuple[Kernel, Tile, dict[Field, Memory]]:
        """A kernel, its tile, and where each pass keeps its results: in the same scratch memory for every kernel."""
        f, cuts = self.program.kernel(role), self.cuts
        private = {field: f.scratch(self.capacity, field.dtype) for field in self.partials}
        self._staged = {field: TileReader(f, field) for field in self.operands}
        self._kept = {field: f.scratch(LONGEST_STAGED, field.dtype) for field in self.kept}
        outer, length, inner = extents(f, self.step.axes)
        number = f.let(remainder(f.task, f.slot(cuts.tiles)))
        chunk = f.let(quotient(f.task, f.slot(cuts.tiles)) if chunked else 0)
        across = f.let(quotient(inner + f.slot(cuts.inners) - 1, f.slot(cuts.inners)))
        first_outer = f.let(quotient(number, across) * f.slot(cuts.outers))
        first_inner = f.let(remainder(number, across) * f.slot(cuts.inners))
        first_row = f.let(chunk * f.slot(cuts.chunk))
        tile = Tile(
            outers=f.let(least(f.slot(cuts.outers), outer - first_outer)),
            rows=f.let(least(f.slot(cuts.chunk), length - first_row)),
            inners=f.let(least(f.slot(cuts.inners), inner - first_inner)),
            first_element=f.let((first_outer * length + first_row) * inner + first_inner),
            first_row=first_row,
            first_result=f.let(first_outer * inner + first_inner),
            chunk=chunk,
        )
        readers = {field: Reader(f, field, self.capacity, self.program.lanes) for field in self.row_operands}
        self._by_row = {field: reader.block(tile.first_result, tile.outers) for field, reader in readers.items()}
        totals = {}
        for field, offset in self.partials.items():
            shared = f.workspace(offset, field.dtype).address_of(tile.first_result)
            totals[field] = f.memory(pick(f.slot(cuts.chunks) > 1, shared, private[field].address), field.dtype)
        return f, tile, totals

    def _values(self, f: Kernel, tile: Tile, totals: dict[Field, Memory], at: Expr, count: Expr) -> Vectors:
        def supply(field: Field) -> Expr | None:
            if kind_of(field) == "array":
                return f.array(name_of(field), field.dtype).load(tile.first_result + at, lanes, count)
            if field in self._by_row:
                return self._by_row[field].load(at, lanes, count)
            return totals[field].load(at, lanes, count) if field in totals else None

        lanes = self.program.lanes
        return f.vectors(lanes, supply)

    def sweep(self, work: Pass) -> Kernel:
        """One pass over a tile, or over one chunk of it."""
        f, tile, totals = self._begin("sweep", chunked=True)
        # The first pass stages the operands for the later ones, unless each pass is a launch of its own.
        stages = tirx.const(True) if work is self.passes[0] else f.slot(self.cuts.chunks) > 1
        read = [field for field in self.operands if work is self.passes[0] or field in set(work.leaves)]
        rows, length, _ = extents(f, self.step.axes)
        operands = {field: self._staged[field].tile(tile, rows, length, stages) for field in read}
        if work.stores:
            with f.when(tirx.Not(functools.reduce(tirx.Or, map(f.wanted, work.stores)))):
                f.leave()
        lanes, count = self.program.lanes, f.let(tile.outers * tile.inners)
        given = {field: f.scratch(self.capacity, memory_type(field)) for field in work.given}
        # Whole vectors spill past a tile's results, which only its private memory has room for.
        is_chunk = f.slot(self.cuts.chunks) > 1
        spare = {field: f.scratch(self.capacity, field.dtype).address for field in work.reductions}
        found = {field: f.memory(pick(is_chunk, spare[field], totals[field].address), field.dtype) for field in spare}
        wanted = f.cell(zeros("int32", lanes))
        if work.needed is not None:
            with f.loop(0, count, lanes) as at:
                needed = self._values(f, tile, totals, at, count - at)[work.needed]
                wanted.set(wanted.value | to_memory(tirx.And(needed, first_lanes(count - at, lanes))))
        with f.when(tirx.const(True) if work.needed is None else f.fold(wanted.value, tirx.bitwise_or) < 0):
            with f.when(extents(f, self.step.axes)[2] > 1), f.loop(0, count, lanes) as at:
                for field, memory in found.items():
                    memory.store(at, zeros(field.dtype, lanes))
            with f.loop(0, count, lanes) as at:
                values = self._values(f, tile, totals, at, count - at)
                for field, memory in given.items():
                    memory.store(at, to_memory(values[field]))
            looks_ahead = any(work is other for other in [one for one in self.passes if one.needed is None][1:2])
            sweep = Sweep(f, self.step, work, tile, given, found, operands, looks_ahead, self.longest_short)
            if work is self.passes[0]:
                sweep.keeps = self._kept
            elif kept := {field: memory for field, memory in self._kept.items() if field in work.fields}:
                # The first pass has left nothing if it was a launch of its own, or took many short rows at once.
                with f.when(tirx.Or(is_chunk, length <= SHORT)):
                    sweep.fill(kept)
                sweep.kept = kept
            sweep.write()
            for field, memory in found.items():
                partial = totals[field].from_element(tile.chunk * f.slot(self.results))
                with f.when(is_chunk), f.loop(0, count, lanes) as at:
                    partial.store(at, memory.load(at, lanes), count - at)
        return f

    def join(self, work: Pass) -> Kernel:
        """Combine the chunks of a pass, in their order, into the first."""
        f, tile, totals = self._begin("join", chunked=False)
        lanes, count = self.program.lanes, f.let(tile.outers * tile.inners)
        for reduction in work.reductions:
            with f.loop(0, count, lanes) as at:
                total = f.cell(zeros(reduction.dtype, lanes))
                with f.loop(0, f.slot(self.cuts.chunks)) as chunk:
                    part = totals[reduction].load(chunk * f.slot(self.results) + at, lanes, count - at)
                    total.set(COMBINE[kind_of(reduction)](total.value, part))
                totals[reduction].store(at, total.value, count - at)
        return f

    def finish(self, stores: dict[str, Field]) -> Kernel:
        """Compute and write the results."""
        f, tile, totals = self._begin("finish", chunked=False)
        count, lanes = f.let(tile.outers * tile.inners), self.program.lanes

        def write(form: Shortcut) -> Expr:
            doubts = f.cell(zeros("int32", lanes))
            with f.loop(0, count, lanes) as at:
                values = self._values(f, tile, totals, at, count - at)
                f.store_results(form.stores, values, tile.first_result + at, count - at)
                for doubt in form.doubts:
                    doubts.set(doubts.value | to_memory(tirx.And(values[doubt], first_lanes(count - at, lanes))))
            return f.fold(doubts.value, tirx.bitwise_or) < 0

        with f.when(write(self.step.shortcut) if self.step.shortcut else tirx.const(True)):
            write(Shortcut(stores, (), ()))
        return f


def _in_turn(program: Program, parts: list[Kernel]) -> Kernel:
    whole = program.kernel("reduce")
    for part in parts:
        whole.call(part.name, *whole.parameters)
    whole.scratch_bytes = max(part.scratch_bytes for part in parts)
    return whole


def row_kernel(program: Program, step: Reduce) -> Kernel:
    """The kernel whose tasks each reduce one row of at most `PIECE` elements."""
    one = program.derive("one", Count(1))
    template = _Template(
        program, step, _Cuts(one, one, Count(step.axes[0].name), program.derive("chunk", Count(PIECE)), one)
    )
    return _in_turn(program, [*map(template.sweep, template.passes), template.finish(passes.result_stores(step))])


def schedule(program: Program, step: Reduce) -> None:
    """Add the launches of `step`."""
    template, flush = _Template(program, step), step.flush_subnormals
    tiles, chunks = template.cuts.tiles, template.cuts.chunks
    split = (chunks > 1).pick(tiles, 0)
    parts = []
    for work in template.passes:
        parts.append(template.sweep(work))
        program.launch(parts[-1], split * chunks, flush)
        if work.reductions and not step.is_steady:
            program.launch(template.join(work), split)
    if stores := passes.result_stores(step):
        parts.append(template.finish(stores))
        program.launch(parts[-1], split, flush)

    program.launch(_in_turn(program, parts), tiles - split, flush)
