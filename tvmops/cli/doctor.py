"""``tvmops doctor``."""

from __future__ import annotations

import functools
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata

import click

from tvmops import system
from tvmops.compiler import toolchain
from tvmops.errors import Error, SetupError
from tvmops.formats.spec import TARGETS
from tvmops.runtime import bundles, cache, host, jit, pool, tuned
from tvmops.version import VERSION

_PACKAGES = ("apache-tvm", "apache-tvm-ffi", "numpy", "ml_dtypes", "torch", "pyopencl", "cuda-bindings")
_TRIAL = """
import sys, numpy, tvmops
from tvmops.runtime import bundles, places
try:
    device, found = places.for_host_arrays(sys.argv[1]).device, "a trial kernel gave the right value"
    held = [bundle.manifest.kernels.get(arch, {}) for bundle in bundles.active() for arch in device.archs]
    if any(held) and not any("p_norm.forward.2.float32" in kernels for kernels in held):
        found = "a bundle has code that runs"
    else:
        assert tvmops.p_norm(numpy.float32([3, 4]), target=sys.argv[1]) == 5, "a trial kernel gave a wrong value"
except tvmops.Error as error:
    sys.exit(str(error).splitlines()[0])
print(f"usable: {found} on {device.model} ({device.arch})")
if sys.argv[1] == "opencl":
    for text in tvmops.runtime.opencl.devices():
        print(f"{'':16}TVMOPS_OPENCL_DEVICE={text}")
"""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def facts() -> dict[str, str | int]:
    """The versions and the hardware that a measurement depends on."""
    return {
        "tvmops": VERSION,
        "python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        "system": system.OWN.name,
        "cpu": host.cpu_name(),
        "arch": host.architectures()[-1],
        "threads": host.requested_threads() or host.usable_cpus(),
    }


def _pins() -> str:
    jit.require_tvm("running without TVMOPS_BUNDLE")
    if _version("tvmops-runtime") != "not installed":
        raise SetupError("tvmops-runtime is for bundles, and pins no version of TVM; uninstall it, and install tvmops")
    pins = [text for text in metadata.requires("tvmops") or () if text.startswith("apache-tvm")]
    if any(f"{name}=={_version(name)}" != pin for pin in pins for name in [pin.partition("==")[0]]):
        raise SetupError(f"other versions than those that are known to work; run: pip install {' '.join(pins)}")
    return "as required"


def _compiler() -> str:
    toolchain.link({"trial.c": "int tvmops_trial;"})
    if system.OWN == system.WINDOWS:
        return f"clang and lld of ziglang {_version('ziglang')}"
    return ", ".join(map(system.command_line, toolchain.compilers()))


def _cache() -> str:
    folder = cache.directory()
    try:
        with tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())):
            return f"{folder} (libraries: {len(cache.entries())})"
    except OSError as error:
        raise SetupError(f"{folder} cannot be written ({error.strerror}); set TVMOPS_CACHE_DIR") from error


def _settings() -> str:
    return f"{host.thread_count()} threads, up to {pool.limit() >> 20} MB of results kept for reuse"


def _bundles() -> str:
    return ", ".join(f"{bundle.folder} ({bundle.manifest.target})" for bundle in bundles.active()) or "none"


def _logs() -> str:
    tuned.require_listed()
    return ", ".join(map(str, tuned.user_logs())) or "none"


def _trial(target: str) -> str:
    # In a process of its own, since a broken installation of TVM or of a driver tends to crash.
    done = subprocess.run(
        [sys.executable, "-c", _TRIAL, target], capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        raise SetupError((done.stderr.strip() or f"a trial ended with status {done.returncode}").splitlines()[-1])
    return done.stdout.strip()


@click.command("doctor")
@click.option("--target", type=click.Choice(TARGETS, case_sensitive=False), help="Try only this one, and require it.")
def command(target: str | None) -> None:
    """Show versions, CPU and threads, try each target, and say how to mend what is missing.

    The status is 1 if anything is wrong with llvm, or with the target that is named.
    """
    for name, value in facts().items():
        click.echo(f"{name:16}{value}")
    checks: dict[str, Callable[[], str]] = {"settings": _settings, "bundles": _bundles}
    # A machine that runs from bundles alone needs no compiler and no cache.
    if (jit.has_tvm() and jit.is_enabled()) or not os.environ.get("TVMOPS_BUNDLE"):
        checks |= {"TVM versions": _pins, "cache": _cache, "tuning logs": _logs} | (
            {"C compiler": _compiler} if target in (None, "llvm") else {}
        )
    checks |= {f"target {one}": functools.partial(_trial, one) for one in TARGETS if target in (None, one)}
    healthy = True
    for name, check in checks.items():
        try:
            click.echo(f"{name:16}{check()}")
        except (Error, ModuleNotFoundError) as error:
            optional = target is None and name in ("target cuda", "target opencl")
            click.echo(f"{name:16}{'not usable' if optional else 'PROBLEM'}: {error}")
            healthy = healthy and optional
    if not healthy:
        raise SystemExit(1)
