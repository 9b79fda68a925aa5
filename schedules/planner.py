"""The part of a plan that every target has: its slots, derived sizes and workspace."""

from __future__ import annotations

import functools
import operator

from tvmops import dtypes
from tvmops.formats.plan import HEADER, STATUS, Launch, Plan, Size
from tvmops.lang.graph import Axes, Graph
from tvmops.schedules.sizes import Count

_ALIGNMENT = 64


def elements(axes: Axes) -> Count:
    """The product of some axes' extents."""
    return functools.reduce(operator.mul, (Count(axis.name) for axis in axes))


class Planner:
    """Collects a plan, while the templates add to it."""

    def __init__(self, graph: Graph, knobs: dict[str, int]) -> None:
        self.knobs, self.slots = knobs, [*HEADER, *graph.entry.slots()]
        self.derived: dict[str, Size] = {STATUS: 0}
        self._workspace = Count(0)
        #: The offset of each temporary array in the workspace.
        self.temporaries = {
            name: self.reserve(elements(field.axes) * dtypes.ITEMSIZE[field.dtype])
            for name, field in graph.temporaries.items()
        }

    def derive(self, name: str, value: Count) -> Count:
        """Give `value` a slot, so that kernels can read it."""
        name = f"{name}.{len(self.derived)}"
        self.derived[name] = value.size
        return Count(name)

    def reserve(self, size: Count) -> Count:
        """The offset of `size` new bytes of workspace."""
        offset = self.derive("offset", self._workspace)
        self._workspace = offset + size.rounded_up(_ALIGNMENT)
        return offset

    def plan(self, launches: tuple[Launch, ...]) -> Plan:
        return Plan(tuple(self.slots), tuple(self.derived.items()), self._workspace.size, launches)
