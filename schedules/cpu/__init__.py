"""Templates for CPUs, one for each loop pattern."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tvmops.formats.plan import Plan
from tvmops.formats.spec import Knob
from tvmops.lang.graph import Copy, Graph, Map, Matmul, Move, Partition, Pieces, Reduce, Scalars, Step
from tvmops.schedules.cpu import copy, matmul, ordering, pieces, reduce
from tvmops.schedules.cpu import map as elementwise
from tvmops.schedules.cpu.machine import Machine
from tvmops.schedules.cpu.operands import single_value
from tvmops.schedules.cpu.program import Program
from tvmops.schedules.knobs import resolve

_TEMPLATES: dict[type, tuple[Callable[[Program, Any], None], Callable[[Any, Machine], tuple[Knob, ...]]]] = {
    Map: (elementwise.schedule, lambda _, machine: elementwise.knobs(machine)),
    Scalars: (elementwise.schedule_scalars, lambda *_: ()),
    Reduce: (reduce.schedule, lambda step, machine: reduce.knobs(machine, step.is_steady)),
    Matmul: (matmul.schedule, matmul.knobs),
    Pieces: (pieces.schedule, pieces.knobs),
    Copy: (copy.schedule, lambda *_: ()),
    Partition: (ordering.partition, lambda *_: ()),
    Move: (ordering.move, lambda *_: ()),
}


def knobs(steps: list[Step], machine: Machine) -> tuple[Knob, ...]:
    """The knobs of the templates that `steps` use."""
    widths = tuple(size for size in (16, 32, 64) if size <= machine.vector_bytes)
    if any(isinstance(step, Reduce) and step.is_steady for step in steps):
        widths = (machine.vector_bytes,)
    own = dict.fromkeys(knob for step in steps for knob in _TEMPLATES[type(step)][1](step, machine))
    return Knob("vector_bytes", machine.vector_bytes, widths), *own


def schedule(
    graph: Graph, steps: list[Step], machine: Machine, given: Mapping[str, int], prefix: str
) -> tuple[dict[str, Any], Plan]:
    """The TIR functions of an entry by name, which begins with `prefix`, and the plan that launches them."""
    chosen = resolve(knobs(steps, machine), given)
    program = Program(graph, machine._replace(vector_bytes=chosen["vector_bytes"]), chosen, single_value, prefix)
    for step in steps:
        _TEMPLATES[type(step)][0](program, step)
    return program.finish()
