"""Compile CUDA C for the CPU."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
FOLDER = HERE.parent.parent / "build" / "test-cache" / "emulator"
_CHECKED = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-globals=0"]
_CHECKED += ["--param=asan-stack=0", "-include", "language.h", "-I", str(HERE / "include")]


def _library(source, flags, mode=ctypes.RTLD_LOCAL):
    headers = [path.read_text() for path in sorted(HERE.glob("include/*.h"))]
    path = FOLDER / f"{hashlib.sha256(repr((source, flags, headers)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            command = ["g++", "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fwrapv", *flags]
            command += ["-fno-strict-aliasing", "-ffp-contract=off", "-x", "c++", "-", "-o", f"{folder}/new.so"]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[:3000]
            Path(folder, "new.so").replace(path)
    return ctypes.CDLL(os.fspath(path), mode)


@functools.cache
def machine():
    """The library of ``machine.cpp``."""
    library = _library((HERE / "machine.cpp").read_text(), [], ctypes.RTLD_GLOBAL)
    for name in ("allow", "is_device_memory"):
        getattr(library, f"emulated_{name}").argtypes = ctypes.c_size_t, ctypes.c_size_t
    library.emulated_forbid.argtypes = (ctypes.c_size_t,)
    return library


class Function(NamedTuple):
    name: str
    library: ctypes.CDLL
    most_threads: int
    parameter_bytes: int

    def run(self, parameters, blocks, threads):
        entry = self.library[f"enter_{self.name}"]
        return machine().emulated_launch(entry, parameters, blocks, threads, self.library.shared_range)


def load(source):
    """The kernels of `source`, by name."""
    machine()
    kernels = re.findall(r"__global__ void (?:__launch_bounds__\((\d+)[^)]*\) )?(\w+)\(([^)]*)\) \{", source)
    types = {name: [one.strip().rpartition(" ")[0] for one in declared.split(",")] for _, name, declared in kernels}
    for name, each in types.items():
        # So each parameter lies right after the one before.
        assert all(kind.endswith("*") or kind in ("int64_t", "double") for kind in each), each
        arguments = ", ".join(f"parameter<{kind}>(buffer, {8 * number})" for number, kind in enumerate(each))
        source += f'\nextern "C" void enter_{name}(const char *buffer) {{ {name}({arguments}); }}'
    library = _library(source, _CHECKED)
    return {name: Function(name, library, int(bound or 1024), 8 * len(types[name])) for bound, name, _ in kernels}
