"""The passes that a `Reduce` makes over its elements, on any target."""

from __future__ import annotations

from typing import NamedTuple

from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Reduce
from tvmops.schedules.fields import COMBINE, kind_of
from tvmops.schedules.sizes import Count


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

    #: For each field: the longest chain of reductions that ends in it.
    levels: dict[Field, int] = {}
    groups: dict[tuple[int, Field | None], list[Field]] = {}
    for field in reachable(step.stores.values()):
        needed, is_reduction = field.source.needed if field.source else None, kind_of(field) in COMBINE
        before = (levels[given] for given in (*field.inputs, needed) if given is not None)
        levels[field] = is_reduction + max(before, default=0)
        # A total without axes comes from an earlier step.
        if is_reduction and field.axes:
            groups.setdefault((levels[field], needed), []).append(field)
    found = [_pass(step, tuple(groups[key]), {}, key[1]) for key in sorted(groups, key=lambda key: key[0])]
    stores = {name: field for name, field in step.stores.items() if step.axes[1] in field.axes}
    return [*found, _pass(step, (), stores, None)] if stores else found


def extents(step: Reduce) -> tuple[Count, ...]:
    """The outer, the reduced and the inner extent, which is 1 for rows."""
    return (*(Count(axis.name) for axis in step.axes), Count(1))[:3]


def result_stores(step: Reduce) -> dict[str, Field]:
    """The stores that have one value for each result."""
    return {name: field for name, field in step.stores.items() if step.axes[1] not in field.axes}
