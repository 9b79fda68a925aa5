"""Join the steps that have one value for each row to the step beside them that visits every element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from tvmops.lang.field import Field
from tvmops.lang.graph import Map, Reduce, Scalars, Step
from tvmops.schedules.fields import kind_of
from tvmops.schedules.gpu.lean.rewrites import arrays_named, become, read_by


class Streaming(NamedTuple):
    """A `Map` over elements. Its kernel also takes the sums of a `rider`, which is a `Map` over its rows."""

    step: Map
    rider: Map | None = None


def widely_read(steps: Sequence[Step | Streaming]) -> set[Field]:
    """The sums that are read by a step of many blocks."""
    wide = (one.step if isinstance(one, Streaming) else one for one in steps if not isinstance(one, Scalars))
    return {field for field in read_by(wide) if kind_of(field) == "sum" and not field.axes}


def _is_over_rows(step: object, main: Map | Reduce) -> TypeGuard[Map]:
    return isinstance(step, Map) and step.only_if is None and len(main.axes) > 1 and step.axes == main.axes[::2]


def _inlined(stores: dict[str, Field], readers: Sequence[Step], others: Sequence[Step]) -> dict[str, Field]:
    """The `stores` that are left, once `readers` compute those temporaries for themselves that no `others` read."""
    apart = {field.source.name for field in arrays_named(stores, others) if field.source}
    left = dict(stores)
    for field in arrays_named(stores.keys() - apart, readers):
        assert field.source
        left.pop(field.source.name, None)
        become(field, stores[field.source.name])
    return left


def _around_reduce(steps: list[Step], at: int, main: Reduce) -> list[Step]:
    before, after = steps[:at], steps[at + 1 :]
    if after and _is_over_rows(last := after[0], main) and widely_read(after).isdisjoint(last.sums):
        stores = _inlined(main.stores, [last], after[1:]) | last.stores
        main, after = replace(main, stores=stores, sums=last.sums), after[1:]
    if before and _is_over_rows(first := before[-1], main):
        first = replace(first, stores=_inlined(first.stores, [main], after))
        if first.stores or widely_read([main, *after]).intersection(first.sums):
            before = [*before[:-1], first]
        else:
            main, before = replace(main, sums=(*main.sums, *first.sums)), before[:-1]
    return [*before, main, *after]


def fused(steps: list[Step]) -> list[Step | Streaming]:
    """`steps` in fewer launches. The maps that are left as they were have little work, and take the simple template."""
    if reductions := [(at, step) for at, step in enumerate(steps) if isinstance(step, Reduce)]:
        steps = _around_reduce(steps, *reductions[-1])
    large = [step for step in steps if isinstance(step, Map | Reduce)]
    found: list[Step | Streaming] = []
    for step in steps:
        if not isinstance(step, Map) or any(_is_over_rows(step, other) for other in large):
            found.append(step)
            continue
        rider = found[-1] if found else None
        if _is_over_rows(rider, step) and not rider.stores and widely_read(steps).isdisjoint(rider.sums):
            found[-1] = Streaming(step, rider)
        else:
            found.append(Streaming(step))
    return found
