"""What a compute reads (`Graph`), its reductions, and what it returns: steps, one for each loop pattern."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tvmops.formats.plan import Size
from tvmops.formats.spec import KernelSpec, Usage
from tvmops.lang.field import Axis, Field, Online, Source, constant, reachable, where
from tvmops.lang.storage import decode, encode, stored_as

Axes: TypeAlias = tuple[Axis, ...]
#: For some axes of a step: an int64 without axes, which says how many positions count. A device neither reads nor
#: writes the others, and so saves work by a number that the host never sees. On the host, they must all count.
Limits: TypeAlias = dict[Axis, Field]
#: For `Pieces`: the elements in a whole piece, and the int64 columns of a table in memory. A stride is in elements.
PIECE, TABLE_COLUMNS = 32768, ("address", "size", "stride", "first_piece")
#: For `Reduce.folds`.
FOLD, LONGEST_FOLDED = 16, 16384
#: The arrays of a table in a kernel's arguments. Every OpenCL device has room for 1,024 bytes of those.
MOST_ARGUMENT_ARRAYS = 32
#: The same for CUDA, which has room for 32,764 bytes. A launch takes longer with each, and these fill 6 KiB.
MOST_PACKED_ARRAYS = 384


def placeholder(axes: Axes, dtype: str, source: Source) -> Field:
    """A field whose elements a schedule supplies."""
    return Field(dtype, axes, source=source)


class Graph:
    """The parameters of one kernel, as fields. With a `usage`, they are those of its calls alone."""

    def __init__(self, spec: KernelSpec, usage: Usage | None = None) -> None:
        self.is_lean, self.usage = usage is not None, usage or Usage()
        self.entry, self.dtype, self.precision, self.variant = spec.entry, spec.dtype, spec.precision, spec.variant
        #: Whether a step may end the call with a status. Reading one back would stall a device.
        self.can_refuse = self.is_for_cpu = spec.target == "llvm"
        self.temporaries: dict[str, Field] = {}

    def axes(self, names: str) -> Axes:
        """New axes, with the integer parameters `names` as their extents."""
        return tuple(Axis(name) for name in names.split())

    def integer(self, name: str) -> Field:
        """An int64 parameter."""
        return placeholder((), "int64", Source("scalar", name))

    def number(self, name: str) -> Field:
        """A float64 parameter."""
        return placeholder((), "float64", Source("scalar", name))

    def wanted(self, name: str) -> Field:
        """Whether the caller has given an address for the result `name`."""
        return constant(False, "bool") if self.lacks(name) else placeholder((), "bool", Source("wanted", name))

    def lacks(self, name: str) -> bool:
        """Whether the array `name` is known to have the address 0."""
        return name in self.usage.absent

    def array(self, name: str, axes: Axes, dtype: str | None = None) -> Field:
        """An array of `dtype`; by default one of the kernel's type, in the type of its arithmetic."""
        if dtype:
            return placeholder(axes, dtype, Source("array", name))
        return self.floats(name, axes, self.dtype)

    def floats(self, name: str, axes: Axes, dtype: str) -> Field:
        """An array of any float type, in the type of the arithmetic."""
        return decode(placeholder(axes, stored_as(dtype), Source("array", name, holds=dtype)), dtype, self.precision)

    def piece(self, name: str, axes: Axes) -> tuple[Field, Field]:
        """For `Pieces`: an array of the kernel's type as `array` gives it, and as it is stored."""
        stored = self.array(name, axes, stored_as(self.dtype))
        return decode(stored, self.dtype, self.precision), stored

    def temporary(self, name: str, axes: Axes, dtype: str) -> Field:
        """An array in the workspace, which an earlier step stores under this name."""
        self.temporaries[name] = array = self.array(name, axes, dtype)
        return array

    def column(self, name: str, axis: Axis, default: float) -> Field:
        """For a `Reduce`: an array along its middle axis in the type of the arithmetic, or `default` at address 0."""
        if self.lacks(name):
            return constant(default, self.precision).over((axis,))
        return placeholder((axis,), self.precision, Source("column", name, length=axis.name, default=default))

    def operand(self, name: str, axes: Axes, dtype: str | None = None) -> Field:
        """An operand, broadcast to `axes` and converted to `dtype`, by default the type of the arithmetic."""
        return placeholder(() if name in self.usage.single else axes, dtype or self.precision, Source("operand", name))

    def table(self, name: str, index: Field, default: float, axis: Axis | None = None, dtype: str = "") -> Field:
        """``name[index]``, for an array of `dtype` or else in the type of the arithmetic, and `default` outside it.

        It has ``<name>_size`` entries. With `axis` it has one for each position of that, or none at address 0.
        """
        if self.lacks(name):
            return constant(default, dtype or self.precision)
        length = axis.name if axis else f"{name}_size"
        size = where(self.wanted(name), self.integer(length), 0) if axis else self.integer(length)
        inside = (index >= 0) & (index < size)
        source = Source("table", name, None, length, default)
        return Field(dtype or self.precision, index.axes, "", (index, inside, size), source)

    def result(self, value: Field, may_flush: bool = False) -> Field:
        """`value` as an array of the kernel's type stores it. A step that flushes subnormal numbers `may_flush`."""
        return encode(value, self.dtype, may_flush)


