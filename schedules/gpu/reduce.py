"""Reductions over the middle axis of ``(outer, length, inner)``.

A group of threads takes each result: one thread for a short axis, up to a whole block for a long one. Along rows the
members of a group are neighbours, and across rows the groups are, so that a warp's accesses coalesce either way.
Usually one kernel makes every pass. Where the results are few and the axis is long, several blocks share a result,
and each pass is two launches. All cuts depend on the shape alone.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvmops.computes.field import Field
from tvmops.computes.graph import Reduce
from tvmops.schedules.builder import Expr, index, least, pick, quotient, remainder
from tvmops.schedules.fields import COMBINE, Values, kind_of, name_of, reachable
from tvmops.schedules.gpu import collective
from tvmops.schedules.gpu.builder import new_words, small, wide
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.program import Program
from tvmops.schedules.knobs import Knob
from tvmops.schedules.sizes import Count

#: Terms that a thread adds before the sum goes on in float64.
_RUN = 16


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (
        machine.threads_knob("reduce_threads"),
        Knob("reduce_vectors", 8, (1, 2, 4, 8, 16)),  # vectors for each thread, before a group grows
        Knob("reduce_blocks", 1024, (64, 256, 1024, 4096)),  # blocks to aim for when the axis is cut
        Knob("reduce_columns", 32, (8, 16, 32, 64, 128)),  # a block's shape: the neighbouring columns that it keeps
    )


class _Template:
    def __init__(self, program: Program, step: Reduce) -> None:
        self.program, self.step, knob = program, step, program.knobs
        self.passes = [field for field in reachable(step.stores.values()) if kind_of(field) in COMBINE]
        outer, length, inner = (Count(axis.name) for axis in step.axes)
        self.threads, share = knob["reduce_threads"], program.lanes * knob["reduce_vectors"]
        beside = inner.power_of_two(min(knob["reduce_columns"], self.threads))
        members = length.pieces(share).power_of_two(self.threads).at_most(Count(self.threads) // beside)
        self.members, self.results = program.derive("members", members), program.derive("results", outer * inner)
        self.tiles = program.derive("tiles", self.results.pieces(Count(self.threads) // self.members))
        wanted = (self.tiles < knob["reduce_blocks"] // 4).pick(
            Count(knob["reduce_blocks"]).pieces(self.tiles.at_least(1)), 1
        )
        chunk = length.pieces(wanted).rounded_up(program.lanes).at_least(self.members * (4 * share))
        self.chunk = program.derive("chunk", chunk)
        self.chunks = program.derive("chunks", length.pieces(self.chunk).at_least(1))
        size = (self.chunks > 1).pick(self.results * 8, 0)
        self.partials = program.reserve(size * self.chunks)
        self.totals = {field: program.reserve(size) for field in self.passes}


class _Thread:
    """One thread of a kernel, with its result and its chunk of the axis."""

    def __init__(self, template: _Template, role: str, tasks: Count) -> None:
        self.template, self.f = template, template.program.launch(role, tasks, template.threads)
        f = self.f
        self.length, self.inner = (f.slot(axis.name) for axis in template.step.axes[1:])
        members = f.let(small(f.slot(template.members)))
        count, along = f.let(tirx.Div(small(f.threads), members)), self.inner == 1
        self.groups = collective.Groups(members, f.let(pick(along, small(1), count)))
        self.member = wide(collective.member(f, self.groups))
        group = pick(along, tirx.Div(f.thread, members), f.thread & (count - 1))
        self.chunk = f.let(quotient(f.task, f.slot(template.tiles)))
        self.result = f.let((f.task - self.chunk * f.slot(template.tiles)) * wide(count) + wide(group))
        self.active = f.let(self.result < f.slot(template.results))
        #: The results of the passes so far.
        self.known: dict[Field, Expr] = {}

    def _values(self, known: dict[Field, Expr]) -> Values:
        return self.f.values(known.get)

    def recall(self, passes: list[Field]) -> None:
        """Read the results of passes that earlier launches made."""
        for field in passes:
            total = self.f.zero(field.dtype)
            with self.f.when(self.active):
                total.set(self.f.workspace(self.template.totals[field], field.dtype).load(self.result))
            self.known[field] = total.value

    def _gathered(self, reduction: Field, visit: Callable[[Callable[[Expr], None]], None]) -> Expr:
        """The group's result, where `visit` passes this thread's values to its argument."""
        f, node, dtype = self.f, COMBINE[kind_of(reduction)], reduction.dtype
        own, needed = f.zero(dtype), reduction.source.needed if reduction.source else None
        with f.when(self.active if needed is None else tirx.And(self.active, self._values(self.known)[needed])):
            visit(lambda value: own.set(f.arithmetic.binary(node, dtype, own.value, value)))
        return collective.across(f, self.groups, node, dtype, own.value)

    def sweep(self, reduction: Field) -> Expr:
        """One pass over this block's chunk."""
        f, math, lanes, axes = self.f, self.f.arithmetic, self.f.program.lanes, self.template.step.axes
        term, node = reduction.inputs[0], COMBINE[kind_of(reduction)]
        fields = reachable([term], stop=lambda field: field.axes != axes)
        arrays = {field: f.array(name_of(field), field.dtype) for field in fields if kind_of(field) == "array"}

        def visit(add: Callable[[Expr], None]) -> None:
            outside = self._values(self.known)
            given = {field: outside[field] for field in fields if field.axes not in ((), axes)}
            column = f.let(remainder(self.result, self.inner))
            origin = f.let((self.result - column) * self.length + column)
            first, stride = f.let(self.chunk * f.slot(self.template.chunk)), f.let(wide(self.groups.members) * lanes)
            end = f.let(least(first + f.slot(self.template.chunk), self.length))
            with f.loop(first + self.member * lanes, end, stride * (_RUN // lanes)) as start:
                run = f.zero(term.dtype)
                # All loads of a run come first, so that they are in flight together.
                rows = [f.let(start + stride * number) for number in range(_RUN // lanes)]
                counts = [f.let(small(least(end - row, lanes))) for row in rows]
                fetched = [{field: new_words(f) for field in arrays} for _ in rows]
                for row, count, words in zip(rows, counts, fetched, strict=True):
                    for field, memory in arrays.items():
                        memory.fetch(words[field], f.let(origin + row * self.inner), count, self.inner)
                for count, words in zip(counts, fetched, strict=True):
                    vectors = {field: arrays[field].unpack([word.value for word in words[field]]) for field in arrays}
                    with f.when(count > 0):
                        for lane in range(lanes):
                            value = self._values(given | {field: vectors[field][lane] for field in arrays})[term]
                            value = tirx.Select(count > lane, value, math.constant(0, term.dtype))
                            run.set(math.binary(node, term.dtype, run.value, value))
                add(math.convert(run.value, term.dtype, reduction.dtype))

        return self._gathered(reduction, visit)

    def join(self, reduction: Field) -> Expr:
        """The chunks of a pass, combined."""
        f, template = self.f, self.template

        def visit(add: Callable[[Expr], None]) -> None:
            with f.loop(self.member, f.slot(template.chunks), wide(self.groups.members)) as chunk:
                add(
                    f.workspace(template.partials, reduction.dtype).load(chunk * f.slot(template.results) + self.result)
                )

        return self._gathered(reduction, visit)

    def keep(self, offset: Count, reduction: Field, value: Expr) -> None:
        """Leave a value for later launches."""
        with self.f.when(tirx.all(self.active, self.member == 0)):
            at = self.chunk * self.f.slot(self.template.results) + self.result
            self.f.workspace(offset, reduction.dtype).store(at, value)

    def finish(self) -> None:
        """Compute and write the results."""
        with self.f.when(tirx.all(self.active, self.member == 0)):
            self.f.store_results(self.template.step.stores, [self._values(self.known)], self.result, index(1))


def schedule(program: Program, step: Reduce) -> None:
    """Add the launches of `step`."""
    template = _Template(program, step)
    split = (template.chunks > 1).pick(template.tiles, 0)
    whole = _Thread(template, "reduce", template.tiles - split)
    for number, reduction in enumerate(template.passes):
        whole.known[reduction] = whole.sweep(reduction)

        thread = _Thread(template, "sweep", split * template.chunks)
        thread.recall(template.passes[:number])
        thread.keep(template.partials, reduction, thread.sweep(reduction))

        thread = _Thread(template, "join", split)
        thread.recall(template.passes[:number])
        thread.known[reduction] = thread.join(reduction)
        if reduction is template.passes[-1]:
            thread.finish()
        else:
            thread.keep(template.totals[reduction], reduction, thread.known[reduction])
    whole.finish()
