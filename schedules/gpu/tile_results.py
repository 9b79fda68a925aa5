"""The sums of a pipelined product, from the tensor cores' registers to the result."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tvmops.schedules.builder import Expr
from tvmops.schedules.gpu.builder import new_words, small
from tvmops.schedules.gpu.machine import VECTOR_BYTES
from tvmops.schedules.gpu.panels import Block
from tvmops.schedules.gpu.program import Kernel

#: The sums in 16 bytes.
_QUAD = 4
#: The vectors of the result that a thread takes at once, so that their loads, if the product has any, overlap.
_AT_ONCE = 4


class Results:
    """A warp's sums: `down` by `across` matrices of 16 by 8, from the row and the column in `firsts`.

    They go out through shared memory, so that a thread has a vector of neighbours. A row there has its even quads of
    sums and then its odd ones. With the gaps after each half, neither the writes nor the reads meet in a bank.
    """

    def __init__(self, f: Kernel, block: Block, firsts: Sequence[Expr], down: int, across: int) -> None:
        self._f, self._block, self.firsts = f, block, firsts
        places = itertools.product(range(down), range(across))
        self.sums = {place: [f.zero("float32") for _ in range(4)] for place in places}
        self._half = 2 * block.right.lines + 4 * VECTOR_BYTES
        self._pitch = 4 * block.right.lines + 5 * VECTOR_BYTES
        f.extra_bytes = max(f.extra_bytes, block.left.lines * self._pitch)

    def _offset(self, row: Expr, quad: Expr) -> Expr:
        return row * self._pitch + (quad >> 1) * VECTOR_BYTES + (quad & 1) * self._half

    def _quad(self, row: Expr, quad: Expr) -> list[Expr]:
        f = self._f
        words = [word.value for word in new_words(f)]
        f.call("get_sums", self._offset(row, quad), *words)
        return [f.let(f.arithmetic.reinterpret(word, "float32")) for word in words]

    def store(self) -> None:
        """All threads must come."""
        f, block, lane = self._f, self._block, self._f.thread & 31
        own = f.let(
            self._offset(self.firsts[0] + (lane >> 2), (self.firsts[1] >> 2) + (lane >> 1 & 1)) + (lane & 1) * 8
        )
        f.call("await_copies", small(0))
        f.barrier()
        for ((i, j), sums), lower in itertools.product(self.sums.items(), range(2)):
            at = own + ((16 * i + 8 * lower) * self._pitch + j * VECTOR_BYTES)
            f.call("put_sums", at, sums[2 * lower].value, sums[2 * lower + 1].value)
        f.barrier()
        quads, vectors = block.lanes // _QUAD, block.right.lines // block.lanes
        vector, distance = f.let(f.thread & vectors - 1), f.threads // vectors
        with f.rolled(small(block.left.lines), f.thread >> vectors.bit_length() - 1, _AT_ONCE * distance) as top:
            rows = [f.let(top + number * distance) for number in range(_AT_ONCE)]
            for row, finish in [(row, block.storing(row, vector * block.lanes, block.lanes)) for row in rows]:
                finish([value for quad in range(quads) for value in self._quad(row, vector * quads + quad)])
