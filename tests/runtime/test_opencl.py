"""The OpenCL launcher, and devices that lack float64."""

import operator
from unittest import mock

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import libraries
import tvmops
from helpers import (
    assert_accurate,
    assert_same,
    call_with,
    every_function,
    loading,
    normal,
    python,
    require_opencl,
    run_formula,
    sweep,
)
from tvmops import ops
from tvmops.checks import accuracy
from tvmops.checks.suite import Case
from tvmops.lang.field import sqrt
from tvmops.lang.vector_math import choose
from tvmops.runtime import artifact, kernels, opencl


@pytest.fixture(autouse=True)
def device():
    require_opencl()
    return opencl.default_stream().device


@pytest.fixture
def without_float64(device):
    """The usual device, as if it lacked cl_khr_fp64. No source may then name the type."""
    fetch = artifact.fetch

    def checked(spec):
        assert "double" not in fetch(spec).source
        return fetch(spec)

    with (
        mock.patch.multiple(device, has_float64=False, archs=opencl.architectures(256, False)),
        mock.patch.object(artifact, "fetch", checked),
        mock.patch.dict(kernels.loaded, clear=True),
    ):
        yield device


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sweep(ops.catalogue(), ["softmax_focal_loss"]))
def test_float32_is_within_its_bounds_without_float64(without_float64, name):
    report = accuracy.verify(name, "float32", target="opencl")
    assert report.passed, report


def test_float64_is_refused_where_the_device_lacks_it(without_float64):
    with pytest.raises(TypeError, match=r"p_norm: x holds float64; expected a narrower type.*cl_khr_fp64"):
        tvmops.p_norm([1.0], target="opencl")


@pytest.mark.slow
def test_float64_in_integers_is_exact(without_float64, random):
    special = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1.7e308, 1 + 2.0**-52, 2.0**-53, 3e-45, 3.4028235677e38]
    a, b = (random.standard_normal(20_000) * 10 ** random.choice([0, 0, 1, -17, 30, -42, 140.0], 20_000) for _ in "ab")
    b[:2000] = a[:2000] * (random.integers(-9, 9, 2000) * 2.0**-52 - 1)
    a, b = np.append(a, np.repeat(special, len(special))), np.append(b, np.tile(special, len(special)))

    def run(function, *arrays, dtype="float64"):
        return run_formula(lambda _, *fields: function(*fields), dtype, *arrays, target="opencl")

    with np.errstate(all="ignore"):
        for function in (operator.add, operator.sub, operator.mul, operator.truediv):
            expected = function(a, b)
            assert_same(run(function, a, b), np.where(abs(expected) < np.finfo(float).tiny, 0, expected))
        assert_same(run(sqrt, a), np.sqrt(a))
        assert_same(run(lambda x: x, a, dtype="float32"), a.astype(np.float32))
        integers = random.integers(-(2**63), 2**63 - 1, 1000) >> random.integers(0, 63, 1000)
        for values in (a.astype(np.float32), integers, integers.view(np.uint64)):
            assert_same(run(lambda x: x, values), values.astype(float))

    def order(x, y):
        return choose(x < y, 1, 0, "float64") + choose(x >= y, 2, 0, "float64") + choose(x.equals(y), 4, 0, "float64")

    assert_same(run(order, a, b), 1.0 * (a < b) + 2 * (a >= b) + 4 * (a == b))


@pytest.mark.slow
@pytest.mark.parametrize("how_many", sweep(["a few", "all"], ["a few"]))
def test_an_out_of_order_queue_in_a_context_of_its_own(random, how_many):
    context = cl.Context([opencl.default_stream().queue.device])
    mode = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    library = libraries.OpenCl(cl.CommandQueue(context, properties=mode))
    calls = every_function(random, 700, 301)
    if how_many == "a few":
        calls = [call for call in calls if call.function.__name__.startswith(("p_norm", "label_smooth"))]
    assert calls
    for function, arguments, options in calls:
        expected = call_with(np.copy, function, arguments, {**options, "target": "opencl"})
        assert_same(library.get(call_with(library.put, function, arguments, options)[-1]), expected[-1])
    with pytest.raises(ValueError, match=r"y is on .*OpenCL context.*; expected it on"):
        tvmops.mul(library.put(np.ones((1, 1))), libraries.OpenCl().put(np.ones((1, 1))))


def test_a_call_returns_at_once_and_waits_for_the_events_of_another_queue():
    queue = opencl.default_stream().queue
    other, gate = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    x, y = (pyopencl.array.to_device(one, np.ones((4, 4), np.float32)) for one in (queue, other))
    tvmops.mul(x, y).get()
    y.add_event(cl.enqueue_fill_buffer(other, y.data, np.float32(2), 0, y.nbytes, wait_for=[gate]))
    try:
        product = tvmops.mul(x, y)
        assert product.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert (product.with_queue(other).get() == 8).all()


