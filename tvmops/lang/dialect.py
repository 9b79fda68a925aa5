"""What the fields that are being traced may use, beyond the operations that every template knows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Dialect(NamedTuple):
    """The default is that of most CPUs' kernels and of a GPU's simple ones."""

    #: Whether they are for a GPU's lean kernels, which know running peaks and the functions of their prelude.
    is_lean: bool = False
    #: Whether the device has NVIDIA's approximate ``2ˣ``, ``log₂ x`` and ``1 / x`` for float32.
    approximates: bool = False
    #: Whether a CPU has an instruction that rounds to bfloat16. That of x86 gives 0 for a subnormal number.
    rounds_to_bfloat16: bool = False


_PORTABLE = Dialect()
_current = ContextVar("dialect", default=_PORTABLE)


@contextlib.contextmanager
def speaking(dialect: Dialect) -> Iterator[None]:
    """Trace in `dialect` within the block."""
    token = _current.set(dialect)
    try:
        yield
    finally:
        _current.reset(token)


def is_lean() -> bool:
    return _current.get().is_lean


def rounds_to_bfloat16() -> bool:
    return _current.get().rounds_to_bfloat16


def approximates(dtype: str) -> bool:
    """Whether the hardware's approximations may be used on this type."""
    return _current.get().approximates and dtype == "float32"
