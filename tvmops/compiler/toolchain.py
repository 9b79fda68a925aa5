"""Link shared libraries for any system, with this one's C compiler or with the one from ``tvmops[toolchain]``."""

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
from typing import NamedTuple

from tvmops.compiler import windows
from tvmops.errors import BadValueError, SetupError
from tvmops.runtime import cache, host, paths
from tvmops.system import LINUX, MACOS, OWN, WINDOWS, System

ADVICE = "install gcc or clang, or install tvmops with its extra, tvmops[toolchain], which brings one by pip"
#: The oldest C library of Linux, and the oldest macOS, that a portable build runs on.
GLIBC, MACOS_RELEASE = "2.17", "11.0"


class Interface(NamedTuple):
    """How programs see a library that they link."""

    #: Its file's name.
    name: str
    #: All its other symbols are hidden. TVM's objects define helpers such as ``__truncsfhf2``, which would else replace
    #: those of the program's own libgcc.
    exports: Sequence[str]


def _own_family() -> str:
    return host.family(host.architectures()[0])


def compilers(family: str | None = None, portable: bool = False, system: System = OWN) -> list[list[str]]:
    """The commands that may compile C for a system and a family of CPUs, by default these, in the order to try them.

    The system's compiler ties a library to the system's release, so a `portable` build prefers pip's.
    """
    machine = (family or _own_family()).replace("-", "_")
    commands = [[f"{machine}-linux-gnu-gcc"]] if system == LINUX else []
    if system == OWN != WINDOWS and family in (None, _own_family()):
        commands = [paths.command("CC"), ["cc"], ["gcc"], ["clang"]]
    found = [command for command in commands if command and shutil.which(command[0])]
    if not importlib.util.find_spec("ziglang"):
        return found
    # Without a target, zig would use every feature of this machine's CPU.
    linux = "linux-musl" if OWN == LINUX and platform.libc_ver()[0] != "glibc" else f"linux-gnu.{GLIBC}"
    target = {LINUX: linux, MACOS: f"macos.{MACOS_RELEASE}", WINDOWS: "windows-gnu"}[system]
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-{target}"]
    return [zig, *found] if portable and "CC" not in os.environ else [*found, zig]


def require(family: str | None = None, portable: bool = False, system: System = OWN) -> list[list[str]]:
    """`compilers`, of which there must be one."""
    family = family or _own_family()
    is_native = (system, family) == (OWN, _own_family())
    if family not in system.families and not (is_native and system == MACOS):
        raise BadValueError(f"tvmops has no kernels for {system.name} on {family}; expected {system.families[0]}")
    if found := compilers(family, portable, system):
        return found
    if is_native and system != WINDOWS:
        raise SetupError(f"tvmops needs a C compiler to link its kernels and found none: {ADVICE}")
    raise SetupError(
        f"linking for {system.name} on {family} needs ziglang: install tvmops with its extra, tvmops[toolchain]"
    )


def _environment(temporary: Path) -> dict[str, str]:
    """The compiler's. zig needs a cache of its own, and looks for it under a home folder, which a service may lack."""
    environment = {**os.environ, "TMPDIR": str(temporary)}
    if OWN != WINDOWS and not os.access(os.environ.get("XDG_CACHE_HOME") or os.environ.get("HOME", ""), os.W_OK):
        parent = cache.directory() if os.access(cache.directory(), os.W_OK) else temporary
        environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(parent / "zig"))
    return environment


def _listing(exports: Sequence[str], system: System) -> str:
    """The exports, as the system's linker reads them."""
    if system == MACOS:
        return "".join(f"_{name}\n" for name in exports)
    return f"{{ global: {' '.join(f'{name};' for name in exports)} local: *; }};\n"


def _linker_flags(name: str, system: System, compiler: Sequence[str]) -> list[str]:
    """For a library of that name, whose `_listing` is in the file ``exports``."""
    if system == MACOS:
        # zig's linker ignores a list of exports, or in older releases refuses it.
        flags = [
            "-install_name",
            f"@rpath/{name}",
            *["-exported_symbols_list", "exports"] * ("ziglang" not in compiler),
        ]
    else:
        # The library's threads outlive a call, so dlclose must leave its code in place.
        flags = ["-soname", name, "-z", "nodelete", "-Bsymbolic", "--version-script", "exports"]
    return [word for flag in flags for word in ("-Xlinker", flag)]


def _run(candidates: Sequence[list[str]], files: Mapping[str, bytes], flags: Sequence[str]) -> bytes:
    """What the first compiler that succeeds makes of the C sources and object files among `files`."""
    failures, inputs = [], [name for name in files if name.endswith((".c", ".o"))]
    if OWN == WINDOWS:
        # A bundle has more objects than a command line holds there.
        files, inputs = {**files, "inputs": "\n".join(inputs).encode()}, ["@inputs"]
    with cache.scratch() as folder:
        environment = _environment(folder)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        for compiler in candidates:
            command = [*compiler, "-O2", "-fPIC", "-pthread", *inputs, *flags, "-o", "library"]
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


def object_file(source: str, family: str, portable: bool, system: System) -> bytes:
    """C source, compiled for `link`."""
    candidates = require(family, portable, system)
    if system == WINDOWS:
        return windows.object_file(source.encode())
    return _run(candidates, {"source.c": source.encode()}, ["-c"])


def link(
    files: Mapping[str, str | bytes],
    family: str | None = None,
    portable: bool = False,
    system: System = OWN,
    interface: Interface | None = None,
) -> bytes:
    """A shared library made of C sources, headers and object files, by their names."""
    candidates = require(family, portable, system)
    contents = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    if system == WINDOWS:
        return windows.link(contents, *(interface or ("library.dll", ())))
    if interface:
        contents["exports"] = _listing(interface.exports, system).encode()
        candidates = [[*compiler, *_linker_flags(interface.name, system, compiler)] for compiler in candidates]
    return _run(candidates, contents, ["-shared", "-s", "-lm"])
