"""Compile CUDA C with NVRTC. It comes by pip, and needs neither a toolkit nor a GPU."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tvmops.errors import SetupError

_ADVICE = "install tvmops with its extra, tvmops[cuda]"


class Compiled(NamedTuple):
    """The forms of one module."""

    cubin: bytes
    ptx: str
    #: The assembler's account of each kernel's registers, spills and shared memory.
    report: str


@functools.cache
def _toolkit() -> tuple[Any, list[str]]:
    """NVRTC's functions, and the folders of the headers."""
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise SetupError(f"the cuda target needs NVRTC to compile a kernel: {_ADVICE}") from error
    folders = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "nvcc", "cccl")]
    if not all(folders):
        raise SetupError(f"the cuda target needs CUDA's headers to compile a kernel: {_ADVICE}")
    return nvrtc, list(dict.fromkeys(folders))


def version() -> str:
    """NVRTC's version."""
    _, major, minor = _toolkit()[0].nvrtcVersion()
    return f"{major}.{minor}"


def compile_source(source: str, arch: str) -> Compiled:
    """`source`, compiled for an architecture such as ``sm_80``."""
    nvrtc, folders = _toolkit()
    # No fast maths, and no multiply-add but those that the source asks for.
    options = [f"--gpu-architecture={arch}", "--fmad=false", "--ptxas-options=-v", "--diag-suppress=177,550"]
    # A hit in NVRTC's own cache comes without the assembler's report, which tells `gpu.build` of spills.
    options += ["--no-cache", *(f"--include-path={folder}" for folder in folders)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def output(kind: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        report = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise SetupError(f"NVRTC {version()} could not compile a kernel for {arch}: {report.strip()[:2000]}")
        return Compiled(output("CUBIN"), output("PTX").rstrip(b"\0").decode(), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
