"""The CUDA launcher, against the emulated driver and against a real one."""

import ctypes
import gc
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import libraries
import tvmops
from emulator import header
from emulator.driver import Emulator
from helpers import (
    ROOT,
    assert_accurate,
    assert_same,
    call_with,
    every_function,
    focal,
    loading,
    normal,
    python,
    require_program,
    sweep,
)
from tvmops.arrays import capsules
from tvmops.checks.suite import Case, stored
from tvmops.compiler import nvrtc
from tvmops.formats.spec import KernelSpec
from tvmops.formats.workloads import Workload
from tvmops.runtime import artifact, cuda, cuda_driver
from tvmops.tuning import measure, tasks


def test_the_bindings_match_nvidia_s_header():
    for symbol, parameters in cuda_driver.SIGNATURES.items():
        name = symbol.removesuffix("_v2")
        assert (symbol, parameters) == (header.symbol(name), header.parameters(name))
    assert (
        header.constant("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES") == cuda_driver.MAX_DYNAMIC_SHARED_SIZE_BYTES
    )
    assert header.constant("CU_STREAM_LEGACY") == cuda.LEGACY_STREAM


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch-emulated", "cupy-emulated"])
def test_a_call_only_launches_on_the_current_stream(random, request, emulator, name):
    with libraries.opened(name, request) as library:
        for call in every_function(random):
            call_with(library.put, *call)
            emulator.calls.clear()
            call_with(library.put, *call)
            others = {("cuCtxGetCurrent", None), ("cuCtxPushCurrent", None), ("cuCtxPopCurrent", None)}
            assert set(emulator.calls) - others == {("cuLaunchKernel", libraries.STREAM)}
    assert not emulator.contexts


def test_a_transposed_factor_is_not_copied(random, request, emulator):
    with libraries.opened("torch-emulated", request) as library:
        x = library.put(normal(random, 5, 7))
        tvmops.mul(x.T, x)
    assert [name for name, _ in emulator.calls].count("cuLaunchKernel") == 1


def test_an_unknown_library_is_ordered_before_and_after(request, emulator):
    with libraries.opened("dlpack-emulated", request) as library:
        x = library.put(np.float32([3, 4]))
        assert library.get(tvmops.p_norm(x)) == 5
    assert x.streams == [cuda.LEGACY_STREAM]
    assert [name for name, _ in emulator.calls if "Ctx" not in name][-1] == "cuStreamSynchronize"


def test_numbers_of_any_kind_cause_no_copy(random, request, emulator):
    with libraries.opened("torch-emulated", request) as library:
        x = library.put(normal(random, 5, 5))
        focal(x, x, normalizer=np.int64(3), sample_weight=torch.tensor(2))
        tvmops.mul_grad(2.0, x, x)
    assert not [name for name, _ in emulator.calls if name.startswith(("cuMem", "cuStream"))]


def test_arrays_of_libraries_on_different_streams_are_ordered(request, emulator):
    with libraries.opened("cupy-emulated", request) as first, libraries.opened("dlpack-emulated", request) as second:
        tvmops.mul(first.put(np.ones((2, 2), np.float32)), second.put(np.ones((2, 2), np.float32)))
    assert [call for call in emulator.calls if call[1]] == [
        ("cuStreamSynchronize", cuda.LEGACY_STREAM),
        ("cuLaunchKernel", libraries.STREAM),
        ("cuStreamSynchronize", libraries.STREAM),
    ]


def test_a_negative_stride_that_cupy_exports_as_unsigned(request):
    with libraries.opened("cupy-emulated", request) as library:
        x, out = library.put(np.float32([[1, 2], [3, 4]])), library.put(np.zeros((2, 2), np.float32)[::-1, ::-1])
        capsule = out.values.__dlpack__(max_version=(1, 0))
        for axis in (0, 1):
            capsules.contents(capsule)[0].strides[axis] += 2**62
        out.__dlpack__ = lambda **_: capsule
        tvmops.label_smooth_grad(x, epsilon=0, out=out)
        assert_same(out.values, x.values)


def test_a_dlpack_copy_is_not_written(request):
    with libraries.opened("cupy-emulated", request) as library:
        x = library.put(np.float32([3, 4]))
        x.__dlpack__ = lambda **_: x.values.__dlpack__(max_version=(1, 0), copy=True)
        with pytest.raises(ValueError, match="its library hands out only copies"):
            tvmops.clip_by_global_norm_([x], 1)
        assert_same(x.values, np.float32([3, 4]))


def test_releasing_device_memory_runs_none_of_our_python(emulator):
    memory, files = cuda.default_stream().allocate(64), set()
    address = memory.pointer.offset
    assert address in emulator.memory
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    del memory
    sys.setprofile(None)
    assert address not in emulator.memory
    assert not [file for file in files if file.is_relative_to(ROOT / "tvmops")]


def test_a_gradient_cannot_cross_devices(request):
    with (
        libraries.opened("torch-emulated", request) as library,
        pytest.raises(ValueError, match="y is on the host and"),
    ):
        tvmops.mul(library.put(np.ones((2, 2), np.float32)), torch.ones(2, 2, requires_grad=True))


