"""Reductions over the middle axis of ``(outer, length, inner)``.

A group of threads takes each result: one thread for a short axis, up to a whole block for a long one. Along rows the
members of a group are neighbours, and across rows the groups are, so that a warp's accesses coalesce either way.
Usually one kernel makes every pass. Where the results are few and the axis is long, several blocks share a result,
and each pass is two launches. All cuts depend on the shape alone.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable

from tvm import tirx

from tvmops.formats.spec import Knob
from tvmops.lang.field import Field
from tvmops.lang.graph import PIECE, Reduce
from tvmops.schedules import passes
from tvmops.schedules.builder import Expr, index, least, pick, quotient, remainder
from tvmops.schedules.fields import COMBINE, RUN, Values, kind_of, name_of
from tvmops.schedules.gpu import collective
from tvmops.schedules.gpu.builder import small, wide
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.operands import Reader, VectorReader
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.passes import Pass
from tvmops.schedules.sizes import Count


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (
        machine.threads_knob("reduce_threads"),
        Knob("reduce_vectors", 8, (1, 2, 4, 8, 16)),  # vectors for each thread, before a group grows
        Knob("reduce_blocks", 1024, (64, 256, 1024, 4096)),  # blocks to aim for when the axis is cut
        Knob("reduce_columns", 32, (8, 16, 32, 64, 128)),  # a block's shape: the neighbouring columns that it keeps
    )


class Cuts:
    """How results and their axis are shared among threads and blocks."""

    #: A group has 2 to the power of this many members.
    member_bits: Count
    results: Count
    tiles: Count
    chunk: Count
    chunks: Count
    partials: dict[Field, Count]
    totals: dict[Field, Count]

    def __init__(self, step: Reduce) -> None:
        self.step, self.passes = step, passes.of(step)


class Template(Cuts):
    """The cuts of a step that has launches of its own."""

    def __init__(self, program: Program, step: Reduce) -> None:
        super().__init__(step)
        knob = program.knobs
        outer, length, inner = passes.extents(step)
        self.threads, share = knob["reduce_threads"], program.lanes * knob["reduce_vectors"]
        beside = inner.at_most(min(knob["reduce_columns"], self.threads)).logarithm()
        bits = length.pieces(share).logarithm().at_most(Count(self.threads.bit_length() - 1) - beside)
        self.member_bits, self.results = program.derive("member_bits", bits), program.derive("results", outer * inner)
        self.members = Count(1) << self.member_bits
        self.tiles = program.derive("tiles", self.results.pieces(Count(self.threads) // self.members))
        wanted = (self.tiles < knob["reduce_blocks"] // 4).pick(
            Count(knob["reduce_blocks"]).pieces(self.tiles.at_least(1)), 1
        )
        chunk = length.pieces(wanted).rounded_up(program.lanes).at_least(self.members * (4 * share))
        self.chunk = program.derive("chunk", chunk)
        self.chunks = program.derive("chunks", length.pieces(self.chunk).at_least(1))
        size = (self.chunks > 1).pick(self.results * 8, 0)
        # Each pass uses the same memory for its chunks.
        partials = [
            program.reserve(size * self.chunks) for _ in range(max(len(work.reductions) for work in self.passes))
        ]
        self.partials = {
            field: at for work in self.passes for field, at in zip(work.reductions, partials, strict=False)
        }
        self.totals = {field: program.reserve(size) for field in self.partials}


class Thread:
    """One thread of a kernel, with its result and its chunk of the axis. Unless it `is_split`, that is all of it."""

    #: Whether it is known to have rows, and no inner axis.
    has_rows = False
    #: For the names of its kernels.
    prefix = ""

    def __init__(self, template: Cuts, f: Kernel, is_split: bool = False) -> None:
        self.template, self.f, (rows, axis, *inner), limits = template, f, template.step.axes, template.step.limits
        self.length, self.inner = f.slot(axis.name), f.slot(inner[0].name) if inner and not self.has_rows else index(1)
        bits, along = f.let(f.small_slot(template.member_bits)), f.let(tirx.EQ(self.inner, index(1)))
        members, count = f.let(small(1) << bits), f.let(small(f.threads) >> bits)
        self.groups = collective.Groups(members, f.let(pick(along, small(1), count)))
        across = f.thread >> (f.threads.bit_length() - 1 - bits)
        self.member = wide(f.let(pick(along, f.thread & (members - 1), across)))
        group = pick(along, f.thread >> bits, f.thread & (count - 1))
        self.chunk = f.let(quotient(f.task, f.slot(template.tiles))) if is_split else index(0)
        self.result = f.let((f.task - self.chunk * f.slot(template.tiles)) * wide(count) + wide(group))
        self.active = f.let(self.result < f.slot(template.results))
        self.end = f.counted(axis, limits)
        if rows in limits:
            self.end = f.let(pick(self.result < f.counted(rows, limits) * self.inner, self.end, 0))
        #: The results of the passes so far.
        self.known: dict[Field, Expr] = {}

    def operand(self, field: Field) -> Expr:
        """The value of one that has a value for each result."""
        return Reader(self.f, field).at(self.result)

    def values(self) -> Values:
        """An evaluator of the fields that have one value for each result."""
        f = self.f

        def supply(field: Field) -> Expr | None:
            if kind_of(field) == "operand":
                return self.operand(field)
            if kind_of(field) != "array":
                return self.known.get(field)
            value = f.zero(field.dtype)
            with f.when(self.active):
                value.set(f.array(name_of(field), field.dtype).load(self.result))
            return value.value

        return f.values(supply)

    def takes_part(self, work: Pass) -> Expr:
        """Whether this thread has anything to do in a pass."""
        conditions = [self.active, *([] if work.needed is None else [self.values()[work.needed]])]
        conditions += [functools.reduce(tirx.Or, map(self.f.wanted, work.stores))] if work.stores else []
        return tirx.all(*conditions)

    def recall(self, earlier: Iterable[Pass]) -> None:
        """Read the results of passes that earlier launches made."""
        for field in (field for work in earlier for field in work.reductions):
            total = self.f.zero(field.dtype)
            with self.f.when(self.active):
                total.set(self.f.workspace(self.template.totals[field], field.dtype).load(self.result))
            self.known[field] = total.value

    def _gather(self, work: Pass, visit: Callable[[Callable[[Field, Expr], None]], None]) -> None:
        """Find the group's results, where `visit` passes this thread's values to its argument."""
        f, own = self.f, {field: self.f.zero(field.dtype) for field in work.reductions}

        def add(field: Field, value: Expr) -> None:
            own[field].set(f.arithmetic.binary(COMBINE[kind_of(field)], field.dtype, own[field].value, value))

        with f.when(self.takes_part(work)):
            visit(add)
        for field, cell in own.items():
            self.known[field] = collective.across(f, self.groups, COMBINE[kind_of(field)], field.dtype, cell.value)

    def _vector(
        self, work: Pass, given: dict[Field, Expr], readers: dict[Field, VectorReader], row: Expr, count: Expr, at: Expr
    ) -> Callable[[], list[Values]]:
        """Start to load the elements of one vector. The function gives the fields at each."""
        f, lanes = self.f, self.f.program.lanes
        reads = {
            field: f.array(name_of(field), field.dtype).begin_read(at, count, lanes, self.inner)
            for field in work.leaves
            if kind_of(field) == "array"
        }

        def supply(vectors: dict[Field, list[Expr]], lane: int, field: Field) -> Expr | None:
            if kind_of(field) == "index":
                return small(row + lane)
            if kind_of(field) == "column":
                return f.look_up(field, row + lane, tirx.And(f.wanted(name_of(field)), count > lane))
            return vectors[field][lane] if field in vectors else given.get(field)

        def values() -> list[Values]:
            vectors = {field: read() for field, read in reads.items()}
            vectors |= {field: reader.read(at) for field, reader in readers.items()}
            return [f.values(functools.partial(supply, vectors, lane)) for lane in range(lanes)]

        return values

    def sweep(self, work: Pass) -> None:
        """One pass over this block's chunk."""
        f, math, lanes = self.f, self.f.arithmetic, self.f.program.lanes
        # A pass with one sum waits for its loads, and so has several in flight. Any other has arithmetic to do.
        operands = [field for field in work.leaves if kind_of(field) == "operand"]
        together = RUN // lanes if len(work.reductions) == 1 and not operands else 1

        def visit(add: Callable[[Field, Expr], None]) -> None:
            outside, readers = self.values(), {field: VectorReader(f, field, lanes) for field in operands}
            given, column = {field: outside[field] for field in work.given}, f.let(remainder(self.result, self.inner))
            origin = f.let((self.result - column) * self.length + column)
            first, stride = f.let(self.chunk * f.slot(self.template.chunk)), f.let(wide(self.groups.members) * lanes)
            end = f.let(least(first + f.slot(self.template.chunk), self.end))
            with f.loop(first + self.member * lanes, end, stride * (RUN // lanes)) as start:
                runs = {field: f.zero(field.inputs[0].dtype) for field in work.reductions}
                with f.loop(start, least(start + stride * (RUN // lanes), end), stride * together) as top:
                    rows = [f.let(top + stride * number) for number in range(together)]
                    places = [
                        (row, f.let(small(least(end - row, lanes))), f.let(origin + row * self.inner)) for row in rows
                    ]
                    for (_, count, at), vector in [
                        (place, self._vector(work, given, readers, *place)) for place in places
                    ]:
                        with f.when(count > 0):
                            values = vector()
                            for (field, run), lane in itertools.product(runs.items(), range(lanes)):
                                term = field.inputs[0]
                                value = tirx.Select(count > lane, values[lane][term], math.constant(0, term.dtype))
                                run.set(math.binary(COMBINE[kind_of(field)], term.dtype, run.value, value))
                            f.store_results(work.stores, values, at, count, self.inner)
                for field, run in runs.items():
                    add(field, math.convert(run.value, field.inputs[0].dtype, field.dtype))

        self._gather(work, visit)

    def join(self, work: Pass) -> None:
        """Combine the chunks of a pass."""
        f, template = self.f, self.template

        def visit(add: Callable[[Field, Expr], None]) -> None:
            with f.loop(self.member, f.slot(template.chunks), wide(self.groups.members)) as chunk:
                for field in work.reductions:
                    partials = f.workspace(template.partials[field], field.dtype)
                    add(field, partials.load(chunk * f.slot(template.results) + self.result))

        self._gather(work, visit)

    def keep(self, offsets: dict[Field, Count], work: Pass) -> None:
        """Leave the results of a pass for later launches."""
        for field in work.reductions:
            with self.f.when(tirx.all(self.active, self.member == 0)):
                at = self.chunk * self.f.slot(self.template.results) + self.result
                self.f.workspace(offsets[field], field.dtype).store(at, self.known[field])

    def finish(self) -> None:
        """Compute and write the results."""
        if stores := passes.result_stores(self.template.step):
            with self.f.when(tirx.all(self.active, self.member == 0)):
                self.f.store_results(stores, [self.values()], self.result, index(1))

    def run(self) -> None:
        """Make every pass, and write the results."""
        for work in self.template.passes:
            self.sweep(work)
        self.finish()


def one_row_a_block(f: Kernel, step: Reduce, kind: type[Thread] = Thread) -> None:
    """Write the whole step into `f`, for rows of at most `PIECE` elements."""
    cuts = Cuts(step)
    cuts.member_bits = f.program.derive("member_bits", Count(f.threads.bit_length() - 1))
    cuts.chunk, cuts.results = f.program.derive("chunk", Count(PIECE)), Count(step.axes[0].name)
    cuts.tiles = cuts.results
    kind(cuts, f).run()


def split(
    program: Program, template: Template, sweepers: Callable[[Pass], Iterable[tuple[type[Thread], Count]]]
) -> None:
    """Add the launches for an axis that is cut. `sweepers` gives the kinds of a pass, each with where it applies."""
    tiles = (template.chunks > 1).pick(template.tiles, 0)
    last = sum(bool(work.reductions) for work in template.passes) - 1
    for number, work in enumerate(template.passes):
        for kind, applies in sweepers(work):
            f = program.launch(f"{kind.prefix}sweep", applies.pick(tiles * template.chunks, 0), template.threads)
            thread = kind(template, f, is_split=True)
            thread.recall(template.passes[:number])
            thread.sweep(work)
            thread.keep(template.partials, work)
        if work.reductions:
            thread = Thread(template, program.launch("join", tiles, template.threads))
            thread.recall(template.passes[:number])
            thread.join(work)
            thread.keep(template.totals, work)
            if number == last:
                thread.finish()


def schedule(program: Program, step: Reduce) -> None:
    """Add the launches of `step`."""
    template = Template(program, step)
    Thread(template, program.launch("reduce", (template.chunks > 1).pick(0, template.tiles), template.threads)).run()
    split(program, template, lambda _: [(Thread, Count(1))])
