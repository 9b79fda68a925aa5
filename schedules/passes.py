"""The passes that a `Reduce` makes over its elements, on any target."""

from __future__ import annotations

from typing import NamedTuple

from tvmops.lang.field import Field, reachable
from tvmops.lang.graph import Reduce
from tvmops.schedules.fields import COMBINE, kind_of
from tvmops.schedules.sizes import Count

#: The operations from which loading a field is quicker than computing it, and how many such fields the cache holds.
_COSTLY, _MOST_KEPT = 14, 2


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
    #: All of those, and all that it computes from them, in order.
    fields: dict[Field, None]


def _pass(step: Reduce, reductions: tuple[Field, ...], stores: dict[str, Field], needed: Field | None) -> Pass:
    along = step.axes[1]
    roots = [*(reduction.inputs[0] for reduction in reductions), *stores.values()]
    fields = [field for field in reachable(roots, stop=lambda field: along not in field.axes) if field.axes]
    leaves = [field for field in fields if along in field.axes and field.source]
    given = [field for field in fields if along not in field.axes]
    return Pass(reductions, stores, needed, leaves, given, dict.fromkeys(fields))


def of(step: Reduce) -> list[Pass]:
    """The passes in their order."""

    #: For each field: the longest chain of reductions that ends in it.
    levels: dict[Field, int] = {}
    groups: dict[tuple[int, Field | None], list[Field]] = {}
    for field in reachable([*step.stores.values(), *(total.inputs[0] for total in step.sums)]):
        needed, is_reduction = field.source.needed if field.source else None, kind_of(field) in COMBINE
        before = (levels[given] for given in (*field.inputs, needed) if given is not None)
        is_online = field.source is not None and field.source.online is not None
        levels[field] = (is_reduction and not is_online) + max(before, default=0)
        # A total without axes comes from an earlier step.
        if is_reduction and field.axes:
            groups.setdefault((levels[field], needed), []).append(field)
    found = [_pass(step, tuple(groups[key]), {}, key[1]) for key in sorted(groups, key=lambda key: key[0])]
    stores = {name: field for name, field in step.stores.items() if step.axes[1] in field.axes}
    return [*found, _pass(step, (), stores, None)] if stores else found


def _operations(step: Reduce, root: Field) -> int:
    """How many `root` takes at each element."""
    found = reachable([root], stop=lambda field: field.axes != step.axes)
    return sum(field.axes == step.axes and not field.source for field in found)


def worth_keeping(step: Reduce, every: list[Pass]) -> list[Field]:
    """The few costly fields, such as a sigmoid, that later passes would compute as the first has."""
    if len(every) < 2 or every[0].needed is not None:
        return []
    first = [field for field in every[0].fields if field.axes == step.axes and field.dtype != "bool"]
    further = {field for work in every[1:] for field in work.fields} - set(every[0].fields)
    read = {given for field in further for given in field.inputs}
    found = [field for field in first if field in read and _operations(step, field) >= _COSTLY]
    return found if len(found) <= _MOST_KEPT else []


def extents(step: Reduce) -> tuple[Count, ...]:
    """The outer, the reduced and the inner extent, which is 1 for rows."""
    return (*(Count(axis.name) for axis in step.axes), Count(1))[:3]


def result_stores(step: Reduce) -> dict[str, Field]:
    """The stores that have one value for each result."""
    return {name: field for name, field in step.stores.items() if step.axes[1] not in field.axes}
