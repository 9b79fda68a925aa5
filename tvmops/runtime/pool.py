"""Memory for large results, in huge pages and recycled.

The system zeroes fresh memory page by page as it is first written, which takes longer than most kernels. A training
step asks for the same sizes again and again, so the pool holds on to its latest blocks and lends them out again. The
system may reclaim the pages of an idle one at any time.

Every decision is taken when a block is lent. Its release runs no Python: see `Released`.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmops import system
from tvmops.errors import BadValueError
from tvmops.runtime.interrupts import Released

#: Smaller results come from their framework's own allocator.
SMALLEST = 4 << 20
_HUGE_PAGE = 2 << 20
_DEFAULT_MEGABYTES = 512
#: Idle blocks beyond this many bytes make way for a new one, so that sizes which never come again do not pile up.
_SPARE = 64 << 20


class _Block(NamedTuple):
    """It is unmapped once neither the pool nor a lease holds it."""

    memory: mmap.mmap
    size: int
    address: int
    #: What marks its pages as free for the system to take, where the system can do that.
    on_release: list[Callable[[], None]]


class _Lease(Released):
    """Holds a block for as long as any array or tensor looks at it."""

    def __init__(self, block: _Block, size: int) -> None:
        super().__init__(*block.on_release)
        self._block = block
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (block.address, False)}


# Each block by its latest lease, the oldest first. It is idle if that is gone. A fork or a signal handler could leave a
# lock held, so there is none: a block belongs to whoever has popped it.
_blocks: dict[weakref.ref[_Lease], _Block] = {}
_recycles = ContextVar("recycles", default=True)


@functools.cache
def _chosen() -> int | None:
    text = os.environ.get("TVMOPS_POOL_MB", "").strip()
    if text and not text.isdecimal():
        raise BadValueError(f"TVMOPS_POOL_MB is {text!r}; expected a whole number of megabytes, or 0 to keep nothing")
    return int(text) << 20 if text else None


def limit() -> int:
    """The bytes that may be kept: ``TVMOPS_POOL_MB``, or else room for the largest result and its gradient too.

    Idle blocks count against a limit on the process's address space or data, where other allocators would fail for
    them. So by default none are kept there.
    """
    if (chosen := _chosen()) is not None:
        return chosen
    if system.is_memory_limited():
        return 0
    return (_DEFAULT_MEGABYTES << 20) + 2 * max((block.size for block in _blocks.copy().values()), default=0)


def _idle() -> dict[weakref.ref[_Lease], int]:
    return {lease: block.size for lease, block in _blocks.copy().items() if lease() is None}


def kept() -> int:
    """The bytes that wait to be used again."""
    return sum(_idle().values())


def clear() -> None:
    """Return all idle blocks to the system."""
    for lease in _idle():
        _blocks.pop(lease, None)


def _drop(sizes: dict[weakref.ref[_Lease], int], excess: int) -> None:
    for lease, size in sizes.items():
        if excess <= 0:
            return
        _blocks.pop(lease, None)
        excess -= size


def _map(size: int) -> _Block:
    memory = system.fresh_pages(size + _HUGE_PAGE)
    start = np.frombuffer(memory, np.uint8, 1).ctypes.data
    offset, whole, on_release = -start % _HUGE_PAGE, size - size % _HUGE_PAGE, []
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, offset, whole)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_FREE, offset, whole)
        on_release.append(functools.partial(memory.madvise, mmap.MADV_FREE, offset, whole))
    return _Block(memory, size, start + offset, on_release)  # type: ignore[arg-type]


def _take(size: int) -> _Block:
    idle = _idle()
    for lease in reversed(idle):
        if size <= idle[lease] <= size + size // 4 and (block := _blocks.pop(lease, None)):
            return block
    _drop(idle, min(size, sum(idle.values()) - _SPARE))
    with contextlib.suppress(OSError, OverflowError):
        return _map(size)
    clear()
    try:
        return _map(size)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"tvmops cannot allocate {size:,} bytes for a result") from error


@contextlib.contextmanager
def not_recycling() -> Iterator[None]:
    """Blocks that are lent meanwhile return to the system with their release.

    This is for calls whose arithmetic takes far longer than fresh pages do. Idle blocks would only raise the peak.
    """
    token = _recycles.set(False)
    try:
        yield
    finally:
        _recycles.reset(token)


def empty(size: int) -> NDArray[Any]:
    """`size` bytes with any contents."""
    _chosen()
    block = _take(size)
    lease = _Lease(block, size)
    if _recycles.get():
        _blocks[weakref.ref(lease)] = block
    # A block in use that the pool lets go of stays with its lease.
    held = _idle() | {other: block.size for other, block in _blocks.copy().items()}
    _drop(held, sum(held.values()) - limit())
    return np.asarray(lease)
