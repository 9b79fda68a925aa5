"""The ``tvmops`` command."""

import json

import pytest

import tvmops
from helpers import command, require_opencl
from tvmops import ops
from tvmops.cli import common
from tvmops.evaluation import benchmark, contenders, suite
from tvmops.runtime import cache


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("--form tir", "@T.prim_func"),
        ("--form source --arch x86-64-v4", "<16 x float>"),
        ("--form assembly --arch AARCH64", "fmla"),
        ("--target opencl", "threadIdx.x"),
        ("--target opencl --form source", "__kernel void tvmops_small_tiles"),
        ("--target cuda --form source --dtype float16", "wmma::mma_sync"),
        ("--target cuda --form assembly --arch sm_90", ".target sm_90"),
    ],
)
def test_show(arguments, text):
    assert text in command("show", "mul", *arguments.split())


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--pass both", 2, "expected one of forward"),
        ("--arch sm_80", 1, "expected one of x86-64"),
        ("--target cuda --arch sm_70", 1, "expected sm_75 or later"),
        ("--target opencl --form assembly", 2, "no portable way"),
    ],
)
def test_show_refuses(arguments, status, text):
    assert text in command("show", "mul", *arguments.split(), status=status)


@pytest.mark.slow
def test_commands_on_opencl():
    require_opencl()
    assert "(opencl)" in command("verify", "label_smooth", "--dtype", "float16", "--target", "opencl")
    assert "(opencl, group" in command("bench", "label_smooth", "--quick", "--target", "opencl")
    assert "TVMOPS_OPENCL_DEVICE=0: " in command("doctor", "--target", "opencl")


def test_commands_on_a_real_gpu(real_gpu):
    assert real_gpu.model in command("doctor", "--target", "cuda")
    assert real_gpu.model in command("bench", "label_smooth", "--quick", "--target", "cuda")


def test_a_target_that_is_missing_fails_only_when_it_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "target cuda     not usable: the cuda target" in command("doctor")
    assert "target cuda     PROBLEM: the cuda target" in command("doctor", "--target", "cuda", status=1)


def test_show_offers_only_the_variants_of_its_target():
    assert "class-plain" in command(
        "show", "sigmoid_focal_loss", "--target", "cuda", "--variant", "class-plain", status=2
    )


def test_list():
    assert [line.split()[0] for line in command("list").splitlines()[2:]] == list(ops.catalogue())


def test_verify():
    output = command("verify", "LABEL_SMOOTH", "--dtype", "Float32")
    assert "label_smooth_grad" in output
    assert "All 2 kernels are within their bounds" in output
    assert "'softmax' is not one of" in command("verify", "softmax", status=2)


@pytest.fixture
def planted_fault(monkeypatch):
    """label_smooth is wrong by 1%, and jobs run in this process, which knows of it."""
    monkeypatch.setattr(common, "run_jobs", lambda function, jobs, processes: [function(*job) for job in jobs.values()])
    right = tvmops.label_smooth

    def label_smooth(*arguments, **options):
        return right(*arguments, **options) * 1.01

    monkeypatch.setattr(tvmops.ops.label_smooth, "label_smooth", label_smooth)


def test_verify_finds_a_fault(planted_fault):
    output = command("verify", "label_smooth", "--dtype", "float32", status=1)
    assert "FAILED" in output
    assert "not verified: label_smooth in float32" in output


def test_bench_does_not_time_wrong_results(planted_fault):
    assert "so they were not timed" in command("bench", "label_smooth", "--quick", "--no-torch", status=1)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "peers"), [("--no-torch", {"numpy"}), ("--torch", {"eager", "compile"})])
def test_bench(tmp_path, flag, peers):
    output = command(
        "bench", "label_smooth", "--quick", flag, "--json", tmp_path / "b.json", "--plot", tmp_path / "b.PNG"
    )
    (result,) = json.loads((tmp_path / "b.json").read_text())["results"]
    steps = {name: timing["step"] for name, timing in result["timings"].items()}
    assert set(steps) == {"tvmops", *peers}
    assert result["ratio"] == min(steps[name] for name in peers) / steps["tvmops"]
    assert f"{result['ratio']:.2f}×" in output
    assert (tmp_path / "b.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_bench_is_quiet_where_a_peer_overflows(monkeypatch):
    monkeypatch.setattr(benchmark, "_limit", lambda *_: None)
    names = [workload.name for workload in suite.load("sigmoid_focal_loss").benchmarks]
    result = benchmark.measure("sigmoid_focal_loss", names.index("focal, saturated logits"), "llvm", False, True)
    assert result.peer() == "numpy"


@pytest.mark.parametrize("operator", ops.catalogue())
def test_the_peers_formulas_agree_with_the_operator(operator, monkeypatch):
    monkeypatch.setattr(benchmark, "_QUICK_ELEMENTS", 30_000)
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    for workload in suite.load(operator).benchmarks:
        problem = benchmark.problem_of(operator, workload, quick=True)
        for field in (contenders.on_arrays(problem), contenders.on_torch(problem)):
            assert len(field) > 1
            benchmark._check_agreement(workload, field)


@pytest.mark.parametrize("operator", ops.catalogue())
def test_the_peers_formulas_stay_on_their_device(operator, monkeypatch):
    monkeypatch.setattr(benchmark, "_QUICK_ELEMENTS", 30_000)
    for workload in suite.load(operator).benchmarks:
        problem = benchmark.problem_of(operator, workload, quick=True)
        assert all(value.is_meta for value in contenders.on_torch(problem, "meta")["eager"].step())


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--json", "no/such/folder/b.json"], "cannot write"),
        (["--plot", "b.txt"], "expected a name that ends in"),
        (["mul", "--dtype", "float64"], "no workload in float64"),
    ],
)
def test_bench_refuses_before_it_measures(arguments, text):
    assert text in command("bench", *arguments, status=2)


def test_cache_commands_leave_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path))
    cache.fetch("some.kernel", 1, lambda: b"code", str)
    (tmp_path / "kernels" / "notes.txt").write_text("mine")
    assert command("cache", "dir") == f"{tmp_path}\n"
    assert "some.kernel" in command("cache", "list")
    assert "Deleted 1 library" in command("cache", "clear")
    assert "0 libraries" in command("cache", "list")
    assert (tmp_path / "kernels" / "notes.txt").read_text() == "mine"


def test_doctor(tmp_path, monkeypatch):
    assert "target llvm     usable" in command("doctor", "--target", "llvm")
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "set TVMOPS_CACHE_DIR" in command("doctor", "--target", "llvm", status=1)