def test_a_sub_buffer_overlaps_its_parent(random):
    queue, values = opencl.default_stream().queue, normal(random, 70_000)
    whole = pyopencl.array.to_device(queue, values)
    out = pyopencl.array.Array(queue, 60_000, np.float32, data=whole.data.get_sub_region(4096, 240_000))
    tvmops.label_smooth_grad(whole[:60_000], epsilon=0.5, out=out)
    assert_same(whole.get()[1024:61_024], values[:60_000] / 2)


@pytest.mark.parametrize("skipped", range(4))
def test_a_buffer_over_host_memory_may_start_at_any_element(random, skipped):
    queue, values = opencl.default_stream().queue, normal(random, 4100)[skipped:][:4096]
    buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=values)
    x, expected = pyopencl.array.Array(queue, values.shape, values.dtype, data=buffer), values / 2
    assert_same(tvmops.label_smooth_grad(x, epsilon=0.5, out=x).get(), expected)


def test_a_launch_is_cut_to_the_largest_grid(random, monkeypatch):
    monkeypatch.setattr(opencl, "MOST_ITEMS", 1000)
    with loading(lambda _: {}):
        assert_accurate("p_norm", Case((normal(random, 300, 700),), {"axis": 1}), target="opencl")


@pytest.mark.slow
def test_a_kernel_that_allows_fewer_work_items_is_built_again(random, monkeypatch):
    sizes, launch = set(), opencl.Queue.launch
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 100)
    monkeypatch.setattr(opencl.Queue, "launch", lambda *given: sizes.add(given[1][1]) or launch(*given))
    with loading(lambda _: {}):
        assert_accurate("label_smooth", Case((normal(random, 300, 70),), {}), target="opencl")
    assert sizes == {64}


def test_the_user_chooses_the_device(device, monkeypatch):
    for choice in ("0", f" {device.model.upper()[:5]}"):
        monkeypatch.setenv("TVMOPS_OPENCL_DEVICE", choice)
        assert opencl.default_stream().device.model == device.model
    monkeypatch.setenv("TVMOPS_OPENCL_DEVICE", "abacus")
    with pytest.raises(ValueError, match="TVMOPS_OPENCL_DEVICE is 'abacus'; expected a number or part of a name"):
        tvmops.p_norm([1.0], target="opencl")


def test_a_missing_device_or_extra_is_named(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", list)
    with pytest.raises(tvmops.Error, match="found no device: install"):
        opencl._default_queue.__wrapped__("")
    source = "import sys, tvmops; sys.modules['pyopencl'] = None; tvmops.p_norm([1.0], target='opencl')"
    assert "needs PyOpenCL: install tvmops with its extra, tvmops[opencl]" in python(source, check=False).stderr


@pytest.mark.exhaustive
def test_a_second_process_builds_from_the_cached_binary(tmp_path):
    source = """
    import sys, pyopencl, tvmops
    program = pyopencl.Program
    pyopencl.Program = lambda context, *code: print("source" if len(code) == 1 else "binary") or program(context, *code)
    assert tvmops.label_smooth_grad([2.0], epsilon=0.5, target="opencl") == 1
    print("tvm" in sys.modules)
    """
    runs = [python(source, TVMOPS_CACHE_DIR=tmp_path, POCL_CACHE_DIR=tmp_path / str(n)).stdout.split() for n in (0, 1)]
    assert runs == [["source", "True"], ["binary", "False"]]


def test_a_forked_child_gets_an_error_and_does_not_hang():
    source = """
    import os, tvmops
    tvmops.p_norm([1.0], target="opencl")
    if not os.fork():
        try:
            tvmops.p_norm([1.0], target="opencl")
        except tvmops.Error as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    """
    assert "does not work after a fork" in python(source).stdout


def test_a_driver_that_is_older_than_the_cpu_comes_last_and_says_so(device):
    def listed(cpu):
        found = mock.Mock(type=cl.device_type.CPU, version=f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-linux-gnu-{cpu}")
        found.name, found.platform.name = cpu, "PoCL"
        return mock.Mock(get_devices=lambda: [found])

    with mock.patch.object(cl, "get_platforms", lambda: [listed("generic"), listed("haswell")]):
        assert list(opencl.devices()) == ["0: haswell (PoCL)", "1: generic (PoCL)"]
    with pytest.raises(tvmops.Error, match="older than the CPU, so install your system's"):
        device._built("#error unknown target CPU 'generic'")
