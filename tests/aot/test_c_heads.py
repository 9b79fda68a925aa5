"""Each operator of the head is one C function, which loops over the chunks itself."""

import ctypes
from unittest import mock

import numpy as np
import pytest

import tvmops
from bundle_helpers import HOST, LIBRARY, command_here
from calls import HEADS, STATS, bits
from helpers import normal
from tvmops import dtypes, ops
from tvmops.checks.suite import stored
from tvmops.formats.spec import Kind
from tvmops.ops.families.head import chunks
from tvmops.runtime import host

pytestmark = pytest.mark.slow

_LAYER = '"x": "{0}[8, 4]", "w": "{0}[9, 4]", "bias": "{0}[9]"'
WORKLOADS = f"""
{{"call": "linear_cross_entropy", {_LAYER.format("float32")}, "labels": "int64[8]", "reduction": "mean", "softcap": 2}}
{{"call": "linear_token_stats", {_LAYER.format("bfloat16")}, "labels": "int64[8]", "outputs": ["Entropy", "argmax"]}}
{{"call": "linear_divergence", {_LAYER.format("float32")}, "teacher_x": "float32[8, 2]", "teacher_w": "float32[9, 2]"}}
"""
ROWS, FEATURES, CLASSES = 43, 7, 31
BAD_LABEL, BAD_ARGUMENT, NOT_BUILT = 1, -2, -3


@pytest.fixture(scope="module", autouse=True)
def small_chunks():
    with mock.patch.multiple(chunks, CHUNK_BYTES=2500, SMALL_CHUNK_BYTES=2500):
        yield


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, small_chunks):
    folder = tmp_path_factory.mktemp("heads")
    (folder / "calls.jsonl").write_text(WORKLOADS)
    command_here("compile", "--workloads", folder / "calls.jsonl", "--arch", HOST, "-o", folder / "bundle")
    return folder / "bundle"


class Operand(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_void_p),
        ("type", ctypes.c_int64),
        ("constant", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("outer", "outer_repeat", "inner", "inner_repeat")),
    )


def in_c(value, kind):
    if kind is Kind.OPERAND and isinstance(value, np.ndarray):
        return Operand(value.ctypes.data, dtypes.CODE[value.dtype.name], 0, 1, 1, value.size, 1)
    if kind is Kind.ARRAY:
        return ctypes.c_void_p(value.ctypes.data if isinstance(value, np.ndarray) else None)
    return (
        Operand(None, 0, value)
        if kind is Kind.OPERAND
        else ctypes.c_int64(value)
        if kind is Kind.INTEGER
        else ctypes.c_double(value)
    )


def status_of(bundle, operator, given):
    """That of the C function, in a workspace of just the size that it asks for. What is left out is 0."""
    library, name = (
        ctypes.CDLL(str(bundle / host.family(HOST) / LIBRARY)),
        f"tvmops_{operator}_{given['x'].dtype}",
    )
    arguments = [in_c(given.get(key, 0), kind) for key, kind, _ in ops.catalogue()[operator].routine.params]
    sizer = library[f"{name}_workspace"]
    sizer.restype = ctypes.c_int64
    if (size := sizer(*arguments)) < 0:
        assert library[name](*arguments, None) == size
        return size
    workspace = np.full(size + 64, 255, np.uint8)
    status = library[name](*arguments, in_c(workspace, Kind.ARRAY))
    assert size < 10_000
    assert (workspace[size:] == 255).all()
    return status


def arguments(random, dtype="float32"):
    labels = np.where(random.random(ROWS) < 0.3, -100, random.integers(0, CLASSES, ROWS))
    given = {"x": stored(normal(random, ROWS, FEATURES), dtype), "w": stored(normal(random, CLASSES, FEATURES), dtype)}
    given |= {"bias": normal(random, CLASSES), "labels": labels, "ignore_index": -100, "label_rules": 1}
    given |= {f"d{name}": np.full(given[name].shape, 7, np.float32) for name in ("x", "w", "bias")}
    given |= {name: np.full(ROWS, 7, np.int64 if name == "argmax" else np.float32) for name in ("losses", *STATS)}
    ones = ("logit_scale", "teacher_logit_scale", "temperature", "sample_weight", "normalizer", "grad_output")
    return given | {"rows": ROWS, "features": FEATURES, "classes": CLASSES, **dict.fromkeys(ones, 1)}


def pick(given, names):
    return [given[name] for name in names.split()]


def test_cross_entropy(bundle, random):
    options = {"softcap": 2.0, "z_loss": 0.1, "label_smoothing": 0.2, "sample_weight": random.integers(0, 3, ROWS)}
    given = arguments(random) | options | {"counted": 1, "reduced": np.zeros((), np.float32), "losses": None}
    assert status_of(bundle, HEADS[0], given) == 0
    expected = tvmops.linear_cross_entropy_and_grad(
        *pick(given, "x w labels"), bias=given["bias"], reduction="mean", **options
    )
    assert bits(pick(given, "reduced dx dw dbias")) == bits(expected)


def test_token_stats_in_bfloat16_have_float32_results(bundle, random):
    given = arguments(random, "bfloat16") | {"temperature": 0.5, "grad_entropy": normal(random, ROWS)}
    assert status_of(bundle, HEADS[1], given) == 0
    layer, options = pick(given, "x w labels"), {"bias": given["bias"], "temperature": 0.5}
    assert bits([given[name] for name in STATS]) == bits(tvmops.linear_token_stats(*layer, outputs=STATS, **options))
    expected = tvmops.linear_token_stats_grad({"entropy": given["grad_entropy"]}, *layer, **options)
    assert bits(
        [stored(got, one.dtype.name) for got, one in zip(pick(given, "dx dw dbias"), expected, strict=True)]
    ) == bits(expected)


def test_divergence(bundle, random):
    teacher = {"teacher_x": normal(random, ROWS, 3), "teacher_w": normal(random, CLASSES, 3)}
    given = arguments(random) | teacher | {"teacher_features": 3}
    assert status_of(bundle, HEADS[2], given) == 0
    expected = tvmops.linear_divergence_and_grad(
        *pick(given, "x w"), **teacher, bias=given["bias"], return_entropy=True
    )
    assert bits(pick(given, "losses entropy dx dw dbias")) == bits(expected)
    assert status_of(bundle, HEADS[2], given | {"beta": 0.5}) == NOT_BUILT


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"labels": np.full(ROWS, CLASSES)}, BAD_LABEL),
        ({"labels": np.zeros(ROWS - 1, int)}, BAD_ARGUMENT),
        ({"w": None}, BAD_ARGUMENT),
        ({"rows": -1}, BAD_ARGUMENT),
        ({"classes": 0}, BAD_ARGUMENT),
        ({"softcap": -1}, BAD_ARGUMENT),
        ({"label_smoothing": np.nan}, BAD_ARGUMENT),
    ],
    ids=str,
)
def test_a_failure_writes_no_result(bundle, random, change, status):
    given = arguments(random) | change
    assert status_of(bundle, HEADS[0], given) == status
    assert all((one == 7).all() for one in pick(given, "losses dx dw dbias"))


def test_the_header_has_the_functions_of_the_first_release_and_no_new_piece(bundle):
    header = (bundle / "tvmops.h").read_text()
    assert all(
        f"tvmops_linear_cross_entropy_{step}_float32(" in header for step in ("labels", "logits", "both", "product")
    )
    assert not [step for step in ("choose", "project", "slopes") if f"_{step}_" in header]


def test_verify_reaches_every_kernel_of_the_bundle(bundle):
    assert "are within their bounds" in command_here("verify", "--bundle", bundle)
