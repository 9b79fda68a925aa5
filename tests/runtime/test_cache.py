"""Kernels are compiled once, stored safely, and found again without the compiler."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import tvmops
from helpers import ROOT, loading, normal, python
from tvmops.compiler import toolchain
from tvmops.runtime import cache, llvm

# TVM takes seconds longer to import where it finds PyTorch.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None"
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
    assert python(WITHOUT_TORCH + CALL).stdout == "True\n"
    assert python(CALL + "assert not {'tvm_ffi', 'torch'} & set(sys.modules)").stdout == "False\n"
    for file in folder.glob("kernels/*/*"):
        os.truncate(file, file.stat().st_size // 2)
    repaired = python(WITHOUT_TORCH + CALL)
    assert (repaired.stdout, repaired.stderr) == ("True\n", "")
    assert python(CALL).stdout == "False\n"


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def open_files(process):
    found = set()
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(link.readlink())
    return found


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_of_eight_processes_one_compiles_and_another_takes_over_when_it_is_killed(folder, tmp_path):
    # This compiler notes its callers, and never returns to the first that links a kernel.
    (tmp_path / "cc").write_text(f"""
        case "$*" in *kernels.o*) part=kernel;; *) part=launcher;; esac
        echo $PPID >> "$NOTES/$part"
        [ $part = kernel ] && mkdir "$NOTES/stuck" && exec sleep 600
        exec {shlex.join(toolchain.require()[0])} "$@"
    """)
    environment = {**os.environ, "CC": shlex.join(["sh", str(tmp_path / "cc")])}
    environment |= {"NOTES": str(tmp_path), "TMPDIR": str(tmp_path)}
    source = f"{WITHOUT_TORCH}\nimport tvmops; tvmops.runtime.cache._LOCK_SECONDS = 600{CALL}"

    def callers(part):
        return [int(line) for line in (tmp_path / part).read_text().split()]

    def end(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with contextlib.ExitStack() as stack:
        processes = {}
        for _ in range(8):
            process = subprocess.Popen(
                [sys.executable, "-c", source],
                env=environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
            processes[process.pid] = stack.enter_context(process)
            stack.callback(end, process)
        wait_until((tmp_path / "stuck").exists)
        victim = processes.pop(callers("kernel")[0])
        (lock,) = (path for path in open_files(victim) if path.name == "lock")
        wait_until(lambda: all(lock in open_files(process) for process in processes.values()))
        victim.kill()
        outcomes = [(process.communicate(timeout=300)[1], process.returncode) for process in processes.values()]
    assert outcomes == [(b"", 0)] * 7
    assert (len(callers("launcher")), len(callers("kernel"))) == (1, 2)


def test_a_child_does_not_keep_the_lock_of_a_parent_that_was_killed(folder):
    source = """
    import os, signal
    from pathlib import Path
    from tvmops.runtime import cache, llvm
    cache._LOCK_SECONDS = 600
    def fork_and_die():
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        signal.alarm(100)
        print(cache.fetch("name", 1, lambda: b"child", Path.read_bytes), flush=True)
        os._exit(0)
    cache.fetch("name", 1, fork_and_die, Path.read_bytes)
    """
    assert python(source, check=False).stdout == "b'child'\n"


def test_a_process_that_is_stuck_does_not_stop_the_others(folder):
    source = """
    from pathlib import Path
    from tvmops.runtime import cache, llvm
    cache._LOCK_SECONDS = 0.1
    print(cache.fetch("name", 1, lambda: b"other", Path.read_bytes))
    """
    assert cache.fetch("name", 1, lambda: python(source).stdout.encode(), Path.read_bytes) == b"b'other'\n"


ON_A_SMALL_DISK = """
import errno, os, subprocess, tempfile, warnings, numpy as np, tvmops
from pathlib import Path
disk = Path(os.environ["DISK"])
def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)
def refusal(folder, size):
    try:
        (folder / "filler").write_bytes(bytes(size))
    except OSError as error:
        return errno.errorcode[error.errno]
def fill(folder):
    assert refusal(folder, 17 << 20) == "ENOSPC"
mount("-t", "tmpfs", "-o", "size=16m", "tmpfs", disk)
warnings.simplefilter("always")
assert tvmops.label_smooth_grad([2.0], epsilon=0.5) == 1
"""


def on_a_small_disk(disk, source, **environment):
    """Run `source` with a warm cache on a file system that only its process sees. Modes would not stop root."""
    private = ["unshare", "--map-root-user", "--mount"]
    trial = [*private, "mount", "-t", "tmpfs", "tmpfs", disk]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    environment = {**os.environ, "DISK": disk, "TVMOPS_CACHE_DIR": disk / "cache", **environment}
    command = [*private, sys.executable, "-c", WITHOUT_TORCH + ON_A_SMALL_DISK + source]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("damage", "holds_temporary_files"),
    [
        ('mount("-o", "remount,bind,ro", disk); assert refusal(disk, 1) == "EROFS"', False),
        pytest.param("fill(disk)", False, marks=pytest.mark.slow),
        pytest.param("fill(disk)", True, marks=pytest.mark.slow),
    ],
    ids=["read-only", "full", "full, with the temporary folder"],
)
def test_a_cache_that_stops_taking_files_serves_what_it_has_and_warns_once(tmp_path, damage, holds_temporary_files):
    source = f"""
{damage}
tvmops.runtime.kernels.forget()
with warnings.catch_warnings(action="error"):
    assert tvmops.label_smooth_grad([4.0], epsilon=0.5) == 2
for dtype in ("float32", "float16"):
    assert tvmops.label_smooth_grad(np.array([6], dtype), epsilon=0.5) == 3
