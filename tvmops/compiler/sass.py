"""A cubin's machine code, from NVIDIA's disassembler."""

from __future__ import annotations

import subprocess

from tvmops.errors import SetupError
from tvmops.runtime import cache


def disassemble(cubin: bytes) -> str:
    """The instructions of each kernel."""
    from cuda import pathfinder

    if not (program := pathfinder.find_nvidia_binary_utility("nvdisasm")):
        raise SetupError("machine code needs NVIDIA's disassembler: pip install nvidia-cuda-nvdisasm")
    with cache.scratch() as folder:
        (path := folder / "kernels.cubin").write_bytes(cubin)
        done = subprocess.run([program, "--print-code", path], capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"{program} could not read a cubin, and may be older than NVRTC: {done.stderr.strip()[:2000]}")
    return done.stdout
