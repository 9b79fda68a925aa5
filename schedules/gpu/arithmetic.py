"""Scalar operations, in the form in which CUDA C and OpenCL C keep their exact meaning.

The functions that are called here come from the language's prelude, in ``tvmops/compiler/preludes``. They replace
what TVM would print: constants cut to seven digits, and float16 as a type that many OpenCL devices lack.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, tirx

from tvmops import dtypes
from tvmops.lang.field import Field
from tvmops.schedules.builder import Body, Expr, type_of
from tvmops.schedules.fields import Read, Values, is_read

_C_NAMES = {
    "float32": "float",
    "int32": "int",
    "uint32": "uint",
    "float64": "double",
    "int64": "long",
    "uint64": "ulong",
}
_FUNCTIONS = {"tirx.fma": "fma", "tirx.sqrt": "sqrt", "tirx.fabs": "fabs"}
_BINARY = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul", tirx.Div: "div", tirx.EQ: "eq"}
_BINARY |= {tirx.LT: "lt", tirx.LE: "le", tirx.GT: "gt", tirx.GE: "ge"}


class Arithmetic:
    """Operations on values of named types. A type that the device lacks travels as its bits."""

    def __init__(self, has_float64: bool) -> None:
        self._carriers = {"float16": "uint16"} | ({} if has_float64 else {"float64": "uint64"})

    def carrier(self, dtype: str) -> str:
        """The type of a variable that holds a `dtype`."""
        return self._carriers.get(dtype, dtype)

    def _call(self, dtype: str, name: str, *arguments: Expr) -> Expr:
        return tirx.call_pure_extern(self.carrier(dtype), name, *arguments)

    def constant(self, value: float, dtype: str) -> Expr:
        if dtype not in dtypes.FLOATS:
            return tirx.const(value, dtype)
        bits = f"uint{8 * dtypes.ITEMSIZE[dtype]}"
        return self.reinterpret(tirx.const(int(np.array(value, dtype).view(bits)), bits), dtype)

    def reinterpret(self, value: Expr, dtype: str) -> Expr:
        """The same bits as a `dtype`."""
        carrier = self.carrier(dtype)
        return value if type_of(value)[0] == carrier else self._call(dtype, f"as_{_C_NAMES[carrier]}", value)

    def convert(self, value: Expr, given: str, dtype: str) -> Expr:
        """The nearest `dtype` to a value of the type `given`."""
        if given == dtype:
            return value
        if "float16" in (given, dtype):
            return self._call(dtype, f"{given}_to_{dtype}", value)
        if given in self._carriers:
            return self.convert(self._call("float32", "float64_to_float32", value), "float32", dtype)
        if dtype in self._carriers:
            wide = given if given in ("float32", "uint64") else "int64"
            return self._call(dtype, f"{wide}_to_float64", self.convert(value, given, wide))
        return tirx.Cast(dtype, value)

    def binary(self, node: Any, dtype: str, a: Expr, b: Expr) -> Expr:
        """The operation of a TIR node's class, on two values of `dtype`."""
        if dtype not in self._carriers:
            return node(a, b)
        compares = node not in (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)
        return self._call("bool" if compares else dtype, f"float64_{_BINARY[node]}", a, b)

    def function(self, name: str, dtype: str, *arguments: Expr) -> Expr:
        """One that both languages have, such as ``fma``."""
        return self._call(dtype, f"{dtype}_{name}" if dtype in self._carriers else name, *arguments)

    def translate(self, node: Expr, read: Read) -> Expr:
        """The body of a compute, with `read` for the tensors in it."""

        def translated(*children: Expr) -> list[Expr]:
            return [self.translate(child, read) for child in children]

        if is_read(node):
            return read(node)
        dtype = type_of(node)[0]
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return self.constant(node.value, dtype)
        if isinstance(node, tirx.Cast):
            return self.convert(self.translate(node.value, read), type_of(node.value)[0], dtype)
        if isinstance(node, tirx.Select):
            return tirx.Select(*translated(node.condition, node.true_value, node.false_value))
        if isinstance(node, tirx.Not):
            return tirx.Not(*translated(node.a))
        if not isinstance(node, ir.Call):
            return self.binary(type(node), type_of(node.a)[0], *translated(node.a, node.b))
        if node.op.name == "tirx.reinterpret":
            return self.reinterpret(self.translate(node.args[0], read), dtype)
        if node.op.name == "tirx.call_pure_extern":
            return self._call(dtype, node.args[0].value, *translated(*node.args[1:]))
        if node.op.name in _FUNCTIONS:
            return self.function(_FUNCTIONS[node.op.name], dtype, *translated(*node.args))
        return tirx.call_intrin(dtype, node.op.name, *translated(*node.args))

    def values(self, body: Body, supply: Callable[[Field], Expr | None]) -> Values:
        """An evaluator for one element."""
        return Values(body, self.translate, supply)
