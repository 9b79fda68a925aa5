"""TIR for GPUs: one thread's scalars, and memory that it moves 16 bytes at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tvm import ir, tirx

from tvmops import dtypes
from tvmops.schedules.builder import Body, Cell, Expr, index, type_of
from tvmops.schedules.gpu.arithmetic import Arithmetic
from tvmops.schedules.gpu.machine import VECTOR_BYTES

POINTER = ir.PointerType(ir.PrimType("uint8"), "global")
_WORDS = VECTOR_BYTES // 4


def small(value: Expr) -> Expr:
    """An index within a block, as int32."""
    return tirx.const(value, "int32") if isinstance(value, int) else tirx.Cast("int32", value)


def wide(value: Expr) -> Expr:
    """An index as int64."""
    return tirx.Cast("int64", value)


class Function(Body):
    """A function that runs in one thread."""

    cell_scope = "local"

    def __init__(self, name: str, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.name, self.arithmetic = name, arithmetic

    def let(self, value: Expr) -> Expr:
        value = index(value)
        if isinstance(value, tirx.IntImm | tirx.Var):
            return value
        variable = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def pinned(self, value: Expr) -> Expr:
        """On CUDA: `value`, computed here and not again in a loop. All threads must come."""
        if (dtype := type_of(value)[0]) == "bool":
            return self.pinned(small(value)) != 0
        return self.let(tirx.call_extern(dtype, "pinned", value))

    def zero(self, dtype: str) -> Cell:
        """A new variable that starts as 0."""
        return self.cell(self.arithmetic.constant(0, dtype))

    def shared(self, count: int, dtype: str) -> Memory:
        """A new array that the block's threads share."""
        carrier = self.arithmetic.carrier(dtype)
        buffer = tirx.decl_buffer((count,), carrier, "tile", scope="shared", data_alignment=32, layout=None)
        self.allocations.append(tirx.AllocBuffer(buffer))
        return Memory(self, buffer.data, None, dtype)

    def call(self, name: str, *arguments: Expr) -> None:
        """Run a macro or a function of the prelude, which may set the variables among its arguments."""
        self.emit(tirx.Evaluate(tirx.call_extern("int32", name, *arguments)))

    def barrier(self) -> None:
        """Wait for all threads of the block, and for their writes to shared memory."""
        self.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    @contextlib.contextmanager
    def rolled(self, stop: Expr, start: Expr = 0, step: Expr = 1) -> Iterator[Expr]:
        """A loop over int32 that the device's compiler must leave as it is."""
        counter, stop, step = self.cell(small(start)), self.let(stop), self.let(small(step))
        self.call("ROLLED")
        with self.repeat_while(counter.value < stop):
            yield counter.value
            counter.set(counter.value + step)

    @contextlib.contextmanager
    def unrolled(self, count: int) -> Iterator[Expr]:
        """A loop that the device's compiler should unroll."""
        counter = tirx.Var("i", "int32")
        with self._block(lambda body: tirx.For(counter, 0, count, tirx.ForKind.UNROLLED, body)):
            yield counter


