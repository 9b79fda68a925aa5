"""Scale many arrays in place, so that their norm is at most a limit."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tvmops import dtypes
from tvmops.frameworks import device
from tvmops.frameworks.array import Array
from tvmops.frameworks.public import public
from tvmops.ops import checks, overlap
from tvmops.ops import global_norm as norm_of_all
from tvmops.ops import p_norm as norms
from tvmops.ops.output import check_writable
from tvmops.runtime.places import HOST
from tvmops.runtime.spec import Entry, Kind, params, sizes

_NUMBERS = params(Kind.NUMBER, "max_norm eps largest")
_SCALE = Entry(
    "clip_by_global_norm_",
    "scale",
    (*sizes("size"), *_NUMBERS, *params(Kind.OPERAND, "norm"), *params(Kind.ARRAY, "x")),
    domain=lambda *_: {"max_norm": ((0, math.inf),), "eps": ((0, sys.float_info.max),)},
)
ENTRIES = _SCALE, norms.FORWARD, norms.SETTLE


def _write_back(given: Array, scaled: Array) -> None:
    if given.place is HOST and scaled.place is not HOST:
        on_host = device.scratch(HOST, given.shape, given.dtype)
        device.download(scaled, on_host)
        scaled = on_host
    given.assign(scaled)


@public
def clip_by_global_norm_(
    arrays: Iterable[Any],
    max_norm: float,
    p: float = 2.0,
    *,
    eps: float = 0.0,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """Scale `arrays` in place by ``min(1, max_norm / (norm + eps))``, and return their `global_norm` from before.

    Nothing is written if that factor is 1 or the norm is not finite. On a device, nothing waits for the norm.

    >>> gradients = [np.float32([3, 0]), np.float16([4])]
    >>> float(clip_by_global_norm_(gradients, 2.5)), gradients
    (5.0, [array([1.5, 0. ], dtype=float32), array([2.], dtype=float16)])
    """
    call, name = norm_of_all.Norms(), "clip_by_global_norm_"
    originals = norm_of_all.as_list(name, arrays)
    inputs = call.prepare(name, originals, p, target)
    limits = checks.number(name, "max_norm", max_norm, 0), checks.number(name, "eps", eps, 0, sys.float_info.max)
    for argument, original, array in zip(call.inputs, originals, inputs, strict=True):
        check_writable(name, argument, original, array, inputs[0])
    if pair := overlap.sharing(inputs):
        # Such an element would be scaled twice.
        raise checks.bad_value(
            name, call.inputs[pair[1]], f"shares memory with {call.inputs[pair[0]]}", "each element once"
        )
    here, largest = call.here(inputs), float(np.finfo(call.dtype).max)
    result = call.result(here, out)
    exact = call.measure(here, result.address)
    if limits[0] == math.inf:
        return result.deliver()
    is_written = True
    if inputs and inputs[0].place is HOST:
        norm = device.scratch(HOST, (), "float64")
        _write_back(norm, exact)
        is_written = bool(norm.view() <= largest and limits[0] < norm.view() + limits[1])
    # The arrays that were read last may still be in cache.
    for given, array in zip(inputs[::-1], here[::-1], strict=True):
        own = array if array.in_any_order() is not None else device.copy(array)
        run = call.place.kernel(_SCALE, own.dtype, dtypes.PRECISION[own.dtype])
        run(own.size, *limits, largest, *exact.operand(()), own.in_any_order())
        if is_written:
            if own is not array:
                _write_back(given, own)
            given.framework.mark_written(given)
    return result.deliver()
