"""TIR for CPUs: explicit vectors, and memory at plain addresses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from tvmops import dtypes
from tvmops.schedules.builder import Body, Cell, Expr, index, least, type_of

# TIR has no non-temporal store, so one is imported as LLVM's own code.
_STREAM = """\
define linkonce_odr i32 @{name}(i64 %address, <{words} x i32> %value) alwaysinline {{
  %pointer = inttoptr i64 %address to ptr
  store <{words} x i32> %value, ptr %pointer, align {alignment}, !nontemporal !{{i32 1}}
  ret i32 0
}}
"""
# TVM would round with integer arithmetic, even where the CPU has an instruction for it.
_TO_BFLOAT16 = """\
define linkonce_odr {bits} @{name}({single} %value) alwaysinline {{
  %rounded = fptrunc {single} %value to {half}
  %bits = bitcast {half} %rounded to {bits}
  ret {bits} %bits
}}
"""


def vector_type(dtype: str, lanes: int) -> str:
    """The type of `lanes` elements."""
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def spread(value: Expr, lanes: int) -> Expr:
    """A scalar in every lane."""
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def zeros(dtype: str, lanes: int) -> Expr:
    """A vector of zeros."""
    return spread(tirx.const(0, dtype), lanes)


def convert(value: Expr, dtype: str) -> Expr:
    """Each lane as `dtype`."""
    given, lanes = type_of(value)
    return value if given == dtype else tirx.Cast(vector_type(dtype, lanes), value)


def shuffle(vectors: list[Expr], lanes: list[int]) -> Expr:
    """The given lanes of the concatenated `vectors`."""
    return tirx.Shuffle(vectors, [tirx.const(lane, "int32") for lane in lanes])


def counting(start: Expr, lanes: int) -> Expr:
    """``start, start + 1, ...`` as int32."""
    steps = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)
    return tirx.Add(spread(convert(index(start), "int32"), lanes), steps)


def first_lanes(count: Expr, lanes: int) -> Expr:
    """A mask of the first `count` lanes."""
    return tirx.LT(counting(0, lanes), spread(convert(least(count, lanes), "int32"), lanes))


class Memory:
    """Elements at an address. Nothing is assumed of its alignment or of what else it overlaps."""

    def __init__(self, function: Function, address: Expr, dtype: str) -> None:
        self._function, self.dtype, self.address = function, dtype, function.let(address)
        self._buffer = tirx.decl_buffer((index(2**48),), dtype, "memory", data_alignment=1, layout=None)
        pointer = tirx.reinterpret(ir.PointerType(ir.PrimType(dtype)), self.address)
        function.emit(tirx.DeclBuffer(self._buffer, data=pointer))

    def address_of(self, at: Expr) -> Expr:
        return self.address + index(at) * dtypes.ITEMSIZE[self.dtype]

    def from_element(self, at: Expr) -> Memory:
        """The memory that starts at element `at`."""
        return Memory(self._function, self.address_of(at), self.dtype)

    def _lanes(self, at: Expr, lanes: int) -> Expr:
        return index(at) if lanes == 1 else tirx.Ramp(index(at), index(1), lanes)

    def load(self, at: Expr, lanes: int = 1, count: Expr | None = None) -> Expr:
        """Consecutive elements. With `count`, only that many are read, and the other lanes are undefined."""
        where = self._lanes(at, lanes)
        whole = tirx.BufferLoad(self._buffer, [where])
        if count is None:
            return self._function.let(whole)
        # Many CPUs have no masked load of narrow types, so it is kept off the usual path.
        value = Cell(self._function, vector_type(self.dtype, lanes))
        with self._function.when(count >= lanes):
            value.set(whole)
        with self._function.otherwise():
            mask = first_lanes(count, lanes)
            value.set(tirx.op.masked_load(vector_type(self.dtype, lanes), self._buffer, where, mask))
        return value.value

    def gather(self, indices: Expr) -> Expr:
        """The elements at a vector of indices."""
        return self._function.let(tirx.BufferLoad(self._buffer, [self._function.let(indices)]))

    def store(self, at: Expr, value: Expr, count: Expr | None = None) -> None:
        """Write the lanes of `value`, or only the first `count` of them."""
        lanes = type_of(value)[1]
        where = self._lanes(at, lanes)
        whole = tirx.BufferStore(self._buffer, value, [where])
        if count is None:
            self._function.emit(whole)
            return
        with self._function.when(count >= lanes):
            self._function.emit(whole)
        with self._function.otherwise():
            mask = first_lanes(count, lanes)
            self._function.emit(tirx.Evaluate(tirx.op.masked_store(self._buffer, value, where, mask)))

    def stream(self, at: Expr, value: Expr) -> None:
        """Write past the caches. The address must be a multiple of the vector's size, or of 64."""
        words = type_of(value)[1] * dtypes.ITEMSIZE[self.dtype] // 4
        if words < 2:
            self.store(at, value)
            return
        name = f"{self._function.name}_stream_{words}"
        self._function.imports[name] = _STREAM.format(name=name, words=words, alignment=min(4 * words, 64))
        self._function.call(name, self.address_of(at), tirx.reinterpret(vector_type("int32", words), value))

    def prefetch(self, at: Expr, level: int = 1) -> None:
        """Ask for the cache line of an element, which need not exist, in the cache of the given level."""
        address = tirx.address_of(tirx.BufferLoad(self._buffer, [index(at)]))
        self._function.emit(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 4 - level, 1)))


