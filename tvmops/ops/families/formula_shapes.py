"""The shapes of one call of a formula: how its arrays broadcast, and what each is read as."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvmops.arrays import validate
from tvmops.arrays.strides import Shape
from tvmops.lang.formula import Formula, rows_in
from tvmops.lang.values import Extent

#: Up to here, float32 holds every column's number.
_EXACT_COLUMNS = 2**24
_MOST_COLUMNS = 2**31 - 65
_HINT = ". An argument with one value for each row is annotated lang.PerRow"


class Shapes(NamedTuple):
    """Those of a call."""

    #: Of the result, before a loss is reduced.
    result: Shape
    #: For each array: the shape that it is broadcast to.
    full: list[Shape]
    #: The entries' first slots.
    sizes: tuple[int, ...]


def _broadcast(function: str, parts: Sequence[tuple[str, Shape, Shape]], what: str, hint: str = "") -> Shape:
    """Each part is an array's name, its shape, and those of its axes that are to broadcast."""
    found: Shape = ()
    for name, shape, own in parts:
        if own == found:
            continue
        rank = max(len(own), len(found))
        pairs = list(zip((1,) * (rank - len(found)) + found, (1,) * (rank - len(own)) + own, strict=True))
        if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
            raise validate.bad_value(function, name, f"has shape {shape}", f"{what} with {found}{hint}")
        # A traced size remembers its symbol, so it is passed on as it is.
        found = tuple(new if old == 1 else old for old, new in pairs)
    return found


def misread_scalars(formula: Formula, shapes: Sequence[Shape | None]) -> set[int]:
    """The arrays without axes that must be taken as one value for each row. As rows, they would change the result."""
    scalars = {at for at in formula.whole_rows if shapes[at] == ()}
    rows = [rows_in(formula.result), *formula.reduced_rows] if scalars and formula.is_rowwise else ()
    return {at for arrays in rows if arrays <= scalars for at in arrays}


def _check_rows(function: str, names: Sequence[str], formula: Formula, shapes: Sequence[Shape], length: int) -> None:
    for at, fewest in formula.fewest_columns.items():
        if (length if at is None else shapes[at][-1]) < fewest:
            at = next(iter(formula.whole_rows), 0) if at is None else at
            raise validate.bad_value(function, names[at], f"has shape {shapes[at]}", f"a last axis of {fewest} or more")
    for rows in formula.reduced_rows if length != 1 else ():
        if all(shapes[at][-1:] == (1,) for at in rows):
            came = f"has shape {shapes[min(rows)]}, and is reduced along rows of {length}"
            raise validate.bad_value(function, names[min(rows)], came, f"a last axis of {length}{_HINT}")


def of(function: str, names: Sequence[str], formula: Formula, shapes: Sequence[Shape], precision: str) -> Shapes:
    """`shapes` has () for a number, and for an array that is absent."""
    if not formula.is_rowwise:
        shape = _broadcast(
            function, [(name, one, one) for name, one in zip(names, shapes, strict=True)], "one that broadcasts"
        )
        return Shapes(shape, [shape] * len(shapes), (math.prod(shape),))
    is_row = [extent is Extent.ELEMENT for extent in formula.arrays]
    widths = sorted(formula.by_columns)
    for at in (at for at, count in formula.widths.items() if shapes[at][-1:] != (count,)):
        raise validate.bad_value(function, names[at], f"has shape {shapes[at]}", f"a last axis of {formula.widths[at]}")
    for at in [at for at in widths if not shapes[at]] if any(shapes) else [at for at, row in enumerate(is_row) if row]:
        raise validate.bad_value(function, names[at], "has no axes", "a last axis, which is the row")
    whole = [(names[at], shapes[at], shapes[at][-1:]) for at in formula.whole_rows or widths[:1]]
    (length,) = _broadcast(function, whole, "a last axis that broadcasts", _HINT) or (1,)
    others = [(name, one, one[:-1] if row else one) for name, one, row in zip(names, shapes, is_row, strict=True)]
    axes = max((len(one) for one, row in zip(shapes, is_row, strict=True) if row), default=0)
    for name, one, row in zip(names, shapes, is_row, strict=True):
        if not row and len(one) == axes > 1 and one[-1] == 1:
            raise validate.bad_value(function, name, f"has shape {one}", f"one value for each row, such as {one[:-1]}")
    lead = _broadcast(function, others, "rows that broadcast")
    _check_rows(function, names, formula, shapes, length)
    most = _EXACT_COLUMNS if formula.counts_columns and precision == "float32" else _MOST_COLUMNS
    for at in (at for at, row in enumerate(is_row) if row and shapes[at][-1:] > (most,)):
        raise validate.bad_value(function, names[at], f"has shape {shapes[at]}", f"at most {most:,} columns")
    full = [(*lead, shapes[at][-1] if at in widths else length) if row else lead for at, row in enumerate(is_row)]
    sizes = (math.prod(lead), length, *(shapes[at][-1] for at in widths))
    return Shapes((*lead, length) if formula.extent is Extent.ELEMENT else lead, full, sizes)
