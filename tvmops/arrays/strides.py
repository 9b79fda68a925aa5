"""The arithmetic of strides, which are in bytes."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]
#: The length of an axis, and its strides in a source and in a destination.
Step: TypeAlias = tuple[int, int, int]


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape, itemsize: int) -> Shape:
    """The strides of a contiguous array."""
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=itemsize))[::-1] if shape else ()


def is_row_major(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether such an array is contiguous."""
    pairs = zip(shape, strides, row_major(shape, itemsize), strict=True)
    return 0 in shape or all(length == 1 or stride == dense for length, stride, dense in pairs)


def permuted(values: Shape, order: Shape) -> Shape:
    """A shape or strides, with the axes in `order`."""
    return tuple(values[axis] for axis in order)


@functools.lru_cache(maxsize=1024)
def memory_order(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    """The order of the axes in which such an array is contiguous, if there is one. Axes of length 1 stay in place."""
    longer = iter(sorted((axis for axis, length in enumerate(shape) if length != 1), key=lambda axis: -strides[axis]))
    order = tuple(axis if length == 1 else next(longer) for axis, length in enumerate(shape))
    return order if is_row_major(permuted(shape, order), permuted(strides, order), itemsize) else None


def keeps_order(order: Shape, axes: Shape, shape: Shape) -> bool:
    """Whether those of `axes` that are longer than 1 follow each other in `order` as they do in `shape`."""
    found = [axis for axis in order if axis in axes and shape[axis] != 1]
    return found == sorted(found)


@functools.lru_cache(maxsize=1024)
def copy_steps(shape: Shape, source: Shape, destination: Shape) -> tuple[Step, ...]:
    """The fewest loops that copy an array, the outermost first.

    The last moves least in the destination. If another moves less in the source, it comes just before.
    """
    steps: list[Step] = []
    for step in sorted(zip(shape, source, destination, strict=True), key=lambda step: -abs(step[2])):
        if steps and steps[-1][1:] == (step[0] * step[1], step[0] * step[2]):
            steps[-1] = (steps[-1][0] * step[0], *step[1:])
        elif step[0] > 1:
            steps.append(step)
    nearest = min((step for step in steps if step[1]), key=lambda step: abs(step[1]), default=None)
    if nearest and nearest is not steps[-1]:
        steps.remove(nearest)
        steps.insert(-1, nearest)
    return tuple(steps)


@functools.lru_cache(maxsize=1024)
def one_stride(shape: Shape, strides: Shape) -> int:
    """The stride that leads through all elements from the first, as in a column of a matrix. 0 if there is none."""
    steps = copy_steps(shape, strides, strides)
    return steps[0][1] if len(steps) == 1 else 0
