"""A kernel's tensor expressions as TVM itself lowers them, with none of our schedules."""

from __future__ import annotations

from typing import Any, NamedTuple

from tvm import te

from tvmops.compiler.tracing import trace
from tvmops.formats.spec import KernelSpec
from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Copy, Map, Matmul, Move, Partition, Pieces, Step
from tvmops.schedules import tensors


class Expressions(NamedTuple):
    """Those of one step."""

    #: The fields that it is given: parameters, and what earlier steps have left.
    inputs: list[Field]
    #: What it leaves, by name. A sum for later steps has none.
    outputs: list[tuple[str, Field]]

    def function(self) -> Any:
        """A TIR function that takes the inputs and then the outputs."""
        given = [tensors.given(field) for field in self.inputs]
        return te.create_prim_func([*given, *(tensors.of(field) for _, field in self.outputs)])


def expressions(step: Step) -> Expressions:
    """Those of `step`. One that only moves elements has none. A sum of an earlier step is computed again."""
    step = step.step if isinstance(step, Pieces) else step
    if isinstance(step, Copy | Partition | Move):
        return Expressions([], [])
    stores = {step.name: step.store} if isinstance(step, Matmul) else step.stores
    # Each output needs a tensor of its own, over all the axes that it is stored with.
    outputs = [
        (
            name,
            Field(field.dtype, max(field.axes, step.axes if isinstance(step, Map) else (), key=len), "same", (field,)),
        )
        for name, field in stores.items()
    ]
    outputs += [("", total) for total in (step.sums if isinstance(step, Map) else ())]
    fields = reachable(field for _, field in outputs)
    made = ("index", "sum", "max", "product", "cell", "cells")
    inputs = [one for one in fields if one.source and one.source.kind not in made]
    return Expressions(inputs, outputs)


def text(spec: KernelSpec) -> str:
    """The tensor expressions of each step, in TVMScript."""
    parts = []
    for number, step in enumerate(trace(spec)[1], 1):
        found = expressions(step)
        names = ", ".join(name or "a sum" for name, _ in found.outputs)
        if found.outputs:
            parts.append(f"# Step {number}, a {type(step).__name__}, gives {names}\n{found.function().script()}")
    return "\n\n".join(parts)
