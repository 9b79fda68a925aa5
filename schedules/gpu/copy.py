"""Copies between layouts: one element for each thread."""

from __future__ import annotations

from tvmops.formats.spec import Knob
from tvmops.lang.graph import Copy
from tvmops.schedules.builder import quotient
from tvmops.schedules.gpu.builder import wide
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.program import Program
from tvmops.schedules.planner import elements


def knobs(machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template."""
    return (machine.threads_knob("copy_threads"),)


def schedule(program: Program, step: Copy) -> None:
    """Add the launch of `step`."""
    size = program.derive("size", elements(step.axes))
    f = program.launch("copy", size.pieces(program.knobs["copy_threads"]), program.knobs["copy_threads"])
    rest, places = f.cell(f.task * f.threads + wide(f.thread)), {"source": f.cell(0), "destination": f.cell(0)}
    with f.when(rest.value < f.slot(size)):
        for axis in reversed(step.axes):
            with f.when(f.slot(axis.name) > 1):
                ahead = f.let(quotient(rest.value, f.slot(axis.name)))
                for name, place in places.items():
                    place.set(place.value + (rest.value - ahead * f.slot(axis.name)) * f.slot(f"{name}_{axis.name}"))
                rest.set(ahead)
        value = f.array("source", step.dtype).load(places["source"].value)
        f.array("destination", step.dtype).store(places["destination"].value, value)
