"""The passes that a `Reduce` makes over its elements, on any target."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tvmops.computes.field import Field
from tvmops.computes.graph import Reduce
from tvmops.schedules.fields import COMBINE, kind_of, reachable


class Pass(NamedTuple):
    """One visit of every element: for reductions that do not depend on each other, or last for the stores."""

    reductions: tuple[Field, ...]
    stores: dict[str, Field]
    #: The results that need it, or None for all.
    needed: Field | None
    #: What it reads that varies along the axis: arrays, columns and the index.
    leaves: list[Field]
    #: What it reads that has one value for each result.
    given: list[Field]


def _pass(step: Reduce, reductions: tuple[Field, ...], stores: dict[str, Field], needed: Field | None) -> Pass:
    along = step.axes[1]
    roots = [*(reduction.inputs[0] for reduction in reductions), *stores.values()]
    fields = [field for field in reachable(roots, stop=lambda field: along not in field.axes) if field.axes]
    leaves = [field for field in fields if along in field.axes and field.source]
    return Pass(reductions, stores, needed, leaves, [field for field in fields if along not in field.axes])


def of(step: Reduce) -> list[Pass]:
    """The passes in their order."""

    def reductions_under(*roots: Field) -> list[Field]:
        return [field for field in reachable(roots) if kind_of(field) in COMBINE]

    @functools.cache
    def level(reduction: Field) -> int:
        return 1 + max((level(other) for other in reductions_under(reduction) if other is not reduction), default=0)

    groups: dict[tuple[int, Field | None], list[Field]] = {}
    for reduction in reductions_under(*step.stores.values()):
        assert reduction.source
        # A total without axes comes from an earlier step.
        if reduction.axes:
            groups.setdefault((level(reduction), reduction.source.needed), []).append(reduction)
    found = [_pass(step, tuple(groups[key]), {}, key[1]) for key in sorted(groups, key=lambda key: key[0])]
    stores = {name: field for name, field in step.stores.items() if step.axes[1] in field.axes}
    return [*found, _pass(step, (), stores, None)] if stores else found


def result_stores(step: Reduce) -> dict[str, Field]:
    """The stores that have one value for each result."""
    return {name: field for name, field in step.stores.items() if step.axes[1] not in field.axes}
