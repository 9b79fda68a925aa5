"""Link a DLL for Windows, on any system, with the clang and the lld that ``ziglang`` holds.

``zig cc`` would first compile a C runtime, which is slow. Kernels need only a few functions, and every Windows since 10
has those in DLLs of its own.
"""

from __future__ import annotations

import functools
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path

from tvmops.errors import SetupError
from tvmops.runtime import cache

TRIPLE = "x86_64-w64-windows-gnu"
#: All that a library may call, by the DLL that has it.
_IMPORTS = {
    "ucrtbase": "_aligned_free _aligned_malloc free getenv malloc memcpy memmove memset strtol",
    "kernel32": "AcquireSRWLockExclusive CloseHandle CreateThread FlsAlloc FlsGetValue FlsSetValue "
    "GetActiveProcessorCount GetCurrentProcess GetModuleHandleExW GetProcessAffinityMask InitOnceExecuteOnce "
    "QueryPerformanceCounter QueryPerformanceFrequency ReleaseSRWLockExclusive SleepConditionVariableSRW "
    "SwitchToThread WakeAllConditionVariable",
    "ntdll": "__chkstk",
}


def _zig() -> Path:
    """The program, which lies beside its headers."""
    return Path(str(resources.files("ziglang")), "zig")


def _run(folder: Path, tool: str, *arguments: str) -> None:
    command = [str(_zig()), tool, *arguments]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()[-1000:]
        raise SetupError(f"zig {tool} could not link a kernel for Windows (status {done.returncode}): {said}")


@functools.cache
def import_library(name: str, functions: tuple[str, ...]) -> bytes:
    """What a linker needs in order to call these functions of the DLL with that `name`."""
    with cache.scratch() as folder:
        (folder / "dll.def").write_bytes("\n".join([f"LIBRARY {name}", "EXPORTS", *functions, ""]).encode())
        _run(folder, "dlltool", "-m", "i386:x86-64", "-d", "dll.def", "-l", "dll.lib")
        return (folder / "dll.lib").read_bytes()


def _compile(folder: Path, source: str) -> str:
    """The name of the object file that this makes of a source file in `folder`."""
    headers = (f"-isystem{_zig().parent / 'lib' / name}" for name in ("include", "libc/include/any-windows-any"))
    _run(folder, "clang", f"--target={TRIPLE}", "-nostdinc", *headers, "-D_UCRT", "-O2", "-c", source, f"-o{source}.o")
    return f"{source}.o"


def object_file(source: bytes) -> bytes:
    """C source, compiled for `link`."""
    with cache.scratch() as folder:
        (folder / "source.c").write_bytes(source)
        return (folder / _compile(folder, "source.c")).read_bytes()


def without_exports(kernels: bytes) -> bytes:
    """TVM's object file, with blanks for its orders to the linker to export every function."""
    return re.sub(rb" -export:\w+", lambda order: b" " * len(order[0]), kernels)


def _arguments(name: str, exports: Sequence[str]) -> Iterator[str]:
    # MinGW's rules let several objects hold TVM's weak helpers, and with no exports named they export everything.
    yield from (
        "-lldmingw",
        "-dll",
        "-noentry",
        "-nodefaultlib",
        "-noimplib",
        "-machine:x64",
        "-Brepro",
        f"-out:{name}",
    )
    # It is the same function under Microsoft's name.
    yield "-alternatename:___chkstk_ms=__chkstk"
    yield from (f"-export:{symbol}" for symbol in exports)


def link(files: Mapping[str, bytes], name: str, exports: Sequence[str]) -> bytes:
    """The DLL of these C sources, headers and object files."""
    imports = {f"{dll}.lib": import_library(f"{dll}.dll", tuple(names.split())) for dll, names in _IMPORTS.items()}
    with cache.scratch() as folder:
        for file, content in {**files, **imports}.items():
            (folder / file).write_bytes(content)
        inputs = [_compile(folder, file) for file in files if file.endswith(".c")]
        inputs += [file for file in files if file.endswith(".o")]
        # A bundle has more of them than a command line of Windows holds.
        (folder / "arguments").write_bytes("\n".join([*_arguments(name, exports), *inputs, *imports]).encode())
        _run(folder, "lld-link", "@arguments")
        return (folder / name).read_bytes()
