"""tvmops as Windows's Python runs it under Wine: ``make test-windows``."""

import platform
import subprocess

import pytest

import wine
from helpers import ROOT, command, require_program
from tvmops import system
from tvmops.compiler import toolchain
from tvmops.runtime import host

pytestmark = [pytest.mark.exhaustive, pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")]
CACHE = {"TVMOPS_CACHE_DIR": wine.path(wine.FOLDER / "cache")}


@pytest.fixture(autouse=True)
def programs():
    for name in wine.PROGRAMS:
        require_program(name)


def run(*arguments, **settings):
    done = wine.run(*arguments, settings=settings)
    assert done.returncode == 0, done.stdout
    return done.stdout


def desktop_tests(*options):
    tests = wine.path(ROOT / "tests/systems/test_desktop.py")
    return run(wine.PYTHON, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", tests, *options)


def verified_without_compiling(bundle):
    settings = {"TVMOPS_JIT": "0", "TVMOPS_CACHE_DIR": wine.path(bundle.with_name("cache"))}
    output = run(wine.PYTHON, "-m", "tvmops", "verify", "--bundle", wine.path(bundle), **settings)
    return "kernels are within their bounds" in output and not bundle.with_name("cache").exists()


def test_smoke_of_compiling():
    assert "1 passed" in desktop_tests("-k", "cold")


def test_smoke_of_a_bundle_from_linux(tmp_path):
    # The oldest architecture converts float16 in software.
    chosen = ["label_smooth", "--dtype", "float16", "--arch", "x86-64,native"]
    command("compile", *chosen, "--system", "windows", "-o", tmp_path / "bundle")
    assert verified_without_compiling(tmp_path / "bundle")


def test_what_a_user_does():
    assert "skipped" not in desktop_tests("-k", "not cold")


def test_every_float32_kernel():
    assert "kernels are within their bounds" in run(wine.PYTHON, "-m", "tvmops", "verify", "--dtype=float32", **CACHE)


def test_a_bundle_of_every_type_from_linux(tmp_path):
    chosen = ["mul", "softmax_cross_entropy", "--arch", "x86-64,native"]
    command("compile", *chosen, "--system", "windows", "-o", tmp_path / "bundle")
    assert verified_without_compiling(tmp_path / "bundle")


def test_a_batch_from_linux(tmp_path):
    batch, log = tmp_path / "batch", tmp_path / "log.jsonl"
    chosen = ["label_smooth", "--dtype", "float32", "--trials", 2, "--arch", "native"]
    command("tune", *chosen, "--export", batch, "--system", "windows")
    run(wine.PYTHON, "-m", "tvmops", "measure", wine.path(batch), "--log", wine.path(log))
    assert log.read_text().count('"outcome": "ok"') == 2


def test_the_c_example_prints_what_it_does_on_linux(tmp_path):
    outputs, calls = [], ROOT / "tests/aot/train.jsonl"
    for each in (system.LINUX, system.WINDOWS):
        library = tmp_path / each.name / "x86-64"
        command("compile", "--workloads", calls, "--arch", "native", "--system", each.name, "-o", library.parent)
        flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", library / "tvmops.pc"], text=True).split()
        compiler, program = toolchain.require(system=each)[0], library / "train.exe"
        subprocess.run([*compiler, "-O2", ROOT / "examples/c/train.c", *flags, "-o", program], check=True)
        outputs.append(run(program) if each == system.WINDOWS else subprocess.check_output([program], text=True))
    assert outputs[0] == outputs[1]
    assert f"the kernels of {host.architectures()[-1]}\nstep  0" in outputs[1]
