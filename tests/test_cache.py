"""Kernels are compiled once, stored safely, and found again without the compiler."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tvmops
from helpers import ROOT, loading, normal, python
from tvmops.compiler import toolchain
from tvmops.runtime import cache

CALL = """
import sys, tvmops
assert tvmops.label_smooth_grad([2.0], epsilon=0.5) == 1
print("tvm" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "a cache's; $folder"
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(path))
    return path


def test_a_second_process_never_imports_tvm_and_damage_is_a_miss(folder):
    assert python(CALL).stdout == "True\n"
    assert python(CALL + "assert not {'tvm_ffi', 'torch'} & set(sys.modules)").stdout == "False\n"
    for library in folder.glob("kernels/*/*.so"):
        library.write_bytes(library.read_bytes()[:3000])
    assert python(CALL).stdout == "True\n"
    assert python(CALL).stdout == "False\n"


def test_of_several_processes_one_compiles(folder):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(lambda _: python(CALL).stdout, range(3))) == ["False\n", "False\n", "True\n"]


def test_new_shapes_are_not_compiled_again(random):
    specs = []
    with loading(lambda spec: specs.append(spec) or {}):
        for rows, classes in random.integers(1, 300, (200, 2)):
            x, labels = normal(random, rows, classes), random.integers(0, classes + 1, rows)
            tvmops.sigmoid_focal_loss(x, labels, label_kind="class")
            tvmops.p_norm(x, axis=int(rows % 2))
            tvmops.mul(x, x.T)
    assert [spec.entry.operator for spec in specs] == ["sigmoid_focal_loss", "p_norm", "mul"]


def test_the_key_covers_the_spec_and_the_versions(folder, monkeypatch):
    def fetch(identity, text):
        return cache.fetch("name", identity, lambda: text, Path.read_bytes)

    assert [fetch(1, b"a"), fetch(1, b"b"), fetch(2, b"c")] == [b"a", b"a", b"c"]
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    monkeypatch.setattr(cache, "_fingerprint", cache._fingerprint.__wrapped__)
    assert fetch(1, b"d") == b"d"


def test_the_architecture_and_the_knobs_name_different_libraries(folder):
    for knobs in ((), (("map_vectors", 1),)):
        with loading(lambda _, knobs=knobs: {"knobs": knobs}):
            tvmops.label_smooth_grad([1.0])
    names = [entry.name for entry in cache.entries() if entry.name != "launcher"]
    assert len(names) == 2
    assert names[0].endswith(tvmops.runtime.host.architectures()[-1])


@pytest.mark.parametrize("file", ["computes/mul.py", "schedules/cpu/map.py", "compiler/llvm.py", "runtime/launcher.c"])
def test_the_key_covers_the_sources(tmp_path, file):
    package = shutil.copytree(ROOT / "tvmops", tmp_path / "tvmops", ignore=shutil.ignore_patterns("__pycache__"))
    assert cache.source_digest(package) == cache.source_digest(ROOT / "tvmops")
    (package / file).write_text((package / file).read_text() + "\n")
    assert cache.source_digest(package) != cache.source_digest(ROOT / "tvmops")


def test_an_interrupted_write_leaves_nothing_to_load(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt)
        cache.fetch("name", 1, lambda: b"a", Path.read_bytes)
    assert {path.name for path in folder.glob("kernels/*/*")} <= {"lock"}
    assert cache.fetch("name", 1, lambda: b"b", Path.read_bytes) == b"b"


def test_a_cache_that_cannot_be_written_warns_and_works(folder):
    folder.write_text("a file")
    with loading(lambda _: {}), pytest.warns(RuntimeWarning, match="set TVMOPS_CACHE_DIR"):
        assert tvmops.label_smooth_grad([2.0], epsilon=0.5) == 1
    assert folder.read_text() == "a file"


def test_without_a_compiler_the_extra_is_named(folder, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CC", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with loading(lambda _: {}), pytest.raises(tvmops.Error, match=r"needs a C compiler.*tvmops\[toolchain\]"):
        tvmops.label_smooth_grad([2.0])


def test_the_extra_stands_in_for_a_compiler(folder):
    source = """
    import numpy as np, tvmops
    assert tvmops.p_norm(np.ones(2**20, np.float16)) == 1024
    """
    python(source, PATH="", CC="")


def test_a_broken_compiler_is_passed_over(monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert toolchain.link({"trial.c": "int value;"})
    with pytest.raises(tvmops.Error, match="could link"):
        toolchain.link({"trial.c": "not C"})


def test_importing_leaves_no_trace(folder, tmp_path):
    source = """
    import os, sys, numpy
    before = dict(os.environ)
    import tvmops
    assert dict(os.environ) == before
    assert not {"tvm", "tvm_ffi", "torch", "click", "rich"} & set(sys.modules)
    """
    python(source, HOME=tmp_path)
    assert not list(tmp_path.iterdir())


def test_other_tvm_code_does_not_see_the_compiler(folder):
    import tvm

    passes = []

    @tvm.instrument.pass_instrument
    class Watch:
        def run_before_pass(self, module, info):
            passes.append(info.name)

    with tvm.transform.PassContext(instruments=[Watch()]), loading(lambda _: {}):
        assert np.array_equal(tvmops.label_smooth_grad([2.0], epsilon=0.5), [1])
    assert not passes
