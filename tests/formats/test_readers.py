"""Workload files, logs and manifests that are damaged or too large: each works, or gives an error that names it."""

import contextlib
import copy
import hashlib
import inspect
import json
import os
import re
import tracemalloc
import warnings
from unittest import mock

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmops
from helpers import ROOT, command, python
from tuning_helpers import CALL, calls, own_logs, record, write  # noqa: F401
from tvmops import dtypes, ops
from tvmops.aot import selection
from tvmops.cli import main
from tvmops.formats import buckets, jsonl, manifest, records, workloads
from tvmops.formats.workloads import Workload
from tvmops.runtime import bundles, host, tuned
from tvmops.tuning import logbook, search, setup, tasks

FIXTURES = ROOT / "tests" / "fixtures" / tvmops.__version__
WORKLOADS, RECORDS = (
    [*map(json.loads, (FIXTURES / name).read_text().splitlines())] for name in ("workloads.jsonl", "tuning.jsonl")
)
MANIFEST = json.loads((FIXTURES / "bundle" / manifest.NAME).read_text())
ESCAPES = "\x1b]0;title\x07[bold]$x^{$\ud800"

#: JSON that `json.dumps` would not write. Each stands in a value as its key.
RAW = {
    "@deep": "[" * 990 + "]" * 990,
    "@deeper": '{"a":' * 20_000 + "1" + "}" * 20_000,
    "@digits": "9" * 5000,
    "@huge": "1e999",
    "@twice": '{"size": 1, "Size": 2}',
}
WORDS = ["", "\0", ESCAPES, "../x", "/dev/zero", "a/../../b", ".", "inf", "nan", "sum", "cuda", "sm_80", "adopted"]
NUMBERS = [0, 1, -1, 2, 2**31, 2**63, -(2**63), 10**400, 0.5, 1e-320, 1e308, float("nan"), float("inf")]
arrays = st.builds(
    "{}{}{}".format,
    st.sampled_from(dtypes.ALL),
    st.lists(st.sampled_from([0, 1, 4, 6, 2**40]), max_size=3),
    st.sampled_from(["", ".T"]),
)
plain = st.sampled_from([None, True, False, *NUMBERS]) | st.sampled_from([*WORDS, *RAW]) | arrays
values = plain | st.lists(plain, max_size=3) | st.dictionaries(st.sampled_from(WORDS), plain, max_size=2)


def slots(value):
    """Each container within `value`, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@st.composite
def restructured(draw, samples, keys=WORDS):
    """One of `samples`, with a value or two replaced, removed, renamed or added."""
    fields = copy.deepcopy(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 2))):
        places = list(slots(fields))
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        change = draw(st.sampled_from(["replace", "replace", "remove", "rename", "add"]))
        if change == "remove":
            del holder[key]
        elif change == "replace" or isinstance(holder, list):
            holder[key] = copy.deepcopy(draw(values))
        else:
            holder[draw(st.sampled_from(keys))] = holder.pop(key) if change == "rename" else copy.deepcopy(draw(values))
    return fields


def dumped(fields):
    return re.sub('"(@[a-z]+)"', lambda match: RAW[match[1]], json.dumps(fields)).encode()


@st.composite
def damaged(draw, samples):
    """One of `samples` as bytes, with a stretch or two replaced."""
    data = dumped(draw(st.sampled_from(samples)))
    pieces = st.binary(max_size=4) | st.sampled_from([b"\xff\xfe", b"\0\0", b"\r", b"\n", b",", b'"', b"9", b"\\u"])
    for _ in range(draw(st.integers(1, 2))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(pieces) + data[start + draw(st.sampled_from([0, 1, 5, len(data)])) :]
    return data


def assert_plain(text):
    assert text.replace("\n", "").isprintable(), ascii(text)


@contextlib.contextmanager
def at_worst_refused(path):
    """The block may raise only a `tvmops.Error`, in plain text that names `path`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "tvmops (skips|goes on)")
            yield
    except tvmops.Error as error:
        assert str(path) in str(error)
        assert_plain(str(error))


def at_worst_refuses(path, *arguments):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0 or str(path) in result.output.partition("Error: ")[2], result.output
    assert_plain(result.output)


FUNCTIONS = [function for operator in ops.catalogue().values() for function in operator.functions]
PARAMETERS = sorted({name for function in FUNCTIONS for name in inspect.signature(function).parameters})


