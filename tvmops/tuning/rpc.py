"""What both ends of a farm share: TVM's RPC tracker, and the messages between a job and a worker.

RPC runs whatever it is sent, and has neither passwords nor encryption.
"""

from __future__ import annotations

import base64
import importlib.util
import socket
from typing import Any

from tvmops.errors import BadValueError, SetupError
from tvmops.formats.workloads import Workload
from tvmops.runtime import jit
from tvmops.tuning.measure import Request

#: The function that a worker serves. It takes and returns JSON.
FUNCTION = "tvmops.measure"
#: A worker answers within these seconds, if only to say that it is busy. The job then asks again.
HEARTBEAT = 2.0


def require() -> None:
    """Raise unless TVM's RPC can be imported."""
    jit.require_tvm("a farm")
    if not all(map(importlib.util.find_spec, ("tornado", "psutil", "cloudpickle"))):
        raise SetupError("a farm needs the packages of TVM's RPC: install tvmops with its extra, tvmops[tune]")


def address(text: str) -> tuple[str, int]:
    """``HOST:PORT`` as a pair."""
    host, _, port = text.strip().rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise BadValueError(f"the tracker is {text!r}; expected HOST:PORT, such as 127.0.0.1:9190")
    return host.strip("[]"), int(port)


def checked_key(key: str) -> str:
    """TVM's protocol splits a key at spaces and colons."""
    if not key or not all(letter.isascii() and (letter.isalnum() or letter in "._-") for letter in key):
        raise BadValueError(f"the key is {key!r}; expected letters, digits, '.', '_' and '-'")
    return key


def connect(tracker: tuple[str, int]) -> Any:
    """A session with the tracker. TVM itself would try for a minute before it said that there is none."""
    from tvm import rpc
    from tvm.rpc import base

    try:
        with socket.create_connection(tracker, timeout=10) as trial:
            trial.sendall(magic := base.RPC_TRACKER_MAGIC.to_bytes(4, "little"))
            if trial.recv(4) != magic:
                raise OSError("it answers in another protocol")
        return rpc.connect_tracker(*tracker)
    except (OSError, RuntimeError) as error:
        raise SetupError(
            f"there is no tracker at {tracker[0]}:{tracker[1]} ({error}); start one: tvmops tracker"
        ) from None


def encoded(request: Request) -> dict[str, Any]:
    """A request as JSON holds it."""

    def text(code: bytes) -> str:
        return base64.b64encode(code).decode()

    defaults, contenders = {name: text(code) for name, code in request.defaults.items()}, map(text, request.contenders)
    return request._asdict() | {
        "workload": request.workload.fields(),
        "defaults": defaults,
        "contenders": [*contenders],
    }


def decoded(fields: dict[str, Any]) -> Request:
    """Undo `encoded`."""
    return Request(**fields)._replace(
        workload=Workload.from_fields(fields["workload"]),
        defaults={name: base64.b64decode(text) for name, text in fields["defaults"].items()},
        contenders=[*map(base64.b64decode, fields["contenders"])],
    )
