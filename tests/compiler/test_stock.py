"""Our schedules compute what the tensor expressions say: TVM's own lowering of those gives the same results."""

import ctypes
import functools
import math

import numpy as np
import pytest
import tvm

from calls import Call, calls_of, cases
from helpers import command, sweep
from own_operators import examples, gated, huber, register, rms_norm
from tvmops import dtypes, nested, ops
from tvmops.compiler import stock
from tvmops.compiler.tracing import trace
from tvmops.formats.spec import KernelSpec, Operand
from tvmops.lang.graph import Copy, Move, Partition, Pieces
from tvmops.runtime import kernels

IN_CI = ["label_smooth", "mul", "p_norm", "softmax_focal_loss", "box_iou_loss", "quality_focal_loss"]


def memory(address, shape, dtype):
    size = math.prod(shape) * dtypes.ITEMSIZE[dtype]
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtypes.NUMPY[dtype]).reshape(shape)


def value_of(field, slots, temporaries):
    """What a kernel is given for `field`."""
    kind, name, shape = field.source.kind, field.source.name, tuple(slots[axis.name] for axis in field.axes)
    if name in temporaries and kind == "wanted":
        return np.array(True)
    if name in temporaries:
        return temporaries[name]
    if kind in ("scalar", "wanted"):
        return np.array(slots[name])
    if kind == "operand":
        given = Operand(*(slots[f"{name}.{part}"] for part in Operand._fields))
        if not given.code:
            return np.full(shape, given.constant)
        stored = memory(given.address, (given.outer, 1, given.inner, 1), dtypes.ALL[given.code - 1])
        return np.resize(
            np.broadcast_to(stored, (given.outer, given.outer_repeat, given.inner, given.inner_repeat)), shape
        )
    if kind in ("table", "column"):
        length = slots[field.source.length]
        return memory(slots[name], (length,), field.dtype) if slots[name] else np.full(length, field.source.default)
    if slots.get(f"{name}_transposed"):
        return memory(slots[name], shape[::-1], field.dtype).T
    return memory(slots[name], shape, field.dtype) if slots[name] else np.zeros(shape)


@functools.cache
def built(form):
    graph, steps = trace(KernelSpec(*form, "llvm", ""))
    found = [one for one in map(stock.expressions, steps) if one.outputs]
    target = tvm.target.Target({"kind": "llvm", "opt-level": 0})
    return graph, steps, [(one, tvm.tirx.build(one.function(), target=target)) for one in found]


def run_stock(form, *given):
    slots, temporaries = dict(zip(form.entry.slots(), given, strict=True)), {}
    graph, _, functions = built(form)
    for expressions, function in functions:
        inputs = [np.array(value_of(field, slots, temporaries), field.dtype, order="C") for field in expressions.inputs]
        outputs = [np.zeros([slots[axis.name] for axis in field.axes], field.dtype) for _, field in expressions.outputs]
        tensors = [tvm.runtime.tensor(one) for one in (*inputs, *outputs)]
        function(*tensors)
        for (name, field), tensor in zip(expressions.outputs, tensors[len(inputs) :], strict=True):
            if name in graph.temporaries:
                temporaries[name] = tensor.numpy()
            elif slots.get(name):
                memory(slots[name], tuple(tensor.shape), field.dtype)[...] = tensor.numpy()
    return 0


def assert_same_as_stock(calls):
    lowered = []

    def supply(form, device):
        if any(isinstance(step, Copy | Pieces | Partition | Move) for step in trace(KernelSpec(*form, "llvm", ""))[1]):
            return kernels.usual(form, device)
        lowered.append(form)
        return functools.partial(run_stock, form)

    for call in calls:
        ours = nested.present(call.run())
        with kernels.intercepted(supply):
            theirs = nested.present(call.run())
        for mine, other in zip(ours, theirs, strict=True):
            assert np.abs(mine).max() > 0
            np.testing.assert_allclose(other, mine, rtol=1e-4, atol=1e-5 * np.abs(mine).max(), err_msg=str(call))
    assert lowered


@pytest.mark.slow
@pytest.mark.parametrize("operator", sweep(ops.catalogue(), IN_CI))
def test_a_built_in_operator(random, operator):
    assert_same_as_stock(
        call for name, case in cases(random, 5, 7) if name == operator for call in calls_of(random, name, case)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        (huber, [(5, 7), (7,)]),
        (gated, [(5, 7)] * 2),
        (rms_norm, [(5, 7), (7,)]),
        (examples.centre_distance, [(5, 4), (5, 2)]),
    ],
    ids=lambda one: getattr(one, "__name__", ""),
)
def test_a_formula(random, operator, shapes):
    arrays = tuple(random.standard_normal(shape, np.float32) for shape in shapes)
    assert_same_as_stock([Call(operator, arrays, {}), Call(operator.grad, (1.5, *arrays), {})])


def test_show_prints_them():
    text = command("show", register(rms_norm), "--form", "te")
    assert all(part in text for part in ("a Reduce, gives result", "in_w", "T.reads", "T.axis.reduce"))
