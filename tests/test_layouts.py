"""Any layout and any kind of array gives the bits of a contiguous copy, and ``out`` is safe.

A transposed array may be summed in the order of its memory instead, which test_axis_orders.py covers.
"""

import tempfile

import numpy as np
import pytest

import tvmops
from helpers import assert_same, call_with, entropy, every_function, focal, normal


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def shifted(values, offset):
    copy = np.frombuffer(bytearray(values.nbytes + offset), values.dtype, offset=offset).reshape(values.shape)
    copy[...] = values
    return copy


def mapped(values):
    with tempfile.TemporaryFile() as file:
        file.write(values.tobytes())
        file.flush()
        return np.memmap(file, values.dtype, "r", shape=values.shape)


LAYOUTS = {
    "transposed": np.asfortranarray,
    "sliced": lambda values: np.repeat(values, 2, -1)[..., ::2],
    "reversed": lambda values: np.flip(np.flip(values).copy()),
    "read-only": read_only,
    "mapped": mapped,
    "byte-swapped": lambda values: values.astype(values.dtype.newbyteorder()),
    "aligned to an element": lambda values: shifted(values, values.itemsize),
    "unaligned": lambda values: shifted(values, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(random, layout, default_target, copying_all):
    for call in every_function(random):
        for got, expected in zip(call_with(LAYOUTS[layout], *call), call_with(np.copy, *call), strict=True):
            assert_same(got, expected)


def test_zero_strides(random, default_target):
    def repeated(values):
        return np.broadcast_to(values[:1], values.shape)

    for call in every_function(random):
        copies = call_with(lambda values: repeated(values).copy(), *call)
        for got, expected in zip(call_with(repeated, *call), copies, strict=True):
            assert_same(got, expected)


def test_inputs_are_not_changed(random):
    for function, arguments, options in every_function(random):
        before = [values.copy() for values in arguments]
        function(*arguments, **options)
        for values, original in zip(arguments, before, strict=True):
            assert_same(values, original)


def test_lists_convert_as_numpy_converts_them():
    assert_same(tvmops.p_norm([[3.0, 4.0]], axis=1), np.array([5.0]))
    assert_same(entropy(0.5, 1), entropy(np.array([0.5]), [1]).reshape(()))


class Foreign:
    """An array of a library that offers nothing but DLPack."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(source):
        return Foreign(np.from_dlpack(source))


def test_dlpack_arrays_come_back_in_kind(random):
    for call in every_function(random):
        for got, expected in zip(call_with(Foreign, *call), call_with(np.copy, *call), strict=True):
            assert_same(got.values, expected)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "reversed", "byte-swapped", "unaligned"])
def test_out_in_any_layout(random, layout, default_target):
    x, z = normal(random, 37, 91), random.random((37, 91), np.float32)
    out = LAYOUTS[layout](np.zeros_like(x))
    assert focal(x, z, out=out) is out
    assert_same(out.astype(np.float32), focal(x, z))


def test_out_may_overlap_any_input(random, default_target):
    for function, arguments, options in every_function(random, 91, 91):
        expected = call_with(np.copy, function, arguments, options)[-1]
        for number, values in enumerate(arguments):
            if (values.shape, values.dtype) != (expected.shape, expected.dtype):
                continue
            for shift in (0, 3):
                memory = np.concatenate([values.ravel(), np.zeros(shift, values.dtype)])
                given, out = (memory[start:][: values.size].reshape(values.shape) for start in (0, shift))
                changed = (*arguments[:number], given, *arguments[number + 1 :])
                function(*changed, **options, out=(None, out) if function is tvmops.mul_grad else out)
                assert_same(out, expected)


@pytest.mark.parametrize(
    ("out", "text"),
    [
        (np.zeros(4, np.float32), r"has shape \(4,\); expected \(3,\)"),
        (np.zeros(3), "holds float64; expected float32"),
        (read_only(np.zeros(3, np.float32)), "is read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(3, np.float32), (3,), (0,)), "may hold one element in several"),
        ([0.0, 0.0, 0.0], "is a list"),
    ],
)
def test_a_wrong_out_is_refused(out, text):
    with pytest.raises(tvmops.Error, match=f"label_smooth: out {text}"):
        tvmops.label_smooth(np.ones(3, np.float32), out=out)


def test_the_two_gradients_of_mul_cannot_share_memory():
    x = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match="two arrays that overlap"):
        tvmops.mul_grad(x, x, x, out=(x.copy(),) * 2)
