"""What `global_norm` and clipping share: one norm over a list of arrays."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

from tvmops.arrays import adapters, device, validate
from tvmops.arrays.array import Array, Inputs, on_host
from tvmops.arrays.output import Output
from tvmops.formats.spec import Kind, params
from tvmops.lang.graph import Graph, Pieces, Reduce, Step
from tvmops.ops.declaration import Takes
from tvmops.ops.families import norms, tables
from tvmops.ops.families.known_lists import Lookup
from tvmops.runtime.places import Address, moved
from tvmops.tracing import shards
from tvmops.tracing.call import Call
from tvmops.tracing.functions import Role

_NOTHING = on_host((0,), "float32")


def _as_list(function: str, name: str, arrays: Any) -> list[Any]:
    if adapters.is_array(arrays):
        return [arrays]
    if not isinstance(arrays, Iterable) or isinstance(arrays, str | dict):
        raise validate.bad_type(function, name, f"is {type(arrays).__name__} {arrays!r:.40}", "a list of arrays")
    return list(arrays)


#: Several arrays, or a single one.
Arrays: TypeAlias = Annotated[list[Any], Takes(Role.LIST, _as_list)]


def _pieces(graph: Graph) -> list[Step]:
    """The float64 norm of each piece."""
    axes = graph.axes("pieces length")
    x, stored = graph.piece("x", axes)
    return [Pieces(Reduce(axes, {"exact": norms.reduction(graph, x).stores["exact"]}), stored)]


_OWN = (*params(Kind.NUMBER, "p"), *params(Kind.ARRAY, "exact"))
_TABLES = tables.entries("global_norm", _OWN, _pieces, variants=norms.VARIANTS, wide_variants=norms.WIDE)
ENTRIES = (*_TABLES.values(), norms.FORWARD, norms.SETTLE)


@functools.lru_cache(maxsize=16)
def _names(count: int) -> tuple[str, ...]:
    return tuple(f"arrays[{number}]" for number in range(count))


class ListNorm(Call):
    """The norms of the arrays, or of their pieces, meet on their device."""

    #: For a list that is known: its tables, and the user's arrays. Only the first of them is then among the inputs.
    known: tuple[tables.Tabled, list[Any]] | None = None
    sharding = "lists"
    _lookup: Lookup | None = None

    def checked(self, arrays: list[Any], p: float) -> list[Array]:
        """The inputs."""
        self._shards = shards.of_list.get()
        lookup = Lookup(arrays, self.is_in_place) if self.target is None else None
        if lookup and (found := lookup.find()):
            self.p, self.inputs, self.dtype, self.known = p, _names(1), found[1], (found[0], arrays)
            self.place = found[0].place
            return [adapters.wrap(self.name, self.inputs[0], arrays[0])]
        name, self.p, self.differentiable, self.inputs = self.name, p, len(arrays), _names(len(arrays))
        given = [validate.floats(name, key, value) for key, value in zip(self.inputs, arrays, strict=True)]
        if p < 0 and not self._shards and not any(array.size for array in given):
            raise validate.bad_value(name, "arrays", "has no elements", "some, as p < 0")
        first = given[0] if given else _NOTHING
        widest = next((array for array in given if array.dtype == "float64"), first)
        self.dtype = "float64" if widest.dtype == "float64" else "float32"
        self.locate("arrays[0]", first)
        if widest is not first:
            validate.place(name, self.place.device.target, self.inputs[given.index(widest)], widest)
        # A call that autograd keeps must not hold its arrays.
        self._lookup = lookup if not any(array.tracked for array in given) else None
        return given

    def tabled(self, arrays: Inputs) -> tables.Tabled:
        """The tables of inputs that are `here`, once all checks have passed."""
        if self.known:
            return self.known[0]
        found = tables.Tabled(self.place, arrays)
        if self._lookup:
            self._lookup.learn(arrays, found, self.dtype)
        return found

    def result(self, arrays: Inputs, out: Any) -> Output:
        """Where the norm of arrays that are `here` goes."""
        if self.known and out is not None:
            arrays = [adapters.wrap(self.name, "arrays", one) for one in self.known[1]]
        like = arrays[0] if arrays else device.take(self.place, _NOTHING)
        return Output(self.name, like, (), self.dtype, out, arrays)

    def _norms(self, arrays: tables.Tabled) -> Array:
        """The float64 norm of each piece of the arrays."""
        tabled, apart = arrays.launches(_TABLES, lambda dtype: norms.power_of(self.p, dtype)[:0:-1])
        each = device.scratch(self.place, (sum(table.pieces for _, table in tabled) + len(apart),), "float64")
        start = each.contiguous()
        for run, table in tabled:
            run(*table.slots, norms.power_of(self.p, table.dtype).p, start)
            start = moved(start, 8 * table.pieces)
        for number, array in enumerate(apart):
            p, variant, precision = norms.power_of(self.p, array.dtype)
            run = self.place.kernel(norms.FORWARD, array.dtype, precision, variant)
            own = array if array.in_any_order() is not None else device.copy(array)
            run(1, own.size, 1, p, own.in_any_order(), 0, 0, moved(start, 8 * number))
        return each

    def measure(self, arrays: tables.Tabled, rounded: Address, exact: Array | None = None) -> Array:
        """Write the norm, and return the float64 one."""
        each = self.take("arrays", self._shards.norms(self.p)) if self._shards else self._norms(arrays)
        exact = exact or device.scratch(self.place, (), "float64")
        # Counts of non-zeros add up.
        p, variant, _ = norms.power_of(self.p or 1.0, "float64")
        run = self.place.kernel(norms.FORWARD, "float64", "float64", variant)
        run(1, each.size, 1, p, each.contiguous(), 0, 0, exact.address)
        self.place.kernel(norms.SETTLE, self.dtype, self.dtype)(1, *exact.operand(()), rounded, 0)
        return exact
