"""The part of a reduction that one task takes, and its operands' values there."""

from __future__ import annotations

from typing import NamedTuple

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import Operand
from tvmops.lang.field import Field
from tvmops.schedules.builder import Expr, least, pick
from tvmops.schedules.cpu.builder import Memory
from tvmops.schedules.cpu.operands import stage
from tvmops.schedules.cpu.program import Kernel
from tvmops.schedules.fields import name_of

#: The longest row that counts as short.
SHORT = 20
#: The most elements in a tile that has operands, and how many of them are converted at a time.
LONGEST_STAGED, _BLOCK = 262144, 2048


class Tile(NamedTuple):
    """The box of the input that one task reduces."""

    outers: Expr
    rows: Expr
    inners: Expr
    first_element: Expr
    first_row: Expr
    first_result: Expr
    chunk: Expr


class Staged(NamedTuple):
    """An operand's values in a tile of rows."""

    memory: Memory
    #: The elements from one row to the next: 0 where all rows are one. Short rows always follow each other.
    pitch: Expr


class TileReader:
    """Reads an operand over rows: in its own memory where it lies there as it is needed, and else in scratch memory."""

    def __init__(self, f: Kernel, field: Field) -> None:
        self._f, self._field = f, field
        self._staged, self._spare = f.scratch(LONGEST_STAGED, field.dtype), f.scratch(_BLOCK, field.dtype)

    def tile(self, tile: Tile, rows: Expr, length: Expr, stages: Expr) -> Staged:
        """The values in `tile`. Unless it `stages`, an earlier pass has left them in the scratch memory."""
        f, dtype = self._f, self._field.dtype
        operand = Operand(*(f.slot(f"{name_of(self._field)}.{part}") for part in Operand._fields))
        is_run = tirx.all(operand.outer == 1, operand.inner_repeat == 1)
        is_one_row = tirx.all(is_run, operand.inner == length, length > SHORT)
        is_shared = tirx.any(is_one_row, tirx.all(operand.outer * operand.inner == 1, length > SHORT))
        first, address = f.let(pick(is_shared, tile.first_row, tile.first_element)), f.cell(self._staged.address)
        is_whole = tirx.all(is_run, operand.inner == rows * length, tirx.Not(is_shared))
        with f.when(tirx.all(operand.code == dtypes.CODE[dtype], tirx.any(is_one_row, is_whole))):
            address.set(operand.address + first * dtypes.ITEMSIZE[dtype])
        with f.otherwise(), f.when(stages):
            count = f.let(pick(is_shared, tile.rows, tile.outers * tile.rows))
            with f.loop(0, count, _BLOCK) as at:
                stage(f, self._field, first + at, least(_BLOCK, count - at), self._staged.from_element(at), self._spare)
        return Staged(f.memory(address.value, dtype), f.let(pick(is_shared, 0, length)))
