"""How a C program calls an entry: the types and shapes of its arrays, as its compute reads and writes them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from tvmops.compiler.tracing import trace
from tvmops.formats.spec import Entry, Form, KernelSpec
from tvmops.lang.field import Field, constant, reachable
from tvmops.lang.graph import Map, Matmul, Move, Partition, Pieces, Reduce, Scalars
from tvmops.schedules.fields import kind_of, name_of


class Use(NamedTuple):
    """What a kernel does with an array or an operand."""

    dtype: str
    #: The parameters that give its shape.
    axes: tuple[str, ...]
    written: bool
    #: Whether its address may be null only when it is empty.
    required: bool


@functools.cache
def uses(form: Form) -> dict[str, Use]:
    """The arrays and operands that the kernel touches, by name."""
    stores: dict[str, tuple[Field, tuple[str, ...], bool]] = {}
    roots: list[Field] = []
    for step in trace(KernelSpec(*form, "llvm", ""))[1]:
        step = step.step if isinstance(step, Pieces) else step
        if isinstance(step, Partition):
            index, along = constant(0, "int64"), (step.axis.name,)
            stores |= {"order": (index, along, True), "slot": (index, along, True), "kept": (index, (), True)}
        elif isinstance(step, Matmul | Move):
            stores[step.name] = step.store, tuple(axis.name for axis in step.store.axes), True
        elif isinstance(step, Scalars):
            stores |= {name: (field, (), False) for name, field in step.stores.items()}
        else:
            assert isinstance(step, Map | Reduce)
            for name, field in step.stores.items():
                is_whole = isinstance(step, Map) or step.axes[1] in field.axes
                axes = field.axes if kind_of(field) == "cells" else step.axes[:: 1 if is_whole else 2]
                stores[name] = field, tuple(axis.name for axis in axes), False
            roots += [one for one in (*step.sums, step.only_if) if one is not None] if isinstance(step, Map) else ()
    found = {}
    for field in reachable([*roots, *(field for field, _, _ in stores.values())]):
        if field.source and field.source.length:
            # One that has its own size may be NULL only if that is 0.
            length = field.source.length
            found[name_of(field)] = Use(field.dtype, (length,), False, length == f"{name_of(field)}_size")
        elif kind_of(field) in ("array", "operand"):
            found[name_of(field)] = Use(field.dtype, tuple(axis.name for axis in field.axes), False, True)
    found |= {name: Use(f.dtype, axes, True, must or name in found) for name, (f, axes, must) in stores.items()}
    return {param.name: found[param.name] for param in form.entry.params if param.name in found}


class Function(NamedTuple):
    """A function of the C library. It picks one of `variants` by its arguments."""

    entry: Entry
    dtype: str
    precision: str
    #: Those of `variants` that the library holds.
    built: tuple[Form, ...]

    @property
    def variants(self) -> list[Form]:
        return [form for form in self.entry.forms("llvm") if form[:3] == self[:3]]

    @property
    def name(self) -> str:
        return f"tvmops_{self.entry.operator}_{self.entry.step}_{self.dtype}{'_wide' * self.variants[0].is_wide}"


def functions(forms: Iterable[Form]) -> list[Function]:
    """The functions that run these kernels. Those of a shared or optional entry have none: only Python calls them."""
    built = dict.fromkeys(form for form in forms if not (form.entry.is_shared or form.entry.optional_on))
    return [
        Function(*key, tuple(form for form in key[0].forms("llvm") if form in built and form[:3] == key))
        for key in dict.fromkeys(form[:3] for form in built)
    ]
