"""The entries of a formula, for one choice of its options."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Sequence

from tvmops import dtypes
from tvmops.formats.spec import Domain, Entry, Kind, Param, params, sizes, usual
from tvmops.lang.formula import Formula
from tvmops.ops.families import formula_steps, formula_usages
from tvmops.ops.families.early import rescaling

_LONGEST_SYMBOL = 48


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")


def symbol(text: str) -> str:
    """A user's name for C, and for the names of kernels and files: with ASCII letters, digits and _ alone."""
    if not re.search(r"[^A-Za-z0-9_]", text) and len(text) <= _LONGEST_SYMBOL:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
    return f"{_plain(text)[:_LONGEST_SYMBOL]}_{digest[:8]}".lstrip("_")


def variant(needs: Sequence[object]) -> str:
    """That of the kernel which computes the gradients that are needed."""
    return "".join("1" if needed else "0" for needed in needs)


@functools.cache
def _helpers(operator: str, stamp: str) -> tuple[Entry, Entry]:
    """The entries that sum a gradient and that scale one. No formula changes them."""
    results = params(Kind.ARRAY, " ".join(["terms", *(f"as_{dtype}" for dtype in dtypes.FLOATS)]))
    every, types = (*sizes("outer length inner"), *results), ("float32", "float64")
    summing = Entry(
        operator,
        "sum",
        every,
        formula_steps.sums,
        types=types,
        intermediate_types=types[:1],
        usages=usual(),
        formula=stamp,
    )
    return summing, rescaling(operator, stamp)


class Kernels:
    """`options` has those that differ from their defaults, as JSON. A built-in's kernels go by their names alone."""

    def __init__(
        self, name: str, arrays: Sequence[str], formula: Formula, is_loss: bool, options: str, is_built_in: bool
    ) -> None:
        self.formula, operator = formula, symbol(name)
        slots = formula_steps.Slots([*map(symbol, arrays)], {key: symbol(key) for key in formula.numbers})
        present = [slots.arrays[at] for at, extent in enumerate(formula.arrays) if extent is not None]
        #: Whether each array can have a gradient.
        self.has_gradient = [one is not None for one in (formula.manual or formula.arrays)]
        #: The arrays that have a width of their own, in the order of their slots.
        self.widths = sorted(formula.by_columns)
        given = (
            *sizes("rows length" if formula.is_rowwise else "size"),
            *(Param(f"width_{slots.arrays[at]}", Kind.INTEGER) for at in self.widths),
            *(Param(f"option_{one}", Kind.NUMBER) for one in slots.numbers.values()),
            *(Param(f"in_{one}", Kind.OPERAND) for one in present),
            *params(Kind.OPERAND, "sample_weight normalizer" * is_loss),
        )
        results = params(Kind.ARRAY, "losses reduced" if is_loss else "result")
        gradients = [Param(f"{form}_{one}", Kind.ARRAY) for one in present for form in ("d", "wide")]
        #: After the gradients' slots, each of these arrays has one that asks for its rows to be folded.
        self.folded = formula_steps.may_fold(formula)
        gradients += [Param(f"fold_{slots.arrays[at]}", Kind.INTEGER) for at in self.folded]
        first = [at == self.has_gradient.index(True) for at in range(len(arrays))]
        variants = tuple(dict.fromkeys(map(variant, (first, self.has_gradient))))
        fixed: dict[str, tuple[tuple[float, float], ...]] = {
            f"width_{slots.arrays[at]}" if at in self.widths else "length": ((count, count),)
            for at, count in formula.widths.items()
        }

        def domain(_: str, chosen: str) -> Domain:
            left_out = [one for one, digit in zip(slots.arrays, chosen, strict=True) if digit == "0" and one in present]
            # C's arrays have the shapes that the header gives, so their rows are not folded.
            zeros = [
                *(f"{form}_{one}" for one in left_out for form in ("d", "wide")),
                *(f"fold_{slots.arrays[at]}" for at in self.folded),
            ]
            return fixed | dict.fromkeys(zeros, ((0, 0),))

        def entry(step: str, *last: Param) -> Entry:
            compute = functools.partial(formula_steps.steps, formula, slots, is_loss, step)
            named = step if options == "{}" else f"{step}_{_plain(options) if is_built_in else symbol(options)}"
            stamp = "" if is_built_in else f"{formula.digest} {options}"
            usages = functools.partial(formula_usages.of, formula, slots, is_loss, step)
            made = functools.partial(Entry, operator, named, (*given, *last), compute, usages=usages, formula=stamp)
            if step == "forward":
                return made(domain=lambda *_: fixed)
            return made(variants, domain=domain, has_more_variants=True)

        self.forward = entry("forward", *results)
        self.gradient = entry("gradient", Param("grad_output", Kind.OPERAND), *gradients)
        self.sum, self.rescale = _helpers(operator, "" if is_built_in else "any formula")
        self.entries = [self.forward, self.gradient, *[self.sum] * (len(present) > 1)]
        if is_loss:
            self.both = entry("both", Param("grad_scale", Kind.OPERAND), *results, *gradients)
            self.entries += [self.both, *[self.rescale] * formula.is_linear]
