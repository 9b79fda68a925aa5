"""Tuning logs: which knobs calls take from them, and the commands that handle them."""

import json
import re
import zipfile

import numpy as np
import pytest

import tvmops
from bundle_helpers import command_here, reordered
from helpers import ROOT, command, loading, python
from tuning_helpers import CALL, KERNEL, own_logs, record, write  # noqa: F401
from tvmops import ops
from tvmops.formats import manifest, records
from tvmops.formats.spec import KernelSpec
from tvmops.runtime import host, tuned
from tvmops.tuning.batch import Batch

ONE, FOUR = {"map_vectors": 1}, {"map_vectors": 4}


def knobs_at(size=100_000):
    """The knobs of the kernel that a call of that size runs."""
    specs = []
    with loading(lambda spec: specs.append(spec) or {}):
        assert (tvmops.label_smooth_grad(np.full(size, 2, np.float32), epsilon=0.5) == 1).all()
    (spec,) = specs
    return dict(spec.knobs)


def test_tuned_knobs_serve_their_bucket_alone():
    write(tuned.own_log(), record(ONE), record(FOUR, size=10))
    assert [knobs_at(size) for size in (1, 65_535, 65_536, 2**21 - 1, 2**21)] == [FOUR, FOUR, ONE, ONE, {}]


def test_only_the_latest_adopted_knobs_count():
    write(tuned.own_log(), record(FOUR, day=2), record(ONE), record(ONE, "ok", day=3), record(ONE, "kept", day=3))
    assert knobs_at() == FOUR


def test_the_order_of_the_sources(tmp_path, monkeypatch):
    write(tuned.SHIPPED / "other.jsonl", record(ONE, arch="riscv"))
    write(tuned.own_log(), record(ONE, model="Another CPU"))
    assert knobs_at() == {}
    write(tuned.SHIPPED / "family.jsonl", record(ONE, model="Another CPU", day=9))
    assert knobs_at() == ONE
    write(tuned.SHIPPED / "same.jsonl", record(FOUR, day=5, threads=77))
    assert knobs_at() == FOUR
    monkeypatch.setenv("TVMOPS_TUNING_LOGS", str(write(tmp_path / "mine.jsonl", record({"map_vectors": 2}))))
    assert knobs_at() == {}


@pytest.mark.parametrize("base", ["x86-64-v4", "aarch64"])
def test_a_log_counts_on_the_same_level_with_bfloat16(base):
    write(tuned.own_log(), record(ONE, arch=base))
    form = next(form for form in ops.catalogue()["label_smooth"].entries[1].forms("llvm") if form.name == KERNEL)
    found = tuned.choices(form, "llvm", f"{base}-bf16", host.cpu_name(), tuned.declared_now)
    assert [dict(knobs) for _, knobs in found] == [ONE, {}]


def test_the_user_s_records_are_shown_first_and_apart():
    write(tuned.SHIPPED / "a.jsonl", record(FOUR, day=9, seconds=5e-6), record(FOUR, model="Another CPU"))
    write(tuned.own_log(), record(ONE, day=5))
    own, *shipped = command("logs", "show").split("Shipped: ")
    assert (own.startswith("Your logs: "), len(shipped)) == (True, 2)
    assert ("2.00×" in own, "4.00×" in own, "4.00×" in "".join(shipped)) == (True, False, True)


def test_knobs_that_do_not_fit_are_passed_over_and_kept():
    stale = [record({"map_vectors": 3}, day=2), record({"__import__('os')": 1}, day=3)]
    before = write(tuned.own_log(), record(ONE), *stale).read_text()
    assert knobs_at() == ONE
    command("logs", "prune")
    assert tuned.own_log().read_text() == before
    assert knobs_at() == ONE


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (record(FOUR, day=2).line()[:-9], "this is not JSON"),
        (record(FOUR, day=2).line().replace('"format": 1', '"format": 2'), "upgrade tvmops"),
        (record({"map_vectors": "4"}, day=2).line(), "expected whole numbers"),
        (record(FOUR, day=32).line(), '"date" is'),
        (record(FOUR, day=2, seconds=-1).line(), "expected a time above 0"),
        (record(FOUR, day=2, target="cpu").line(), "expected one of llvm"),
    ],
    ids=["torn", "newer", "text", "date", "time", "target"],
)
def test_a_bad_line_is_skipped_with_a_warning(line, cause):
    write(tuned.own_log(), line, record(ONE))
    with pytest.warns(RuntimeWarning, match=f"tuning.jsonl:1: .*{cause}"):
        assert knobs_at() == ONE


