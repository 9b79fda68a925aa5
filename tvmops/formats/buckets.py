"""Buckets: fixed ranges of an entry's sizes. Tuned knobs belong to one, so they serve nearby shapes too."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tvmops.formats.spec import Entry, Kernel

#: Stands for the product of an entry's sizes.
PRODUCT = "product"
#: Where the ranges start: for one size among several, and for the product.
_SIZE_STARTS, _PRODUCT_STARTS = (0, 2, 17, 128), (0, 1 << 16, 1 << 21, 1 << 27)
_REMEMBERED_SHAPES = 4096


class Range(NamedTuple):
    """The values of a size from `start` up to but not including `stop`, which is None for no limit."""

    size: str
    start: int
    stop: int | None


#: All of its ranges must hold. One without any takes every shape.
Bucket = tuple[Range, ...]


def _range(size: str, value: int, starts: tuple[int, ...]) -> Range:
    after = bisect.bisect(starts, value)
    return Range(size, starts[after - 1], starts[after] if after < len(starts) else None)


def bucket_of(sizes: Mapping[str, int]) -> Bucket:
    """The bucket of a launch."""
    own = [_range(name, value, _SIZE_STARTS) for name, value in sorted(sizes.items())] if len(sizes) > 1 else []
    return (*own, _range(PRODUCT, math.prod(sizes.values()), _PRODUCT_STARTS))


def holds(bucket: Bucket, sizes: Mapping[str, int]) -> bool:
    """Whether a launch of these sizes lies in `bucket`."""
    values = {**sizes, PRODUCT: math.prod(sizes.values())}
    return all(start <= values[size] and (stop is None or values[size] < stop) for size, start, stop in bucket)


def dispatch(entry: Entry, choices: Sequence[tuple[Bucket, Callable[[], Kernel]]], has_stream: bool) -> Kernel:
    """A kernel that runs the first choice whose bucket holds. Each is loaded when a launch first needs it.

    Where there are several, its attribute ``chosen`` gives the one for some slots.
    """
    if len(choices) == 1:
        return choices[0][1]()
    loaders = [(bucket, functools.cache(load)) for bucket, load in choices]
    where = slice(has_stream, has_stream + len(entry.sizes))
    known: dict[tuple[int, ...], Kernel] = {}

    def choose(values: tuple[int, ...]) -> Kernel:
        if len(known) >= _REMEMBERED_SHAPES:
            known.clear()
        sizes = dict(zip(entry.sizes, values, strict=True))
        kernel = known[values] = next(load for bucket, load in loaders if holds(bucket, sizes))()
        return kernel

    def call(*slots: Any) -> int:
        return (known.get(slots[where]) or choose(slots[where]))(*slots)

    call.chosen = lambda slots: choose(slots[where])  # type: ignore[attr-defined]
    return call
