"""The common ways to call a formula's entries, for which a GPU has lean kernels."""

from __future__ import annotations

from tvmops.formats.spec import Usage
from tvmops.lang.formula import Formula
from tvmops.lang.values import REDUCTIONS, Extent, ordered
from tvmops.ops.families.formula_steps import Slots, may_fold


def _classes(formula: Formula) -> set[int]:
    """The arrays that are compared with the column, and so most likely hold integers."""
    tests = (value.arguments for value in ordered([formula.result]) if value.operation == "==")
    pairs = (pair for pair in tests if {one.operation for one in pair} == {"column", "array"})
    return {one.constant for pair in pairs for one in pair if one.operation == "array"}


def of(formula: Formula, slots: Slots, is_loss: bool, step: str, variant: str) -> list[Usage]:
    """Those of the entry `step`. A loss has no weight that varies along a row, and is most often reduced."""
    given = [f"in_{name}" for name, extent in zip(slots.arrays, formula.arrays, strict=True) if extent is not None]
    # A kernel with reductions reads the weight of each row outside its loops, at no cost.
    reduces = any(value.operation in REDUCTIONS for value in ordered([formula.result]))
    plain = Usage(
        single=() if reduces and formula.extent is Extent.PER_ROW else ("sample_weight",),
        absent=tuple(f"wide_{name}" for name in slots.arrays),
        integers=tuple(f"in_{slots.arrays[at]}" for at in sorted(_classes(formula))),
        squares=tuple(f"option_{slots.numbers[name]}" for name in formula.exponents),
    )
    if is_loss:
        first = plain._replace(single=(*plain.single, "grad_output"), absent=(*plain.absent, "losses"))
        # Under autocast, the targets stay float32 beside a prediction of a half type.
        found = [first, first._replace(wide=tuple(given[1:]))]
        found += [plain._replace(absent=(*plain.absent, "reduced"))] * (step != "both")
    else:
        first, found = plain, [plain]
    if step != "forward" and (shared := [slots.arrays[at] for at in may_fold(formula) if variant[at] == "1"]):
        # The terms of a gradient that is summed over the rows are kept in the type of the arithmetic.
        absent = {*first.absent, *(f"d_{name}" for name in shared)} - {f"wide_{name}" for name in shared}
        found.append(first := first._replace(absent=tuple(sorted(absent))))
    if formula.is_rowwise and not is_loss:
        # The same goes for weights, such as a norm's.
        found.append(first._replace(wide=tuple(given[1:])))
    return found + [found[0]._replace(squares=())] * bool(first.squares)
