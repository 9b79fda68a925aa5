"""Reductions over the middle axis of ``(outer, length, inner)``.

A task takes a tile of results. Usually it makes every pass over the tile's input, while that is in cache. Where the
results are few and the axis is long, the axis is cut into chunks as well, and each pass is a launch of its own.
The cuts depend on the shape alone, so results have the same bits on any number of threads.
"""

from __future__ import annotations

from typing import NamedTuple

from tvm import tirx

from tvmops.computes.field import Field
from tvmops.computes.graph import Reduce
from tvmops.schedules.builder import Expr, least, pick, quotient, remainder
from tvmops.schedules.cpu.builder import Memory, first_lanes, zeros
from tvmops.schedules.cpu.machine import Machine
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.cpu.sweeps import Sweep, Tile
from tvmops.schedules.cpu.vectorise import Vectors, memory_type, to_memory
from tvmops.schedules.fields import COMBINE, kind_of, reachable
from tvmops.schedules.knobs import Knob
from tvmops.schedules.sizes import Count

#: Tasks to aim for when the axis is cut, and the fewest rows in a chunk, which keeps the partial results small.
_ENOUGH_TASKS, _SHORTEST_CHUNK = 256, 256


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (
        Knob("reduce_vectors", 4, (1, 2, 4)),  # vectors in flight along a row
        Knob("reduce_rows", 8, (4, 8, 16)),  # rows that are read side by side, when reducing across them
        Knob("reduce_tile", 1024, (256, 512, 1024, 2048)),  # the most results that a task keeps
        Knob("reduce_task", 32768, (8192, 16384, 32768, 65536, 262144)),  # elements that a task should read
        Knob("reduce_prefetch", 2048, (0, 512, 1024, 2048, 4096, 8192)),  # bytes to read ahead
        Knob("reduce_width", 3, (2, 3, 4, 5, 6, 7, 8), is_width=True),  # such rows are taken apart by shuffles
    )


class _Cuts(NamedTuple):
    """A tile is `outers` by `inners` results, and spans all of the inner axis or one position of the outer."""

    outers: Count
    inners: Count
    tiles: Count
    chunk: Count
    chunks: Count


