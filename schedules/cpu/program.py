"""The functions and the plan of one entry, while the templates add to them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tvmops import dtypes
from tvmops.formats.plan import Launch, Plan
from tvmops.lang.field import Field
from tvmops.lang.graph import Graph
from tvmops.schedules.builder import Expr
from tvmops.schedules.cpu.builder import Function, Memory, spread
from tvmops.schedules.cpu.machine import CACHE_LINE, Machine
from tvmops.schedules.cpu.vectorise import Vectors, from_memory, memory_type, to_memory
from tvmops.schedules.fields import supply_uniform
from tvmops.schedules.planner import Planner
from tvmops.schedules.sizes import Count

#: Bytes on each side of a scratch array, which whole vectors may spill into.
MARGIN = 1024


class Program(Planner):
    """Collects functions and their launches."""

    def __init__(
        self,
        graph: Graph,
        machine: Machine,
        knobs: dict[str, int],
        read_operand: Callable[[Field, Kernel], Expr],
        prefix: str,
    ) -> None:
        super().__init__(graph, knobs)
        self.machine, self.read_operand, self._prefix = machine, read_operand, prefix
        self.lanes = machine.lanes(graph.precision)
        self.functions: dict[str, Function] = {}
        #: How a kernel reads each sum of an earlier step.
        self.scalars: dict[Field, Callable[[Kernel], Expr]] = {}
        self._launches: list[tuple[Kernel, Count, bool]] = []

    def kernel(self, role: str) -> Kernel:
        """A new function that can be launched."""
        kernel = Kernel(self, f"{self._prefix}_{role}_{len(self.functions)}")
        self.functions[kernel.name] = kernel
        return kernel

    def helper(self, name: str, parameters: str, write: Callable[[Function], None]) -> str:
        """The name of a function that kernels share, which `write` fills the first time."""
        name = f"{self._prefix}_{name}"
        if name not in self.functions:
            self.functions[name] = Function(name, parameters)
            write(self.functions[name])
        return name

    def launch(self, kernel: Kernel, tasks: Count, flush_subnormals: bool = False) -> None:
        self._launches.append((kernel, tasks, flush_subnormals))

    def finish(self) -> tuple[dict[str, Any], Plan]:
        """The TIR functions by name, and their plan."""
        launches = tuple(Launch(k.name, tasks.size, k.scratch_bytes, flush) for k, tasks, flush in self._launches)
        return {name: function.finish() for name, function in self.functions.items()}, self.plan(launches)


class Kernel(Function):
    """A function that does one task of a launch."""

    def __init__(self, program: Program, name: str) -> None:
        super().__init__(name, "frame task scratch")
        self.program = program
        self.frame, self.task, self._scratch = self.parameters
        self.scratch_bytes = 0
        self._scalars = Vectors(self, 1, functools.partial(supply_uniform, self))
        self._read: dict[tuple[str, str], Expr] = {}

    def slot_address(self, name: str) -> Expr:
        return self.frame + 8 * [*self.program.slots, *self.program.derived].index(name)

    def slot(self, name: str | Count, dtype: str = "int64") -> Expr:
        """A parameter or a derived size. It is read on entry, since LLVM must assume that any store changes it."""
        key = (str(name.size) if isinstance(name, Count) else name, dtype)
        if key not in self._read:
            with self.on_entry():
                self._read[key] = self.memory(self.slot_address(key[0]), dtype).load(0)
        return self._read[key]

    def array(self, name: str, dtype: str) -> Memory:
        """The memory of an array parameter or of a temporary."""
        if name in self.program.temporaries:
            return self.workspace(self.program.temporaries[name], dtype)
        return self.memory(self.slot(name), dtype)

    def workspace(self, offset: Count, dtype: str) -> Memory:
        return self.memory(self.slot("workspace") + self.slot(offset), dtype)

    def scratch(self, count: int, dtype: str) -> Memory:
        """A new array that is private to the task, with a margin on each side."""
        start = self.scratch_bytes + MARGIN
        self.scratch_bytes = start + -(-count * dtypes.ITEMSIZE[dtype] // CACHE_LINE) * CACHE_LINE + MARGIN
        with self.on_entry():
            return self.memory(self._scratch + start, dtype)

    def wanted(self, name: str) -> Expr:
        """Whether an array has an address."""
        if name in self.program.temporaries:
            return tirx.const(True)
        return tirx.NE(self.slot(name), tirx.const(0, "int64"))

    def uniform(self, field: Field, lanes: int = 1) -> Expr:
        """A field without axes, computed on entry, in every lane."""
        with self.on_entry():
            value = spread(self._scalars[field], lanes)
        if field.dtype != "bool" or lanes == 1:
            return value
        # LLVM would keep the truth values as bytes, and repack every mask that they meet.
        mask = self.scratch(lanes, memory_type(field))
        with self.on_entry():
            mask.store(0, to_memory(value))
        return from_memory(mask.load(0, lanes), field)

    def vectors(self, lanes: int, supply: Callable[[Field], Expr | None]) -> Vectors:
        """An evaluator that asks `supply` only about fields with axes."""
        return Vectors(self, lanes, lambda field: supply(field) if field.axes else self.uniform(field, lanes))

    def store_results(
        self,
        stores: dict[str, Field],
        values: Vectors,
        at: Expr,
        count: Expr | None = None,
        streamed: dict[str, Expr] | None = None,
    ) -> None:
        """Write each field to its array parameter, unless the caller does not want it.

        `streamed` has a condition for each, under which it is written past the caches.
        """
        for name, value in {name: values[field] for name, field in stores.items()}.items():
            with self.when(self.wanted(name)):
                memory = self.array(name, stores[name].dtype)
                if streamed is None:
                    memory.store(at, value, count)
                    continue
                with self.when(streamed[name]):
                    memory.stream(at, value)
                with self.otherwise():
                    memory.store(at, value, count)
