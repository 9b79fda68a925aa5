"""Compile CUDA C for the CPU."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = HERE.parent.parent / "build" / "test-cache" / "emulator"
_CHECKED = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-globals=0"]
_CHECKED += ["--param=asan-stack=0", "-I", str(HERE / "include")]
_CHECKED += [word for name in ("language", "instructions", "warpgroups") for word in ("-include", f"{name}.h")]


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
    library = _library((HERE / "machine.cpp").read_text(), ["-O2", "-fno-semantic-interposition"], ctypes.RTLD_GLOBAL)
    for name in ("allow", "is_device_memory"):
        getattr(library, f"emulated_{name}").argtypes = ctypes.c_size_t, ctypes.c_size_t
    library.emulated_forbid.argtypes = (ctypes.c_size_t,)
    return library


def _operand(text, values):
    """An operand of an instruction as C++: a value, an address in brackets, or a list in braces."""
    return re.sub(r"%(\d+)", lambda number: f"({values[int(number[1])]})", text.strip("[]{} "))


def _instruction(match):
    """Inline assembly as a call of its model in ``instructions.h``, whose name is the instruction's with _ for dots."""
    text = "".join(re.findall(r'"([^"]*)"', match[1]))
    values = re.findall(r'"[=+]?[rlfn]"\((\w+)\)', match[2] or "")
    name, _, operands = text.strip("; ").partition(" ")
    arguments = (_operand(one, values) for one in re.findall(r"\{[^}]*\}|[^,{]*[^,{ ]", operands))
    return f"ptx::{re.sub('[.:]', '_', name)}({', '.join(arguments)});"


def translated(source):
    """`source` with no assembly, and with the launch's shared memory."""
    source = re.sub(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)\s*(:[^;]*)?\);', _instruction, source)
    return re.sub(r"extern __shared__ .* (\w+)\[\];", r"#define \1 ((uchar *)emulated_dynamic_shared())", source)


class Function:
    """One kernel. It is compiled when it is first launched, since a call launches few of its module's."""

    def __init__(self, name, bound, declared, source):
        self.name, self.most_threads, self.most_shared_bytes = name, int(bound or 1024), 48 << 10
        arguments, self.parameter_bytes = [], 0
        for kind in (
            one.strip().rpartition(" ")[0].removeprefix("const __grid_constant__ ") for one in declared.split(",")
        ):
            # So each parameter lies right after the one before.
            assert re.fullmatch(r".*\*|int64_t|double|Packed<\d+>", kind), kind
            arguments.append(f"parameter<{kind}>(buffer, {self.parameter_bytes})")
            self.parameter_bytes += 8 * int(kind[7:-1] if kind.startswith("Packed") else 1)
        self._source = f'{source}\nextern "C" void enter(const char *buffer) {{ {name}({", ".join(arguments)}); }}'

    @functools.cached_property
    def _library(self):
        return _library(self._source, _CHECKED)

    def run(self, parameters, blocks, threads, shared_bytes):
        library = self._library
        return machine().emulated_launch(library.enter, parameters, blocks, threads, library.shared_range, shared_bytes)


def load(source, arch):
    """The kernels of `source`, by name."""
    machine()
    kernel = r'^extern "C" __global__ void (?:__launch_bounds__\((\d+)[^)]*\) )?(\w+)\(([^)]*)\)(?:;|( \{\n.*?^\}))$'
    kernel = re.compile(kernel, re.MULTILINE | re.DOTALL)
    # The preludes are the same from sm_80 on, and so share what is compiled here.
    rest = f"#define __CUDA_ARCH__ {min(int(arch.partition('_')[2]), 80)}0\n{translated(kernel.sub('', source))}"
    return {one[2]: Function(one[2], one[1], one[3], rest + one[0]) for one in kernel.finditer(source) if one[4]}
