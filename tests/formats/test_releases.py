"""What each release stored still opens, and what it promised still holds. `tools/write_fixtures.py` adds a release."""

import gzip
import json
import platform
import runpy
from unittest import mock

import numpy as np
import pytest

import tvmops
from helpers import ROOT, assert_accurate, assert_close, command, normal, require_opencl
from tuning_helpers import own_logs  # noqa: F401
from tvmops.checks import suite
from tvmops.checks.suite import Case
from tvmops.formats import manifest, records, workloads
from tvmops.formats.artifact import Artifact
from tvmops.formats.spec import TARGETS
from tvmops.formats.workloads import Workload
from tvmops.runtime import bundles, cache, kernels, tuned
from tvmops.tracing import replay

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = sorted(path for path in FIXTURES.iterdir() if path.is_dir())
WITH_FORMULAS = [path for path in RELEASES if path.name != "0.1.0"]
interface = runpy.run_path(str(ROOT / "tools" / "write_fixtures.py"))["interface"]
pytestmark = pytest.mark.filterwarnings("error:tvmops")
on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the bundle is for x86-64 Linux"
)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def without_jit(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "_added", [])
    monkeypatch.setenv("TVMOPS_JIT", "0")
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "no cache"))
    monkeypatch.setattr(kernels, "missing", set())
    with mock.patch.dict(kernels.loaded, clear=True):
        yield


def stored(path):
    return [*map(json.loads, path.read_text().splitlines())]


def test_this_version_has_a_folder():
    assert FIXTURES / tvmops.__version__ in RELEASES


def test_a_folder_holds_only_what_is_opened_here(release):
    held_bundles = ("bundle", "bundle-cuda", "bundle-opencl", "bundle-training")
    names = {"workloads.jsonl", "tuning.jsonl", "p_norm.cu.gz", "interface.txt", *held_bundles}
    if release in WITH_FORMULAS:
        held_bundles += ("bundle-formulas",)
        names |= {"bundle-formulas", "formulas.jsonl", "own.py"}
    assert {path.name for path in release.iterdir()} == names
    for name in held_bundles:
        held = {str(path.relative_to(release / name)) for path in (release / name).rglob("*") if path.is_file()}
        assert held == {manifest.NAME, *manifest.read(release / name).files}
        assert f"built by tvmops {release.name}." in command("inspect", release / name)


def test_nothing_public_is_removed_or_changed(release):
    promised, now = (release / "interface.txt").read_text().splitlines(), set(interface())
    assert {fact.split()[0] for fact in promised} >= {"tvmops.p_norm", "$", "variable", "entry"}
    assert [fact for fact in promised if fact not in now] == []


@pytest.mark.parametrize(
    ("later", "is_allowed"),
    [
        (lambda x, p=2, q=1, *, new=0, axis=None: 0, True),
        (lambda x, p=2, *, axis=None, new: 0, False),
        (lambda x, q=1, p=2, *, axis=None: 0, False),
        (lambda x, p=3, *, axis=None: 0, False),
        (lambda x, p=2, *, dim=None: 0, False),
        (lambda x, *, p=2, axis=None: 0, False),
    ],
    ids=["added", "required", "moved", "default", "renamed", "keyword only"],
)
def test_the_interface_may_only_grow(monkeypatch, later, is_allowed):
    monkeypatch.setattr(tvmops, "p_norm", lambda x, p=2, *, axis=None: 0)
    before = set(interface())
    monkeypatch.setattr(tvmops, "p_norm", later)
    assert (before <= set(interface())) == is_allowed


@pytest.mark.parametrize("target", TARGETS)
def test_a_workload_file(release, target):
    found = workloads.read(release / "workloads.jsonl")
    for workload, fields in zip(found, stored(release / "workloads.jsonl"), strict=True):
        assert json.loads(workload.line()) == {**fields, "format": workloads.FORMAT}
        is_empty = any(0 in array.shape for v in workload.arguments.values() for array in workloads.arrays_in(v))
        assert replay.rehearse(workload, target) or is_empty


def test_a_tuning_log(release, tmp_path):
    log, lines = release / "tuning.jsonl", stored(release / "tuning.jsonl")
    found = records.read([log])
    for one, fields in zip(found, lines, strict=True):
        written = json.loads(one.line())
        assert all(written[key] == value for key, value in fields.items() if key != "format")
        launches = replay.rehearse(Workload.from_fields(one.workload), one.device.target)
        assert (one.kernel, one.sizes) in [(form.name, sizes) for form, sizes in launches]
    assert f"Added {len(lines)} records" in command("logs", "merge", log)
    shown = command("logs", "show", "--plot", tmp_path / "plot.svg")
    assert all(one.kernel in shown and one.device.model in shown for one in found)
    command("logs", "prune")
    assert records.read([tuned.own_log()]) == [one for one in found if one.outcome in records.VERDICTS] != []


