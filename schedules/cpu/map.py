"""Elementwise maps, with or without sums: one flat vector loop, cut into tasks and blocks of fixed sizes.

The cuts depend on the shape alone, so sums have the same bits on any number of threads.
"""

from __future__ import annotations

import functools

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.plan import STATUS
from tvmops.formats.spec import Knob
from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Map, Scalars, Shortcut
from tvmops.schedules.builder import Cell, Expr, greatest, index, least, pick, remainder
from tvmops.schedules.cpu import shortcuts, stages
from tvmops.schedules.cpu.builder import convert, first_lanes, spread, zeros
from tvmops.schedules.cpu.cells import Cells, joined
from tvmops.schedules.cpu.machine import CACHE_LINE, Machine
from tvmops.schedules.cpu.operands import USUAL_WIDTH, Block, Reader
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.cpu.rows import Rows, look_up
from tvmops.schedules.cpu.vectorise import Vectors, from_memory, memory_type, to_memory
from tvmops.schedules.fields import RUN, computed, is_read_by, kind_of, name_of
from tvmops.schedules.planner import elements
from tvmops.schedules.sizes import Count


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    depth = 16 if machine.vector_bytes == 32 else 20
    return (
        Knob("map_vectors", 2, (1, 2, 4)),  # vectors in flight, which hide the latency of a long formula
        Knob("map_block", 1024, (256, 512, 1024, 2048, 4096)),  # elements whose operands are staged together
        Knob("map_task", 32768, (8192, 16384, 32768, 65536, 262144)),  # elements that one thread takes at a time
        Knob("map_prefetch", 2048, (0, 512, 1024, 2048, 4096, 8192)),  # bytes to read ahead
        Knob("map_depth", depth, (8, 12, 16, 20, 24, 32, 1000)),  # the longest chain of operations in one loop
        Knob("map_stream_megabytes", 16, (4, 16, 64, 1 << 20)),  # results from this size on bypass the caches
        Knob(
            "map_width", USUAL_WIDTH, (2, 3, 4, 5, 6), is_width=True
        ),  # values are repeated along such rows by shuffles
    )


