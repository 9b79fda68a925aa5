"""Scale many arrays in place, so that their norm is at most a limit."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from tvmops import dtypes
from tvmops.arrays import device, overlap, validate
from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.output import check_writable
from tvmops.formats.spec import Entry, Kind, params, sizes, usual
from tvmops.lang.field import Field
from tvmops.lang.graph import Graph, Map, Pieces, Step
from tvmops.lang.vector_math import FORMATS, choose
from tvmops.ops.declaration import NotNegative, between, declare
from tvmops.ops.families import tables
from tvmops.ops.families.list_norm import ENTRIES, Arrays, ListNorm
from tvmops.runtime.places import HOST
from tvmops.tracing.call import Saved

_TINY = 2.0**-64


def _scaled(graph: Graph, x: Field) -> Map:
    """x times ``max_norm / (norm + eps)`` in place, if that is below 1 and the norm is at most ``largest``."""
    real, norm = graph.precision, graph.operand("norm", (), "float64")
    factor = graph.number("max_norm") / (norm + graph.number("eps"))
    # A factor too small for the arithmetic is applied in two parts.
    part = choose(factor < _TINY, _TINY, 1, "float64")
    scaled = x * (factor / part).astype(real) * part.astype(real)
    return Map(x.axes, {"x": graph.result(scaled)}, only_if=(factor < 1) & (norm <= graph.number("largest")))


def _pieces(graph: Graph) -> list[Step]:
    x, stored = graph.piece("x", graph.axes("length"))
    return [Pieces(_scaled(graph, x), stored)]


_OWN = (*params(Kind.NUMBER, "max_norm eps largest"), *params(Kind.OPERAND, "norm"))
_TABLES = tables.entries("clip_by_global_norm_", _OWN, _pieces)
_SCALE = Entry(
    "clip_by_global_norm_",
    "scale",
    (*sizes("size"), *_OWN, *params(Kind.ARRAY, "x")),
    lambda graph: [_scaled(graph, graph.array("x", graph.axes("size")))],
    domain=lambda *_: {"max_norm": ((0, math.inf),), "eps": ((0, sys.float_info.max),)},
    usages=usual(),
)


def _write_back(given: Array, scaled: Array) -> None:
    given = given.host if isinstance(given, device.Mirror) else given
    if given.place is HOST and scaled.place is not HOST:
        on_host = device.scratch(HOST, given.shape, given.dtype)
        device.download(scaled, on_host)
        scaled = on_host
    given.assign(scaled)


class _Clip(ListNorm):
    is_in_place = True

    def prepare(
        self,
        arrays: Arrays,
        max_norm: Annotated[float, between(0, math.inf)],
        p: float = 2.0,
        *,
        eps: NotNegative = 0.0,
    ) -> Inputs:
        """Scale `arrays` in place by ``min(1, max_norm / (norm + eps))``, and return their `global_norm` from before.

        Nothing is written if that factor is 1 or the norm is not finite. On a device, nothing waits for the norm.

        >>> gradients = [np.float32([3, 0]), np.float16([4])]
        >>> float(clip_by_global_norm_(gradients, 2.5)), gradients
        (5.0, [array([1.5, 0. ], dtype=float32), array([2.], dtype=float16)])
        """
        inputs, self.limits = self.checked(arrays, p), (max_norm, eps)
        if self.known:
            return inputs
        for name, given, array in zip(self.inputs, arrays, inputs, strict=True):
            check_writable(self.name, name, given, array, inputs[0])
        if pair := overlap.sharing(inputs):
            # Such an element would be scaled twice.
            came = f"shares memory with {self.inputs[pair[0]]}"
            raise validate.bad_value(self.name, self.inputs[pair[1]], came, "each element once")
        return inputs

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        here, (max_norm, eps), largest = self.here(inputs), self.limits, FORMATS[self.dtype].largest
        result, arrays = self.result(here, out), self.tabled(here)
        exact = self.measure(arrays, result.address)
        if max_norm == math.inf:
            return result.deliver()
        is_written = True
        if inputs and inputs[0].place is HOST:
            norm = device.scratch(HOST, (), "float64")
            _write_back(norm, exact)
            is_written = bool(norm.view() <= largest and max_norm < norm.view() + eps)
        tabled, apart = arrays.launches(_TABLES, lambda dtype: (dtypes.PRECISION[dtype], "general"))
        slots = (max_norm, eps, largest, *exact.operand(()))
        # The arrays that were read last may still be in cache.
        for array in apart[::-1]:
            own = array if array.in_any_order() is not None else device.copy(array)
            self.place.kernel(_SCALE, own.dtype, dtypes.PRECISION[own.dtype])(own.size, *slots, own.in_any_order())
            if is_written and own is not array:
                _write_back(array, own)
        for run, table in tabled:
            run(*table.slots, *slots)
        for array, copy in arrays.copies if is_written else ():
            _write_back(array, copy)
        if is_written and self.known:
            inputs[0].framework.mark_written(self.known[1], inputs[0].place)
        for array in inputs if is_written and not self.known else ():
            array.framework.mark_written([array.owner], array.place)
        return result.deliver()

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        raise AssertionError("an array that requires a gradient is not written")


(clip_by_global_norm_,) = declare("clip_by_global_norm_", _Clip, (_SCALE, *_TABLES.values(), *ENTRIES))
