"""Run a compute."""

from __future__ import annotations

import importlib

from tvmops.computes.graph import Graph, Step
from tvmops.runtime.spec import KernelSpec


def trace(spec: KernelSpec) -> tuple[Graph, list[Step]]:
    """Run the entry's compute, which gives its tensor expressions, grouped by loop pattern."""
    graph = Graph(spec)
    compute = getattr(importlib.import_module(f"tvmops.computes.{spec.entry.operator}"), spec.entry.step)
    return graph, compute(graph)