@pytest.mark.slow
def test_host_arrays_leave_no_memory_behind(random, emulator):
    gc.collect()
    gc.disable()
    try:
        for function, arguments, options in every_function(random):
            function(*arguments, **options, target="cuda")
            assert not emulator.memory
    finally:
        gc.enable()


def test_the_tuner_times_between_events_with_no_allocation_and_no_wait(emulator):
    call = {"format": 1, "call": "p_norm", "x": "float32[70001]", "gradient": False}
    (task,) = tasks.find([Workload.from_fields(call)], "cuda")
    defaults = {
        form.name: artifact.fetch(KernelSpec(*form, "cuda", "sm_80")).shipped().to_bytes()
        for form in task.uses[0].forms
    }
    seconds = measure.cost(measure.Request(task.uses[0].workload, "cuda", task.form.name, task.sizes, defaults, (), 3))
    measure._problems.clear()
    gc.collect()
    names = [name for name, _ in emulator.calls if "Ctx" not in name]
    marks = [position for position, name in enumerate(names) if name == "cuEventRecord"]
    timed = [set(names[start + 1 : end]) for start, end in zip(marks[::2], marks[1::2], strict=True)]
    assert len(timed) > 3
    assert timed == [{"cuLaunchKernel"}] * len(timed)
    # The kernel has a workspace, which is allocated once.
    assert names[names.index("cuEventCreate") : marks[-1]].count("cuMemAlloc") == 1
    assert names.count("cuEventCreate") == names.count("cuEventDestroy")
    assert seconds > 0
    assert not emulator.memory


def test_nvrtc_reports_on_a_source_that_it_has_seen(monkeypatch):
    """Its cache is not at work on every machine, so the option is checked as well."""
    library, given = nvrtc._toolkit()[0], []
    original = library.nvrtcCompileProgram
    monkeypatch.setattr(library, "nvrtcCompileProgram", lambda *call: given.append(call[-1]) or original(*call))
    for _ in range(2):
        assert "bytes spill stores" in nvrtc.compile_source("__global__ void nothing() {}", "sm_80").report
        assert b"--no-cache" in given.pop()


def test_arrays_on_two_gpus_are_refused(request, emulator):
    with libraries.opened("cupy-emulated", request) as library:
        x, y = (library.put(np.ones((2, 2), np.float32)) for _ in range(2))
        y.__dlpack_device__ = lambda: (2, 0)
        with pytest.raises(ValueError, match="mul: y is on cuda:0; expected it on cuda:1"):
            tvmops.mul(x, y)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sweep(["float16", "bfloat16"], ["bfloat16"]))
def test_an_older_gpu_with_a_small_grid(random, dtype):
    require_program("g++")
    with Emulator(capability=(7, 5), most_blocks=3).installed():
        x = stored(normal(random, 300, 210), dtype)
        assert_accurate("mul", Case((x, x.T), {}), dtype, "cuda")
        assert_accurate("p_norm", Case((x,), {"axis": 1}), dtype, "cuda")


@pytest.mark.parametrize(
    ("options", "text"),
    [({"devices": 0}, "NO_DEVICE: install an NVIDIA GPU"), ({"capability": (7, 0)}, "needs 7.5 or later")],
)
def test_a_missing_or_old_device_is_named(options, text):
    with Emulator(**options).installed(), pytest.raises(tvmops.Error, match=text):
        tvmops.p_norm([1.0], target="cuda")


def test_a_missing_driver_or_extra_is_named(monkeypatch):
    def missing(name):
        raise OSError(name)

    with (
        monkeypatch.context() as patch,
        pytest.raises(tvmops.Error, match=r"found no driver.*install an NVIDIA driver"),
    ):
        patch.setattr(ctypes, "CDLL", missing)
        cuda_driver.Driver()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(tvmops.Error, match=r"needs NVRTC.*tvmops\[cuda\]"):
        nvrtc._toolkit.__wrapped__()


def test_a_cached_kernel_runs_with_no_compiler_loaded(emulator):
    assert tvmops.p_norm([3.0, 4.0], target="cuda") == 5
    source = """
    import sys, tvmops
    from emulator.driver import Emulator
    with Emulator().installed():
        assert tvmops.p_norm([3.0, 4.0], target="cuda") == 5
    assert not {"tvm", "cuda.bindings", "tvmops.compiler"} & set(sys.modules)
    """
    python(source, PYTHONPATH=libraries.__file__.rpartition("/")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("first_task + ", "first_task + 1 + ", None),
        ("__syncthreads();", "", None),
        ("__syncthreads();", "if (threadIdx.x) __syncthreads();", "ILLEGAL_INSTRUCTION"),
        ("__ldca((const uint4 *)(from))", "__ldca((const uint4 *)((const char *)(from) + 4))", "MISALIGNED_ADDRESS"),
        ("__stwb((uint4 *)(to)", "__stwb((uint4 *)(to) + 100000", "ILLEGAL_ADDRESS"),
    ],
)
def test_the_emulator_notices_a_planted_fault(random, emulator, monkeypatch, old, new, outcome):
    x = normal(random, 72, 72)
    monkeypatch.setattr(emulator, "edit", lambda source: source.replace(old, new))
    with loading(lambda _: {}), pytest.raises(tvmops.Error if outcome else AssertionError, match=outcome):
        assert_accurate("mul", Case((x, x), {}), target="cuda")
