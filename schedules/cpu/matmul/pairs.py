"""The instructions that multiply pairs of bfloat16 numbers and add both products to a float32 sum.

TVM has no type for their operands, so each is imported as LLVM's own code, which takes a pair as one 32-bit word.
"""

from __future__ import annotations

from tvm import tirx

from tvmops.lang.graph import Matmul
from tvmops.schedules.builder import Expr, type_of
from tvmops.schedules.cpu.builder import Function, vector_type
from tvmops.schedules.cpu.machine import Machine

_SOURCE = """\
declare <{lanes} x float> @{intrinsic}(<{lanes} x float>, <{halves} x bfloat>, <{halves} x bfloat>)
define linkonce_odr <{lanes} x float> @{name}(<{lanes} x float> %sums, <{lanes} x i32> %a, <{lanes} x i32> %b) \
alwaysinline {{
  %x = bitcast <{lanes} x i32> %a to <{halves} x bfloat>
  %y = bitcast <{lanes} x i32> %b to <{halves} x bfloat>
  %total = call <{lanes} x float> @{intrinsic}(<{lanes} x float> %sums, <{halves} x bfloat> %x, <{halves} x bfloat> %y)
  ret <{lanes} x float> %total
}}
"""


def are_possible(step: Matmul, machine: Machine) -> bool:
    """Whether the machine has such an instruction, and the step's factors are for it."""
    return bool(machine.pair_intrinsic) and step.multiplies_bfloat16


def source(machine: Machine, name: str, lanes: int) -> str:
    """The LLVM function `name`, of sums and two vectors of pairs."""
    intrinsic = machine.pair_intrinsic.format(bits=32 * lanes)
    return _SOURCE.format(intrinsic=intrinsic, name=name, lanes=lanes, halves=2 * lanes)


def multiply_add(f: Function, machine: Machine, a: Expr, b: Expr, sums: Expr) -> Expr:
    """`sums` plus both products of each lane."""
    name, lanes = f"{f.name}_pairs", type_of(sums)[1]
    f.imports[name] = source(machine, name, lanes)
    return tirx.call_pure_extern(vector_type("float32", lanes), name, sums, a, b)
