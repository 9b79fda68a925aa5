"""Templates for GPUs, one for each loop pattern. They serve CUDA and OpenCL alike.

A kernel's simple templates take any call. Ahead of them come the `lean` ones of each of its usages, and the plan
picks the first that fit a call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvmops.formats.plan import Plan
from tvmops.formats.spec import SIMPLE, Knob, Usage
from tvmops.lang.graph import Copy, Graph, Map, Matmul, Move, Partition, Pieces, Reduce, Scalars, Step
from tvmops.schedules.gpu import copy, matmul, ordering, pieces, reduce, sums
from tvmops.schedules.gpu import map as elementwise
from tvmops.schedules.gpu.lean import fusion, rewrites, streams
from tvmops.schedules.gpu.lean import map as lean_map
from tvmops.schedules.gpu.lean import reduce as lean_reduce
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.operands import single_value
from tvmops.schedules.gpu.program import Program
from tvmops.schedules.knobs import resolve

_Template = Callable[[Program, Any], None]
_TEMPLATES: dict[type, tuple[_Template, Callable[[Machine], tuple[Knob, ...]]]] = {
    Map: (elementwise.schedule, elementwise.knobs),
    Scalars: (sums.schedule_scalars, lambda _: ()),
    Reduce: (reduce.schedule, reduce.knobs),
    Matmul: (matmul.schedule, matmul.knobs),
    Pieces: (pieces.schedule, pieces.knobs),
    Copy: (copy.schedule, copy.knobs),
    Partition: (ordering.partition, ordering.knobs),
    Move: (ordering.move, ordering.knobs),
}
_LEAN: dict[type, _Template] = {
    fusion.Streaming: lean_map.schedule,
    Reduce: lean_reduce.schedule,
    Pieces: pieces.schedule_lean,
}


def knobs(steps: list[Step], machine: Machine, usages: Sequence[Usage]) -> tuple[Knob, ...]:
    """The knobs of the templates that `steps` use."""
    own = [knob for step in steps for knob in _TEMPLATES[type(step)][1](machine)]
    own += [knob for step in steps if isinstance(step, Matmul) for knob in matmul.own_knobs(step, machine)]
    return tuple(dict.fromkeys([*own, *([SIMPLE, streams.LOADS] if usages else [])]))


def schedule(
    trace: Callable[[Usage | None], tuple[Graph, list[Step]]],
    usages: Sequence[Usage],
    machine: Machine,
    given: Mapping[str, int],
) -> tuple[dict[str, Any], Plan]:
    """The TIR functions of an entry by name, and the plan that launches them."""
    graph, steps = trace(None)
    program = Program(graph, machine, resolve(knobs(steps, machine, usages), given), single_value)
    for usage in () if program.knobs.get(SIMPLE.name) else usages:
        program.usage, program.is_first_usage = usage, usage is usages[0]
        fused = fusion.fused(rewrites.rewritten(*trace(usage)))
        program.widely_read = fusion.widely_read(fused)
        streams.require_usage(program)
        for one in fused:
            (_LEAN.get(type(one)) or _TEMPLATES[type(one)][0])(program, one)
        if not program.settle():
            return program.finish()
    program.widely_read = fusion.widely_read(steps)
    for step in steps:
        _TEMPLATES[type(step)][0](program, step)
    program.settle()
    return program.finish()