class Function(Body):
    """A C function that takes 64-bit integers. TVM lets it return nothing but 0."""

    def __init__(self, name: str, parameters: str) -> None:
        super().__init__()
        self.name = name
        self.parameters = [tirx.Var(parameter, "int64") for parameter in parameters.split()]
        #: The LLVM source of functions that this one calls, by their names.
        self.imports: dict[str, str] = {}

    def let(self, value: Expr) -> Expr:
        """`value`, computed here and once."""
        value = index(value)
        return value if type_of(value)[0] == "bool" else self.cell(value).value

    def memory(self, address: Expr, dtype: str) -> Memory:
        return Memory(self, address, dtype)

    def stack_bytes(self, count: int) -> Expr:
        """The address of `count` bytes on the stack."""
        buffer = tirx.decl_buffer((count // 8,), "int64", "stack", layout=None)
        self.allocations.append(tirx.AllocBuffer(buffer))
        return tirx.reinterpret("int64", tirx.address_of(tirx.BufferLoad(buffer, [0])))

    def call(self, name: str, *arguments: Expr) -> None:
        """Call another function."""
        self.emit(tirx.Evaluate(tirx.call_extern("int32", name, *map(index, arguments))))

    def to_bfloat16(self, value: Expr) -> Expr:
        """The bits of float32 lanes, rounded by the CPU's own instruction."""
        lanes = type_of(value)[1]
        name = f"{self.name}_to_bfloat16_{lanes}"
        single, half, bits = (one if lanes == 1 else f"<{lanes} x {one}>" for one in ("float", "bfloat", "i16"))
        self.imports[name] = _TO_BFLOAT16.format(name=name, single=single, half=half, bits=bits)
        return tirx.call_pure_extern(vector_type("uint16", lanes), name, value)

    def leave(self) -> None:
        """Return from the function."""
        self.emit(tirx.Return(tirx.const(0, "int32")))

    def fold(self, vector: Expr, combine: Callable[[Expr, Expr], Expr], lanes: int = 1) -> Expr:
        """Combine the halves of `vector` until `lanes` are left."""
        while (half := type_of(vector)[1] // 2) >= lanes:
            whole = [self.let(vector)]
            vector = combine(shuffle(whole, [*range(half)]), shuffle(whole, [*range(half, 2 * half)]))
        return self.let(vector)

    def finish(self) -> Any:
        """The TIR function."""
        self.leave()
        body = self.statements()
        for source in self.imports.values():
            body = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(source), body)
        return tirx.PrimFunc(self.parameters, body, ir.PrimType("int32")).with_attr("global_symbol", self.name)


def transpose(f: Function, vectors: list[Expr]) -> list[Expr]:
    """The columns of a square of `vectors`: each round exchanges one bit of the row with that bit of the lane."""
    lanes, bit = len(vectors), 1
    while bit < lanes:
        low = [lane if not lane & bit else lanes + lane - bit for lane in range(lanes)]
        high = [lane + bit if not lane & bit else lanes + lane for lane in range(lanes)]
        vectors = [
            f.let(shuffle([vectors[row & ~bit], vectors[row | bit]], high if row & bit else low))
            for row in range(lanes)
        ]
        bit *= 2
    return vectors
