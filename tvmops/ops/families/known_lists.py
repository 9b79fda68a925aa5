"""Prepared calls on lists. A model's gradients come again at every step, and only their addresses may have changed."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmops import dtypes
from tvmops.arrays import adapters
from tvmops.arrays.array import Array
from tvmops.arrays.context import LOW_ADDRESS, libraries
from tvmops.ops.families.tables import Tabled
from tvmops.runtime import kernels
from tvmops.tracing import prepared


class _KnownList:
    """A list that has passed its checks. It holds none of the arrays."""

    def __init__(
        self, given: Sequence[Any], arrays: Sequence[Array], tabled: Tabled, dtype: str, is_written: bool
    ) -> None:
        self._library, self._dtype, self._is_written = libraries[type(given[0])], dtype, is_written
        self._holds, self._tabled = self._library.guard(given), tabled.without_arrays()
        self._addresses = list(map(self._library.address, given))
        self._sizes = np.array([dtypes.ITEMSIZE[one.dtype] for one in arrays])
        self._starts = np.array(self._addresses)
        #: Where each array begins and ends, from its first element.
        self._reaches = np.array([one.span()[1:] for one in arrays]) - self._starts[:, None]

    def _may_lie_at(self, given: Sequence[Any], starts: Any) -> bool:
        """Arrays that are written must not have come to share memory."""
        if (starts % self._sizes).any() or (starts.min() < LOW_ADDRESS and any(map(self._library.is_missing, given))):
            return False
        if not self._is_written or (starts - self._starts == starts[0] - self._starts[0]).all():
            return True
        spans = starts[:, None] + self._reaches
        spans = spans[spans[:, 0].argsort()]
        return bool((spans[1:, 0] >= spans[:-1, 1]).all())

    def __call__(self, given: Sequence[Any]) -> tuple[Tabled, str] | None:
        if not self._holds(*given):
            return None
        addresses = list(map(self._library.address, given))
        starts = self._starts if addresses == self._addresses else np.array(addresses)
        if starts is not self._starts and not self._may_lie_at(given, starts):
            return None
        return self._tabled.moved(starts, lambda at: adapters.wrap("", "", given[at])), self._dtype


class Lookup:
    """One call's look at the memo."""

    def __init__(self, given: Sequence[Any], is_written: bool) -> None:
        self._given, self._is_written = given, is_written
        is_plain = len(given) > 1 and type(given[0]) in libraries and not kernels.interceptor.get()
        self._memo = None
        # Lists whose shapes change mostly differ at an end, and are then not compared with those that are known.
        if is_plain and type(given[-1]) in libraries:
            with contextlib.suppress(RuntimeError):
                self._memo = prepared.memo_of(("list", len(given), is_written, given[0].shape, given[-1].shape))

    def find(self) -> tuple[Tabled, str] | None:
        """The tables and the type of the norm, if the list is known."""
        return next(filter(None, (known(self._given) for known in (self._memo.replays if self._memo else ()))), None)

    def learn(self, arrays: Sequence[Array], tabled: Tabled, dtype: str) -> None:
        """Note a list that has passed its checks, and is on the host or on CUDA."""
        if self._memo and self._memo.is_due() and not tabled.copies:
            kinds = {libraries.get(type(one)) for one in self._given}
            if len(kinds) == 1 and all(one.size and one.start and not one.tracked for one in arrays):
                self._memo.replays += (_KnownList(self._given, arrays, tabled, dtype, self._is_written),)
