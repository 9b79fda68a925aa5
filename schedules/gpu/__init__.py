"""Templates for GPUs, one for each loop pattern. They serve CUDA and OpenCL alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tvmops.formats.plan import Plan
from tvmops.formats.spec import Knob
from tvmops.lang.graph import Copy, Graph, Map, Matmul, Move, Partition, Pieces, Reduce, Scalars, Step
from tvmops.schedules.gpu import copy, matmul, ordering, pieces, reduce
from tvmops.schedules.gpu import map as elementwise
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.operands import single_value
from tvmops.schedules.gpu.program import Program
from tvmops.schedules.knobs import resolve

_TEMPLATES: dict[type, tuple[Callable[[Program, Any], None], Callable[[Machine], tuple[Knob, ...]]]] = {
    Map: (elementwise.schedule, elementwise.knobs),
    Scalars: (elementwise.schedule_scalars, lambda _: ()),
    Reduce: (reduce.schedule, reduce.knobs),
    Matmul: (matmul.schedule, matmul.knobs),
    Pieces: (pieces.schedule, pieces.knobs),
    Copy: (copy.schedule, copy.knobs),
    Partition: (ordering.partition, ordering.knobs),
    Move: (ordering.move, ordering.knobs),
}


def knobs(steps: list[Step], machine: Machine) -> tuple[Knob, ...]:
    """The knobs of the templates that `steps` use."""
    return tuple(dict.fromkeys(knob for step in steps for knob in _TEMPLATES[type(step)][1](machine)))


def schedule(
    graph: Graph, steps: list[Step], machine: Machine, given: Mapping[str, int]
) -> tuple[dict[str, Any], Plan]:
    """The TIR functions of an entry by name, and the plan that launches them."""
    program = Program(graph, machine, resolve(knobs(steps, machine), given), single_value)
    for step in steps:
        _TEMPLATES[type(step)][0](program, step)
    return program.finish()