@pytest.mark.filterwarnings("error:tvmops")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_logs_as_people_save_them(encoding, newline):
    line = json.dumps(json.loads(record(ONE).line()), sort_keys=True)
    for word in ("adopted", "llvm", "map_vectors", "kernel", KERNEL):
        line = line.replace(word, word.upper())
    write(tuned.own_log()).write_text(f"# Mine\n\n  {line}\t\n\n", encoding, newline=newline)
    assert knobs_at() == ONE


def test_a_warm_process_takes_tuned_knobs_without_the_compiler():
    write(tuned.own_log(), record(ONE))
    assert knobs_at() == ONE
    program = """
        import sys, numpy, tvmops
        specify = tvmops.runtime.kernels.specify
        tvmops.runtime.kernels.specify = lambda *key: print(key[-1]) or specify(*key)
        tvmops.label_smooth_grad(numpy.ones(70_000, numpy.float32))
        assert "tvm" not in sys.modules
    """
    assert python(program, TVMOPS_TUNING_LOGS=tuned.own_log()).stdout == "(('map_vectors', 1),)\n"


def test_a_bundle_holds_tuned_knobs(tmp_path):
    write(tuned.own_log(), record(ONE, model="The machine that it is for"))
    command_here("compile", "label_smooth", "--dtype", "float32", "--arch", "native", "-o", tmp_path / "b")
    tuned_choice, default = manifest.read(tmp_path / "b").kernels[host.architectures()[-1]][KERNEL]
    assert (tuned_choice.bucket, tuned_choice.knobs, default.knobs) == ((("product", 2**16, 2**21),), ONE, {})
    program = "import numpy as n, tvmops; print({*map(float, tvmops.label_smooth_grad(n.full(99_999, 10, 'f')))})"
    assert python(program, TVMOPS_BUNDLE=tmp_path / "b", TVMOPS_JIT=0).stdout == "{9.0}\n"


def test_show_merge_and_prune(tmp_path):
    trials = [record(ONE, "ok"), record(FOUR, "crash", seconds=None), record(ONE, day=2)]
    newer = json.dumps({**json.loads(trials[0].line()), "format": 2})
    first, second = write(tmp_path / "a", *trials[:2]), write(tmp_path / "b", *trials[1:], record(FOUR, model="Other"))
    assert "Added 4 records" in command("logs", "merge", first, second)
    assert "Added 0 records" in command("logs", "merge", second)
    shown = command("logs", "show", "--plot", tmp_path / "plot.png")
    assert re.search(rf"{KERNEL} +100000 +adopted +2 +1 +20 µs +10 µs +2.00×", shown)
    assert "Other, llvm" in shown
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    tuned.own_log().write_text(f"# Mine\n{newer}\n{trials[0].line()[:-30]}\n{tuned.own_log().read_text()}")
    assert "Kept 2 records and dropped 3" in command("logs", "prune")
    assert tuned.own_log().read_text().splitlines()[:3] == ["# Mine", newer, trials[2].line()]


def test_a_record_is_the_same_with_its_keys_in_another_order(tmp_path):
    sizes, call = {"rows": 8, "depth": 30, "columns": 200}, {"call": "mul", "x": "float32[8, 30]", "p": 2.0}
    found = [record(ONE | {"map_depth": 8}, outcome)._replace(workload=call) for outcome in ("ok", "adopted")]
    found.append(record({}, "ok")._replace(kernel="mul.forward.general.float32", sizes=sizes))
    lines = [json.dumps(reordered(json.loads(one.line().replace("2.0}", "2}")))) for one in found]
    plain, other = write(tmp_path / "a", *found), write(tmp_path / "b", *lines)
    shown = command("logs", "show", plain).partition("From")[0]
    assert "8×30×200" in shown
    assert command("logs", "show", other).partition("From")[0] == shown
    assert command("logs", "show", other, plain).partition("From")[0] == shown
    assert "Added 3 records" in command("logs", "merge", plain, other)
    assert "Added 0 records" in command("logs", "merge", other, "-o", plain)
    both = write(tmp_path / "both", *found, *found, lines[0][:-20], *lines)
    assert "Kept 1 records and dropped 9" in command("logs", "prune", both)
    assert both.read_text() == f"{lines[1]}\n"


