"""The lines of a prepared call that launch CUDA kernels. All arguments but the addresses are packed beforehand."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tvmops.runtime import cuda

#: These give a name in the source for a value, and an expression for an address.
_Constant = Callable[[Any], str]
_Address = Callable[[int], str]


def beginning(stream: Any, constant: _Constant) -> list[str]:
    """They find the stream. A call from a thread that is in another context goes the long way, which changes that."""
    return [
        f"if not {constant(stream.device.is_current)}(): return None",
        f"stream = {constant(ctypes.c_void_p)}({constant(stream.current_handle)}())",
        f"parameters, extra = {constant(cuda.PARAMETERS)}.pair",
    ]


def launch(
    function: cuda.Function, blocks: int, arguments: Sequence[Any], constant: _Constant, address: _Address
) -> list[str]:
    """The lines of one launch."""
    packed = function.layout.pack(function.size, *arguments)
    layout, parts, done = "=", list[str](), 0
    for number, letter in enumerate(function.letters):
        if letter == "Q" and arguments[number]:
            # The replay's addresses have the same misalignment, which is the next argument.
            at, misalignment = 8 * (number + 1), arguments[number + 1]
            parts += [
                constant(packed[done:at]),
                address(arguments[number] + misalignment) + f" - {misalignment:d}" * bool(misalignment),
            ]
            layout, done = f"{layout}{at - done}sQ", at + 8
    pack = constant(struct.Struct(f"{layout}{len(packed) - done}s").pack_into)
    shape = (blocks, 1, 1, function.threads, 1, 1, function.shared_bytes)
    fixed = ", ".join(map(constant, (function.handle, *shape)))
    run = constant(function.device.driver.unchecked("cuLaunchKernel"))
    return [
        f"{pack}(parameters, 0, {', '.join([*parts, constant(packed[done:])])})",
        f"if {run}({fixed}, stream, None, extra): return None",
    ]