@pytest.mark.parametrize(
    ("name", "target"), [pytest.param("bundle", "llvm", marks=on_x86_linux), ("bundle-opencl", "opencl")]
)
def test_a_bundle_gives_right_results(release, without_jit, random, name, target):
    if target == "opencl":
        require_opencl()
    with pytest.raises(tvmops.Error, match="no bundle is loaded"):
        tvmops.label_smooth(normal(random, 2, 2), target=target)
    tvmops.load_bundle(release / name)
    # The second lies in the bucket that has knobs of its own.
    for shape in ((9, 31), (1000, 101)):
        x = random.random(shape, np.float32)
        for prior in (None, x[0].copy(), x[0].astype(np.float64)):
            assert_accurate("label_smooth", Case((x, prior), {"epsilon": 0.25}), target=target)
    if target == "llvm":
        assert_accurate("mul", Case((normal(random, 67, 130), normal(random, 45, 130).T), {}))


def test_a_cuda_bundle_gives_right_results(release, without_jit, random, emulator):
    built = Artifact.from_bytes((release / "bundle-cuda/sm_80/p_norm.forward.2.float32.zip").read_bytes())
    emulator.learn(built.binary, gzip.decompress((release / "p_norm.cu.gz").read_bytes()).decode(), "sm_80")
    tvmops.load_bundle(release / "bundle-cuda")
    for shape, axis in (((70_001,), 0), ((9, 31), 1), ((300, 7), 0)):
        x = normal(random, *shape)
        assert_close(tvmops.p_norm(x, axis=axis, target="cuda"), np.linalg.norm(x.astype(float), axis=axis), 2e-6)


@on_x86_linux
@pytest.mark.parametrize("may_compile", ["0", "1"])
def test_a_bundle_serves_a_training_step_in_any_layout(release, without_jit, random, monkeypatch, may_compile):
    monkeypatch.setenv("TVMOPS_JIT", may_compile)
    tvmops.load_bundle(release / "bundle-training")
    memory = normal(random, 300, 700)
    for x in (memory.T, memory[:, ::2], memory[::-1]):
        exact = np.linalg.norm(x.astype(float), axis=1)
        assert_close(tvmops.p_norm(x, axis=1), exact)
        assert_close(tvmops.p_norm_grad(1.0, x, axis=1), x / exact[:, None])
        before = x.copy()
        assert_close(tvmops.clip_by_global_norm_([x], np.linalg.norm(exact) / 2), np.linalg.norm(exact))
        assert_close(x, before / 2)

    arrays = [memory[:9].copy(), memory[9:20].T.copy().T, memory[:, 0]]
    norm = np.linalg.norm(np.concatenate([one.ravel() for one in arrays]).astype(float))
    # Often enough for the list to be known.
    for halvings in range(20):
        assert_close(tvmops.clip_by_global_norm_(arrays, norm / 2 ** (halvings + 1)), norm / 2**halvings)

    x, w = suite.stored(memory[:, :256:2], "bfloat16"), suite.stored(normal(random, 128, 70), "bfloat16").T
    case = Case((np.repeat(x, 2, 1)[:, ::2], w, random.integers(0, 70, 300)), {"reduction": "mean"})
    assert_accurate("linear_cross_entropy", case, "bfloat16")
    assert not cache.entries()


@on_x86_linux
@pytest.mark.parametrize("release", WITH_FORMULAS, ids=lambda path: path.name)
def test_a_bundle_serves_formulas_and_a_head_s_statistics(release, without_jit, random):
    stored_norm = runpy.run_path(str(release / "own.py"))["stored_norm"]
    assert all(replay.rehearse(one, "llvm") for one in workloads.read(release / "formulas.jsonl"))
    tvmops.load_bundle(release / "bundle-formulas")
    x, w = normal(random, 33, 70), 1 + random.random(70, np.float32)
    scaled = x / np.sqrt(np.mean(np.square(x, dtype=float), 1, keepdims=True) + 1e-6)
    assert_close(stored_norm(x, w), scaled * w)
    assert_close(stored_norm.grad(np.sign(x), x, w)[1], abs(scaled).sum(0))
    assert_accurate("smooth_l1_loss", Case((x, normal(random, 33, 70)), {"reduction": "sum"}))
    head = x, normal(random, 45, 70) / 8, random.integers(0, 45, 33)
    assert_accurate("linear_token_stats", Case(head, {"outputs": ("log_probs", "entropy")}))
