"""What several test files use."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

import tvmops
from calls import CHECKED_IN_CI, FORMULAS, HEADS, calls_of, cases
from tvmops import dtypes, nested, ops
from tvmops.arrays import device, ndarray
from tvmops.arrays.output import Output
from tvmops.checks import accuracy
from tvmops.cli import main
from tvmops.formats.spec import Entry, KernelSpec, Kind, Usage, params
from tvmops.lang.graph import Map
from tvmops.runtime import interpreter, kernels, places
from tvmops.tracing.functions import OPERATORS

ROOT = Path(__file__).parent.parent
DEVICES = ("opencl", "cuda-emulated", "cuda")
TARGETS = ("llvm", *DEVICES)
focal, entropy = tvmops.sigmoid_focal_loss, tvmops.sigmoid_cross_entropy_with_logits


def sweep(values, in_ci):
    """Parameters, of which those that are not `in_ci` are left to ``make test-all``."""
    return [pytest.param(value, marks=() if value in in_ci else pytest.mark.exhaustive) for value in values]


def marks_of(target, dtype="float32"):
    """Compiling for devices takes most of the suite's time. They share their templates, so CI takes CUDA in float32."""
    if target == "llvm":
        return []
    return [pytest.mark.slow if target != "opencl" and dtype == "float32" else pytest.mark.exhaustive]


def on_every_target(*types):
    """Gives a test each ``dtype`` on each ``target``."""
    pairs = [pytest.param(dtype, target, marks=marks_of(target, dtype)) for target in TARGETS for dtype in types]
    return pytest.mark.parametrize(("dtype", "target"), pairs, indirect=["target"])


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def assert_close(got, expected, relative=1e-5):
    """Relative only, so that a zero cannot pass for a small value."""
    got, expected = (
        np.asarray(values.detach().double() if hasattr(values, "detach") else values).astype(np.float64)
        for values in (got, expected)
    )
    np.testing.assert_allclose(got, expected, rtol=relative, atol=0, strict=True)


def assert_same(got, expected):
    """The same type, shape and values."""
    np.testing.assert_array_equal(got, expected, strict=True)


def assert_accurate(operator, case, dtype="float32", target="llvm"):
    """Every function of the operator is within its bound of the float64 reference."""
    findings = list(accuracy.check(operator, case, dtype, np.random.default_rng(1), target))
    assert findings
    assert not [(name, found) for name, found in findings if not found.share <= 1], case.options


def python(source, check=True, **environment):
    """Run `source` in a new process."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def command(*arguments, status=0):
    """The output of a ``tvmops`` command."""
    with mock.patch.dict(os.environ):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@contextlib.contextmanager
def loading(change):
    """Kernels are loaded afresh, each from the spec that `change` makes of its own."""
    specify = kernels.specify

    def changed(*key):
        return dataclasses.replace(specify(*key), **change(specify(*key)))

    with (
        mock.patch.object(kernels, "specify", changed),
        mock.patch.dict(kernels.loaded, clear=True),
        mock.patch.dict(kernels.prepared, clear=True),
    ):
        yield


@contextlib.contextmanager
def simple_kernels():
    """On a device, no call takes lean kernels. Unlike the knob `simple`, this compiles nothing new."""
    start = interpreter.Interpreter.__init__

    def changed(self, entry, plan, *rest):
        lean = [name for name, _ in plan.derived if name.startswith("taken")][:-1]
        derived = tuple((name, 0 if name in lean else size) for name, size in plan.derived)
        start(self, entry, dataclasses.replace(plan, derived=derived), *rest)

    with loading(lambda _: {}), mock.patch.object(interpreter.Interpreter, "__init__", changed):
        yield


def assert_same_unless_lean(pairs):
    """`pairs()` gives float32 results of calls that may differ in taking lean kernels. Nothing else changes a bit."""
    for got, expected in pairs():
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max(), strict=True)
    with simple_kernels():
        for got, expected in pairs():
            assert_same(got, expected)


def require_program(name):
    """Skip without a program from the system, except where all tests must run."""
    if not shutil.which(name):
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"needs the program {name}")


@functools.cache
def require_opencl():
    """Skip where the only driver is too old for the CPU, except where all tests must run."""
    from tvmops.runtime import opencl

    try:
        opencl.default_stream().device._built("kernel void nothing() {}")
    except tvmops.Error as error:
        if os.environ.get("REQUIRE_PROGRAMS") or "older than the CPU" not in str(error):
            raise
        pytest.skip(str(error))


def require_module(name, imported=True):
    """Skip without a package of the extra ``dev-frameworks``, except where all tests must run."""
    if not importlib.util.find_spec(name):
        if os.environ.get("REQUIRE_PROGRAMS"):
            pytest.fail(f"needs the package {name}")
        pytest.skip(f"needs the package {name}", allow_module_level=True)
    return importlib.import_module(name) if imported else None


def replace_function(monkeypatch, name, function):
    """Make commands and checks find `function` in place of the operator's function of its name."""
    operator = OPERATORS[name]
    functions = tuple(function if one.__name__ == function.__name__ else one for one in operator.functions)
    monkeypatch.setitem(OPERATORS, name, operator._replace(functions=functions))