def _cut(program: Program, step: Reduce) -> _Cuts:
    outer, length, inner = (Count(axis.name) for axis in step.axes)
    capacity, work = program.knobs["reduce_tile"], Count(program.knobs["reduce_task"])
    inners = program.derive("inners", inner.at_most(capacity).at_least(1))
    outers = program.derive("outers", (work // (length.at_least(1) * inners)).at_most(Count(capacity) // inners))
    outers = program.derive("outers", (inner > capacity).pick(1, outers.at_least(1)))
    tiles = program.derive("tiles", outer.pieces(outers) * inner.pieces(inners))
    wanted = Count(_ENOUGH_TASKS).pieces(tiles.at_least(1))
    chunk = length.pieces(wanted).at_least(work // inners).rounded_up(_SHORTEST_CHUNK).at_least(_SHORTEST_CHUNK)
    chunk = program.derive("chunk", chunk)
    return _Cuts(outers, inners, tiles, chunk, program.derive("chunks", length.pieces(chunk).at_least(1)))


class _Template:
    def __init__(self, program: Program, step: Reduce) -> None:
        self.program, self.step, self.cuts = program, step, _cut(program, step)
        self.capacity = program.knobs["reduce_tile"]
        self.passes = [field for field in reachable(step.stores.values()) if kind_of(field) in COMBINE]
        self.results = program.derive("results", Count(step.axes[0].name) * Count(step.axes[2].name))
        size = (self.cuts.chunks > 1).pick(self.cuts.chunks * self.results * 8, 0)
        self.partials = {field: program.reserve(size) for field in self.passes}

    def _begin(self, role: str, chunked: bool) -> tuple[Kernel, Tile, dict[Field, Memory]]:
        """A kernel, its tile, and where each pass keeps its results: in the same scratch memory for every kernel."""
        f, cuts = self.program.kernel(role), self.cuts
        private = {field: f.scratch(self.capacity, field.dtype) for field in self.passes}
        outer, length, inner = (f.slot(axis.name) for axis in self.step.axes)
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
            first_result=f.let(first_outer * inner + first_inner),
            chunk=chunk,
        )
        totals = {}
        for field, offset in self.partials.items():
            shared = f.workspace(offset, field.dtype).address_of(tile.first_result)
            totals[field] = f.memory(pick(f.slot(cuts.chunks) > 1, shared, private[field].address), field.dtype)
        return f, tile, totals

    def _values(self, f: Kernel, totals: dict[Field, Memory], at: Expr, count: Expr) -> Vectors:
        lanes = self.program.lanes
        return f.vectors(lanes, lambda field: totals[field].load(at, lanes, count) if field in totals else None)

    def sweep(self, reduction: Field) -> Kernel:
        """One pass over a tile, or over one chunk of it."""
        f, tile, totals = self._begin("sweep", chunked=True)
        lanes, count, axes = self.program.lanes, f.let(tile.outers * tile.inners), self.step.axes
        fields = reachable(reduction.inputs, stop=lambda field: field.axes != axes)
        given = {field: f.scratch(self.capacity, memory_type(field)) for field in fields if 0 < len(field.axes) < 3}
        found = f.scratch(self.capacity, reduction.dtype)
        needed = reduction.source.needed if reduction.source else None
        wanted = f.cell(zeros("int32", lanes))
        with f.loop(0, count, lanes) as at:
            values = self._values(f, totals, at, count - at)
            found.store(at, zeros(reduction.dtype, lanes))
            for field, memory in given.items():
                memory.store(at, to_memory(values[field]))
            if needed is not None:
                wanted.set(wanted.value | to_memory(tirx.And(values[needed], first_lanes(count - at, lanes))))
        with f.when(tirx.const(True) if needed is None else f.fold(wanted.value, tirx.bitwise_or) < 0):
            Sweep(f, axes, reduction, tile, given, found).write()
        partial = totals[reduction].from_element(tile.chunk * f.slot(self.results))
        with f.loop(0, count, lanes) as at:
            partial.store(at, found.load(at, lanes), count - at)
        return f

    def join(self, reduction: Field) -> Kernel:
        """Combine the chunks of a pass, in their order, into the first."""
        f, tile, totals = self._begin("join", chunked=False)
        lanes, count, memory = self.program.lanes, f.let(tile.outers * tile.inners), totals[reduction]
        with f.loop(0, count, lanes) as at:
            total = f.cell(zeros(reduction.dtype, lanes))
            with f.loop(0, f.slot(self.cuts.chunks)) as chunk:
                part = memory.load(chunk * f.slot(self.results) + at, lanes, count - at)
                total.set(COMBINE[kind_of(reduction)](total.value, part))
            memory.store(at, total.value, count - at)
        return f

    def finish(self) -> Kernel:
        """Compute and write the results."""
        f, tile, totals = self._begin("finish", chunked=False)
        count = f.let(tile.outers * tile.inners)
        with f.loop(0, count, self.program.lanes) as at:
            values = self._values(f, totals, at, count - at)
            f.store_results(self.step.stores, values, tile.first_result + at, count - at)
        return f


def schedule(program: Program, step: Reduce) -> None:
    """Add the launches of `step`."""
    template = _Template(program, step)
    tiles, chunks = template.cuts.tiles, template.cuts.chunks
    split = (chunks > 1).pick(tiles, 0)
    parts = []
    for reduction in template.passes:
        parts.append(template.sweep(reduction))
        program.launch(parts[-1], split * chunks)
        program.launch(template.join(reduction), split)
    parts.append(template.finish())
    program.launch(parts[-1], split)

    whole = program.kernel("reduce")
    for part in parts:
        whole.call(part.name, *whole.parameters)
    whole.scratch_bytes = max(part.scratch_bytes for part in parts)
    program.launch(whole, tiles - split)
