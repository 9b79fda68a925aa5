"""The ``tvmops`` command."""

import functools
import importlib.metadata
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import tvmops
from bundle_helpers import command_here, without_workers
from helpers import ROOT, command, python, replace_function, require_opencl
from tuning_helpers import record
from tvmops import nested, ops
from tvmops.bench import benchmark, contenders
from tvmops.checks import suites
from tvmops.cli import doctor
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
    assert "(opencl)" in command_here("verify", "label_smooth", "--dtype", "float16", "--target", "opencl")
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
    right = tvmops.label_smooth

    @functools.wraps(right)
    def label_smooth(*arguments, **options):
        result = right(*arguments, **options)
        return result * 1.01 if isinstance(result, np.ndarray) else result

    replace_function(monkeypatch, "label_smooth", functools.wraps(tvmops.label_smooth)(label_smooth))
    with without_workers():
        yield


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
    names = [workload.name for workload in suites.load("sigmoid_focal_loss").benchmarks]
    result = benchmark.measure("sigmoid_focal_loss", names.index("focal, saturated logits"), "llvm", False, True)
    assert result.peer() == "numpy"


@pytest.mark.parametrize("operator", ops.catalogue())
def test_the_peers_formulas_agree_with_the_operator(operator, monkeypatch):
    monkeypatch.setattr(benchmark, "_QUICK_ELEMENTS", 30_000)
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    for workload in suites.load(operator).benchmarks:
        problem = benchmark.problem_of(operator, workload, quick=True)
        for field in (contenders.on_arrays(problem), contenders.on_torch(problem)):
            assert len(field) > 1
            benchmark._check_agreement(workload, field)


@pytest.mark.parametrize("operator", ops.catalogue())
def test_the_peers_formulas_stay_on_their_device(operator, monkeypatch):
    monkeypatch.setattr(benchmark, "_QUICK_ELEMENTS", 30_000)
    for workload in suites.load(operator).benchmarks:
        problem = benchmark.problem_of(operator, workload, quick=True)
        assert all(value.is_meta for value in nested.listed(contenders.on_torch(problem, "meta")["eager"].step()))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--json", "no/such/folder/b.json"], "cannot write"),
        (["--plot", "b.txt"], "expected a name that ends in"),
        (["mul", "--dtype", "float64"], "has a benchmark in float64"),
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
    # Without a cache, the trial would compile its kernel again.
    monkeypatch.setattr(doctor, "_trial", str)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "set TVMOPS_CACHE_DIR" in command("doctor", "--target", "llvm", status=1)


def test_commands_in_an_ascii_locale(tmp_path):
    (log := tmp_path / "log").write_text(record({}, model="Größe").line())
    program = f"""
        from tvmops.cli import main
        for words in (["logs", "show", {str(log)!r}], ["list"], *([name, "--help"] for name in main.commands)):
            main(words, standalone_mode=False)
        main(["cache", "dir"])
    """
    locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0, "PYTHONIOENCODING": ""}
    output = python(program, TVMOPS_CACHE_DIR=tmp_path / "größe", **locale).stdout
    assert re.search(r"20 us .*10 us .*2.00x", output)
    assert output.endswith(f"{tmp_path}/größe\n")


def runtime_only(site, program, *packages):
    """Run Python where there is nothing but tvmops, NumPy and these packages."""
    site.mkdir()
    (site / "tvmops").symlink_to(ROOT / "tvmops")
    for package in map(importlib.metadata.distribution, ("numpy", "ml_dtypes", *packages)):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))
    environment = {"PYTHONPATH": str(site), "HOME": str(site)}
    return subprocess.run([sys.executable, "-S", *program], cwd=site, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("program", [["-m", "tvmops"], ["-c", "from tvmops.cli import main"]], ids=["module", "script"])
def test_after_an_install_of_the_runtime_alone_the_command_names_its_packages(tmp_path, program):
    done = runtime_only(tmp_path / "site", program, "click")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.endswith("run: pip install rich threadpoolctl\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("cache dir", "needs the package platformdirs"),
        ("compile -o b", "needs TVM"),
        ("doctor --target cuda", "needs TVM"),
    ],
)
def test_a_command_names_the_further_package_that_it_needs(tmp_path, arguments, cause):
    done = runtime_only(tmp_path / "site", ["-m", "tvmops", *arguments.split()], "click", "rich", "threadpoolctl")
    assert done.returncode == 1
    assert cause in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("measure no.zip --log log", 1, "no.zip cannot be read: No such file"),
        ("tune mul --export no/b.zip --arch native", 1, "cannot write no/b.zip: no does not exist"),
        ("logs show --plot no/p.png", 2, "cannot write no/p.png: no does not exist"),
        ("tune mul --dtype float64", 1, "no benchmark calls mul in float64"),
    ],
)
def test_a_message_names_the_cause(tmp_path, monkeypatch, arguments, status, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in command(*arguments.split(), status=status)
