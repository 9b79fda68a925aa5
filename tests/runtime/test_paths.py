"""A relative path is resolved once, so a later change of folder changes nothing."""

import os
import shutil

import pytest

from bundle_helpers import smoothing_bundle
from helpers import python
from tuning_helpers import own_logs, record, write  # noqa: F401
from tvmops.cli import common
from tvmops.compiler import toolchain
from tvmops.runtime import cache, tuned
from tvmops.workers import Worker


@pytest.fixture
def folders(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path, tmp_path / "run"


def test_variables_that_are_set_before_the_import(folders):
    start, run = folders
    shutil.copytree(smoothing_bundle(), start / "bundle")
    write(start / "logs" / "mine.jsonl", record({}))
    program = """
        import os, numpy as np
        before = dict(os.environ)
        import tvmops
        assert dict(os.environ) == before
        os.chdir("run")
        print(tvmops.label_smooth_grad(np.float32([2]), epsilon=0.5)[0])
        print(tvmops.runtime.cache.directory(), *tvmops.runtime.tuned.user_logs())
    """
    settings = {"BUNDLE": "bundle", "CACHE_DIR": "cache\r", "TUNING_LOGS": "logs:more", "RECORD": "calls", "JIT": 0}
    done = python(program, **{f"TVMOPS_{name}": value for name, value in settings.items()})
    assert done.stdout == f"1.0\n{start}/cache {start}/logs/mine.jsonl {start}/more\n"
    assert "label_smooth_grad" in (start / "calls").read_text()
    assert not list(run.iterdir())


def test_a_variable_that_is_set_later_is_resolved_when_it_is_first_seen(folders, monkeypatch):
    start, run = folders
    monkeypatch.setenv("TVMOPS_CACHE_DIR", "first")
    assert cache.directory() == start / "first"
    os.chdir(run)
    assert cache.directory() == start / "first"
    monkeypatch.setenv("TVMOPS_CACHE_DIR", "second")
    assert cache.directory() == run / "second"


def test_workers_that_start_after_a_change_of_folder(folders, monkeypatch):
    start, run = folders
    monkeypatch.setenv("TVMOPS_CACHE_DIR", "cache")
    monkeypatch.setenv("TVMOPS_TUNING_LOGS", "log")
    assert (cache.directory(), tuned.user_logs()) == (start / "cache", [start / "log"])
    os.chdir(run)
    worker = Worker()
    try:
        assert (worker.call(60, cache.directory), worker.call(60, tuned.user_logs)) == (
            start / "cache",
            [start / "log"],
        )
    finally:
        worker.stop()
    assert list(common.run_jobs(cache.directory, {"job": ()}, 1)) == [start / "cache"]


def test_a_compiler_that_is_named_by_a_relative_path(folders, monkeypatch):
    start, run = folders
    compiler = start / "my cc"
    compiler.write_text('#!/bin/sh\nprintf "%s" "$1" > library\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", "'./my cc' --mine")
    assert toolchain.link({}) == b"--mine"
    os.chdir(run)
    assert toolchain.link({}) == b"--mine"


def test_importing_in_a_folder_that_was_deleted(folders):
    start, run = folders
    program = "import os; os.chdir('run'); os.rmdir('../run'); import tvmops; print(tvmops.runtime.cache.directory())"
    assert python(program, TVMOPS_CACHE_DIR=start / "cache").stdout == f"{start}/cache\n"
    assert not run.exists()
