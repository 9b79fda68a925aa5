"""Link shared libraries, with the system's C compiler or with the one from ``tvmops[toolchain]``."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tvmops.errors import SetupError

ADVICE = "install gcc or clang, or install tvmops with its extra, tvmops[toolchain], which brings one by pip"


def compilers() -> list[list[str]]:
    """The commands that may compile C here, in the order to try them."""
    commands = [shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]]
    found = [command for command in commands if command and shutil.which(command[0])]
    if importlib.util.find_spec("ziglang"):
        found.append([sys.executable, "-m", "ziglang", "cc"])
    return found


def link(source: str, write_object: Callable[[str], None] | None = None) -> bytes:
    """A shared library made of C `source` and of the object file that `write_object` saves at a given path."""
    candidates = compilers()
    if not candidates:
        raise SetupError(f"tvmops needs a C compiler to link its kernels and found none: {ADVICE}")
    with tempfile.TemporaryDirectory(prefix="tvmops-") as temporary:
        folder = Path(temporary)
        (folder / "main.c").write_text(source)
        inputs = ["main.c"]
        if write_object:
            write_object(str(folder / "kernels.o"))
            inputs.append("kernels.o")
        failures = []
        for compiler in candidates:
            command = [*compiler, "-O2", "-shared", "-fPIC", "-s", "-pthread", *inputs, "-lm", "-o", "library.so"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
            if done.returncode == 0:
                return (folder / "library.so").read_bytes()
            failures.append(f"{shlex.join(compiler)}: {done.stderr.strip()[-1000:]}")
    raise SetupError(f"no C compiler here could link a kernel: {ADVICE}\n" + "\n".join(failures))
