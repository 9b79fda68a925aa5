"""Link shared libraries, with the system's C compiler or with the one from ``tvmops[toolchain]``."""

from __future__ import annotations

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvmops.errors import SetupError
from tvmops.runtime import cache, host, paths

ADVICE = "install gcc or clang, or install tvmops with its extra, tvmops[toolchain], which brings one by pip"
#: The oldest C library that a portable build runs on.
GLIBC = "2.17"


def compilers(family: str | None = None, portable: bool = False) -> list[list[str]]:
    """The commands that may compile C for a family of CPUs, by default this one, in the order to try them.

    The system's compiler ties a library to the system's release of glibc, so a `portable` build prefers pip's.
    """
    own = host.family(host.architectures()[0])
    machine = (family or own).replace("-", "_")
    native = [paths.command("CC"), ["cc"], ["gcc"], ["clang"]]
    commands = native if family in (None, own) else [[f"{machine}-linux-gnu-gcc"]]
    found = [command for command in commands if command and shutil.which(command[0])]
    if not importlib.util.find_spec("ziglang"):
        return found
    # Without a target, zig would use every feature of this machine's CPU.
    libc = platform.libc_ver()[0] == "glibc"
    system = "macos" if platform.system() == "Darwin" else f"linux-gnu.{GLIBC}" if libc else "linux-musl"
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-{system}"]
    return [zig, *found] if portable and "CC" not in os.environ else [*found, zig]


def require(family: str | None = None, portable: bool = False) -> list[list[str]]:
    """`compilers`, of which there must be one."""
    if found := compilers(family, portable):
        return found
    if family in (None, host.family(host.architectures()[0])):
        raise SetupError(f"tvmops needs a C compiler to link its kernels and found none: {ADVICE}")
    raise SetupError(f"linking for {family} needs a cross compiler: install tvmops with its extra, tvmops[toolchain]")


def _environment(temporary: Path) -> dict[str, str]:
    """The compiler's. zig needs a cache of its own, and looks for it under a home folder, which a service may lack."""
    environment = {**os.environ, "TMPDIR": str(temporary)}
    if not os.access(os.environ.get("XDG_CACHE_HOME") or os.environ.get("HOME", ""), os.W_OK):
        parent = cache.directory() if os.access(cache.directory(), os.W_OK) else temporary
        environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(parent / "zig"))
    return environment


def link(
    files: Mapping[str, str | bytes], family: str | None = None, portable: bool = False, flags: Sequence[str] = ()
) -> bytes:
    """A shared library made of C sources, headers and object files, by their names."""
    candidates, failures = require(family, portable), []
    with cache.scratch() as folder:
        environment = _environment(folder)
        for name, content in files.items():
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        inputs = [name for name in files if not name.endswith(".h")]
        for compiler in candidates:
            command = [*compiler, "-O2", "-shared", "-fPIC", "-s", "-pthread", *flags, *inputs, "-lm", "-o", "library"]
            try:
                done = subprocess.run(
                    command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace", check=False
                )
            except OSError as error:
                failures.append(f"{shlex.join(compiler)}: {error}")
                continue
            if done.returncode == 0:
                return (folder / "library").read_bytes()
            failures.append(f"{shlex.join(compiler)}: {done.stderr.strip()[-1000:]}")
    raise SetupError(f"no C compiler here could link a kernel: {ADVICE}\n" + "\n".join(failures))
