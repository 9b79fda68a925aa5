"""Combine one value from each thread of a group, in an order that the group's shape fixes."""

from __future__ import annotations

from typing import Any, NamedTuple

from tvm import tirx

from tvmops.schedules.builder import Expr
from tvmops.schedules.gpu.builder import Memory, small
from tvmops.schedules.gpu.program import Kernel

#: Without shuffles, this many threads each combine a share of the group.
_SHARES = 16


class Groups(NamedTuple):
    """A block's threads in groups of `members` that lie `stride` apart. Both are powers of two, as int32."""

    members: Expr
    stride: Expr


def whole_block(f: Kernel) -> Groups:
    """All threads as one group."""
    return Groups(small(f.threads), small(1))


def member(f: Kernel, groups: Groups) -> Expr:
    """This thread's number in its group."""
    return f.let(tirx.Div(f.thread, groups.stride) & (groups.members - 1))


def across(f: Kernel, groups: Groups, node: Any, dtype: str, own: Expr) -> Expr:
    """The group's values combined by `node`. All threads must come, and get the result."""
    value, warp = f.cell(own), f.program.machine.warp

    def publish(shared: Memory) -> Memory:
        shared.store(f.thread, value.value)
        f.barrier()
        return shared

    def collect(shared: Memory, start: Expr, stop: Expr, step: Expr) -> None:
        value.set(shared.load(start))
        with f.loop(start + step, stop, step) as at:
            value.set(f.arithmetic.binary(node, dtype, value.value, shared.load(at)))

    if warp == 1:
        # No barrier is under a condition, which some OpenCL compilers get wrong.
        # Each of the two arrays is read before the other's barrier, so every combination can use the same two.
        if dtype not in f.exchanges:
            f.exchanges[dtype] = f.shared(f.threads, dtype), f.shared(f.threads, dtype)
        number, shared = member(f, groups), publish(f.exchanges[dtype][0])
        first, shares = f.let(f.thread - number * groups.stride), f.let(tirx.Min(groups.members, small(_SHARES)))
        with f.when(number < shares):
            collect(shared, f.thread, first + groups.members * groups.stride, shares * groups.stride)
        collect(publish(f.exchanges[dtype][1]), first, first + shares * groups.stride, groups.stride)
        return f.let(value.value)

    span = f.let(groups.members * groups.stride)
    with f.when(groups.members > 1):
        for distance in (1 << bit for bit in range(warp.bit_length() - 1)):
            with f.when(tirx.all(groups.stride <= distance, span > distance)):
                other = f.let(tirx.call_extern(dtype, "exchange", value.value, small(distance)))
                value.set(f.arithmetic.binary(node, dtype, value.value, other))
        with f.when(span > warp):
            step = f.let(tirx.Max(groups.stride, small(warp)))
            first = f.let(f.thread - (f.thread & (span - step)))
            collect(publish(f.shared(f.threads, dtype)), first, first + span, step)
    return f.let(value.value)
