"""What users call: it hands on a call that is traced or sharded, and runs any other as a prepared call."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tvmops.arrays.context import Traced
from tvmops.errors import Error
from tvmops.runtime import interrupts
from tvmops.tracing import prepared
from tvmops.tracing.functions import Arguments, Function, Role
from tvmops.tracing.recording import recorded
from tvmops.tracing.watching import is_watched_by_dynamo


def _entrance(function: Function) -> Callable[[Arguments], Any]:
    takes_list = Role.LIST in function.roles.values()
    if recording := recorded(function):
        function.run = recording
    run = function.run if takes_list or recording else prepared.memoised(function)

    def enter(arguments: Arguments) -> Any:
        if takes_list:
            # A call that turns out to be traced begins again, and would find a generator used up.
            arguments = [list(value) if isinstance(value, Iterator) else value for value in arguments]
        if is_watched_by_dynamo():
            # Importing Dynamo takes seconds, so it waits until the program has done so.
            from tvmops.tracing import dynamo

            return dynamo.call(function, arguments)
        try:
            return run(arguments)
        except Traced as traced:
            module = interrupts.imported(f"tvmops.tracing.{traced.tracer}")
        except Error:
            # A DTensor is refused before anything is written, so a call on plain arrays never has to look for one.
            if not (function.sharding and "torch.distributed.tensor" in sys.modules):
                raise
            if not (module := interrupts.imported(f"tvmops.sharding.{function.sharding}")).takes(function, arguments):
                raise
        return module.call(function, arguments)

    function.enter = enter
    return enter


def public(function: Function, module: str, doc: str | None) -> Callable[..., Any]:
    """A Python function with the signature of `function`, so that the interpreter itself binds the arguments."""
    parameters = function.signature.parameters.values()
    # Only the parameters' names go into the source, and `inspect` holds those to be identifiers.
    bare = inspect.Signature([inspect.Parameter(one.name, one.kind) for one in parameters])
    scope: dict[str, Any] = {"__enter": _entrance(function)}
    exec(f"def call{bare}:\n    return __enter(({', '.join(bare.parameters)}))", scope)
    call = scope.pop("call")
    defaults = [one for one in parameters if one.default is not one.empty]
    call.__defaults__ = tuple(one.default for one in defaults if one.kind is not one.KEYWORD_ONLY)
    call.__kwdefaults__ = {one.name: one.default for one in defaults if one.kind is one.KEYWORD_ONLY}
    call.__annotations__ = {one.name: one.annotation for one in parameters} | {"return": "Any"}
    call.__code__ = call.__code__.replace(co_name=function.name, co_qualname=function.name, co_filename=f"<{module}>")
    call.__name__, call.__qualname__, call.__module__, call.__doc__ = function.name, function.name, module, doc
    call._function = function
    return call  # type: ignore[no-any-return]