class _Loop:
    """The kernel of one `Map`."""

    def __init__(self, f: Kernel, step: Map, size: Expr) -> None:
        self.f, self.step, program = f, step, f.program
        self.lanes, capacity = program.lanes * program.knobs["map_vectors"], program.knobs["map_block"]
        self.terms = tuple(total.inputs[0] for total in step.sums)
        #: The whole formula, and the one that whole vectors try first.
        self.careful = Shortcut(step.stores, self.terms, ())
        self.first = step.shortcut or self.careful
        roots = [*computed(self.first.stores.values()), *shortcuts.wanted(self.first)]
        is_read = functools.partial(is_read_by, step)
        quick, careful = (reachable(own, is_read) for own in (roots, [*computed(step.stores.values()), *self.terms]))
        whole = [field for field in dict.fromkeys([*quick, *careful]) if field.axes == step.axes]
        self.arrays = {field: f.array(name_of(field), field.dtype) for field in whole if kind_of(field) == "array"}
        self.readers = {field: Reader(f, field, capacity, self.lanes) for field in whole if kind_of(field) == "operand"}
        read = [field for field in whole if kind_of(field) == "cell"]
        self.cells = [
            Cells(f, [field for field in read if field.inputs[0] is operand], capacity)
            for operand in dict.fromkeys(field.inputs[0] for field in read)
        ]
        self.rows = self._rows(quick)
        #: Where a row is short, its own values cost as much as its elements. So these wait until they are needed.
        self.careful_rows = self._rows(careful) if step.shortcut else None
        cuts = stages.cut(roots, lambda field: is_read(field) or not field.inputs, program.knobs["map_depth"])
        self.stages = [{field: f.scratch(RUN * self.lanes, memory_type(field)) for field in kept} for kept in cuts]
        self.streamed = {name: self._streams(name, field.dtype, size) for name, field in step.stores.items()}
        self.runs = [f.cell(zeros(term.dtype, self.lanes)) for term in self.terms]
        #: Once the shortcut has failed, the rest of the task does without it.
        self.has_failed = f.cell(0)
        self.copies = {field: f.scratch(capacity, field.dtype) for field in self.arrays if step.shortcut}
        self.totals = [f.cell(zeros("float64", program.machine.lanes("float64"))) for _ in self.terms]

    def _rows(self, fields: list[Field]) -> Rows | None:
        f, axes = self.f, self.step.axes
        partial = [field for field in fields if field.axes and field.axes != axes]
        return Rows(f, partial, f.slot(axes[1].name), f.program.knobs["map_block"]) if partial else None

    def _streams(self, name: str, dtype: str, size: Expr) -> Expr:
        """Whether a result is so large that the caches could not keep it, and is not written over an input."""
        f, address = self.f, self.f.array(name, dtype).address
        large = size * dtypes.ITEMSIZE[dtype] >= f.program.knobs["map_stream_megabytes"] << 20
        apart = (tirx.NE(address, memory.address) for memory in self.arrays.values())
        return f.let(pick(tirx.all(large, remainder(address, CACHE_LINE) == 0, *apart), 1, 0)) > 0

    def _array_block(self, field: Field, start: Expr, count: Expr) -> Block:
        f, memory, size = self.f, self.arrays[field], dtypes.ITEMSIZE[field.dtype]
        address = f.cell(memory.address_of(start))
        if field in self.copies:
            # A shortcut that writes over its input could not be taken back.
            with f.when(tirx.any(*(tirx.EQ(f.slot(name), memory.address) for name in self.step.stores))):
                f.call("memcpy", self.copies[field].address, address.value, count * size)
                address.set(self.copies[field].address)
        return Block(f.memory(address.value, field.dtype), f.let(-1), memory.address_of(start), size)

    def block(self, start: Expr, count: Expr) -> None:
        f, lanes = self.f, self.lanes
        blocks = {field: self._array_block(field, start, count) for field in self.arrays}
        blocks |= {field: reader.block(start, count) for field, reader in self.readers.items()}
        streams = list(blocks.values())
        if self.rows:
            blocks |= self.rows.block(start, count)
        for cells in self.cells:
            blocks |= cells.block(start, count)
        whole, length, done = f.let(count - remainder(count, lanes)), RUN * lanes, f.cell(0)
        with f.repeat_while(tirx.all(self.has_failed.value == 0, done.value < whole)):
            run = f.let(done.value)
            done.set(least(run + length, whole))
            self._run(blocks, streams, start, run, done)
            with f.when(done.value == least(run + length, count)):
                self._flush()
        with f.when(done.value < count):
            if self.careful_rows:
                blocks |= self.careful_rows.block(start, count)
            with f.loop(done.value - remainder(done.value, length), count, length) as run:
                with f.loop(greatest(run, done.value), least(run + length, count), lanes) as at:
                    self._prefetch(streams, at)
                    self._vector(self.careful, blocks, start, at, f.let(count - at))
                self._flush()

    def _run(self, blocks: dict[Field, Block], streams: list[Block], start: Expr, run: Expr, end: Cell) -> None:
        """The whole vectors from `run` to `end`, in stages. If there is a doubt, `end` goes back to `run`."""
        f, lanes, known = self.f, self.lanes, dict(blocks)
        for stage in self.stages:
            kept = {field: Block(memory.from_element(0 - run), f.let(-1)) for field, memory in stage.items()}
            with f.loop(run, end.value, lanes) as at:
                values = self._values(known, at, None)
                for field, value in {field: values[field] for field in kept}.items():
                    kept[field].memory.store(at, to_memory(value))
            known |= kept
        doubts = shortcuts.Doubts(f, self.first, lanes)
        with f.loop(run, end.value, lanes) as at:
            self._prefetch(streams, at)
            doubts.note(self._vector(self.first, known, start, at, None))
        if self.first is not self.careful:
            with f.when(doubts.any(self.runs)):
                self.has_failed.set(1)
                end.set(run)
                self._clear_runs()
            for term, cell in zip(self.terms, self.runs, strict=True):
                cell.set(cell.value * spread(tirx.const(1 / RUN, term.dtype), lanes))

    def _prefetch(self, streams: list[Block], at: Expr) -> None:
        distance = self.f.program.knobs["map_prefetch"]
        for block in streams if distance else ():
            source, size = self.f.memory(block.origin, "uint8"), dtypes.ITEMSIZE[block.memory.dtype]
            # An operand of another type is converted a whole block at a time, so it is needed that much sooner.
            is_converted = tirx.NE(block.memory.address, index(block.origin))
            ahead = self.f.let(pick(is_converted, self.f.program.knobs["map_block"] * block.step, distance))
            for line in range(0, self.lanes * size, CACHE_LINE):
                source.prefetch(at * block.step + ahead + line)

    def _values(self, blocks: dict[Field, Block], at: Expr, count: Expr | None) -> Vectors:
        def supply(field: Field) -> Expr | None:
            if field in blocks:
                return from_memory(blocks[field].load(at, self.lanes, count), field)
            if kind_of(field) == "cells":
                return self.f.let(joined([values[column] for column in field.inputs]))
            return look_up(self.f, field, values, self.lanes) if kind_of(field) == "table" else None

        values = self.f.vectors(self.lanes, supply)
        return values

    def _vector(self, form: Shortcut, blocks: dict[Field, Block], start: Expr, at: Expr, count: Expr | None) -> Vectors:
        f, lanes, values = self.f, self.lanes, self._values(blocks, at, count)
        for term, run in zip(form.terms, self.runs, strict=True):
            if form is not self.careful:
                run.set(shortcuts.added(values, term, run.value))
                continue
            value = values[term]
            if count is not None:
                value = tirx.Select(first_lanes(count, lanes), value, zeros(term.dtype, lanes))
            # Scaled down, a run cannot overflow where its mean is finite.
            run.set(tirx.op.fma(value, spread(tirx.const(1 / RUN, term.dtype), lanes), run.value))
        plain = {name: field for name, field in form.stores.items() if kind_of(field) != "cells"}
        f.store_results(plain, values, start + at, count, self.streamed if count is None else None)
        for name, field in form.stores.items():
            if name not in plain:
                width = len(field.inputs)
                f.store_results({name: field}, values, (start + at) * width, None if count is None else count * width)
        return values

    def _clear_runs(self) -> None:
        for term, run in zip(self.terms, self.runs, strict=True):
            run.set(zeros(term.dtype, self.lanes))

    def _flush(self) -> None:
        lanes = self.f.program.machine.lanes("float64")
        for run, total in zip(self.runs, self.totals, strict=True):
            total.set(total.value + self.f.fold(convert(run.value, "float64"), tirx.Add, lanes))
        self._clear_runs()


