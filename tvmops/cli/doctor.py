"""``tvmops doctor``."""

from __future__ import annotations

import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata

import click

import tvmops
from tvmops.compiler import toolchain
from tvmops.errors import SetupError
from tvmops.runtime import cache, host, kernels, pool

_PACKAGES = ("apache-tvm", "apache-tvm-ffi", "numpy", "ml_dtypes", "torch")
_TRIAL = "import tvmops; assert tvmops.p_norm([3.0, 4.0], target={!r}) == 5"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def facts() -> dict[str, str | int]:
    """The versions and the hardware that a measurement depends on."""
    return {
        "tvmops": tvmops.__version__,
        "python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        "cpu": host.cpu_name(),
        "arch": host.architectures()[-1],
        "threads": host.requested_threads() or host.usable_cpus(),
    }


def _pins() -> str:
    pins = [text for text in metadata.requires("tvmops") or () if text.startswith("apache-tvm")]
    if any(f"{name}=={_version(name)}" != pin for pin in pins for name in [pin.partition("==")[0]]):
        raise SetupError(f"other versions than those that are known to work; run: pip install {' '.join(pins)}")
    return "as required"


def _compiler() -> str:
    toolchain.link("int tvmops_trial;")
    return ", ".join(shlex.join(command) for command in toolchain.compilers())


def _cache() -> str:
    folder = cache.directory()
    try:
        with tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())):
            return f"{folder} (libraries: {len(cache.entries())})"
    except OSError as error:
        raise SetupError(f"{folder} cannot be written ({error.strerror}); set TVMOPS_CACHE_DIR") from error


def _settings() -> str:
    return f"{host.thread_count()} threads, up to {pool.limit() >> 20} MB of results kept for reuse"


def _trial(target: str) -> Callable[[], str]:
    def run() -> str:
        if target not in kernels.BACKENDS:
            return "not in this version"
        # In a process of its own, since a broken installation of TVM tends to crash.
        done = subprocess.run(
            [sys.executable, "-c", _TRIAL.format(target)], capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise SetupError((done.stderr.strip() or f"a trial ended with status {done.returncode}").splitlines()[-1])
        return "usable: a trial kernel gave the right value"

    return run


@click.command("doctor")
def command() -> None:
    """Show versions, CPU and threads, try each target, and say how to mend what is missing."""
    for name, value in facts().items():
        click.echo(f"{name:16}{value}")
    checks = {"TVM versions": _pins, "C compiler": _compiler, "cache": _cache, "settings": _settings}
    healthy = True
    for name, check in {**checks, **{f"target {target}": _trial(target) for target in kernels.TARGETS}}.items():
        try:
            click.echo(f"{name:16}{check()}")
        except (tvmops.Error, metadata.PackageNotFoundError) as error:
            click.echo(f"{name:16}PROBLEM: {error}")
            healthy = False
    if not healthy:
        raise SystemExit(1)
