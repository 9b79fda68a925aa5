"""The inner loops. Each keeps a tile of sums in registers, and then adds it to sums in scratch memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from tvmops import dtypes
from tvmops.schedules.builder import Cell, Expr, least, remainder
from tvmops.schedules.cpu.builder import Function, Memory, first_lanes, shuffle, spread, zeros
from tvmops.schedules.cpu.machine import CACHE_LINE
from tvmops.schedules.cpu.matmul import pairs
from tvmops.schedules.cpu.matmul.factors import Words
from tvmops.schedules.cpu.program import Program

#: Those of `on_rows` and `dots`: the fields of `Strip`, and then `columns` wide lines at the address `wide`.
_PARAMETERS = "narrow narrow_pitch rows words sums sums_pitch is_first wide wide_pitch columns"
#: The wide lines in a tile of `dots`.
_DOT_LINES = 4
#: The bytes by which a prefetch runs ahead along a row.
_AHEAD = 256
#: Vectors of sums, each by its row and its first column.
Tile = dict[tuple[int, int], Cell]


class Strip(NamedTuple):
    """Some narrow lines of so many words, and their rows of sums. Where `is_first` is not 0, those count as 0."""

    narrow: Memory
    narrow_pitch: Expr
    rows: Expr
    words: Expr
    sums: Memory
    sums_pitch: Expr
    is_first: Expr

    def arguments(self) -> list[Expr]:
        """For a call of an inner loop."""
        return [one.address if isinstance(one, Memory) else one for one in self]


class Tiles:
    """Writes the tiles of a strip."""

    def __init__(self, f: Function, program: Program, words: Words, strip: Strip, is_steady: bool) -> None:
        self._f, self._strip, self._is_steady, self._lanes = f, strip, is_steady, program.lanes
        self._multiply_add = (
            functools.partial(pairs.multiply_add, f, program.machine) if words.are_pairs else tirx.op.fma
        )

    def heights(self, most: int) -> Iterator[tuple[int, Expr]]:
        """Give the count and the first of each `most` rows. The caller's code is written out for every count."""
        with self._f.loop(0, self._strip.rows, most) as row:
            for height in range(most, 0, -1):
                with self._f.when(least(self._strip.rows - row, most) == height):
                    yield height, row

    def lines(self, row: Expr, height: int) -> list[Memory]:
        """Narrow lines."""
        return [self._strip.narrow.from_element((row + i) * self._strip.narrow_pitch) for i in range(height)]

    def _at(self, row: Expr, column: Expr, place: tuple[int, int]) -> Expr:
        return (row + place[0]) * self._strip.sums_pitch + column + place[1]

    def add_earlier(self, row: Expr, column: Expr, tile: Tile, lanes: int) -> None:
        """Add the sums in memory to a tile."""
        with self._f.when(self._strip.is_first == 0):
            for place, total in tile.items():
                total.set(total.value + self._strip.sums.load(self._at(row, column, place), lanes))

    def keep(self, row: Expr, column: Expr, tile: Tile) -> None:
        """Put a tile in memory."""
        for place, total in tile.items():
            self._strip.sums.store(self._at(row, column, place), total.value)

    def outer(
        self,
        row: Expr,
        column: Expr,
        shape: tuple[int, int],
        unroll: int,
        read: Callable[[Expr, int], Expr],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Tile:
        """The sums so far, of a tile whose lanes are wide lines. `read` gives the vector of a word and a first lane.

        A steady sum is one chain of additions, wherever it is interrupted. Others start afresh, which is more accurate.
        `meanwhile` writes further code into each unrolled trip.
        """
        f, lanes, words, lines = self._f, self._lanes, self._strip.words, self.lines(row, shape[0])
        starts = range(0, shape[1], lanes)
        tile = {(i, j): f.cell(zeros(self._strip.sums.dtype, lanes)) for i in range(shape[0]) for j in starts}
        if self._is_steady:
            with f.when(self._strip.is_first == 0):
                for place, total in tile.items():
                    total.set(self._strip.sums.load(self._at(row, column, place), lanes))

        def add(word: Expr) -> None:
            wide = {j: read(word, j) for j in starts}
            for i, line in enumerate(lines):
                scale = spread(line.load(word), lanes)
                for j, vector in wide.items():
                    tile[i, j].set(self._multiply_add(scale, vector, tile[i, j].value))

        whole = f.let(words - remainder(words, unroll))
        with f.loop(0, whole, unroll) as word:
            meanwhile()
            for offset in range(unroll):
                add(word + offset)
        if unroll > 1:
            with f.loop(whole, words) as word:
                add(word)
        if not self._is_steady:
            self.add_earlier(row, column, tile, lanes)
        return tile


def _given(f: Function, dtype: str) -> tuple[Strip, list[Expr]]:
    """The strip among the parameters of an inner loop, and the others."""
    narrow, narrow_pitch, rows, words, sums, sums_pitch, is_first, *others = f.parameters
    return Strip(
        f.memory(narrow, dtype), narrow_pitch, rows, words, f.memory(sums, dtype), sums_pitch, is_first
    ), others


def on_rows(program: Program, words: Words, is_steady: bool) -> str:
    """The loop over a wide factor whose terms are ``wide_pitch`` elements apart. It reads whole tiles of its lines."""

    def write(f: Function) -> None:
        strip, (address, pitch, columns) = _given(f, words.dtype)
        tiles, lanes = Tiles(f, program, words, strip, is_steady), program.lanes
        width = program.knobs["matmul_vectors"] * lanes
        for height, row in tiles.heights(program.knobs["matmul_rows"]):
            with f.loop(0, columns, width) as column:
                wide = words.memory(f, address).from_element(column)

                def read(word: Expr, lane: int, wide: Memory = wide) -> Expr:
                    if lane * dtypes.ITEMSIZE[wide.dtype] % CACHE_LINE == 0:
                        wide.prefetch(word * pitch + lane + _AHEAD // dtypes.ITEMSIZE[wide.dtype])
                    return words.numbers(f, wide.load(word * pitch + lane, lanes), lanes)

                tiles.keep(row, column, tiles.outer(row, column, (height, width), 1, read))

    return program.helper(f"on_rows_{words.name}", _PARAMETERS, write)


def _each_total(f: Function, vectors: list[Expr], lanes: int) -> list[Expr]:
    """Vectors of `lanes`, which together hold the sum of each of `vectors`."""
    vectors = [f.fold(vector, tirx.Add, lanes) for vector in vectors]
    for _ in range(lanes.bit_length() - 1):
        twos = [vectors[first : first + 2] for first in range(0, len(vectors), 2)]
        vectors = [f.let(tirx.Add(*(shuffle(two, [*range(odd, 2 * lanes, 2)]) for odd in (0, 1)))) for two in twos]
    return vectors


def _dot_tile(f: Function, words: Words, lanes: int, narrow: list[Memory], wide: list[Memory], terms: Expr) -> Tile:
    """The dot product of each narrow line with each wide one."""
    nothing = zeros(words.dtype, lanes)
    sums = [[f.cell(nothing) for _ in wide] for _ in narrow]

    def add(term: Expr, kept: Callable[[Expr], Expr]) -> None:
        own = [f.let(kept(line.load(term, lanes))) for line in narrow]
        for j, line in enumerate(wide):
            vector = f.let(kept(words.numbers(f, line.load(term, lanes), lanes)))
            for factor, row in zip(own, sums, strict=True):
                row[j].set(tirx.op.fma(factor, vector, row[j].value))

    whole = f.let(terms - remainder(terms, lanes))
    with f.loop(0, whole, lanes) as term:
        for line in wide:
            line.prefetch(term + _AHEAD // dtypes.ITEMSIZE[line.dtype])
        add(term, lambda vector: vector)
    with f.when(whole < terms):
        add(terms - lanes, functools.partial(tirx.Select, first_lanes(whole + lanes - terms, lanes), nothing))
    short = min(lanes, _DOT_LINES)
    totals = (_each_total(f, [cell.value for cell in row], short) for row in sums)
    return {(i, j * short): f.cell(total) for i, row in enumerate(totals) for j, total in enumerate(row)}


def dots(program: Program, words: Words) -> str:
    """The loop over a wide factor whose lines are ``wide_pitch`` elements apart. A tile's lanes are terms.

    The last vector of a line ends with its last term, so it may reach back before ``narrow`` and ``wide``.
    """

    def write(f: Function) -> None:
        strip, (address, pitch, columns) = _given(f, words.dtype)
        tiles, lanes = Tiles(f, program, words, strip, False), program.lanes
        with f.loop(0, columns, _DOT_LINES) as column:
            wide = [
                words.memory(f, address).from_element(least(column + j, columns - 1) * pitch) for j in range(_DOT_LINES)
            ]
            for height, row in tiles.heights((program.machine.registers - 1) // (_DOT_LINES + 1)):
                tile = _dot_tile(f, words, lanes, tiles.lines(row, height), wide, strip.words)
                tiles.add_earlier(row, column, tile, min(lanes, _DOT_LINES))
                tiles.keep(row, column, tile)

    return program.helper(f"dots_{words.name}", _PARAMETERS, write)