@st.composite
def any_call(draw):
    """A call of any function that is right, or right but for an argument or two."""
    function = draw(st.sampled_from(FUNCTIONS))
    parameters = inspect.signature(function).parameters
    usual = {"labels": "int64[4]", "grad_output": 1.0, "arrays": ["float32[4]"], "max_norm": 1}
    needed = {name: usual.get(name, "float32[4, 4]") for name, p in parameters.items() if p.default is p.empty}
    changes = st.dictionaries(st.sampled_from([*parameters, "calls"]), arrays | values, min_size=1, max_size=2)
    return {"call": function.__name__, **needed, **draw(changes)}


@settings(max_examples=500)
@given(
    (any_call() | restructured(WORKLOADS, [*WORDS, *PARAMETERS])).map(dumped) | damaged(WORKLOADS),
    st.sampled_from(["llvm", "cuda"]),
)
def test_any_workload_file(tmp_path, data, target):
    (path := tmp_path / "calls.jsonl").write_bytes(data)
    with at_worst_refused(path):
        (first, *_) = found = workloads.read(path)
        assert Workload.from_fields(jsonl.parse(first.line())).line() == first.line()
        assert selection.for_workloads(found, list(ops.catalogue()), dtypes.FLOATS, target)
        assert all(task.calls > 0 for task in setup.Wanted.checked((), (), [path], target, 0, 0).tasks)


@settings(max_examples=150)
@given(restructured(RECORDS[-2:]).map(dumped) | damaged(RECORDS[-2:]))
def test_any_log(tmp_path, data):
    intact = b"".join(dumped(fields) + b"\n" for fields in RECORDS[:2])
    (path := tmp_path / "log.jsonl").write_bytes(intact + data)
    (merged := tmp_path / "merged.jsonl").unlink(missing_ok=True)
    with at_worst_refused(path), mock.patch.dict(os.environ, TVMOPS_TUNING_LOGS=str(path)):
        assert len(found := records.read([path])) >= 2
        assert logbook.merge([path], merged) == len({one.line() for one in records.read([merged])}) >= 2
        tuned.forget()
        for task in tasks.find([Workload.from_fields(RECORDS[0]["workload"])], "llvm"):
            arch = RECORDS[0]["device"]["arch"]
            assert tuned.choices(task.form, "llvm", arch, "", tuned.declared_now, travels=True)[-1] == ((), ())
    at_worst_refuses(path, "logs", "show", path)
    at_worst_refuses(path, "logs", "prune", path)
    with at_worst_refused(path):
        assert {one.line() for one in records.read([path])} <= {one.line() for one in found}


def test_every_value_in_every_place_of_a_record(tmp_path):
    fields, lines = copy.deepcopy(RECORDS[-1]), []
    for holder, key in list(slots(fields)):
        before = holder[key]
        for holder[key] in (None, True, [], {}, *NUMBERS, *WORDS, *RAW):
            lines.append(dumped(fields))
        holder[key] = before
    (log := tmp_path / "log").write_bytes(b"\n".join(lines))
    for arguments in (("show", log), ("merge", log), ("prune", log), ("show",)):
        assert_plain(command("logs", *arguments))


