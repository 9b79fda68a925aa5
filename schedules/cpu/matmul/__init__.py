"""The matrix product. A task owns one block of the result, so threads never wait for each other.

Blocks follow the thread count. The regime and the order of an element's additions follow only the shape and the knobs.
"""

from __future__ import annotations

from tvmops.formats.spec import Knob
from tvmops.lang.graph import Matmul
from tvmops.schedules.cpu.machine import Machine
from tvmops.schedules.cpu.matmul import direct, packed, pairs, regimes, results
from tvmops.schedules.cpu.program import Program


def knobs(step: Matmul, machine: Machine) -> tuple[Knob, ...]:
    """The choices of this template. For a steady step, none of them changes a bit."""
    is_widest, has_pairs = machine.vector_bytes == 64, pairs.are_possible(step, machine)
    in_place = (
        Knob("matmul_few_lines", 24, (0, 6, 12, 24, 48)),  # up to so many rows or columns, nothing large is packed,
        Knob("matmul_small_side", 64, (0, 64, 256)),  # nor where no side is longer than this
        Knob("matmul_streams", 8, (4, 8, 16, 32)),  # rows of a large factor that are then read side by side
    )
    return (
        Knob("matmul_rows", 6, (3, 4, 6, 8, 12)),  # the tile of sums in registers: its rows,
        Knob("matmul_vectors", machine.registers // 8, (1, 2, 4)),  # and its vectors in a row
        Knob("matmul_unroll", 4, (1, 2, 4, 8)),
        Knob("matmul_depth", 512 if is_widest else 256, (64, 128, 192, 256, 384, 512)),  # words packed together
        Knob("matmul_panel_bytes", 512 if is_widest else 1024, (256, 512, 1024, 2048, 4096)),  # columns kept in L2
        Knob("matmul_block_rows", 528, (96, 192, 264, 528, 1056)),  # the largest block of a task
        Knob("matmul_block_columns", 1024, (512, 1024, 2048)),
        Knob("matmul_pack_left", 0, (0, 1)),  # 0 reads a row-major left factor where it lies, if its type allows
        Knob("matmul_prefetch", 2, (1, 2, 4, 8)),  # rows to read ahead while packing
        Knob("matmul_lookahead", 2 if is_widest else 1, (0, 1, 2, 4)),  # cache lines to ask for in each unrolled trip
        Knob("matmul_thread_work", 1 << 19, (1 << 17, 1 << 19, 1 << 21, 1 << 23)),  # products that are worth a thread
        *(() if step.is_steady and has_pairs else in_place),
        *(() if step.is_steady else (Knob("matmul_split", 64, (1, 16, 64, 256)),)),  # tasks to cut a long sum for
        *((Knob("matmul_pairs", 1, (0, 1)),) if has_pairs and not step.is_steady else ()),  # the instruction
    )


def schedule(program: Program, step: Matmul) -> None:
    """Add the launches of `step`."""
    division = regimes.divide(program, step)
    packed.launch(program, step, division)
    if "matmul_few_lines" in program.knobs:
        direct.launch(program, step, division)
    if not step.is_steady:
        results.launch_join(program, step, division)