class Memory:
    """Elements from `offset` bytes past a pointer. Shared memory has None as its offset, and is aligned to 16."""

    def __init__(self, function: Function, pointer: Expr, offset: Expr | None, dtype: str) -> None:
        self._f, self._pointer, self.dtype = function, pointer, dtype
        self._size, self._scope = dtypes.ITEMSIZE[dtype], "shared" if offset is None else "global"
        self._first = None if offset is None else offset >> self._size.bit_length() - 1
        self._aliases: dict[str, Any] = {}
        #: The elements in 16 bytes.
        self.lanes = VECTOR_BYTES // self._size

    def _place(self, at: Expr, dtype: str | None = None) -> tuple[Any, list[Expr]]:
        dtype = dtype or self._f.arithmetic.carrier(self.dtype)
        if dtype not in self._aliases:
            self._aliases[dtype] = tirx.decl_buffer((index(2**48),), dtype, "memory", scope=self._scope, layout=None)
            self._f.allocations.append(tirx.DeclBuffer(self._aliases[dtype], data=self._pointer))
        return self._aliases[dtype], [index(at) if self._first is None else self._first + at]

    def pointer_to(self, at: Expr, dtype: str | None = None) -> Expr:
        """The address of an element, optionally as a pointer to another type of its size."""
        return tirx.address_of(tirx.BufferLoad(*self._place(at, dtype)))

    def load(self, at: Expr) -> Expr:
        return self._f.let(tirx.BufferLoad(*self._place(at)))

    def store(self, at: Expr, value: Expr) -> None:
        buffer, where = self._place(at)
        self._f.emit(tirx.BufferStore(buffer, value, where))

    def aligned(self, at: Expr) -> Expr:
        """Whether a vector can start at this element."""
        if self._first is None:
            return (index(at) & (self.lanes - 1)) == 0
        return tirx.call_extern("int32", "misalignment", self.pointer_to(at)) == 0

    def load_words(self, at: Expr) -> list[Expr]:
        """The vector at an aligned element, as 32-bit words."""
        # They are passed by reference: TVM would repeat a call that returns a vector for each lane.
        words = [word.value for word in new_words(self._f)]
        self._f.call(f"load_{self._scope}", self.pointer_to(at), *words)
        return words

    def store_words(self, at: Expr, words: list[Expr]) -> None:
        self._f.call(f"store_{self._scope}", self.pointer_to(at), *words)

    def unpack(self, words: list[Expr]) -> list[Expr]:
        """The elements in `words`."""
        if self._size == 2:
            bits = [tirx.Cast("uint16", part) for word in words for part in (word, word >> 16)]
        elif self._size == 8:
            halves = [tirx.Cast("uint64", word) for word in words]
            bits = [low | (high << 32) for low, high in zip(halves[::2], halves[1::2], strict=True)]
        else:
            bits = words
        return [self._f.let(self._f.arithmetic.reinterpret(value, self.dtype)) for value in bits]

    def pack(self, values: list[Expr]) -> list[Expr]:
        """Undo `unpack`."""
        bits = [self._f.arithmetic.reinterpret(value, f"uint{8 * self._size}") for value in values]
        if self._size == 2:
            halves = [tirx.Cast("uint32", value) for value in bits]
            return [low | (high << 16) for low, high in zip(halves[::2], halves[1::2], strict=True)]
        return [tirx.Cast("uint32", part) for one in bits for part in (one, one >> 32)] if self._size == 8 else bits

    def fetch(self, words: list[Cell], at: Expr, count: Expr, stride: Expr = 1) -> None:
        """Load a vector of elements that lie `stride` apart. Only `count` are read, and the others are 0.

        Nothing waits for a whole, aligned vector until its words are used.
        """
        f = self._f
        with f.when(tirx.all(count >= self.lanes, index(stride) == 1, self.aligned(at))):
            set_all(words, self.load_words(at))
        with f.otherwise():
            values = [f.zero(self.dtype) for _ in range(self.lanes)]
            for lane, value in enumerate(values):
                with f.when(count > lane):
                    value.set(self.load(at + stride * lane))
            set_all(words, self.pack([value.value for value in values]))

    def begin_read(self, at: Expr, count: Expr, lanes: int, stride: Expr = 1) -> Callable[[], list[Expr]]:
        """Start to load `lanes` elements as `fetch` does. The function gives them."""
        vectors = {first: new_words(self._f) for first in range(0, lanes, self.lanes)}
        for first, words in vectors.items():
            self.fetch(words, at + index(stride) * first, count - first, stride)
        return lambda: [value for words in vectors.values() for value in self.unpack([w.value for w in words])][:lanes]

    def write(self, at: Expr, values: list[Expr], count: Expr, stride: Expr = 1) -> None:
        """Store the first `count` of `values`, `stride` apart: as vectors, if they fill some that are aligned."""
        f, vectors = self._f, range(0, len(values), self.lanes)
        if len(values) % self.lanes == 0:
            with f.when(tirx.all(count >= len(values), index(stride) == 1, self.aligned(at))):
                for first in vectors:
                    self.store_words(at + first, self.pack(values[first : first + self.lanes]))
        with contextlib.nullcontext() if len(values) % self.lanes else f.otherwise():
            for lane, value in enumerate(values):
                with f.when(count > lane):
                    self.store(at + index(stride) * lane, value)


def new_words(f: Function) -> list[Cell]:
    """Variables for one vector."""
    return [Cell(f, "uint32") for _ in range(_WORDS)]


def set_all(cells: list[Cell], values: list[Expr]) -> None:
    """Set each variable to its value."""
    for cell, value in zip(cells, values, strict=True):
        cell.set(value)