@settings(max_examples=15)
@given(st.lists(restructured(RECORDS[:1]).map(dumped), min_size=8, max_size=8))
def test_a_search_learns_from_any_log(tmp_path, lines):
    (path := tmp_path / "log.jsonl").write_bytes(b"\n".join([*lines, *map(dumped, RECORDS * 2)]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tvmops skips")
        history = records.read([path])
    (task,) = tasks.find([Workload.from_fields(CALL)], "llvm")
    task.declared = tuple(tuned.Knob(name, 0, (0, 1)) for name in RECORDS[0]["knobs"])
    assert len(search.Search(task, 0).propose(2, history)) == 2


def signed(fields):
    """With the checksum that a faulty writer would give it."""
    fields.pop("checksum", None)
    with contextlib.suppress(ValueError, RecursionError):
        fields["checksum"] = manifest._checksum(json.loads(dumped(fields)))
    return dumped(fields)


@pytest.fixture
def bundle(tmp_path):
    for name in (*MANIFEST["files"], manifest.NAME):
        (tmp_path / "bundle" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "bundle" / name).write_bytes((FIXTURES / "bundle" / name).read_bytes())
    with mock.patch.object(bundles, "_added", []):
        yield tmp_path / "bundle"


@settings(max_examples=300)
@given(restructured([MANIFEST]).map(signed) | damaged([MANIFEST]))
def test_any_manifest(bundle, data):
    (bundle / manifest.NAME).write_bytes(data)
    at_worst_refuses(bundle, "inspect", bundle)
    with at_worst_refused(bundle):
        tvmops.load_bundle(bundle)
        for form in (form for entry in ops.catalogue()["label_smooth"].entries for form in entry.forms("llvm")):
            if choices := bundles.find(form, "llvm", host.architectures()):
                assert [code.function() for bucket, code in choices if buckets.holds(bucket, {"size": 100_000})]


@pytest.mark.parametrize("name", ["../other", "/etc/hostname", "x86-64/../../other", "a\0b", "", "."])
def test_a_manifest_reaches_nothing_outside_its_folder(bundle, name):
    (bundle.parent / "other").touch()
    files = {**MANIFEST["files"], name: hashlib.sha256().hexdigest()}
    (bundle / manifest.NAME).write_bytes(signed({**MANIFEST, "files": files}))
    assert f"{bundle / manifest.NAME}: names a file outside its folder" in command("inspect", bundle, status=1)


def test_a_bundle_s_file_that_never_ends_is_refused(bundle):
    (bundle / "tvmops.h").unlink()
    os.mkfifo(bundle / "tvmops.h")
    assert "tvmops.h is not a regular file" in command("inspect", bundle, status=1)


def test_a_manifest_s_bad_line_is_named(bundle):
    (bundle / manifest.NAME).write_text('{\n"kind": "tvmops bundle",\n}')
    assert re.search(r"manifest.json:[23]: is truncated or is not JSON", command("inspect", bundle, status=1))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (json.dumps(CALL, indent=2), "whole on a line of its own"),
        (json.dumps([CALL], indent=2), "no list around them"),
        (json.dumps(CALL) + ",", "no comma"),
        (json.dumps(CALL)[:-1] + ", }", "no comma"),
        (json.dumps(CALL)[:-9], "cut short"),
    ],
)
def test_a_common_slip_gets_its_own_advice(tmp_path, text, advice):
    with pytest.raises(tvmops.Error, match=f"calls:2: this is not JSON .*{advice}"):
        workloads.read(write(tmp_path / "calls", "# Mine", text))


def test_a_log_s_text_stays_text(tmp_path):
    log = write(tmp_path / "log", record({}, "ok", model=ESCAPES)._replace(kernel=ESCAPES))
    output = command("logs", "show", log, "--plot", tmp_path / "plot.svg")
    assert output.count(r"\x1b]0;title\x07[bold]$x^{$\ud800") == 2
    assert_plain(output)
    assert_plain((tmp_path / "plot.svg").read_text())


def test_a_date_without_a_zone_is_in_utc(tmp_path):
    log = write(tmp_path / "log", record({})._replace(date="1970-01-02 00:00"))
    program = f"import pathlib, tvmops; print(tvmops.formats.records.read([pathlib.Path({str(log)!r})])[0].time)"
    assert python(program, TZ="JST-9").stdout == "86400.0\n"


def test_a_log_may_come_through_a_pipe(tmp_path):
    source, sink = os.pipe()
    with os.fdopen(source, "rb"), os.fdopen(sink, "wb") as file:
        file.write(record({}).line().encode())
        file.close()
        assert "Added 1 records" in command("logs", "merge", f"/dev/fd/{source}", "-o", tmp_path / "log")


def test_pruning_keeps_what_it_cannot_read(tmp_path):
    spread = json.dumps(json.loads(record({}).line()), indent=0)
    winner = json.dumps(json.loads(record({})._replace(detail="a\u2028b").line()), ensure_ascii=False)
    log = write(tmp_path / "log", spread, record({}, "ok"), winner)
    assert "Kept 1 records and dropped 1" in command("logs", "prune", log)
    assert log.read_text() == f"{spread}\n{winner}\n"


