"""The large tiles of a pipelined product on sm_90, where ``wgmma`` multiplies straight from shared memory.

Four warps are a group, and each of a block's two groups takes 64 rows. The stages have the layout that NVIDIA calls the
swizzle of 128 bytes, in either order of a factor.
"""

from __future__ import annotations

from tvmops.formats.spec import Knob
from tvmops.lang.graph import Matmul
from tvmops.schedules.gpu.builder import small
from tvmops.schedules.gpu.panels import Block, Parts
from tvmops.schedules.gpu.program import Kernel
from tvmops.schedules.gpu.stages import Ring, Share, stage_bytes
from tvmops.schedules.gpu.tile_results import Results

#: With 0, large tiles use ``mma.sync`` as on older GPUs.
COLUMNS = Knob("group_columns", 0, (0, 128, 256))
KNOBS = (COLUMNS, Knob("group_overlap", 1, (0, 1)))
THREADS, ROWS = 256, 128
#: The terms of a stage and of an instruction, and the rows of a group.
_TERMS, _STEP, _GROUP_ROWS = 64, 16, 64
#: By the columns of a tile: the blocks that share a multiprocessor, and the stages that then fit.
_ROOM = {128: (2, 3), 256: (1, 4)}


def _distance(share: Share, term: int) -> int:
    """The bytes from a share's first term to another."""
    return term * (2 if share.by_line else share.row_bytes)


def write(f: Kernel, step: Matmul, parts: Parts) -> None:
    """The kernel."""
    columns, pending = (f.program.knobs[knob.name] for knob in KNOBS)
    block, (blocks, stages) = Block(f, step, ROWS, columns, parts), _ROOM[columns]
    f.resident_threads, f.extra_bytes = blocks * THREADS, stages * stage_bytes(block, _TERMS)
    results = Results(f, block, ((f.thread >> 5) * 16, small(0)), 1, columns // 8)
    sums = [cell.value for cells in results.sums.values() for cell in cells]
    # In either order, 64 lines of a factor lie together.
    group = f.pinned((f.thread >> 7) * (2 * _GROUP_ROWS * _TERMS))
    # A stage is filled again only when no group can still have a product `pending` on it.
    ahead = stages - 1 - pending

    def accumulate(orders: tuple[bool, ...]) -> None:
        ring = Ring(f, block, orders, _TERMS, stages)
        with f.rolled(small(ahead * _TERMS), 0, _TERMS) as first:
            ring.fill(first)
        with f.rolled(ring.depth, 0, _TERMS) as first:
            f.call("await_copies", small(ahead - 1))
            f.call("publish_copies")
            f.barrier()
            f.call("begin_products")
            for term in range(0, _TERMS, _STEP):
                left, right = (ring.read.value + (one.start + _distance(one, term)) for one in ring.shares)
                f.call("multiply_in_group", *(small(int(not order)) for order in orders), left + group, right, *sums)
            f.call("commit_products")
            ring.advance(ring.read)
            ring.fill(first + ahead * _TERMS)
            f.call("await_products", small(pending))
        f.call("await_products", small(0))

    block.in_each_order(accumulate)
    results.store()
