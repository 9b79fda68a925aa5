"""The kernels that bring an array into another layout or type."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from tvmops import dtypes
from tvmops.arrays.strides import copy_steps
from tvmops.formats.spec import Entry, Form, Kernel, Kind, params, sizes
from tvmops.lang.graph import Copy, Graph, Map, Step
from tvmops.runtime.places import moved

if TYPE_CHECKING:
    from tvmops.arrays.array import Array

_RANK = 6
_AXES = " ".join(f"axis{axis}" for axis in range(_RANK))
_STRIDES = " ".join(f"{array}_axis{axis}" for array in ("source", "destination") for axis in range(_RANK))


def _copy(graph: Graph) -> list[Step]:
    """A copy between any two layouts. The variant names the elements' size."""
    axes = graph.axes(" ".join(name for name in graph.entry.slots() if name.startswith("axis")))
    return [Copy(axes, graph.variant)]


def _convert(graph: Graph) -> list[Step]:
    """An array of any type, in the kernel's type."""
    axes = graph.axes("size")
    return [Map(axes, {"converted": graph.result(graph.operand("values", axes))})]


#: Every operator may need these.
ENTRIES = COPY, CONVERT = (
    Entry(
        "layout",
        "copy",
        (*sizes(_AXES), *params(Kind.INTEGER, _STRIDES), *params(Kind.ARRAY, "source destination")),
        _copy,
        ("uint8", "uint16", "uint32", "uint64"),
        types=("float32",),
        optional_on=("llvm",),
        is_shared=True,
    ),
    Entry(
        "layout",
        "convert",
        (*sizes("size"), *params(Kind.OPERAND, "values"), *params(Kind.ARRAY, "converted")),
        _convert,
        targets=("cuda", "opencl"),
        is_shared=True,
    ),
)


def form(dtype: str) -> Form:
    """The kernel that copies elements of `dtype`."""
    return Form(COPY, "float32", "float32", f"uint{8 * dtypes.ITEMSIZE[dtype]}")


def run(kernel: Kernel, source: Array, destination: Array) -> None:
    """Copy between two arrays of one shape and type, which have elements and a `start`."""
    assert source.start is not None and destination.start is not None
    size, steps = dtypes.ITEMSIZE[source.dtype], copy_steps(source.shape, source.strides, destination.strides)
    looped, steps = steps[:-_RANK], ((1, 0, 0),) * (_RANK - len(steps)) + steps[-_RANK:]
    lengths, *strides = zip(*steps, strict=True)
    slots = [*lengths, *(stride // size for each in strides for stride in each)]
    for indices in itertools.product(*(range(step[0]) for step in looped)):
        distances = (sum(index * step[n] for index, step in zip(indices, looped, strict=True)) for n in (1, 2))
        kernel(*slots, *map(moved, (source.start, destination.start), distances))
