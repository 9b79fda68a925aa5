"""What both lean templates do on one trip through their loop: load all vectors at once, add up terms, and store."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.spec import Knob
from tvmops.lang.field import Field, Value
from tvmops.lang.storage import stored_as
from tvmops.schedules.builder import Cell, Expr
from tvmops.schedules.fields import Values, columns_of, kind_of, name_of
from tvmops.schedules.gpu.builder import Memory, new_words
from tvmops.schedules.gpu.lean import operands
from tvmops.schedules.gpu.machine import VECTOR_BYTES
from tvmops.schedules.gpu.operands import decoded
from tvmops.schedules.gpu.program import Kernel, Program
from tvmops.schedules.sizes import Count

#: The 16-byte loads that a thread has in flight.
LOADS = Knob("lean_loads", 2, (2, 4, 8))
#: The most elements of one trip, and the most that 32-bit indices serve.
_MOST_AT_ONCE, MOST_ELEMENTS = 32, 2**31
EXACT_COLUMNS = 2**24


def require_usage(program: Program) -> None:
    """Add what the usage says of its parameters to the program's requirements."""
    usage, slots = program.usage, program.slots
    program.requirements += [operands.is_single(name) for name in usage.single if f"{name}.code" in slots]
    program.requirements += [Count(name).equals(0) for name in usage.absent if name in slots]
    program.requirements += [Count(name).equals(2) for name in usage.squares]


def lean(f: Kernel) -> Kernel:
    """`f`, with at most 64 registers for a thread."""
    f.resident_threads = 1024
    return f


