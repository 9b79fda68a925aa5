"""Find two of many arrays that share an element. Strided arrays may interleave without sharing any."""

from __future__ import annotations

import itertools
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmops import dtypes
from tvmops.arrays.array import Array

#: Comparing two arrays' strides takes about as long as marking this many elements.
_PAIR_COST = 200


class _Extent(NamedTuple):
    space: int
    low: int
    high: int
    number: int


def _groups(arrays: Sequence[Array]) -> Iterator[list[_Extent]]:
    """The runs of two or more arrays that reach into each other."""
    group: list[_Extent] = []
    end = 0
    for extent in sorted(_Extent(*array.span(), number) for number, array in enumerate(arrays) if array.size):
        if not group or extent.space != group[0].space or extent.low >= end:
            if len(group) > 1:
                yield group
            group, end = [], extent.high
        group.append(extent)
        end = max(end, extent.high)
    if len(group) > 1:
        yield group


def _outline(array: Array, low: int) -> Any:
    """A NumPy array that covers the bytes which `array` does, on any device. Its elements must never be read."""
    layout = {
        "shape": array.shape,
        "strides": (*map(abs, array.strides),),
        "typestr": f"|V{dtypes.ITEMSIZE[array.dtype]}",
    }
    # NumPy takes no address of 0, which an offset into an OpenCL buffer may be.
    return np.asarray(types.SimpleNamespace(__array_interface__={"version": 3, "data": (low + 16, True), **layout}))


def _first_to_meet_another(outlines: list[Any], group: list[_Extent]) -> int | None:
    """The position of the first array that covers what an earlier one does, found by marking each element."""
    lengths = (size for one in outlines for size in (one.itemsize, *one.strides))
    unit = math.gcd(*lengths, *(extent.low - group[0].low for extent in group))
    marks = np.zeros((max(extent.high for extent in group) - group[0].low) // unit, bool)
    for position, (one, extent) in enumerate(zip(outlines, group, strict=True)):
        shape, strides = (*one.shape, one.itemsize // unit), (*(stride // unit for stride in one.strides), 1)
        own = np.ndarray(shape, bool, marks, (extent.low - group[0].low) // unit, strides)
        if own.any():
            return position
        own[...] = True
    return None


def sharing(arrays: Sequence[Array]) -> tuple[int, int] | None:
    """The numbers of two arrays that share an element, the lower first. The time is at most that of reading them."""
    for group in _groups(arrays):
        outlines = [_outline(arrays[extent.number], extent.low) for extent in group]
        pairs: Iterator[tuple[int, int]] = itertools.combinations(range(len(group)), 2)
        if math.comb(len(group), 2) * _PAIR_COST > sum(one.size for one in outlines):
            later = _first_to_meet_another(outlines, group) or 0
            pairs = zip(range(later), itertools.repeat(later))
        for one, other in pairs:
            if np.shares_memory(outlines[one], outlines[other]):
                numbers = group[one].number, group[other].number
                return min(numbers), max(numbers)
    return None
