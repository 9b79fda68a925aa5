"""The factors of a product, and the packing that copies a block of one into the order that an inner loop reads.

Packed blocks hold **words**: numbers in the type of the arithmetic, or else pairs of bfloat16 terms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvmops import dtypes
from tvmops.lang.field import Axis, Field, Source
from tvmops.lang.graph import Matmul, placeholder
from tvmops.lang.storage import decode, stored_as
from tvmops.schedules.builder import Expr, least, pick, quotient
from tvmops.schedules.cpu.builder import Function, Memory, convert, first_lanes, spread, transpose, vector_type, zeros
from tvmops.schedules.cpu.matmul.regimes import Division
from tvmops.schedules.cpu.program import Kernel, Program
from tvmops.schedules.cpu.vectorise import Vectors
from tvmops.schedules.fields import name_of, the_one

#: Takes the place of a vector in a block as its run and its position in that run, and the vector.
_Put = Callable[[Expr, Expr, Expr], None]


class Words(NamedTuple):
    """How elements of the float type `held` become words."""

    held: str
    precision: str
    are_pairs: bool = False

    @property
    def name(self) -> str:
        return "pairs" if self.are_pairs else self.held

    @property
    def dtype(self) -> str:
        return "uint32" if self.are_pairs else self.precision

    @property
    def terms(self) -> int:
        """Those in one word."""
        return 1 + self.are_pairs

    @property
    def are_stored(self) -> bool:
        """Whether the array holds words as they are."""
        return self.held == self.precision

    def count(self, terms: Expr) -> Expr:
        """The words that hold so many terms."""
        return quotient(terms + (self.terms - 1), self.terms)

    def memory(self, f: Function, address: Expr) -> Memory:
        """The array's elements."""
        return f.memory(address, stored_as(self.held))

    def numbers(self, f: Function, stored: Expr, lanes: int) -> Expr:
        """A vector of the array's elements, in the type of the arithmetic."""
        given = placeholder((Axis("lanes"),), stored_as(self.held), Source("array"))
        return Vectors(f, lanes, {given: stored}.get)[decode(given, self.held, self.precision)]


class _Packer:
    """Reads a block that starts at ``address``, as **runs** of adjacent elements that lie ``stride`` apart.

    ``room`` elements may be read. Whole vectors and whole squares are written, so positions just past the block receive
    words of no meaning.
    """

    PARAMETERS = "address room stride by_line lines terms destination pitch"

    def __init__(self, f: Function, program: Program, words: Words) -> None:
        self._f, self._words, self._lanes, self._ahead = f, words, program.lanes, program.knobs["matmul_prefetch"]
        address, self._room, self._stride, self.by_line, self._lines, self._terms, destination, self.pitch = (
            f.parameters
        )
        self._memory, self.destination = words.memory(f, address), f.memory(destination, words.dtype)

    def _geometry(self, by_line: bool) -> tuple[Expr, Expr, Expr, int]:
        """The runs, the words in each, and the elements from one run to the next and from one word to the next."""
        terms, words = self._words.terms, self._f.let(self._words.count(self._terms))
        return (self._lines, words, self._stride, terms) if by_line else (words, self._lines, self._stride * terms, 1)

    def _load(self, by_line: bool, run: Expr, word: Expr, at: Expr, is_careful: bool) -> Expr:
        """The words from element `at` on. The missing half of a last pair is 0, as the instruction multiplies it."""
        f, lanes = self._f, self._lanes

        def stored(at: Expr, count: int) -> Expr:
            return self._memory.load(at, count, self._room - at if is_careful else None)

        if not self._words.are_pairs:
            return self._words.numbers(f, stored(at, lanes), lanes)
        if by_line:
            inside = first_lanes(self._terms - 2 * word, 2 * lanes)
            halves = tirx.Select(inside, stored(at, 2 * lanes), zeros("uint16", 2 * lanes))
            return f.let(tirx.reinterpret(vector_type("uint32", lanes), halves))
        is_whole = 2 * run + 1 < self._terms
        low, high = (convert(stored(one, lanes), "uint32") for one in (at, at + pick(is_whole, self._stride, 0)))
        shift = spread(pick(is_whole, tirx.const(1 << 16, "uint32"), tirx.const(0, "uint32")), lanes)
        return f.let(low | tirx.Mul(high, shift))

    def _prefetch(self, by_line: bool, at: Expr, level: int) -> None:
        for row in range(1 if by_line else self._words.terms):
            self._memory.prefetch(at + row * self._stride, level)

    def copy(self, by_line: bool, put: _Put) -> None:
        """Put vectors that lie along the runs."""
        f, (runs, length, stride, step) = self._f, self._geometry(by_line)
        with f.loop(0, runs) as run, f.loop(0, length, self._lanes) as word:
            at = f.let(run * stride + word * step)
            self._prefetch(by_line, at + self._ahead * stride, 1)
            put(run, word, self._load(by_line, run, word, at, True))

    def turn(self, by_line: bool, put: _Put) -> None:
        """Put vectors that lie across the runs."""
        f, lanes, (runs, length, stride, step) = self._f, self._lanes, self._geometry(by_line)
        edge = f.memory(f.stack_bytes(lanes * lanes * dtypes.ITEMSIZE[self._words.dtype]), self._words.dtype)
        with f.loop(0, runs, lanes) as first, f.loop(0, length, lanes) as word:

            def load(number: Expr, is_careful: bool) -> Expr:
                run = f.let(least(first + number, runs - 1))
                at = f.let(run * stride + word * step)
                self._prefetch(by_line, at + lanes * stride, 2)
                return self._load(by_line, run, word, at, is_careful)

            square = [f.cell(zeros(self._words.dtype, lanes)) for _ in range(lanes)]
            # A word may take its second term from the next row.
            last = least(first + lanes, runs) * stride - self._stride
            with f.when(last + (word + lanes) * step <= self._room):
                for number, vector in enumerate(square):
                    vector.set(load(number, False))
            with f.otherwise():
                with f.loop(0, lanes) as number:
                    edge.store(number * lanes, load(number, True))
                for number, vector in enumerate(square):
                    vector.set(edge.load(number * lanes, lanes))
            for number, vector in enumerate(transpose(f, [cell.value for cell in square])):
                put(word + number, first, vector)