def position(axis: Axis) -> Field:
    """The index along `axis`, as int32."""
    return placeholder((axis,), "int32", Source("index"))


def cell(operand: Field, column: int, width: int) -> Field:
    """For a `Map` over rows: one column of an operand that has `width` of them."""
    return Field(operand.dtype, operand.axes[:1], "", (operand,), Source("cell", cell=(column, width)))


def cells(columns: Sequence[Field], axis: Axis) -> Field:
    """For a `Map` over rows to store: the array that has these `columns` along `axis`."""
    return Field(columns[0].dtype, (*columns[0].axes, axis), "", tuple(columns), Source("cells"))


def _reduce(source: Source, dtype: str, inputs: tuple[Field, ...], over: Axes) -> Field:
    axes = tuple(dict.fromkeys(axis for value in inputs for axis in value.axes if axis not in over))
    return Field(dtype, axes, "", inputs, source)


def total(value: Field, over: Axes | None = None, needed: Field | None = None) -> Field:
    """The float64 sum over some axes, by default all. A term passes at most 24 additions in its own type."""
    return _reduce(Source("sum", needed=needed), "float64", (value,), over or value.axes)


def largest(value: Field, over: Axes, needed: Field | None = None) -> Field:
    """The maximum of unsigned integers over some axes."""
    return _reduce(Source("max", needed=needed), value.dtype, (value,), over)


def running_peak(value: Field, over: Axes) -> Field:
    """For a lean kernel: the maximum of the numbers that are not NaN, but at least the lowest finite one."""
    return _reduce(Source("peak"), value.dtype, (value,), over)


def online(reduction: Field, rule: Online, *reads: Field) -> Field:
    """A sum or a maximum that needs no pass of its own, if its peak is a running one. The rule `reads` others."""
    assert reduction.source
    if not (rule.peak.source and rule.peak.source.kind == "peak"):
        return reduction
    source = replace(reduction.source, online=rule)
    return Field(reduction.dtype, reduction.axes, "", (*reduction.inputs, *reads), source)


def product(left: Field, right: Field) -> Field:
    """The matrix product over the axis that `left` ends with and `right` starts with."""
    return _reduce(Source("product"), left.dtype, (left, right), left.axes[1:])


@dataclass(frozen=True)
class Shortcut:
    """Cheaper formulas for the stores of a step and for the terms of its sums. They hold wherever no doubt does.

    A lean kernel also doubts a sum that is not finite.
    """

    stores: dict[str, Field]
    terms: tuple[Field, ...]
    doubts: tuple[Field, ...]


@dataclass(frozen=True)
class Map:
    """Visit each element of one axis, or of rows and columns: write `stores` and add up `sums`.

    Stores are named by their array parameters, and one whose address is 0 is left out. Later steps may read the sums.
    """

    axes: Axes
    stores: dict[str, Field] = field(default_factory=dict)
    sums: tuple[Field, ...] = ()
    #: Where this is 0 the step is skipped, and its sums are 0.
    when: Size = 1
    flush_subnormals: bool = False
    #: Where this is false, it writes nothing, and its sums are 0.
    only_if: Field | None = None
    #: A schedule may try this first.
    shortcut: Shortcut | None = None


