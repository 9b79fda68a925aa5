"""`Formula`: the graph of a traced formula, with its gradients and what it asks of its arrays."""

from __future__ import annotations

import functools
import hashlib
import math
from dataclasses import dataclass, field, replace

from tvmops.lang import functions
from tvmops.lang.derivatives import LENGTH, Gradient, derive, is_linear
from tvmops.lang.folding import with_known
from tvmops.lang.values import REDUCTIONS, Extent, Value, number, ordered, rewritten, where

#: Of the hash. Bundles store both.
_VERSION = 1
#: The most columns that a loop over rows takes apart itself.
_MOST_CELLS = 8


def array(position: int, extent: Extent) -> Value:
    """The argument at `position`."""
    return Value("array", constant=position, extent=extent)


def is_outside_row(value: Value) -> bool:
    """Whether `value` is the same all along its row."""
    return value.extent is not Extent.ELEMENT


def rows_in(value: Value) -> set[int]:
    """The arrays that a row is computed from, other than through the values that it has for each row."""
    return {v.constant for v in ordered([value], is_outside_row) if v.operation == "array" and not is_outside_row(v)}


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise formula has only `Extent.ELEMENT` arrays."""

    is_rowwise: bool
    #: For each positional parameter. It is None for one that was given as None.
    arrays: tuple[Extent | None, ...]
    #: The options that are run-time numbers.
    numbers: tuple[str, ...]
    written: Value
    #: For each array, as the user wrote it in terms of `upstream`. Without it the gradients are derived.
    manual: tuple[Value | None, ...] | None = None
    #: By position: the arrays that have a fixed number of columns.
    widths: dict[int, int] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        """It covers the operations as they were traced, and no rewriting of them."""
        keys = [None if one is None else one.key.hex() for one in (self.written, *(self.manual or ()))]
        parts = [int(self.is_rowwise), *(one and int(one) for one in self.arrays), *keys, *sorted(self.widths.items())]
        text = " ".join(map(str, parts))
        return f"formula {_VERSION} {hashlib.sha256(text.encode()).hexdigest()[:32]}"

    @property
    def extent(self) -> Extent:
        """That of the result."""
        return max(self.written.extent, Extent.PER_ROW) if self.is_rowwise else Extent.ELEMENT

    @property
    def upstream(self) -> Value:
        return Value("upstream", extent=self.extent)

    @functools.cached_property
    def _as_written(self) -> list[Value]:
        return ordered(one for one in (self.written, *(self.manual or ())) if one is not None)

    @functools.cached_property
    def by_columns(self) -> frozenset[int]:
        """The arrays that are only read as ``x[k]``, each of which has a width of its own."""
        picked = {v.arguments[0].constant for v in self._as_written if v.operation == "pick" and self._is_cell(v)}
        read = [a for v in self._as_written if not self._is_cell(v) for a in v.arguments]
        outputs = [one for one in (self.written, *(self.manual or ())) if one is not None]
        whole = {one.constant for one in (*read, *outputs) if one.operation == "array"}
        whole |= {at for at, one in enumerate(self.manual or ()) if one is not None and rows_in(one)}
        return frozenset(picked - whole)

    @staticmethod
    def _is_cell(value: Value) -> bool:
        return value.operation == "pick" and value.arguments[0].operation == "array"

    @functools.cached_property
    def whole_rows(self) -> list[int]:
        """The arrays that share the length of the formula's row. Without any, that is the first row array's."""
        return [at for at, one in enumerate(self.arrays) if one is Extent.ELEMENT and at not in self.by_columns]

    @functools.cached_property
    def fewest_columns(self) -> dict[int | None, int]:
        """What ``x[k]`` and ``max`` ask of the width of each array `by_columns`, and under None of the row's length."""
        found: dict[int | None, int] = {}
        for value in (value for value in self._as_written if value.operation in ("pick", "max")):
            position, k = value.arguments[0].constant if self._is_cell(value) else None, value.constant or 0
            key = position if position in self.by_columns else None
            found[key] = max(found.get(key, 0), k + 1, -k)
        return found

    @functools.cached_property
    def reduced_rows(self) -> list[set[int]]:
        """For each reduction that would change if its row were repeated: the arrays in that row."""
        counting = (value for value in self._as_written if value.operation in ("sum", "logsumexp", "take", "pick"))
        return [rows for value in counting if (rows := rows_in(value.arguments[0]) - self.by_columns)]

    @functools.cached_property
    def counts_columns(self) -> bool:
        return any(
            value.operation == "column"
            for one in (self.result, *self.gradients)
            if one is not None
            for value in ordered([one])
        )

    @functools.cached_property
    def exponents(self) -> list[str]:
        """The options that something with axes is raised to."""
        powers = (v for v in self._as_written if v.operation == "**" and v.extent is not Extent.SINGLE)
        return sorted({v.arguments[1].constant for v in powers if v.arguments[1].operation == "number"})

    @functools.cached_property
    def with_squares(self) -> Formula:
        """The formula for when all its `exponents` are 2, which takes no logarithm for them."""

        def known(leaf: Value) -> float | None:
            return 2 if leaf.operation == "number" and leaf.constant in self.exponents else None

        manual = self.manual and tuple(None if one is None else with_known(one, known) for one in self.manual)
        return replace(self, written=with_known(self.written, known), manual=manual)

    @functools.cached_property
    def is_of_cells(self) -> bool:
        """Whether it reads nothing along a row but the columns of narrow arrays of a fixed width, as for boxes."""
        found = ordered(one for one in (self.result, *self.gradients) if one is not None)
        is_plain = self.extent is Extent.PER_ROW and not any(value.operation in REDUCTIONS for value in found)
        are_narrow = all(0 < self.widths.get(at, 0) <= _MOST_CELLS for at in self.by_columns)
        return is_plain and are_narrow and bool(self.by_columns) and not self.whole_rows

    def _expanded(self, value: Value) -> Value:
        if value.operation not in ("logsumexp", "take", "pick"):
            return value
        row = value.arguments[0]
        if value.operation == "logsumexp":
            peak = Value("peak", (row,))
            return functions.log(Value("sum", (functions.exp(row - peak),))) + peak
        if self._is_cell(value) and row.constant in self.by_columns:
            return Value("cell", constant=(row.constant, value.constant), extent=Extent.PER_ROW)
        index = (
            value.arguments[1] if value.operation == "take" else value.constant + (LENGTH if value.constant < 0 else 0)
        )
        is_hot = Value("column", extent=Extent.ELEMENT) == index
        taken = Value("sum", (where(is_hot, row, 0),))
        return where(Value("sum", (number(is_hot),)) > 0, taken, math.nan) if value.operation == "take" else taken

    @functools.cached_property
    def result(self) -> Value:
        """In the operations that kernels and NumPy know. A column of an array `by_columns` is a leaf, a "cell"."""
        return rewritten(self.written, self._expanded)

    def derived(self, upstream: Gradient) -> tuple[Value | None, ...]:
        """The derived gradient of each array. That of one `by_columns` has a "column" of its own."""
        found = derive(self.result, upstream)
        cells = [value for value in ordered([self.result]) if value.operation == "cell" and value.key in found]

        def of(position: int, extent: Extent) -> Value:
            if position not in self.by_columns:
                return found.get(array(position, extent).key, Gradient(number(0))).applied()
            column, gradient = Value("column", constant=position, extent=Extent.ELEMENT), None
            for cell in (cell for cell in cells if cell.constant[0] == position):
                index = cell.constant[1] + (Value("length", constant=position) if cell.constant[1] < 0 else 0)
                term = where(column == index, found[cell.key].applied(), 0)
                gradient = term if gradient is None else gradient + term
            return number(0) if gradient is None else gradient

        return tuple(None if extent is None else of(position, extent) for position, extent in enumerate(self.arrays))

    def gradients_for(self, upstream: Gradient) -> tuple[Value | None, ...]:
        """The manual gradients if there are any, and else the derived ones."""
        if self.manual is None:
            return self.derived(upstream)

        def silenced(value: Value) -> Value:
            """An element without weight adds nothing to a sum of shares of the upstream gradient, even if NaN."""
            if value.operation not in ("sum", "mean") or not is_linear(terms := value.arguments[0], self.upstream):
                return value
            inner = (one for one in ordered([terms]) if one.operation in REDUCTIONS)
            is_own = not any(leaf.operation == "upstream" for leaf in ordered(inner))
            return Value(value.operation, (Gradient(terms, upstream.conditions).applied(),)) if is_own else value

        def of(position: int, written: Value) -> Value:
            written = rewritten(written, silenced) if self.extent is Extent.ELEMENT else written
            gradient = rewritten(written, lambda v: upstream.value if v.operation == "upstream" else self._expanded(v))
            if position in self.by_columns:
                own = Value("column", constant=position, extent=Extent.ELEMENT)
                gradient = rewritten(gradient, lambda v: own if v.operation == "column" else v, is_outside_row)
            extent = self.arrays[position] or Extent.SINGLE
            limit = Extent.PER_ROW if position in self.by_columns else extent
            # Along a row, one element's weight of 0 does not silence what the others give to its gradient.
            is_mixed = self.is_rowwise and any(v.operation in REDUCTIONS for v in ordered([gradient]))
            limit = min(limit, Extent.PER_ROW) if is_mixed else limit
            return Gradient(gradient, tuple(test for test in upstream.conditions if test.extent <= limit)).applied()

        return tuple(None if one is None else of(position, one) for position, one in enumerate(self.manual))

    @functools.cached_property
    def gradients(self) -> tuple[Value | None, ...]:
        """For a plain `upstream`."""
        return self.gradients_for(Gradient(self.upstream))

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether the gradients may be scaled in place of `upstream`."""
        return self.manual is None or all(one is None or is_linear(one, self.upstream) for one in self.gradients)
