"""The matrix product of half types on NVIDIA's tensor cores, through TVM's wmma intrinsics. Sums are float32.

Where only one factor has a half type, each is cut into pieces of bfloat16 whose sum it is exactly, and the products of
the pieces are added. Those that are left out come to less than 2⁻²¹ of a term. An infinite factor then gives NaN.
"""

from __future__ import annotations

import itertools
from typing import Any

from tvm import ir, tirx

from tvmops import dtypes
from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Expr, pick
from tvmops.schedules.gpu.builder import small
from tvmops.schedules.gpu.machine import Machine
from tvmops.schedules.gpu.panels import Block, Panel, Parts, Vector
from tvmops.schedules.gpu.program import Kernel

#: The side of a fragment, and the warps of a block, down and across.
_SIDE, _WARPS = 16, (2, 4)
THREADS, SMALL_TILE = 32 * _WARPS[0] * _WARPS[1], (64, 64)
#: Elements after each row of a panel. They spread the rows over the banks, and keep them aligned as wmma requires.
_PADDING = 8
#: The pieces of bfloat16 in each type.
_PIECES = {"bfloat16": 1, "float16": 2, "float32": 3}


def takes(step: Matmul, machine: Machine, in_pieces: bool) -> bool:
    """Whether a product is for tensor cores. One of two types is so only `in_pieces`."""
    types = step.factor_types
    if len(types) == 1:
        return types <= set(machine.tensor_types)
    return (
        in_pieces
        and "bfloat16" in machine.tensor_types
        and step.product.dtype == "float32"
        and not types.isdisjoint(dtypes.HALVES)
    )


def _pieces(f: Kernel, value: Expr, count: int) -> list[Expr]:
    """The bits of each piece, the largest first."""
    found = []
    for _ in range(count):
        found.append(bits := f.let(f.arithmetic.reinterpret(value, "uint32") >> 16))
        value = f.let(tirx.Sub(value, f.arithmetic.reinterpret(bits << 16, "float32")))
    return [tirx.Cast("uint16", bits) for bits in found]


def _fragments(f: Kernel, count: int, role: str, dtype: str, layout: str = "") -> Any:
    buffer = tirx.decl_buffer((count * _SIDE * _SIDE,), dtype, role, scope=f"wmma.{role}", layout=None)
    notes = {"fragment_shape": f"{_SIDE}, {_SIDE}, {_SIDE}", "fragment_layout": layout}
    f.allocations += [tirx.AttrStmt(buffer, key, ir.StringImm(text), tirx.Evaluate(0)) for key, text in notes.items()]
    f.allocations.append(tirx.AllocBuffer(buffer))
    return buffer.data


def _call(f: Kernel, name: str, *arguments: Any) -> None:
    f.emit(tirx.Evaluate(tirx.call_intrin("void", f"tirx.tvm_{name}", *arguments)))


def write(f: Kernel, step: Matmul, scale: int, parts: Parts) -> None:
    """The kernel for tiles that are `scale` times the small ones. Panels keep the order that they have in memory."""
    is_cut, shape, warp = len(step.factor_types) > 1, (_SIDE,) * 3, f.let(f.thread >> 5)
    dtype, terms = ("bfloat16", _SIDE) if is_cut else (f.program.dtype, f.program.knobs["matmul_depth_bytes"] // 2)
    block = Block(f, step, scale * SMALL_TILE[0], scale * SMALL_TILE[1], parts)
    left, right = (Panel(f, factor, terms) for factor in (block.left, block.right))
    pieces = {panel: _PIECES[panel.factor.stored.source.holds] if is_cut else 1 for panel in (left, right)}  # type: ignore[union-attr]
    sizes = {panel: max(panel.lines * (terms + _PADDING), terms * (panel.lines + _PADDING)) for panel in (left, right)}
    tiles = {panel: [f.shared(size, "uint16") for _ in range(pieces[panel])] for panel, size in sizes.items()}
    counts = {left: left.lines // _WARPS[0] // _SIDE, right: right.lines // _WARPS[1] // _SIDE}
    starts = {
        left: f.let(tirx.Div(warp, small(_WARPS[1])) * (counts[left] * _SIDE)),
        right: f.let((warp & (_WARPS[1] - 1)) * (counts[right] * _SIDE)),
    }
    places = list(itertools.product(range(counts[left]), range(counts[right])))
    sums = _fragments(f, len(places), "accumulator", "float32")
    for number in range(len(places)):
        _call(f, "fill_fragment", sums, *shape, number, f.arithmetic.constant(0, "float32"))

    def position(panel: Panel, by_line: bool, line: Expr, term: Expr) -> Expr:
        return line * (terms + _PADDING) + term if by_line else term * (panel.lines + _PADDING) + line

    def put(panel: Panel, vector: Vector) -> None:
        at = pick(panel.by_line, *(position(panel, by_line, vector.line, vector.term) for by_line in (True, False)))
        if not is_cut:
            tiles[panel][0].store_words(f.let(at), [word.value for word in vector.words])
            return
        at, cut = f.let(at), [_pieces(f, value, pieces[panel]) for value in panel.decoded(vector)]
        for tile, values in zip(tiles[panel], zip(*cut, strict=True), strict=True):
            if len(values) == tile.lanes:
                tile.store_words(at, tile.pack([*values]))
            for number, value in enumerate(values if len(values) < tile.lanes else ()):
                tile.store(at + number, value)

    def load(panel: Panel, piece: int, by_line: bool, term: int) -> Any:
        layout = "row_major" if by_line == (panel is left) else "col_major"
        fragments = _fragments(f, counts[panel], "matrix_a" if panel is left else "matrix_b", dtype, layout)
        pitch = (terms if by_line else panel.lines) + _PADDING
        for number in range(counts[panel]):
            pointer = tiles[panel][piece].pointer_to(
                position(panel, by_line, starts[panel] + number * _SIDE, term), dtype
            )
            _call(f, "load_matrix_sync", fragments, *shape, number, pointer, pitch, layout)
        return fragments

    def multiply() -> None:
        # A fragment's order is part of its type, so each pair of orders has its own code.
        for orders in itertools.product((True, False), repeat=2):
            with f.when(block.has_orders(orders)):
                for term in range(0, terms, _SIDE):
                    rights = [load(right, piece, orders[1], term) for piece in range(pieces[right])]
                    for piece in range(pieces[left]):
                        a = load(left, piece, orders[0], term)
                        for b, (number, (i, j)) in itertools.product(rights[: 3 - piece], enumerate(places)):
                            _call(f, "mma_sync", sums, number, a, i, b, j, sums, number)

    block.accumulate((left, right), put, multiply)
    # Which thread holds which sum is not documented, so each fragment goes out through shared memory.
    patches, patch = f.shared(THREADS // 32 * _SIDE * _SIDE, "float32"), f.let(warp * (_SIDE * _SIDE))
    lane, share = f.let(f.thread & 31), _SIDE * _SIDE // 32
    for number, (i, j) in enumerate(places):
        _call(f, "store_matrix_sync", sums, *shape, number, patches.pointer_to(patch), _SIDE, "row_major")
        f.barrier()
        vectors = [patches.load_words(patch + lane * share + first) for first in range(0, share, patches.lanes)]
        values = [value for words in vectors for value in patches.unpack(words)]
        block.store(starts[left] + i * _SIDE + (lane >> 1), starts[right] + j * _SIDE + (lane & 1) * share, values)
        f.barrier()
