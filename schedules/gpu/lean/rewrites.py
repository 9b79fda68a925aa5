"""Make the steps of a usage cheaper. They were traced for it alone, so their fields are changed in place."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tvmops.lang.field import Field, Value, fma, reachable, where
from tvmops.lang.graph import Graph, Map, Pieces, Reduce, Scalars, Step
from tvmops.schedules.fields import kind_of, name_of


def become(field: Field, other: Field) -> None:
    """Give `field` the definition of `other`, for everything that reads it."""
    field.operation, field.arguments, field.inputs, field.source = "same", (other,), (other,), None


def roots(step: Step) -> list[Field]:
    """All that a streaming step computes."""
    step = step.step if isinstance(step, Pieces) else step
    if not isinstance(step, Map | Reduce | Scalars):
        return []
    found = [*step.stores.values(), *(total.inputs[0] for total in getattr(step, "sums", ()))]
    if isinstance(step, Map):
        found += [] if step.only_if is None else [step.only_if]
        if quick := step.shortcut:
            found += [*quick.stores.values(), *quick.terms, *quick.doubts]
    return found


def read_by(steps: Iterable[Step]) -> list[Field]:
    """The fields of `steps`, as far as the sums of earlier ones."""
    every = (root for step in steps for root in roots(step))
    return reachable(every, stop=lambda field: kind_of(field) == "sum" and not field.axes)


def _without_unwanted(graph: Graph, steps: Sequence[Step]) -> list[Step]:
    kept: list[Step] = []
    for step in reversed(steps):
        later = set(read_by(kept))
        unwanted = {*graph.usage.absent, *graph.temporaries.keys() - {name_of(one) for one in later if one.source}}
        if isinstance(step, Map | Reduce | Scalars):
            step = replace(step, stores={name: one for name, one in step.stores.items() if name not in unwanted})
        if isinstance(step, Map):
            are_read = [number for number, total in enumerate(step.sums) if total in later]
            if quick := step.shortcut:
                stores, terms = {name: quick.stores[name] for name in step.stores}, [quick.terms[n] for n in are_read]
                quick = replace(quick, stores=stores, terms=tuple(terms))
            step = replace(step, sums=tuple(step.sums[number] for number in are_read), shortcut=quick)
        if roots(step) or not isinstance(step, Map | Reduce | Scalars):
            kept.insert(0, step)
    return kept


def _is_outer(value: Value, field: Field) -> bool:
    return not isinstance(value, Field) or len(value.axes) < len(field.axes)


def _defined(field: Value) -> Value:
    """What a field has `become`."""
    while (
        isinstance(field, Field) and field.operation == "same" and field.inputs and field.inputs[0].axes == field.axes
    ):
        field = field.inputs[0]
    return field


def _hoist(field: Field) -> None:
    """A factor goes into a choice between two values that, like it, are the same along the row."""
    for choice, factor in (map(_defined, pair) for pair in (field.arguments, field.arguments[::-1])):
        if isinstance(choice, Field) and choice.operation == "where" and isinstance(factor, Field):
            test, yes, no = choice.arguments
            if isinstance(test, Field) and all(_is_outer(one, field) for one in (yes, no, factor)):
                become(field, where(test, factor * yes, factor * no))
                return


def _contract(field: Field, uses: collections.Counter[Field]) -> None:
    """A product that only one sum reads is not rounded first, as LLVM does it on a CPU."""
    for place, product in enumerate(field.arguments):
        if isinstance(product, Field) and (product.operation, product.axes, uses[product]) == ("*", field.axes, 1):
            (a, b), other = product.arguments, field.arguments[1 - place]
            if field.operation == "-":
                a, other = (-a, other) if place else (a, -other)
            become(field, fma(a, b, other))
            return


def rewritten(graph: Graph, steps: Sequence[Step]) -> list[Step]:
    """`steps` without what the calls of the usage do not want, and with fewer operations on each element."""
    kept = _without_unwanted(graph, steps)
    fields = [field for field in read_by(kept) if field.axes]
    uses = collections.Counter(given for field in fields for given in field.inputs)
    uses.update(root for step in kept for root in roots(step))
    for field in (field for field in fields if field.dtype == "float32" and field.operation == "*"):
        _hoist(field)
    for field in (field for field in fields if field.dtype == "float32" and field.operation in ("+", "-")):
        _contract(field, uses)
    return kept


def arrays_named(names: Iterable[str], steps: Iterable[Step]) -> list[Field]:
    """The fields by which `steps` read these arrays."""
    return [field for field in read_by(steps) if kind_of(field) == "array" and name_of(field) in names]