@dataclass(frozen=True)
class Scalars:
    """Write single values. Where `require` is false, end the call with status 1 instead: see `Graph.can_refuse`."""

    stores: dict[str, Field] = field(default_factory=dict)
    require: Field | None = None


@dataclass(frozen=True)
class Reduce:
    """Write `stores`, which depend on reductions over the second of `axes`.

    There are three axes, or only rows and their length. Only in the second form may it read operands that have axes.

    A store, and an array that is read, has one value for each element or one for each result. Elements are written
    last, so they may take the place of an input.
    """

    axes: Axes
    stores: dict[str, Field]
    flush_subnormals: bool = False
    #: For some stores over rows: an integer parameter. Where that is not 0, each `FOLD` rows are added up and stored as
    #: one. Only a CPU does so, and only for rows of at most `LONGEST_FOLDED` elements.
    folds: dict[str, str] = field(default_factory=dict)
    #: For the first two axes. A row beyond its limit has the results of an empty one.
    limits: Limits = field(default_factory=dict)
    #: As for a `Matmul`. Such a step has two axes, and reads no operand that has any.
    is_steady: bool = False
    #: In a lean kernel: sums over all results, as a `Map` has them.
    sums: tuple[Field, ...] = ()
    #: On a CPU: for the stores that have one value for each result.
    shortcut: Shortcut | None = None


@dataclass(frozen=True)
class Matmul:
    """Write `store` to the array `name`. It is an elementwise function of a `product`, of that array, and of arrays
    with one value for each column.

    Each factor is an array ``a`` of `Graph.floats`, in any type that is no wider than the arithmetic. The integer
    parameter ``a_transposed`` says that it is column-major.
    """

    name: str
    store: Field
    #: Whether a row of the result has the same bits whatever rows come with it, and under any knobs.
    is_steady: bool = False
    #: For the rows and the depth.
    limits: Limits = field(default_factory=dict)

    @functools.cached_property
    def product(self) -> Field:
        (found,) = (field for field in reachable([self.store]) if field.source and field.source.kind == "product")
        return found

    @property
    def factor_types(self) -> set[str]:
        """The float types that the factors are stored in."""
        return {field.source.holds for field in reachable(self.product.inputs) if field.source}

    @property
    def multiplies_bfloat16(self) -> bool:
        return (self.factor_types, self.product.dtype) == ({"bfloat16"}, "float32")


@dataclass(frozen=True)
class Copy:
    """Copy elements of `dtype` from the array ``source`` to the array ``destination``.

    Each array ``a`` has the integer parameter ``a_<axis>`` for each of `axes`: its stride in elements, of any sign.
    """

    axes: Axes
    dtype: str


@dataclass(frozen=True)
class Pieces:
    """Run `step` on each piece of many arrays, which take turns as its `array`. Its last axis is the piece.

    The step is a `Map` without sums, or a `Reduce` with a row and a result for each of the entry's ``pieces``. A CPU
    finds the arrays in ``table``, which has ``arrays`` rows. OpenCL has the parameters ``<name>0``, ``size0`` and so
    on. CUDA has the integers ``start0``, ``end0`` and so on: an array's address, and where it would end if all lay in a
    row and each began with a new piece.
    """

    step: Map | Reduce
    array: Field


@dataclass(frozen=True)
class Partition:
    """Sort the positions along `axis` into those whose int32 in the array `flags` is not negative, and then the rest.

    Each group keeps its order. It writes three int64 arrays: ``order`` has the positions, ``slot`` the place of each in
    that, or -1 for the rest, and ``kept`` the size of the first group.
    """

    axis: Axis
    flags: str


@dataclass(frozen=True)
class Move:
    """Write rows of `store`, an elementwise function of one array, to the array `name`.

    Row i comes from that array's row ``order[i]``, where ``order`` is an int64 array. If it `scatters`, it comes from
    row i and goes to row ``order[i]``. From the row `limit` on, zeros are written and nothing is read.
    """

    axes: Axes
    name: str
    store: Field
    limit: Field
    scatters: bool = False


Step: TypeAlias = Map | Scalars | Reduce | Matmul | Copy | Pieces | Partition | Move
