"""Memory for large results, in huge pages and recycled.

The system zeroes fresh memory page by page as it is first written, which takes longer than most kernels. A training
step asks for the same sizes again and again, so a few freed blocks are kept. The system may reclaim them at any time.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import mmap
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmops.errors import BadValueError

#: Smaller results come from their framework's own allocator.
SMALLEST = 4 << 20
_HUGE_PAGE = 2 << 20
_DEFAULT_MEGABYTES = 512


class _Block(NamedTuple):
    memory: mmap.mmap
    offset: int
    size: int
    address: int

    def advise(self, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self.memory.madvise(getattr(mmap, advice), self.offset, self.size - self.size % _HUGE_PAGE)


# Blocks come back from finalisers, on any thread and in the middle of any other call. So there is no lock, and a
# block belongs to whoever has taken it off this queue.
_free: collections.deque[_Block] = collections.deque()


@functools.cache
def _chosen() -> int | None:
    text = os.environ.get("TVMOPS_POOL_MB", "").strip()
    if text and not text.isdecimal():
        raise BadValueError(f"TVMOPS_POOL_MB is {text!r}; expected a whole number of megabytes, or 0 to keep nothing")
    return int(text) << 20 if text else None


def limit() -> int:
    """The bytes that may be kept: ``TVMOPS_POOL_MB``, or else room for the largest result and its gradient too."""
    if (chosen := _chosen()) is not None:
        return chosen
    return (_DEFAULT_MEGABYTES << 20) + 2 * max((block.size for block in _free.copy()), default=0)


def kept() -> int:
    """The bytes that wait to be used again."""
    return sum(block.size for block in _free.copy())


def clear() -> None:
    """Return all waiting blocks to the system."""
    _free.clear()


def _take(size: int) -> _Block:
    with contextlib.suppress(IndexError):
        for _ in range(len(_free)):
            block = _free.pop()
            if size <= block.size <= size + size // 4:
                return block
            _free.appendleft(block)
    try:
        memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"tvmops cannot allocate {size:,} bytes for a result") from error
    start = np.frombuffer(memory, np.uint8, 1).ctypes.data
    block = _Block(memory, -start % _HUGE_PAGE, size, start + -start % _HUGE_PAGE)
    block.advise("MADV_HUGEPAGE")
    return block


class _Lease:
    """Holds a block for as long as any array or tensor looks at it."""

    def __init__(self, block: _Block, size: int) -> None:
        self._block = block
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (block.address, False)}

    def __del__(self) -> None:
        # At exit, this module's names may be gone already.
        try:
            if (chosen := _chosen()) is None or self._block.size <= chosen:
                self._block.advise("MADV_FREE")
                _free.append(self._block)
            while kept() > limit():
                _free.popleft()
        except (IndexError, AttributeError, TypeError):
            pass


def empty(size: int) -> NDArray[Any]:
    """`size` bytes with any contents."""
    _chosen()
    return np.asarray(_Lease(_take(size), size))
