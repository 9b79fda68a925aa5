"""Bundles: building them, loading them, and running from them alone."""

import hashlib
import importlib.metadata
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from unittest import mock

import numpy as np
import pytest

import tvmops
from bundle_helpers import BUILT, HOST, LIBRARY, bundle_of, command_here, reordered, rewrite, smoothing_bundle
from emulator.driver import Emulator
from helpers import ROOT, assert_accurate, command, normal, python, require_opencl, require_program, sweep
from tvmops import dtypes, ops
from tvmops.aot import folder, selection
from tvmops.aot.contents import prefix
from tvmops.checks import suites
from tvmops.checks.suite import Case
from tvmops.cli import compile as compiling
from tvmops.compiler import toolchain
from tvmops.compiler.architectures import architecture
from tvmops.formats import manifest
from tvmops.formats.spec import TARGETS, KernelSpec
from tvmops.runtime import artifact, bundles, host, kernels, llvm
from tvmops.tracing import replay
from tvmops.tracing.functions import of
from tvmops.tracing.recording import describe


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(smoothing_bundle(), tmp_path / "my bundle")


@pytest.fixture(autouse=True)
def without_jit(tmp_path, monkeypatch):
    """Gives a function after which calls can run only from bundles."""
    monkeypatch.setattr(bundles, "_added", [])

    def switch():
        monkeypatch.setenv("TVMOPS_JIT", "0")
        monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "no cache"))

    with mock.patch.dict(kernels.loaded, clear=True):
        yield switch
    assert not (tmp_path / "no cache").exists()


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