def test_a_batch_s_index_may_be_saved_in_other_ways(tmp_path):
    listed = {"declared": [], "current": [["map_vectors", 1], ["map_depth", 4]], "candidates": []}
    index = {"tvmops": tvmops.__version__, "target": "llvm", "arch": "x86-64", "workloads": [CALL]}
    text = json.dumps(reordered({**index, "tasks": {f"{KERNEL} 100000": listed}}), indent=2)
    with zipfile.ZipFile(tmp_path / "batch.zip", "w") as archive:
        archive.writestr("batch.json", text.replace("\n", "\r\n").encode("utf-8-sig"))
        archive.writestr(f"{KERNEL}/map_depth=4,map_vectors=1", b"code")
    batch = Batch(tmp_path / "batch.zip")
    (task,) = batch.tasks
    assert batch.build([(task.form, batch.current(task, ()))]) == [b"code"]


UNREADABLE = {
    "missing": (None, "No such file|does not exist"),
    "spread": (json.dumps(json.loads(record(ONE).line()), indent=1), "whole on a line of its own"),
    "newer": (record(ONE).line().replace('"format": 1', '"format": 2'), "upgrade tvmops"),
    "other": ("import torch", "something other than tuning records"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_log_that_cannot_be_read_stops_a_command_but_not_a_call(tmp_path, monkeypatch, kind):
    (text, cause), log = UNREADABLE[kind], tmp_path / "log"
    if text:
        write(log, text)
    monkeypatch.chdir(tmp_path)
    for action in ("show", "merge", "prune"):
        assert re.search(f"Error: {log}.*({cause})", command("logs", action, log, status=1))
    monkeypatch.setenv("TVMOPS_TUNING_LOGS", str(log))
    monkeypatch.setattr("tvmops.cli.doctor._trial", str)
    monkeypatch.setattr("tvmops.cli.doctor._compiler", str)
    export = "tune label_smooth --export batch.zip --arch native"
    for arguments in ("compile -o b", "verify", "bench", "tune label_smooth", export, "logs show", "doctor"):
        assert re.search(f"{log}.*({cause})", command(*arguments.split(), status=1)), arguments
    with pytest.warns(RuntimeWarning, match=f"goes on without a tuning log: .*({cause})"):
        assert knobs_at() == {}
    assert [path.name for path in tmp_path.iterdir()] == ["log"] * bool(text)


def test_a_log_whose_only_record_is_torn_can_be_added_to_but_not_read(tmp_path):
    torn, whole = write(tmp_path / "torn", record(ONE).line()[:-30]), write(tmp_path / "whole", record(ONE))
    assert "holds no record that can be read" in command("logs", "merge", torn, status=1)
    assert "Added 1 records" in command("logs", "merge", whole, "-o", torn)


@pytest.mark.parametrize("arguments", ["logs prune", "logs merge LOG -o", "tune label_smooth --log", "logs show"])
def test_a_file_that_is_no_log_is_left_alone(tmp_path, arguments):
    other, log = write(tmp_path / "calls.jsonl", '{"format": 1, "call": "mul"}'), write(tmp_path / "log", record(ONE))
    given = [log if word == "LOG" else word for word in arguments.split()]
    assert "something other than tuning records" in command(*given, other, status=1)
    assert other.read_text() == '{"format": 1, "call": "mul"}\n'


@pytest.mark.filterwarnings("error:tvmops skips")
@pytest.mark.parametrize("log", sorted((ROOT / "tuning_logs").glob("*.jsonl")), ids=lambda log: log.stem)
def test_a_shipped_log_holds_winners_that_fit(log):
    found = records.read([log])
    assert len({one.device._replace(arch=host.base(one.device.arch)) for one in found}) == 1
    assert len({(one.kernel, one.bucket) for one in found}) == len(found)
    target, _, arch, _ = found[0].device
    forms = {f.name: f for each in ops.catalogue().values() for entry in each.entries for f in entry.forms(target)}
    for one in found:
        assert one.outcome in records.VERDICTS
        assert tuned.fit(tuned.declared_now(KernelSpec(*forms[one.kernel], target, arch)), one.knobs) is not None
