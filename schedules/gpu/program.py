"""The kernels and the plan of one entry, while the templates add to them."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from tvm import ir, tirx

from tvmops import dtypes
from tvmops.formats.plan import Launch, Plan
from tvmops.formats.spec import Usage
from tvmops.lang.field import Axis, Field, reachable
from tvmops.lang.graph import Graph, Limits
from tvmops.schedules.builder import Expr, least
from tvmops.schedules.fields import Values, columns_of, kind_of, name_of, supply_uniform
from tvmops.schedules.gpu.arithmetic import Arithmetic
from tvmops.schedules.gpu.builder import POINTER, Function, Memory, small, wide
from tvmops.schedules.gpu.machine import VECTOR_BYTES, Machine
from tvmops.schedules.planner import Planner
from tvmops.schedules.sizes import Count, combine


class Program(Planner):
    """Collects kernels and their launches."""

    def __init__(
        self, graph: Graph, machine: Machine, knobs: dict[str, int], read_operand: Callable[[Field, Kernel], Expr]
    ) -> None:
        super().__init__(graph, knobs)
        self.machine, self.read_operand, self.arithmetic = machine, read_operand, Arithmetic(machine.float64)
        self.dtype, self.lanes = graph.dtype, VECTOR_BYTES // dtypes.ITEMSIZE[graph.dtype]
        self.precision = graph.precision
        #: TIR functions that kernels call, by name.
        self.helpers: dict[str, Any] = {}
        #: How a kernel reads each sum of an earlier step.
        self.scalars: dict[Field, Callable[[Kernel], Expr]] = {}
        #: The sums that a kernel of many blocks reads.
        self.widely_read: set[Field] = set()
        #: While lean kernels are written: the calls that they are for, and what else they need of a call.
        self.usage, self.is_first_usage, self.requirements = Usage(), True, list[Count]()
        self._launches: list[tuple[Kernel, Count]] = []
        #: How many of the launches have their calls, and whether a call is still left for later ones.
        self._settled, self._is_left = 0, Count(1)

    def launch(self, role: str, tasks: Count, threads: int) -> Kernel:
        """A new kernel, which runs after the earlier ones."""
        kernel = Kernel(self, f"tvmops_{role}_{len(self._launches)}", threads)
        self._launches.append((kernel, tasks))
        return kernel

    def settle(self) -> bool:
        """Give the new launches those calls that meet their `requirements`, and say whether any others are left."""
        requirements, self.requirements = list(dict.fromkeys(self.requirements)), []
        is_taken = self.derive("taken", combine("&&", self._is_left, *requirements))
        new, self._settled = slice(self._settled, None), len(self._launches)
        self._launches[new] = [(kernel, is_taken.pick(tasks, 0)) for kernel, tasks in self._launches[new]]
        self._is_left = self.derive("left", is_taken.pick(0, self._is_left))
        return bool(requirements)

    def finish(self) -> tuple[dict[str, Any], Plan]:
        """The TIR functions by name, and their plan."""
        launches = (
            Launch(kernel.name, tasks.size, kernel.extra_bytes, threads=kernel.threads, arguments=(*kernel.arguments,))
            for kernel, tasks in self._launches
        )
        return self.helpers | {kernel.name: kernel.finish() for kernel, _ in self._launches}, self.plan(tuple(launches))


class Kernel(Function):
    """A function whose blocks each do one task. Its parameters are the slots that it reads."""

    def __init__(self, program: Program, name: str, threads: int) -> None:
        super().__init__(name, program.arithmetic)
        self.program, self.threads = program, threads
        #: The threads that a multiprocessor must have registers for. Left to guess, CUDA's assembler spills some.
        self.resident_threads = 256 if program.precision == "float64" else 512
        #: Shared memory beyond what it declares.
        self.extra_bytes = 0
        #: Whether it keeps what its loops do not change in registers: see `Function.pinned`.
        self.pins = False
        self._pinned: dict[Field, Expr] = {}
        #: By type: the shared memory through which its threads combine values, where they have no shuffles.
        self.exchanges: dict[str, tuple[Memory, Memory]] = {}
        self.arguments: dict[str, tuple[Expr, ...]] = {}
        self.thread, self._block_number = tirx.Var("thread", "int32"), tirx.Var("block", "int32")
        self._first_task = tirx.Var("first_task", "int64")
        self.task = self.let(self._first_task + wide(self._block_number))
        #: Slots whose values the kernel finds for itself.
        self.computed: dict[str, tuple[Expr, ...]] = {}
        self._uniform = self.arithmetic.values(self, functools.partial(supply_uniform, self))

    @contextlib.contextmanager
    def ahead_of_memory(self) -> Iterator[None]:
        """In a new kernel: statements that come before any memory is declared, and so can give its pointer."""
        yield
        self.allocations += self._blocks[0]
        self._blocks[0].clear()

    def slot(self, name: str | Count, dtype: str = "int64") -> Expr:
        """A parameter or a derived size."""
        name = str(name.size) if isinstance(name, Count) else name
        if name in self.computed:
            return self.computed[name][0]
        variable = tirx.Var(re.sub(r"\W", "_", name), self.arithmetic.carrier(dtype))
        return self.arguments.setdefault(name, (variable,))[0]

    def small_slot(self, name: str | Count) -> Expr:
        """A `slot` that is known to fit an int32."""
        return small(self.slot(name))

    def address(self, name: str) -> tuple[Expr, Expr]:
        """The pointer and the offset of a slot that holds an address."""
        stem = name.removesuffix(".address")
        variables = tirx.Var(stem, POINTER), tirx.Var(f"{stem}_at", "int64")
        pointer, offset = self.computed.get(name) or self.arguments.setdefault(name, variables)
        return pointer, offset

    def array(self, name: str, dtype: str) -> Memory:
        """The memory of an array parameter or of a temporary."""
        if name in self.program.temporaries:
            return self.workspace(self.program.temporaries[name], dtype)
        return Memory(self, *self.address(name), dtype)

    def workspace(self, offset: Count, dtype: str) -> Memory:
        pointer, start = self.address("workspace")
        return Memory(self, pointer, start + self.slot(offset), dtype)

    def wanted(self, name: str) -> Expr:
        """Whether an array has an address."""
        return tirx.const(True) if name in self.program.temporaries else self.address(name)[1] >= 0

    def look_up(self, field: Field, position: Expr, inside: Expr) -> Expr:
        """An entry of a table or a column, or its default where `inside` is false."""
        assert field.source
        entry = self.cell(self.arithmetic.constant(field.source.default, field.dtype))
        with self.when(inside):
            entry.set(self.array(name_of(field), field.dtype).load(position))
        return entry.value

    def uniform(self, field: Field) -> Expr:
        """A field without axes, computed on entry."""
        with self.on_entry():
            is_computed = not kind_of(field) and any(one.source for one in reachable([field]))
            if self.pins and is_computed and field.dtype in ("float32", "int32", "bool") and field not in self._pinned:
                self._pinned[field] = self.pinned(self._uniform[field])
            return self._pinned.get(field, self._uniform[field])

    @contextlib.contextmanager
    def pinning(self, pins: bool) -> Iterator[None]:
        """Set `pins` within the block, if the device can."""
        before, self.pins = self.pins, pins and self.program.machine.has_shuffles
        yield
        self.pins = before

    def base(self, memory: Memory, at: Expr) -> Expr:
        """The address of an element, for the macros that take 32-bit offsets from it."""
        pointer = memory.pointer_to(at)
        if not self.pins:
            return pointer
        bits = self.pinned(tirx.call_pure_extern("uint64", "address_bits", pointer))
        return tirx.call_pure_extern("uint64", "with_bits", pointer, bits)

    def counted(self, axis: Axis, limits: Limits) -> Expr:
        """How many positions of an axis count. It may be less than 0."""
        extent = self.slot(axis.name)
        return self.let(least(extent, self.uniform(limits[axis]))) if axis in limits else extent

    def values(self, supply: Callable[[Field], Expr | None]) -> Values:
        """An evaluator that asks `supply` only about fields with axes. It reads a table that has no value there."""

        def supplied(field: Field) -> Expr | None:
            found = supply(field) if field.axes else self.uniform(field)
            if found is None and kind_of(field) == "table":
                return self.look_up(field, *(values[given] for given in field.inputs[:2]))
            return found

        values = self.arithmetic.values(self, supplied)
        return values

    def store_results(
        self, stores: dict[str, Field], lanes: list[Values], at: Expr, count: Expr, stride: Expr = 1
    ) -> None:
        """Write each field at successive positions of its array parameter, unless the caller does not want it."""
        found = {name: [lane[one] for lane in lanes for one in columns_of(field)] for name, field in stores.items()}
        for name, values in found.items():
            width = len(values) // len(lanes)
            with self.when(self.wanted(name)):
                self.array(name, stores[name].dtype).write(at * width, values, count * width, stride)

    def finish(self) -> Any:
        """The TIR function."""
        body = self.statements()
        # The launcher sets the number of blocks. TVM only needs some extent.
        for variable, tag, extent in (
            (self.thread, "threadIdx.x", self.threads),
            (self._block_number, "blockIdx.x", 1),
        ):
            axis = tirx.IterVar(ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", small(extent), body)
        parameters = [self._first_task, *(variable for group in self.arguments.values() for variable in group)]
        blocks = max(self.resident_threads // self.threads, 1)
        return tirx.PrimFunc(parameters, body).with_attr("tirx.launch_bounds_min_blocks_per_sm", blocks)