@contextlib.contextmanager
def within_memory(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("read", "size", "cause"),
    [
        (workloads.read, jsonl.LARGEST_FILE + 1, " is too large; expected at most 256 MiB"),
        (workloads.read, jsonl.LARGEST_FILE, ":1: the line is too long"),
        (lambda path: records.read([path]), jsonl.LARGEST_FILE + 1, " is too large; expected at most 256 MiB"),
        (lambda path: manifest.read(path.parent), manifest.LARGEST + 1, " is too large; expected at most 16 MiB"),
    ],
    ids=["workloads", "line", "log", "manifest"],
)
def test_a_file_beyond_the_limits_is_not_read(tmp_path, read, size, cause):
    with (path := tmp_path / manifest.NAME).open("wb") as file:
        file.write(b"{} x")
        file.truncate(size)
    with within_memory(8 << 20), pytest.raises(tvmops.Error, match=f"{path}{cause}"):
        read(path)


def test_a_log_is_read_on_after_a_line_that_is_too_long(tmp_path):
    log = write(tmp_path / "log", "x" * (3 * jsonl.LONGEST_LINE), "[]", record({}))
    with pytest.warns(RuntimeWarning, match="and 1 more: .*log:1: the line is too long"):
        assert records.read([log]) == [record({})]
    assert "delete that line first" in command("logs", "prune", log, status=1)


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ([f"float32{[1] * 33}"], "has 33 axes"),
        ([f"float32[{2**36 + 1}]"], "is too large"),
        ([f"float32[{2**35}]"] * 3, "is too large"),
        (["float32[1]"] * (2**15 + 1), "has 32,769 items"),
    ],
)
def test_a_workload_beyond_the_limits(tmp_path, listed, cause):
    with pytest.raises(tvmops.Error, match=f"calls:1: arrays {cause}"):
        workloads.read(write(tmp_path / "calls", json.dumps({"call": "global_norm", "arrays": listed})))


def test_real_workloads_are_within_the_limits(tmp_path):
    long = {"call": "p_norm", "x": f"float16[{2**31 + 1}]", "gradient": False}
    many = {"call": "global_norm", "arrays": [f"bfloat16[{size}]" for size in range(1, 1001)]}
    most = {"call": "global_norm", "arrays": ["bfloat16[1024, 2048]"] * workloads.MOST_ARRAYS}
    found = workloads.read(write(tmp_path / "calls", *map(json.dumps, (long, many, most))))
    assert len(found[2].arguments["arrays"]) == workloads.MOST_ARRAYS
    sizes = selection.for_workloads(found[:2], ["p_norm", "global_norm"], dtypes.FLOATS, "llvm").values()
    assert {2**31 + 1, 1000} <= {launch.get("length") for launches in sizes for launch in launches or ()}


def test_no_parameter_has_the_name_of_a_workload_s_own_key():
    assert set(workloads.OWN_KEYS).isdisjoint(PARAMETERS)


def test_only_what_can_be_read_is_recorded(tmp_path):
    program = """
        import fractions, numpy as np, tvmops
        tvmops.label_smooth_grad(np.ones((0, 2**40), np.float32))
        tvmops.label_smooth_grad(np.ones(2, np.float32), epsilon=fractions.Fraction(1, 4))
    """
    assert "a call is left out" in python(program, TVMOPS_RECORD=tmp_path / "calls").stderr
    assert [workload.arguments["epsilon"] for workload in workloads.read(tmp_path / "calls")] == [0.25]


def test_a_log_never_outgrows_its_reader(tmp_path, monkeypatch):
    log = write(tmp_path / "log", record({}))
    monkeypatch.setattr(jsonl, "LARGEST_FILE", 2 * log.stat().st_size)
    logbook.append(log, [record({}, day=2).line()])
    with pytest.raises(tvmops.Error, match=r"log is full.*tvmops logs prune"):
        logbook.append(log, [record({}, day=3).line()])
    assert len(records.read([log])) == 2
    assert "Kept 1 records and dropped 1" in command("logs", "prune", log)


def test_a_full_disk_leaves_no_cut_line(calls):  # noqa: F811
    before = calls.read_text()
    program = f"""
        import resource, numpy as np, tvmops
        with tvmops.runtime.kernels.intercepted(tvmops.runtime.kernels.usual):
            tvmops.label_smooth_grad(np.ones(2, np.float32))
        resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) + 20},) * 2)
        tvmops.label_smooth_grad(np.ones(2, np.float32))
    """
    assert "cannot be written" in python(program, TVMOPS_RECORD=calls, PYTHONDONTWRITEBYTECODE=1).stderr
    assert calls.read_text() == before