def _join(program: Program, step: Map, tasks: Count, partials: Count) -> None:
    """Add the tasks' sums in their order, and leave the totals for later steps."""
    f, totals = program.kernel("join"), program.reserve(Count(8 * len(step.sums)))
    for number, field in enumerate(step.sums):
        total = f.cell(zeros("float64", 1))
        with f.loop(0, f.slot(tasks)) as task:
            total.set(total.value + f.workspace(partials, "float64").load(task * len(step.sums) + number))
        f.workspace(totals, "float64").store(number, total.value * RUN)
        program.scalars[field] = functools.partial(_read_total, totals, number)
    program.launch(f, Count(1))


def _read_total(totals: Count, number: int, f: Kernel) -> Expr:
    return f.workspace(totals, "float64").load(number)


def kernel(program: Program, step: Map, size: Count, length: int, partials: Count | None = None) -> Kernel:
    """The kernel whose tasks each take `length` elements, and leave their sums at `partials` in the workspace."""
    f, block = program.kernel("map"), program.knobs["map_block"]

    def leave_sums(sums: list[Expr]) -> None:
        for number, total in enumerate(sums):
            assert partials
            f.workspace(partials, "float64").store(f.task * len(sums) + number, total)

    if step.only_if is not None:
        with f.when(tirx.Not(f.uniform(step.only_if))):
            leave_sums([zeros("float64", 1) for _ in step.sums])
            f.leave()
    loop, end = _Loop(f, step, f.slot(size)), f.let(least((f.task + 1) * length, f.slot(size)))
    with f.loop(f.task * length, end, block) as start:
        loop.block(start, f.let(least(block, end - start)))
    leave_sums([f.fold(total.value, tirx.Add) for total in loop.totals])
    return f


def schedule(program: Program, step: Map) -> None:
    """Add the launches of `step`."""
    length, size = program.knobs["map_task"], program.derive("size", elements(step.axes))
    tasks = program.derive("tasks", Count(step.when).pick(size.pieces(length), 0))
    partials = program.reserve(tasks * (8 * len(step.sums)))
    f = kernel(program, step, size, length, partials)
    program.launch(f, tasks, step.flush_subnormals)
    if step.sums:
        _join(program, step, tasks, partials)


def schedule_scalars(program: Program, step: Scalars) -> None:
    """Add the one task of `step`."""
    f = program.kernel("scalars")
    if step.require is not None:
        with f.when(tirx.Not(f.uniform(step.require))):
            f.memory(f.slot_address(STATUS), "int64").store(0, index(1))
            f.leave()
    f.store_results(step.stores, f.vectors(1, lambda _: None), 0)
    program.launch(f, Count(1))