_EVERY_OPERATOR = """
import importlib.util, sys, numpy as np, tvmops
from tvmops.checks import accuracy, suite
assert not any(map(importlib.util.find_spec, ["tvm", "torch", "click", "platformdirs"]))
for operator in sys.argv[1:] or tvmops.ops.catalogue():
    report = accuracy.verify(operator, "float32", seed=7)
    assert report.passed, report
try:
    tvmops.mul(np.ones((1, 1)), np.ones((1, 1)))
except tvmops.Error as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", sweep(["", "mul clip_by_global_norm_ smooth_l1_loss"], ["mul clip_by_global_norm_ smooth_l1_loss"])
)
def test_every_operator_runs_in_an_environment_without_the_compiler(tmp_path, names):
    command("compile", *names.split(), "--dtype", "float32", "--arch", HOST, "-o", tmp_path / "bundle")
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    for name in ("numpy", "ml_dtypes", "apache-tvm-ffi"):
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {".."}:
            (site / top).symlink_to(package.locate_file(top))
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    (home := tmp_path / "home").mkdir()
    environment = {"TVMOPS_BUNDLE": str(tmp_path / "bundle"), "PATH": "", "HOME": str(home), "TMPDIR": str(home)}
    program = [tmp_path / "venv" / "bin" / "python", "-W", "error", "-c", _EVERY_OPERATOR, *names.split()]
    done = subprocess.run(program, env=environment, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "TVM is not installed" in done.stdout
    assert f"`tvmops compile mul --target llvm --arch {HOST} --dtype float64 -o BUNDLE`" in done.stdout
    assert not list(home.iterdir())


def test_the_command_in_the_error_supplies_the_kernel(tmp_path, without_jit):
    x = np.ones((3, 4), np.float16)
    settings = mock.patch.dict(os.environ, TVMOPS_JIT="off", TVMOPS_CACHE_DIR=str(tmp_path / "empty"))
    with settings, pytest.raises(tvmops.Error, match="no bundle is loaded, and TVMOPS_JIT=0 forbids") as raised:
        tvmops.label_smooth(x)
    _, *arguments, _ = shlex.split(re.search("`(.*)`", str(raised.value))[1])
    command_here(*arguments, tmp_path / "new")
    without_jit()
    tvmops.load_bundle(tmp_path / "new")
    assert_accurate("label_smooth", Case((x,), {}), "float16")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("name", ops.catalogue())
def test_a_type_s_bundle_holds_all_that_its_calls_need(random, name, dtype, target):
    function, held = ops.catalogue()[name].functions[0], selection.for_operators([name], [dtype], target)
    for arguments, options in suites.load(name).cases(random, dtype):
        given = dict(zip(inspect.signature(function).parameters, arguments, strict=False)) | options
        workload = replay.Workload(name, describe(of(function), of(function).ordered(given)).arguments)
        for form, _ in replay.rehearse_every_way(workload, target):
            # A formula's last variant serves any choice of gradients.
            assert form in held or (
                form.entry.has_more_variants and form._replace(variant=form.entry.variants[-1]) in held
            )


@pytest.mark.slow
def test_the_loader_picks_the_best_architecture_or_refuses(tmp_path, random, without_jit, monkeypatch):
    if host.family(HOST) != "x86-64" or len(host.architectures()) < 3:
        pytest.skip("needs a CPU with AVX2")
    command_here("compile", "label_smooth", "--dtype", "float32", "--arch", "nehalem,HASWELL", "-o", tmp_path / "b")
    without_jit()
    for runs, best in ((3, "x86-64-v3"), (2, "x86-64-v2")):
        monkeypatch.setattr(host, "architectures", lambda runs=runs: ["x86-64", "x86-64-v2", "x86-64-v3"][:runs])
        tvmops.load_bundle(tmp_path / "b")
        form = next(ops.catalogue()["label_smooth"].entries[0].forms("llvm"))
        _, code = bundles.find(form, "llvm", tvmops.runtime.llvm.CPU.archs)[-1]
        assert code.choice.symbol == f"{prefix(KernelSpec(*form, 'llvm', best))}_run"
        assert_accurate("label_smooth", Case((normal(random, 9, 31),), {}))
    monkeypatch.setattr(host, "architectures", lambda: ["x86-64"])
    with pytest.raises(tvmops.Error, match=r"holds code for x86-64-v2, x86-64-v3, and this CPU runs only x86-64;"):
        tvmops.load_bundle(tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("znver4", "x86-64-v4-bf16"),
        ("icelake-server", "x86-64-v4"),
        ("sandybridge", "x86-64-v2"),
        ("X86_64", "x86-64"),
        ("neoverse-n1", "aarch64"),
    ],
)
def test_a_cpu_s_name_stands_for_its_instruction_set(name, arch):
    assert architecture("llvm", name) == arch


@pytest.mark.parametrize("damage", ["truncated", "altered", "missing"])
@pytest.mark.parametrize("name", ["tvmops.h", f"{host.family(HOST)}/{LIBRARY}", manifest.NAME])
def test_a_damaged_file_is_refused_by_name(bundle, name, damage):
    data = (bundle / name).read_bytes()
    (bundle / name).write_bytes(data[: len(data) // 2] if damage == "truncated" else data.replace(b"smooth", b"smoosh"))
    if damage == "missing":
        (bundle / name).unlink()
    with pytest.raises(ValueError, match=name):
        tvmops.load_bundle(bundle)
    assert name in command("inspect", bundle, status=1)


def test_a_manifest_may_be_saved_in_other_ways(bundle):
    fields = json.loads((bundle / manifest.NAME).read_text())
    (bundle / manifest.NAME).write_text(json.dumps(fields, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    output = command("inspect", bundle)
    assert f"This machine uses {HOST}." in output
    assert re.search(r"label_smooth.gradient +general +float32", output)


def test_the_order_of_a_manifest_s_keys_changes_nothing(bundle):
    before = command("inspect", bundle)
    (bundle / manifest.NAME).write_text(json.dumps(reordered(json.loads((bundle / manifest.NAME).read_text()))))
    assert command("inspect", bundle) == before


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\r")])
@pytest.mark.parametrize("is_old", [False, True], ids=["new", "0.1.0"])
def test_a_header_may_have_other_line_endings(tmp_path, without_jit, is_old, encoding, newline):
    bundle = shutil.copytree(ROOT / "tests/fixtures/0.1.0/bundle" if is_old else smoothing_bundle(), tmp_path / "b")
    (bundle / "tvmops.h").write_text(
        (bundle / "tvmops.h").read_text().replace(";\n", "; \n").rstrip(), encoding, newline=newline
    )
    assert "match their checksums" in command("inspect", bundle)
    if not is_old or host.family(HOST) == "x86-64":
        without_jit()
        tvmops.load_bundle(bundle)
        assert tvmops.label_smooth_grad(np.float32([2]), epsilon=0.5) == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mistyped", "mistyped does not exist"),
        ("tvmops.h", "tvmops.h is a file and not a folder"),
        (manifest.NAME, "expected the folder that holds it"),
        ("tvmops.h/more", "cannot be read: Not a directory"),
        (host.family(HOST), "is not a bundle: it has no manifest.json"),
    ],
)
def test_what_is_no_bundle_is_refused_with_its_cause(bundle, name, cause):
    assert cause in command("inspect", bundle / name, status=1)
    assert cause in command("verify", "--bundle", bundle / name, status=1)
    with pytest.raises(ValueError, match=cause):
        tvmops.load_bundle(bundle / name)


def test_verify_checks_just_what_a_bundle_holds(without_jit):
    bundle = bundle_of('{"call": "p_norm", "x": "float32[2]", "gradient": false}')
    count = sum(len(choices) for arch in BUILT for choices in manifest.read(bundle).kernels[arch].values())
    without_jit()
    output = command("verify", "--bundle", bundle)
    assert re.search(r"^p_norm +float32 .* ok$", output, re.MULTILINE)
    assert "p_norm_grad" not in output
    assert f"All {count} kernels are within their bounds" in output
    assert "it has p_norm in float32" in command("verify", "mul", "--bundle", bundle, status=1)
    assert "is a bundle for llvm" in command("verify", "--bundle", bundle, "--target", "cuda", status=2)
    with mock.patch.dict(os.environ, TVMOPS_BUNDLE=str(bundle)):
        assert "name it with --bundle" in command_here("verify", "mul", status=1)


def test_verify_runs_the_code_of_every_bucket_of_a_bundle(bundle):
    def add_a_wrong_bucket(fields):
        choices = fields["kernels"][HOST]["label_smooth.gradient.general.float32"]
        choices.insert(0, {**choices[-1], "bucket": [["product", 2**40, None]], "knobs": {"wrong": 1}})

    def adopt(entry, code, right=llvm.CPU.adopt):
        kernel = right(entry, code)
        return (lambda size, _, *rest: kernel(size, 0.5, *rest)) if "wrong" in code.choice.knobs else kernel

    rewrite(bundle, add_a_wrong_bucket)
    with mock.patch.object(llvm.CPU, "adopt", adopt):
        output = command_here("verify", "--bundle", bundle, status=1)
    assert re.search(r"^label_smooth +float32 .* ok\nlabel_smooth_grad +float32 .* FAILED$", output, re.MULTILINE)


def test_verify_reports_a_bundle_s_kernel_that_no_case_reaches(bundle):
    rewrite(bundle, lambda fields: fields["entries"].update({"label_smooth.gradient": "size:q"}))
    rewrite(bundle, lambda fields: fields["kernels"].update(riscv=fields["kernels"][HOST]))
    output = command_here("verify", "--bundle", bundle, status=1)
    assert "The code for riscv is left out" in output
    assert sorted(re.findall("No case reaches the kernel (.*)\\.", output)) == [
        f"label_smooth.gradient.general.float32 for {arch}" for arch in BUILT
    ]


def test_manifests_of_other_releases(bundle, without_jit):
    without_jit()
    rewrite(bundle, lambda fields: fields.update(tvmops="0.0.1", remark="a key that this release does not know"))
    rewrite(bundle, lambda fields: fields["entries"].update({"label_smooth.gradient": "size:q"}))
    tvmops.load_bundle(bundle)
    assert tvmops.label_smooth(np.float32([1, 0]), epsilon=0.5).tolist() == [0.75, 0.25]
    with pytest.raises(tvmops.Error, match=r"has it with the signature of tvmops 0\.0\.1"):
        tvmops.label_smooth_grad(np.float32([1, 0]))
    rewrite(bundle, lambda fields: fields["files"].update({"../other": hashlib.sha256().hexdigest()}))
    with pytest.raises(ValueError, match="names a file outside its folder"):
        tvmops.load_bundle(bundle)
    rewrite(bundle, lambda fields: fields.update(format=2))
    with pytest.raises(ValueError, match="format 2 is newer than this tvmops reads"):
        tvmops.load_bundle(bundle)


def test_a_bundle_that_is_built_again_is_loaded_again(bundle, without_jit):
    tvmops.load_bundle(bundle)
    command_here("compile", "label_smooth", "--dtype", "float64", "--arch", HOST, "-o", bundle)
    without_jit()
    assert tvmops.label_smooth_grad(np.float32([2]), epsilon=0.5) == 1
    tvmops.load_bundle(bundle)
    assert tvmops.label_smooth_grad(np.float64([2]), epsilon=0.5) == 1
    assert [path.name for path in bundle.parent.iterdir()] == [bundle.name]


@pytest.mark.parametrize("stage", [(compiling, "_compiled"), (os, "fsync"), (folder, "_exchange")], ids=lambda s: s[1])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(28, "No space left on device")], ids=["stop", "full"])
def test_a_build_that_fails_leaves_the_earlier_bundle(bundle, stage, failure):
    before = contents(bundle.parent)
    with mock.patch.object(*stage, side_effect=failure), mock.patch.object(toolchain, "link", return_value=b"new"):
        command_here("compile", "label_smooth", "--dtype", "float64", "--arch", HOST, "-o", bundle, status=1)
    assert contents(bundle.parent) == before


def test_folders_are_exchanged_without_the_system_s_help(bundle):
    with mock.patch("ctypes.CDLL", lambda _: None):
        folder.replace(bundle, {"a/b": b"new"})
    assert {str(path): data for path, data in contents(bundle.parent).items()} == {"my bundle/a/b": b"new"}


@pytest.mark.parametrize("other", ["notes.txt", f"{host.family(HOST)}/train.c", manifest.NAME])
def test_a_folder_that_holds_something_else_is_refused(bundle, other):
    (bundle / other).write_text('{"files": "mine"}')
    before = contents(bundle)
    assert "not part of a readable bundle" in command_here("compile", "-o", bundle, status=1)
    assert "is a file" in command_here("compile", "-o", bundle / other, status=1)
    assert contents(bundle) == before


@pytest.mark.parametrize(
    ("arguments", "text"),
    [("--arch znver44", "such as znver4"), ("--target cuda --arch sm_60", "sm_75 or later"), ("--arch sm_80", "LLVM")],
)
def test_an_unknown_architecture_is_refused(tmp_path, arguments, text):
    assert text in command_here("compile", *arguments.split(), "-o", tmp_path / "b", status=1)
    assert not (tmp_path / "b").exists()


def test_a_bad_setting_is_named(tmp_path):
    call = "import tvmops; tvmops.p_norm([1.0])"
    assert f"TVMOPS_BUNDLE: {tmp_path} is not a bundle" in python(call, check=False, TVMOPS_BUNDLE=tmp_path).stderr
    assert "TVMOPS_JIT is 'maybe'" in python(call, check=False, TVMOPS_JIT="maybe").stderr


@pytest.mark.exhaustive
def test_an_opencl_bundle(tmp_path, random, without_jit):
    require_opencl()
    command_here("compile", "label_smooth", "--target", "opencl", "--dtype", "float16", "-o", tmp_path / "b")
    without_jit()
    tvmops.load_bundle(tmp_path / "b")
    assert_accurate("label_smooth", Case((normal(random, 33, 71).astype(np.float16),), {}), "float16", "opencl")
    assert re.search(r"^layout.copy .* ok$", command_here("verify", "--bundle", tmp_path / "b"), re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(("card", "image"), [((7, 5), "sm_75"), ((8, 9), "sm_80"), ((12, 0), "compute_80")])
def test_a_cuda_bundle_serves_later_cards(tmp_path, random, without_jit, card, image):
    require_program("g++")
    command_here(
        "compile",
        "label_smooth",
        "--target",
        "cuda",
        "--dtype",
        "float32",
        "--arch",
        "sm_75,sm_80",
        "-o",
        tmp_path / "b",
    )
    emulator = Emulator(card)
    for form in selection.for_operators(["label_smooth"], ["float32"], "cuda"):
        whole = artifact.fetch(KernelSpec(*form, "cuda", image.replace("compute", "sm")))
        emulator.learn(whole.shipped(image.startswith("compute")).binary, whole.source, image)
    with emulator.installed():
        tvmops.load_bundle(tmp_path / "b")
        with mock.patch.object(artifact, "fetch", side_effect=AssertionError("compiled")):
            assert_accurate("label_smooth", Case((normal(random, 33, 71),), {}), target="cuda")


@pytest.mark.exhaustive
def test_the_kit_runs_in_an_empty_environment(tmp_path):
    require_opencl()
    only, release = ["--only", "label_smooth", "--dtype", "float32"], "{}.{}".format(*sys.version_info)
    pack = [ROOT / "tools/kit/pack.py", tmp_path / "kit.tar.xz", "--python", release, "--trials", "0"]
    subprocess.run([sys.executable, *pack, "--targets", "opencl", *only], check=True, capture_output=True)
    shutil.unpack_archive(tmp_path / "kit.tar.xz", tmp_path)
    venv.create(tmp_path / "venv", symlinks=True)
    # The machine's own OpenCL driver is PoCL here.
    (driver,) = importlib.metadata.distribution("pyopencl").locate_file("pyopencl/.libs").glob("libpocl*.so")
    (tmp_path / "pocl.icd").write_text(str(driver))
    check = [tmp_path / "venv/bin/python", tmp_path / "tvmops-kit/check.py", "--quick", *only]
    environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path), "PYTHONPATH": ""}
    done = subprocess.run(check, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report" / "report.txt").read_text()
    assert "apache-tvm      not installed" in report
    assert report.endswith("opencl doctor: ok\nopencl verify: ok\nopencl bench: ok\n")
    assert json.loads((tmp_path / "report" / "bench-opencl.json").read_text())["complete"]
