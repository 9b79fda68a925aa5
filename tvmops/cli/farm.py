"""``tvmops tracker`` and ``tvmops worker``."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import click

from tvmops import system
from tvmops.tuning import rpc, serving

_LAST_PORT = 65535
_host_option = click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Whoever can reach it can run any code here, so keep to a network that you trust.",
)


def _is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


def _listening(host: str, ports: str, start: Callable[[], Any]) -> Any:
    try:
        state = start()
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot listen on {host}, {ports}: {error}") from None
    if not _is_loopback(host):
        click.echo(f"Warning: whoever can reach {host}:{state.port} can run any code on this farm.", err=True)
    return state


def _serve(thread: threading.Thread) -> NoReturn:
    """TVM's thread cannot be asked to end, so the process leaves without it, and takes its children along."""
    import psutil

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stopped = False
    try:
        thread.join()
    except KeyboardInterrupt:
        stopped = True
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(0 if stopped else 1)


@click.command("tracker")
@_host_option
@click.option("--port", type=click.IntRange(1, _LAST_PORT), default=9190, show_default=True)
def tracker(host: str, port: int) -> None:
    """Run TVM's RPC tracker, which hands a farm's workers to tuning jobs."""
    rpc.require()
    from tvm.rpc.tracker import PopenTrackerServerState

    state = _listening(host, f"port {port}", lambda: PopenTrackerServerState(host, port, port + 1, silent=True))
    click.echo(f"The tracker listens on {host}:{state.port}.")
    _serve(state.thread)


@click.command("worker")
@click.option("--tracker", "tracker_address", required=True, metavar="HOST:PORT")
@click.option("--key", required=True, help="Names a group of workers with the same device.")
@_host_option
@click.option("--port", type=click.IntRange(1, _LAST_PORT), help="[default: the first free one from 9091]")
def worker(tracker_address: str, key: str, host: str, port: int | None) -> None:
    """Measure kernels on this machine's devices for the jobs of a tracker."""
    if system.OWN == system.WINDOWS:
        raise click.ClickException("a worker needs fork, which Windows lacks; use tune --export, and measure here")
    address, key = rpc.address(tracker_address), rpc.checked_key(key)
    rpc.require()
    rpc.connect(address).close()
    ports = (9091, 9190) if port is None else (port, port + 1)
    state = _listening(host, f"port {port or 'from 9091'}", lambda: serving.serve(host, ports, address, key))
    click.echo(f"The worker listens on {host}:{state.port}, with the key {key}.")
    if _is_loopback(host) and not _is_loopback(address[0]):
        click.echo(
            "Warning: only jobs on this machine can reach it. For others, give its address with --host.", err=True
        )
    _serve(state.thread)
