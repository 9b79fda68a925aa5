"""Any layout and any kind of array gives the bits of a contiguous copy, and ``out`` is safe.

A transposed array may be summed in the order of its memory instead, which test_axis_orders.py covers.
"""

import itertools
import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvmops
from helpers import as_last_out, assert_same, assert_same_unless_lean, call_with, entropy, every_function, focal, normal
from tvmops.arrays import ndarray, overlap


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

    def pairs():
        for call in every_function(random):
            copies = call_with(lambda values: repeated(values).copy(), *call)
            yield from zip(call_with(repeated, *call), copies, strict=True)

    assert_same_unless_lean(pairs)


def test_an_unaligned_input_is_read_in_place(random):
    x = shifted(normal(random, 37, 91), 1)
    assert ndarray.wrap(x).contiguous() == x.ctypes.data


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
                first, out = (memory[start:][: values.size].reshape(values.shape) for start in (0, shift))
                changed = (*arguments[:number], first, *arguments[number + 1 :])
                function(*changed, **options, out=as_last_out(function, out))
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


class Copying(Foreign):
    """Its library hands out only copies, and DLPack's flag says so."""

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options | {"copy": True})


def test_a_dlpack_copy_is_read_but_not_written(default_target):
    x = np.float32([3, 4])
    assert tvmops.p_norm(Copying(x)).values == 5
    with pytest.raises(ValueError, match=r"arrays.0. is read-only, or its library hands out only copies"):
        tvmops.clip_by_global_norm_([Copying(x)], 1)
    with pytest.raises(ValueError, match="out is read-only"):
        tvmops.normalize(x, out=Copying(x))


@given(st.data())
def test_arrays_that_share_an_element_are_found(data):
    memory = np.zeros(96, np.float32)

    def view():
        base = memory.view(data.draw(st.sampled_from([np.float16, np.float32]))).reshape(4, -1)
        return base[data.draw(st.slices(4)), data.draw(st.integers(0, 11)) :: data.draw(st.sampled_from([12, -12, 5]))]

    views = [view() for _ in range(data.draw(st.integers(2, 6)))]
    shared = {(a, b) for a, b in itertools.combinations(range(len(views)), 2) if np.shares_memory(views[a], views[b])}
    for cost in (0, 10**6):
        with mock.patch.object(overlap, "_PAIR_COST", cost):
            assert overlap.sharing([*map(ndarray.wrap, views)]) in (shared or {None})


def test_interleaved_views_are_not_compared_in_pairs():
    memory = np.ones((4, 400), np.float32)
    with mock.patch("numpy.shares_memory", wraps=np.shares_memory) as compare:
        assert tvmops.clip_by_global_norm_(list(memory.T), 20) == 40
        with pytest.raises(ValueError, match=r"arrays.400. shares memory with arrays.7."):
            tvmops.clip_by_global_norm_([*memory.T, memory[2:, 7]], 1)
    assert compare.call_count <= 400
    assert (memory == 0.5).all()
