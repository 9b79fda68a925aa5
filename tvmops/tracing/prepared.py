"""Prepared calls. A call that keeps coming with the same types, shapes, strides and options is made from its `Tape`.

Its checks have then passed before, and its kernels and their arguments are known but for the arrays' addresses.
"""

from __future__ import annotations

import contextlib
import marshal
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from operator import is_, itemgetter
from typing import Any

import numpy as np

from tvmops import dtypes, nested
from tvmops.arrays.array import NUMPY, Array
from tvmops.arrays.context import libraries
from tvmops.arrays.device import DeviceArray
from tvmops.runtime import kernels
from tvmops.runtime.places import Pointer, Stream
from tvmops.tracing.call import Call
from tvmops.tracing.functions import Arguments, Function, Role
from tvmops.tracing.tape import NotRepeatable, Tape

#: Preparing costs as much as several calls, so a shape that is soon gone is not worth it.
SIGHTINGS = 16
#: The choices of shapes and options that are remembered, over all functions, and the tapes that each may try for.
MOST_CALLS, _MOST_TRIES = 1024, 4
#: After this many calls in a row that were all new, a function looks in the memo only once in `_SAMPLED` calls.
_RESTLESS, _SAMPLED = 32, 13
_PLAIN = frozenset((type(None), bool, int, float, str, type(...)))
#: While a call is being prepared: autograd adds the arguments of `_with_node` that follow the tape.
nodes: ContextVar[list[tuple[Any, ...]] | None] = ContextVar("nodes", default=None)


class Memo:
    """The calls that have the same shapes and options. They may still differ in types, strides or gradients."""

    __slots__ = ("_misses", "getters", "replays")

    def __init__(self) -> None:
        self.replays: tuple[Callable[..., Any], ...] = ()
        self.getters: tuple[Any, ...] = ()
        self._misses = 0

    def is_due(self) -> bool:
        """Count a call that no replay has taken, and say whether to prepare it."""
        self._misses += 1
        return self._misses % SIGHTINGS == 0 and self._misses <= SIGHTINGS * _MOST_TRIES

    def prepare(self, tape: Tape, run: Callable[[], Any]) -> Any:
        """The results of `run`, which becomes one of the replays if it can."""
        made: list[tuple[Any, ...]] = []
        token = nodes.set(made)
        try:
            with tape.running():
                results = run()
        finally:
            nodes.reset(token)
        with contextlib.suppress(NotRepeatable):
            self.replays += (tape.function(_with_node(tape, *made[0]) if made else tape.source_of(results)),)
        return results


def memo_of(key: Hashable) -> Memo:
    """The memo of some calls. When there are too many, all are forgotten."""
    if (memo := kernels.prepared.get(key)) is None:
        if len(kernels.prepared) >= MOST_CALLS:
            kernels.prepared.clear()
        memo = kernels.prepared[key] = Memo()
    return memo


class Node:
    """What the autograd nodes of a prepared call share."""

    def __init__(self, call: Call, others: list[Any]) -> None:
        self.name, self.reads_inputs = call.name, call.reads_inputs
        self.others, self.backward_passes = others, Memo()
        self._residuals, self._call = [(one.shape, one.dtype) for one in call.residuals], call.copy()
        self._early = [(at, one.dtype, one.size) for at, one in enumerate(call.early[0] if call.early else ()) if one]
        self._call.residuals, self._call.early = (), None

    def scaled(self, early: list[Any], upstream: float, addresses: Sequence[int]) -> tuple[Any, ...] | None:
        """The early gradients that one node holds, which it gives up. None where they have to be computed again."""
        try:
            tensors = early.pop()
        except IndexError:
            return None
        gradients = [(dtype, size, tensors[at].data_ptr()) for at, dtype, size in self._early]
        return (None, *tensors) if self._call.scale_in_place(upstream, addresses, gradients) else None

    def call(self, memory: Sequence[Any], addresses: Sequence[int], was_early: bool) -> Call:
        """The call of one node, which holds its residuals in this `memory`."""
        call, triples = self._call.copy(), zip(self._residuals, memory, addresses, strict=True)
        if isinstance(call.place, Stream):
            place = call.place = call.place.renewed()
            call.residuals = tuple(
                DeviceArray(NUMPY, one, *kind, place, Pointer(None, at)) for kind, one, at in triples
            )
        else:
            for (shape, dtype), one, address in triples:
                call.residuals += (Array(NUMPY, np.ndarray(shape, dtypes.NUMPY[dtype], one), shape, dtype, address),)
        call.early = [] if was_early else None
        return call