def spec_of(operator, step, variant, dtype, target, arch):
    (entry,) = (entry for entry in ops.catalogue()[operator].entries if entry.step == step)
    return KernelSpec(entry, dtype, dtypes.PRECISION[dtype], variant, target, arch)


def knob_choices(declared, turn):
    """A choice for each knob. Seven turns reach them all."""
    assert all(len(knob.choices) <= 7 for knob in declared)
    return tuple((knob.name, knob.choices[(turn + n) % len(knob.choices)]) for n, knob in enumerate(declared))


def roles(emulator):
    """Those of the kernels that the emulator has launched since it was last asked."""
    found = {name.removeprefix("tvmops_").rpartition("_")[0] for name in emulator.launched}
    emulator.launched.clear()
    return found


def every_function(random, rows=37, columns=91):
    """Those of `every_call` whose arguments and results are all plain arrays. The weights are float32."""
    named = cases(random, rows, columns, weight_type="float32")
    chosen = set(CHECKED_IN_CI) - set(HEADS)
    calls = [call for name, case in named if name in chosen for call in calls_of(random, name, case)]
    return [call for call in calls if all(getattr(one, "ndim", 0) for one in call.arguments)]


def as_last_out(function, array):
    """The `out` that puts the last result of `function` in `array`."""
    for operator in (OPERATORS[name] for name in FORMULAS if function in OPERATORS[name].functions[1:]):
        return *[None] * (len(operator.differentiable) - 1), array
    return {"mul_grad": (None, array), "linear_grad": (None, None, array)}.get(function.__name__, array)


def call_with(convert, function, arguments, options):
    """The results of the call, as a tuple, with each array argument converted."""
    options = {name: convert(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}
    return tuple(nested.present(function(*map(convert, arguments), **options)))


def run_formula(formula, dtype, *arrays, number=0.0, target="llvm", is_lean=False):
    """Compile and run ``formula(number, *arrays)`` on fields. Such kernels stay out of the cache."""
    names = [f"input{position}" for position in range(len(arrays))]

    def compute(graph):
        axes = graph.axes("size")
        value = formula(graph.number("number"), *(graph.operand(name, axes) for name in names))
        return [Map(axes, {"result": graph.result(value)})]

    scalars = (*params(Kind.INTEGER, "size"), *params(Kind.NUMBER, "number"))
    entry = Entry(
        "trial",
        "forward",
        (*scalars, *params(Kind.OPERAND, " ".join(names)), *params(Kind.ARRAY, "result")),
        compute,
        usages=lambda _: [Usage(wide=(*names,))] * is_lean,
    )
    place = places.for_host_arrays(target)
    given = [device.take(place, ndarray.wrap(values)) for values in arrays]
    result = Output("trial", given[0], given[0].shape, dtype)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TVMOPS_CACHE_DIR=folder):
        run = place.kernel(entry, dtype, dtypes.PRECISION[dtype])
    run(given[0].size, number, *(slot for array in given for slot in array.operand(array.shape)), result.address)
    return result.deliver()
