"""Keep Ctrl-C, and any other exception that a signal handler raises, from being lost or from breaking the process."""

from __future__ import annotations

import functools
import importlib
import operator
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Released:
    """An object, or the base of one, that has work to do when its last reference goes.

    Python runs signal handlers in whatever bytecode comes next, and drops an exception that leaves a finaliser. So
    this finaliser has no bytecode: each of `steps` must be a C function, or a `functools.partial` of one.
    """

    def __init__(self, *steps: Callable[[], object]) -> None:
        self._release = functools.partial(list, map(operator.call, steps))

    #: For an object whose ``__init__`` did not get as far.
    _release: Any = staticmethod(int)
    __del__: Any = property(operator.attrgetter("_release"))


def whole(function: Callable[[], T]) -> T:
    """The result of `function`, which no signal cuts short. A large package that is half imported stays broken.

    Handlers run on the main thread, so the work goes to another. A handler's exception comes once the work is done, or
    at once if it is the second.
    """
    if threading.current_thread() is not threading.main_thread():
        return function()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="tvmops")
    try:
        thread.start()
    except RuntimeError:
        # Python starts no thread once it is shutting down.
        return function()
    try:
        return outcome.result()
    finally:
        thread.join()


@functools.cache
def imported(name: str) -> Any:
    """The module of that name, imported `whole`."""
    return whole(functools.partial(importlib.import_module, name))
