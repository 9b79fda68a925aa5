"""Prepared calls. A call that keeps coming with the same types, shapes, strides and options is run from its `Tape`.

Its checks have then passed before, and its kernels and their arguments are known but for the arrays' addresses.
"""

from __future__ import annotations

import contextlib
import marshal
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from tvmops import nested
from tvmops.arrays import adapters
from tvmops.arrays.array import NUMPY, Array
from tvmops.arrays.context import describers
from tvmops.runtime import kernels
from tvmops.tracing.call import Call
from tvmops.tracing.functions import Arguments, Function, Role
from tvmops.tracing.tape import NotRepeatable, Watch

#: Takes a call's arrays and their addresses. It gives None where the call must go the long way after all.
Replay: TypeAlias = Callable[[Sequence[Any], list[int]], Any]
#: Preparing costs about as much as two calls, so a shape that is soon gone is not worth it.
_SIGHTINGS = 8
#: The kinds of call that are remembered, over all functions.
MOST_CALLS = 1024
_PLAIN = (type(None), bool, int, float, str)
#: While a call is being prepared: autograd adds what it has made a node of, as the arguments of `_with_node`.
nodes: ContextVar[list[tuple[Any, ...]] | None] = ContextVar("nodes", default=None)
_interceptor = kernels.interceptor.get


def _results(watch: Watch, results: Any) -> Callable[[list[Any]], Any]:
    """What picks the same results from the owners that a tape gives."""
    positions = nested.each(watch.position, results)
    if isinstance(positions, int):
        return lambda owners: owners[positions]
    if all(type(one) is not tuple for one in positions):
        return lambda owners: tuple([None if one is None else owners[one] for one in positions])
    return lambda owners: nested.each(owners.__getitem__, positions)


def _without_node(watch: Watch, given: Sequence[Any], results: Any) -> Replay:
    play, pick = watch.tape([adapters.wrap("", "", one) for one in given]).play, _results(watch, results)
    return lambda _, addresses: None if (owners := play(addresses)) is None else pick(owners)


def _with_node(
    watch: Watch, given: Sequence[Any], result: Any, call: Call, attach: Callable[..., Any], *tensors: Sequence[Any]
) -> Replay:
    """`attach` takes a result, its call and then the lists `tensors`, and gives the result a node in the graph."""
    if (
        call.keeps_more
        or len({id(one) for one in given}) < len(given)
        or len({hasattr(one, "grad") for one in given}) > 1
    ):
        raise NotRepeatable
    play, count = watch.tape([adapters.wrap("", "", one) for one in given]).play, len(given)
    numbers = {id(one): number for number, one in enumerate(given)}
    if not all(id(one) in numbers for one in nested.present(tensors)):
        raise NotRepeatable
    saved, tracked = ([None if one is None else numbers[id(one)] for one in each] for each in tensors)

    def outline(array: Array | None) -> Any:
        return array and (watch.position(array.owner), array.framework, array.shape, array.dtype)

    position, residuals = watch.position(result), [*map(outline, call.residuals)]
    early = call.early and [*map(outline, call.early[0])]
    blank = call.copy()
    blank.residuals, blank.early, blank.backward_passes = (), None, {}

    def replay(given: Sequence[Any], addresses: list[int]) -> Any:
        if (owners := play(addresses)) is None:
            return None
        call = blank.copy()
        call.residuals = tuple(
            [Array(NUMPY, owners[n], shape, dtype, addresses[count + n]) for n, _, shape, dtype in residuals]
        )
        if early:
            call.early = [[one and Array(one[1], owners[one[0]], *one[2:], addresses[count + one[0]]) for one in early]]
        held = [None if number is None else given[number] for number in saved]
        return attach(owners[position], call, held, [None if number is None else given[number] for number in tracked])

    return replay


def _first_times(memo: dict[Hashable, Any], key: Hashable, given: Sequence[Any], run: Callable[[], Any]) -> Any:
    """Make a call that has no tape, and prepare it if it has come often enough."""
    sightings = memo.get(key, 0)
    if len(memo) >= MOST_CALLS:
        memo.clear()
    if type(sightings) is not int or sightings + 1 < _SIGHTINGS:
        if type(sightings) is int:
            memo[key] = sightings + 1
        return run()
    watch, token = Watch(), nodes.set(made := [])
    try:
        with watch.running():
            results = run()
    finally:
        nodes.reset(token)
    memo[key] = None
    with contextlib.suppress(NotRepeatable):
        memo[key] = _with_node(watch, given, *made[0]) if made else _without_node(watch, given, results)
    return results


def memoised(function: Function) -> Callable[[Arguments], Any]:
    """What runs a call of `function`."""
    positions = [position for position, role in enumerate(function.roles.values()) if role is Role.ARRAY]
    number, memo, describer, dumps = function.number, kernels.prepared, describers.get, marshal.dumps

    def call(arguments: Arguments) -> Any:
        if arguments[-1] is not None or _interceptor():
            return function.run(arguments)
        options, described, given, addresses = list(arguments), [number], [], []
        for position in positions:
            if (value := arguments[position]) is None or type(value) in _PLAIN:
                continue
            outline, address = describe(value) if (describe := describer(type(value))) else (None, 0)
            if not address:
                return function.run(arguments)
            options[position] = ...
            described.append(outline)  # type: ignore[arg-type]
            given.append(value)
            addresses.append(address)
        try:
            # Unlike a tuple, the bytes tell 1 from 1.0 and True, and 0.0 from -0.0.
            key = (dumps(options, 2), *described)
        except ValueError:
            return function.run(arguments)
        if callable(replay := memo.get(key)) and (results := replay(given, addresses)) is not None:
            return results
        # The bytes of NumPy's numbers leave out their types.
        if replay == _SIGHTINGS - 1 and not all(one is ... or type(one) in _PLAIN for one in nested.listed(options)):
            memo[key] = None
        return _first_times(memo, key, given, lambda: function.run(arguments))

    return call


def backward(memo: dict[Hashable, Any], tensors: Sequence[Any], needs: Hashable, run: Callable[[], Any]) -> Any:
    """The gradients that `run` gives. `tensors` are the arrays that it reads, of which some may be None."""
    described, given, addresses = [needs], [], []
    for value in tensors:
        if value is not None:
            outline, address = describe(value) if (describe := describers.get(type(value))) else (None, 0)
            if not address:
                return run()
            described.append(outline)
            given.append(value)
            addresses.append(address)
    if _interceptor():
        return run()
    if callable(replay := memo.get(key := tuple(described))) and (results := replay(given, addresses)) is not None:
        return results
    return _first_times(memo, key, given, run)