class Stream:
    """An array whose elements are taken in order, at 32-bit offsets from `origin`."""

    def __init__(self, f: Kernel, memory: Memory, origin: Expr, decode: Callable[[Expr], Expr] | None = None) -> None:
        self._f, self._memory, self._decode = f, memory, decode
        self.size, self._base = dtypes.ITEMSIZE[memory.dtype], f.base(memory, origin)

    @staticmethod
    def of(f: Kernel, field: Field, origin: Expr = 0) -> Stream:
        """That of an array, or of an operand whose layout the caller has required."""
        if kind_of(field) == "array":
            return Stream(f, f.array(name_of(field), field.dtype), origin)
        held = operands.held_type(f.program, field)
        f.program.requirements.append(operands.part(field, "code").equals(dtypes.CODE[held]))
        memory = Memory(f, *f.address(f"{name_of(field)}.address"), stored_as(held))
        return Stream(f, memory, origin, lambda value: decoded(f, value, held, field.dtype))

    @staticmethod
    def to(f: Kernel, name: str, store: Field, origin: Expr = 0, is_required: bool = True) -> Stream:
        """That of a store. If it `is_required`, the call must want it."""
        if is_required and name not in f.program.temporaries and name not in f.computed:
            f.program.requirements.append(Count(name))
        return Stream(f, f.array(name, store.dtype), origin)

    def fills_vectors(self, count: int) -> bool:
        return count * self.size % VECTOR_BYTES == 0

    def is_aligned(self, at: Expr) -> Expr:
        return tirx.call_extern("int32", "misalignment_at", self._base, at) == 0

    def _move(self, verb: str, at: Expr, vectors: Sequence[Sequence[Expr]], is_aligned: bool) -> None:
        how = "vector" if is_aligned else f"by_{min(self.size, 4)}"
        for number, words in enumerate(vectors):
            self._f.call(f"{verb}_{how}", self._base, at + number * self._memory.lanes, *words)

    def reading(self, at: Expr, count: int) -> tuple[Callable[[bool], None] | None, Callable[[], list[Expr]]]:
        """What starts to load `count` elements, if that depends on alignment, and what gives them."""
        f, decode = self._f, self._decode or (lambda value: value)
        if not self.fills_vectors(count):
            carrier = f.arithmetic.carrier(self._memory.dtype)
            values = [f.let(tirx.call_extern(carrier, "load_one", self._base, at + lane)) for lane in range(count)]
            return None, lambda: [*map(decode, values)]
        vectors = [[word.value for word in new_words(f)] for _ in range(count // self._memory.lanes)]

        def elements() -> list[Expr]:
            return [decode(value) for words in vectors for value in self._memory.unpack(words)]

        return functools.partial(self._move, "load", at, vectors), elements

    def writing(self, at: Expr, elements: Sequence[tuple[Values, Field]]) -> Callable[[bool], None]:
        """Compute `elements`. The function stores them, given whether their address is aligned."""
        f = self._f
        if not self.fills_vectors(len(elements)):
            values = [lane[field] for lane, field in elements]

            def store(_: bool) -> None:
                for number, value in enumerate(values):
                    f.call("store_one", self._base, at + number, value)

            return store
        if (rounding := elements[0][1].operation.removesuffix("()")).startswith("float32_to_"):
            name, wide = rounding.replace("float32", "pair"), [lane[field.inputs[0]] for lane, field in elements]
            words = [tirx.call_pure_extern("uint32", name, *pair) for pair in zip(wide[::2], wide[1::2], strict=True)]
        else:
            words = self._memory.pack([lane[field] for lane, field in elements])
        words = [*map(f.let, words)]
        return functools.partial(
            self._move, "store", at, [words[first : first + 4] for first in range(0, len(words), 4)]
        )


def units_at_once(program: Program, streams: Iterable[tuple[Stream, int]], lanes: int) -> int:
    """How many units of `lanes` positions make a trip, if each stream has that many elements at one position."""
    size = sum(stream.size * width * lanes for stream, width in streams)
    return min(-(-program.knobs[LOADS.name] * VECTOR_BYTES // (size or VECTOR_BYTES)), _MOST_AT_ONCE // lanes)


def all_aligned(f: Kernel, streams: Iterable[Stream], at: Expr) -> Expr:
    return f.let(functools.reduce(tirx.And, (stream.is_aligned(at) for stream in streams), tirx.const(True)))


def either_way(f: Kernel, is_aligned: Expr | None, moves: Iterable[Callable[[bool], None] | None]) -> None:
    """Make `moves` as vectors or else by narrower accesses. With None for `is_aligned`, always by those."""
    present = [move for move in moves if move]
    if is_aligned is not None:
        with f.when(is_aligned):
            for move in present:
                move(True)
    with contextlib.nullcontext() if is_aligned is None else f.otherwise():
        for move in present:
            move(False)


def load_all(f: Kernel, is_aligned: Expr | None, starts: Iterable[Callable[[bool], None] | None]) -> None:
    """`either_way` for loads, which stay ahead of all arithmetic."""

    def keep_branch(as_vectors: bool) -> None:
        # The assembler would turn a branch of a few words into predicates, and then put a load behind the first use.
        if not as_vectors and is_aligned is not None and f.program.lanes <= 4:
            f.call("keep_branch")

    either_way(f, is_aligned, [keep_branch, *starts])


def elements_of(store: Field, lanes: Sequence[Values]) -> list[tuple[Values, Field]]:
    """What is written for `store` at these positions, in order."""
    return [(lane, column) for lane in lanes for column in columns_of(store)]


def matches(fields: Iterable[Field], along: object) -> Mapping[Field, Field]:
    """The tests of whether the index `along` a row equals a value of that row, each with that value.

    With the vector's first index taken from the value, each is a comparison with a constant.
    """
    found = {}
    for test in (field for field in fields if field.operation == "==" and len(field.inputs) == 2):
        for one, other in (test.inputs, test.inputs[::-1]):
            if kind_of(one) == "index" and along not in other.axes:
                found[test] = other
    return found


def _is_index(field: Field) -> bool:
    return any(map(_is_index, field.inputs)) if field.operation == "same" else kind_of(field) == "index"


def numbered(fields: Iterable[Field]) -> list[Field]:
    """The index along a row as float32. Up to `EXACT_COLUMNS`, an addition gives that of the next lane."""
    return [one for one in fields if (one.operation, one.dtype) == ("cast", "float32") and _is_index(one.inputs[0])]


def add(f: Kernel, run: Cell, values: Values, term: Field) -> None:
    """Add a term to a sum, in one instruction where it is a product or may be left out."""
    math = f.arithmetic

    def value_of(one: Value) -> Expr:
        return values[one] if isinstance(one, Field) else math.constant(one, term.dtype)

    def added(one: Value) -> Expr:
        if _is_zero(one):
            return run.value
        if isinstance(one, Field) and one.operation == "*":
            return math.function("fma", term.dtype, *map(value_of, one.arguments), run.value)
        if isinstance(one, Field) and one.operation == "where" and any(map(_is_zero, one.arguments[1:])):
            return tirx.Select(value_of(one.arguments[0]), *map(added, one.arguments[1:]))
        return math.binary(tirx.Add, term.dtype, run.value, value_of(one))

    run.set(added(term))


def _is_zero(value: Value) -> bool:
    if isinstance(value, Field):
        return value.operation == "same" and _is_zero(value.arguments[0])
    return value == 0