assert not list(disk.rglob("*.partial"))
"""
    done = on_a_small_disk(tmp_path, source, **({"TMPDIR": tmp_path} if holds_temporary_files else {}))
    assert done.stderr.count("Warning: ") == done.stderr.count("set TVMOPS_CACHE_DIR") == 1


@pytest.mark.slow
def test_with_no_room_anywhere_a_call_raises_and_a_later_one_works(tmp_path):
    source = """
mount("--bind", disk, "/dev/shm")
fill(disk)
try:
    tvmops.label_smooth_grad(np.float32([6]))
except tvmops.Error as error:
    print(error)
(disk / "filler").unlink()
assert tvmops.label_smooth_grad(np.float32([6]), epsilon=0.5) == 3
"""
    assert "set TMPDIR" in on_a_small_disk(tmp_path, source, TMPDIR=tmp_path).stdout


def test_kernels_outlive_a_deleted_cache_which_then_fills_again(folder):
    with loading(lambda _: {}), warnings.catch_warnings(action="error"):
        assert tvmops.label_smooth_grad([2.0], epsilon=0.5) == 1
        shutil.rmtree(folder)
        assert tvmops.label_smooth_grad([4.0], epsilon=0.5) == 2
        assert not folder.exists()
        assert tvmops.label_smooth_grad(np.float32([6]), epsilon=0.5) == 3
    assert any("float32" in entry.name for entry in cache.entries())


@pytest.mark.parametrize("step", ["open", "replace", "read_bytes"])
def test_a_cache_that_is_deleted_at_any_step_still_gets_its_entry(folder, monkeypatch, step):
    usual, deleted = getattr(Path, step), []

    def after_deleting(path, *arguments, **options):
        if folder in path.parents and not deleted:
            deleted.append(shutil.rmtree(folder))
        return usual(path, *arguments, **options)

    monkeypatch.setattr(Path, step, after_deleting)
    with warnings.catch_warnings(action="error"):
        assert cache.fetch("name", 1, lambda: b"a", Path.read_bytes) == b"a"
    assert deleted
    assert cache.find("name", 1, Path.read_bytes) == b"a"


def test_a_file_that_cannot_be_read_does_not_hide_a_good_one(folder, monkeypatch):
    good = cache.fetch("name", 1, lambda: b"a", lambda path: path)
    good.with_name("0.so").mkdir()
    glob = Path.glob
    monkeypatch.setattr(Path, "glob", lambda *arguments: sorted(glob(*arguments)))
    assert cache.find("name", 1, Path.read_bytes) == b"a"


def test_new_shapes_are_not_compiled_again(random, monkeypatch):
    # A tuned bucket has a kernel of its own, and which are tuned depends on the CPU.
    monkeypatch.setattr("tvmops.runtime.tuned._ranked", lambda *_: [])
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


@pytest.mark.parametrize(
    "file", ["ops/mul.py", "lang/field.py", "schedules/cpu/map.py", "compiler/llvm.py", "formats/plan.py"]
)
def test_the_key_covers_the_sources(tmp_path, file):
    package = shutil.copytree(ROOT / "tvmops", tmp_path / "tvmops", ignore=shutil.ignore_patterns("__pycache__"))
    assert cache.source_digest(package) == cache.source_digest(ROOT / "tvmops")
    (package / file).write_text((package / file).read_text() + "\n")
    assert cache.source_digest(package) != cache.source_digest(ROOT / "tvmops")


def test_the_launcher_s_key_covers_its_source(folder, tmp_path, monkeypatch):
    llvm.launcher.__wrapped__()
    changed = tmp_path / "launcher.c"
    changed.write_text(llvm.LAUNCHER_SOURCE.read_text() + "\n")
    monkeypatch.setattr(llvm, "LAUNCHER_SOURCE", changed)
    llvm.launcher.__wrapped__()
    assert [entry.name for entry in cache.entries()] == ["launcher"] * 2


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


@pytest.mark.parametrize("home", [{}, pytest.param({"HOME": "", "XDG_CACHE_HOME": ""}, marks=pytest.mark.slow)])
def test_the_extra_stands_in_for_a_compiler(folder, home):
    source = f"""
    {WITHOUT_TORCH}
    import os, numpy as np, tvmops
    for name in {list(home)}:
        del os.environ[name]
    assert tvmops.p_norm(np.ones(2**20, np.float16)) == 1024
    """
    python(source, PATH="", CC="", **home)


@pytest.mark.parametrize("content", ["#!/bin/sh\nexit 1", "not a program"])
def test_a_broken_compiler_is_passed_over(monkeypatch, tmp_path, content):
    (tmp_path / "cc").write_text(content)
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("CC", shlex.quote(str(tmp_path / "cc")))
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


@pytest.mark.parametrize("handler", ["signal.default_int_handler", "lambda *_: sys.exit(3)"])
def test_a_signal_during_the_import_of_tvm_is_raised_and_breaks_nothing(folder, handler):
    source = f"""
    {WITHOUT_TORCH}
    import itertools, os, signal, tvmops
    signal.signal(signal.SIGTERM, {handler})
    count = itertools.count()
    def interrupt(event, arguments):
        if event == "import" and arguments[0].startswith("tvm.") and next(count) == 30:
            os.kill(os.getpid(), signal.SIGTERM)
    sys.addaudithook(interrupt)
    try:
        tvmops.label_smooth_grad([2.0])
    except (KeyboardInterrupt, SystemExit):
        print(tvmops.label_smooth_grad([2.0], epsilon=0.5))
    """
    assert python(source).stdout == "[1.]\n"