def _with_node(
    tape: Tape, result: Any, call: Call | None, others: list[Any], apply: Any, held: Any, tensors: Any
) -> str:
    """The source that gives `result` its node. `held` are the tensors to save, and `tensors` those to differentiate."""
    if call is None or call.keeps_more:
        raise NotRepeatable
    memory, addresses = ("".join(f"{c}{tape.number(one.owner)}, " for one in call.residuals) for c in "ap")
    early = "None" if call.early is None else f"[{tape.source_of([one and one.owner for one in call.early[0]])}]"
    kept = f"({tape.constant(Node(call, others))}, ({memory}), ({addresses}), {early})"
    done = f"({tape.source_of(result)}, {kept}, {tape.source_of(held)})"
    return f"{tape.constant(apply)}({done}, {', '.join(map(tape.source_of, tensors))})"


def _getters(options: list[Any]) -> tuple[Any, ...]:
    """What picks a call's arrays, which are ``...`` among these `options`, and what picks the rest.

    A list could change while it stays the same object, so with one among them there are none.
    """
    arrays, others = ([at for at, one in enumerate(options) if (one is ...) is kind] for kind in (True, False))
    if list in map(type, options):
        return (None,)
    return itemgetter(*arrays) if arrays[1:] else itemgetter(slice(arrays[0], arrays[0] + 1)), itemgetter(*others)


def memoised(function: Function) -> Callable[[Arguments], Any]:
    """What runs a call of `function`."""
    positions = [position for position, role in enumerate(function.roles.values()) if role is Role.ARRAY]
    number, memos, interceptor = function.number, kernels.prepared, kernels.interceptor.get
    new_in_a_row = 0

    def call(arguments: Arguments) -> Any:
        nonlocal new_in_a_row
        if new_in_a_row > _RESTLESS and new_in_a_row % _SAMPLED:
            new_in_a_row += 1
            return function.run(arguments)
        if arguments[-1] is not None or interceptor():
            return function.run(arguments)
        # Most often the call is the one before, with the very same options. Then it needs no key.
        if latest := memos.get(number):
            replay, arrays, others, expected = latest
            if all(map(is_, others(arguments), expected)) and (results := replay(*arrays(arguments))) is not None:
                return results
            memos[number] = None
        options, outline, given = list(arguments), [number], []
        try:
            for position in positions:
                if (kind := type(value := arguments[position])) in libraries:
                    options[position] = ...
                    outline.append(value.shape)
                    given.append(value)
                elif kind not in _PLAIN:
                    raise NotRepeatable
            # Unlike a tuple, the bytes tell 1 from 1.0 and True, and 0.0 from -0.0.
            key = (marshal.dumps(options, 2), *outline)
        except (NotRepeatable, RuntimeError, ValueError):
            key = ()
        if not key:
            return function.run(arguments)
        new_in_a_row = 0 if key in memos else new_in_a_row + 1
        memo = memo_of(key)
        for replay in memo.replays:
            if (results := replay(*given)) is not None:
                if not memo.getters:
                    memo.getters = _getters(options)
                memos[number] = memo.getters[0] and (replay, *memo.getters, memo.getters[1](arguments))
                return results
        # The bytes of NumPy's numbers leave out their types.
        if memo.is_due() and _PLAIN.issuperset(map(type, nested.listed(options))):
            return memo.prepare(Tape(given), lambda: function.run(arguments))
        return function.run(arguments)

    return call
