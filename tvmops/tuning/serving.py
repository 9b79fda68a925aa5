"""A farm's worker: measure on this machine for the jobs of a tracker. It listens only where it is told to."""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing
import socket
from concurrent import futures
from typing import Any

from tvmops import system
from tvmops.errors import Error, SetupError
from tvmops.tuning import rpc
from tvmops.tuning.measurers import LocalMeasurer, TaskError
from tvmops.version import VERSION

_measurer = functools.cache(LocalMeasurer)


def _reply(asked: dict[str, Any]) -> dict[str, Any]:
    """The kernels run in a further process, so a candidate's crash is not the worker's death."""
    try:
        if asked["tvmops"] != VERSION:
            raise SetupError(f"it has tvmops {VERSION}, and the job has {asked['tvmops']}")
        if asked["target"] == "llvm" and (theirs := asked.get("system", system.OWN.name)) != system.OWN.name:
            raise SetupError(f"it runs {system.OWN.name}, and the job builds kernels for {theirs}")
        measurer = _measurer(asked["target"])
        return {"result": measurer.answer(rpc.decoded(asked["request"])) if "request" in asked else measurer.identity}
    except Error as error:
        return {"error": str(error), "of_task": isinstance(error, TaskError)}


class _Desk:
    """Works on a question on another thread. An empty question asks whether the last one is answered."""

    _current: futures.Future[dict[str, Any]]

    def __init__(self) -> None:
        self._thread = futures.ThreadPoolExecutor(1)

    def answer(self, message: str) -> str:
        if asked := json.loads(message):
            self._current = self._thread.submit(_reply, asked)
        done, _ = futures.wait([self._current], rpc.HEARTBEAT)
        return json.dumps(self._current.result() if done else {"busy": True})


def serve(host: str, ports: tuple[int, int], tracker: tuple[str, int], key: str) -> Any:
    """Start TVM's RPC server as a worker, on a thread of this process."""
    import tvm_ffi
    from tvm.rpc import server

    tvm_ffi.register_global_func(rpc.FUNCTION, _Desk().answer, override=True)
    # TVM serves each session in a new process, which finds the function only if it is forked.
    multiprocessing.set_start_method("fork", force=True)
    # The tracker would give out the address that it sees, which need not be the one that is listened on.
    own = None if host in ("", "0.0.0.0", "::") else host
    serving = server._serving

    def survive(connection: socket.socket, *arguments: Any) -> None:
        # TVM would stop listening after a session that ends badly, as one does when its job is killed.
        with contextlib.suppress(RuntimeError), connection:
            serving(connection, *arguments)

    server._serving = survive
    return server.PopenRPCServerState(host, *ports, tracker_addr=tracker, key=key, custom_addr=own, silent=True)