def lines_packer(program: Program, words: Words) -> str:
    """The function that packs each line's words side by side, with ``pitch`` words from one line to the next."""

    def write(f: Function) -> None:
        packer = _Packer(f, program, words)

        def put(line: Expr, word: Expr, vector: Expr) -> None:
            packer.destination.store(line * packer.pitch + word, vector)

        with f.when(packer.by_line > 0):
            packer.copy(True, put)
        with f.otherwise():
            packer.turn(False, put)

    return program.helper(f"pack_lines_{words.name}", _Packer.PARAMETERS, write)


def panels_packer(program: Program, words: Words) -> str:
    """The function that packs panels, ``pitch`` words apart. One has a tile's lines side by side, word after word."""

    def write(f: Function) -> None:
        packer, width = _Packer(f, program, words), program.knobs["matmul_vectors"] * program.lanes

        def put(word: Expr, line: Expr, vector: Expr) -> None:
            at = (line >> (width.bit_length() - 1)) * packer.pitch + word * width + (line & (width - 1))
            packer.destination.store(at, vector)

        with f.when(packer.by_line > 0):
            packer.turn(True, put)
        with f.otherwise():
            packer.copy(False, put)

    return program.helper(f"pack_panels_{words.name}", _Packer.PARAMETERS, write)


class Factor:
    """One factor in a kernel, with its number of `lines` and its order."""

    def __init__(self, f: Kernel, field: Field, lines: Expr, depth: Expr, by_line: Expr, are_pairs: bool) -> None:
        stored = the_one("array", field)
        assert stored.source is not None
        self._f, self.words, self.by_line = f, Words(stored.source.holds, field.dtype, are_pairs), by_line
        self.memory, self.size = f.array(name_of(stored), stored.dtype), f.let(lines * depth)
        self.stride = f.let(pick(by_line > 0, depth, lines))

    def position(self, line: Expr, term: Expr) -> Expr:
        """That of an element in the array."""
        return self._f.let(pick(self.by_line > 0, line * self.stride + term, term * self.stride + line))

    def pack(self, packer: str, line: Expr, lines: Expr, term: Expr, terms: Expr, to: Memory, pitch: Expr) -> None:
        """Call one of the packing functions on a block."""
        at = self.position(line, term)
        source = self.memory.address_of(at), self.size - at, self.stride, self.by_line
        self._f.call(packer, *source, lines, terms, to.address, pitch)

    def as_lines(
        self, line: Expr, lines: Expr, term: Expr, terms: Expr, slab: Memory, pitch: Expr, always_packs: bool = False
    ) -> tuple[Memory, Expr]:
        """A block's words line by line, and the distance between lines: where they lie, or else packed in `slab`."""
        f = self._f
        in_place = self.by_line > 0 if self.words.are_stored and not always_packs else tirx.const(False)
        with f.when(tirx.Not(in_place)):
            self.pack(lines_packer(f.program, self.words), line, lines, term, terms, slab, pitch)
        address = pick(in_place, self.memory.address_of(self.position(line, term)), slab.address)
        return f.memory(address, slab.dtype), f.let(pick(in_place, self.stride, pitch))


def of(f: Kernel, step: Matmul, division: Division, is_swapped: bool, are_pairs: bool) -> list[Factor]:
    """The narrow factor and the wide one."""
    fields, depth = step.product.inputs[:: -1 if is_swapped else 1], f.slot(step.product.inputs[0].axes[1].name)
    triples = zip(fields, division.lines, division.by_line, strict=True)
    return [Factor(f, field, f.slot(lines), depth, f.slot(by_line), are_pairs) for field, lines, by_line in triples]
