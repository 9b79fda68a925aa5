"""Workload files: recording them, reading them, and building from them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bundle_helpers import BUILT, HOST, command_here, reordered
from helpers import ROOT, command, python
from tvmops.arrays import device
from tvmops.formats import manifest, workloads
from tvmops.formats.workloads import Shaped, Workload
from tvmops.runtime import host, places
from tvmops.tracing import replay
from tvmops.tracing.recording import SIMILAR_SHAPES

TRAINING = """
import numpy as np, torch, tvmops
weights = torch.ones(7, 5, requires_grad=True)
for step in range(3):
    with torch.autocast("cpu", torch.bfloat16):
        logits = tvmops.mul(torch.ones(4, 5), weights.T)
    loss = tvmops.sigmoid_focal_loss(logits.float(), [0, 1, 2, 7], reduction="sum", normalizer=step + 1)
    loss.backward(torch.tensor(3.0), retain_graph=True)
    loss.backward()
    tvmops.p_norm(np.ones((2, 3, 4), np.float16), np.inf, axis=(0, 2), out=np.empty(3, np.float16))
    tvmops.clip_by_global_norm_((one.grad for one in [weights]), 1e9)
print(weights.grad.sum().item())
"""


def test_names_and_dicts_are_recorded_and_read_in_any_case(tmp_path):
    source = """
    import numpy as np, tvmops
    x, outputs = np.ones((2, 3), np.float32), ["entropy", "argmax"]
    upstream = {"entropy": x[0, :2], "log_probs": 2, "logsumexp": None}
    tvmops.linear_token_stats_grad(upstream, x, x, [0, 1], outputs=outputs)
    """
    python(source, TVMOPS_RECORD=(calls := tmp_path / "calls.jsonl"))
    fields, (recorded,) = json.loads(calls.read_text()), workloads.read(calls)
    assert (fields["grad_output"], fields["outputs"]) == (
        {"entropy": "float32[2]", "log_probs": 2},
        ["entropy", "argmax"],
    )
    calls.write_text(calls.read_text().upper().replace("FALSE", "false"))
    assert workloads.read(calls) == [recorded]
    assert "linear_token_stats.slopes" in {form.entry.name for form, _ in replay.rehearse(recorded, "llvm")}


@pytest.mark.slow
def test_a_program_runs_from_a_bundle_of_just_its_calls(tmp_path):
    calls, bundle = tmp_path / "new folder" / "calls.jsonl", tmp_path / "bundle"
    result = python(TRAINING, TVMOPS_RECORD=calls).stdout
    focal = {"logits": "float32[4, 7]", "labels": "int64[4]", "reduction": "sum", "normalizer": 1}
    assert [*map(json.loads, calls.read_text().splitlines())] == [
        {"format": 1, "call": "mul", "x": "bfloat16[4, 5]", "y": "bfloat16[7, 5].T", "gradient": True},
        {"format": 1, "call": "sigmoid_focal_loss", **focal, "gradient": True},
        {"format": 1, "call": "p_norm", "x": "float16[2, 3, 4]", "p": "inf", "axis": [0, 2], "gradient": False},
        {"format": 1, "call": "clip_by_global_norm_", "arrays": ["float32[7, 5]"], "max_norm": 1e9, "gradient": False},
    ]
    command_here("compile", "--workloads", calls, "--arch", HOST, "-o", bundle)
    held = manifest.read(bundle).kernels
    assert sorted(held) == BUILT
    assert {name for name in held[HOST] if not name.startswith("layout.")} == {
        "mul.forward.general.bfloat16",
        *(f"sigmoid_focal_loss.{step}.class-plain-square.float32" for step in ("forward", "gradient", "both")),
        "sigmoid_focal_loss.rescale.general.float32",
        "p_norm.forward.extreme.float16",
        "p_norm.forward.extreme.float64",
        "p_norm.settle.general.float16",
        *("p_norm.forward.2.float32", "p_norm.forward.2.float64", "p_norm.settle.general.float32"),
        "clip_by_global_norm_.scale.general.float32",
    }
    assert python(TRAINING, TVMOPS_BUNDLE=bundle, TVMOPS_JIT=0, TVMOPS_CACHE_DIR=tmp_path / "none").stdout == result


def test_many_processes_record_each_call_once(tmp_path):
    calls = tmp_path / "calls.jsonl"
    calls.write_text('# Mine, with no end of line\n{"call": "p_norm", "x": "float64[3]"}')
    program = "import numpy as np, tvmops\nfor rows in range(1, 300): tvmops.label_smooth(np.ones((rows, 2)))"
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: python(program, TVMOPS_RECORD=calls), range(6)))
    mine, *recorded = workloads.read(calls)
    assert mine.function == "p_norm"
    assert len(calls.read_text().splitlines()) == 2 + len(recorded)
    rows = sorted(workload.arguments["x"].shape[0] for workload in recorded)
    assert rows == [row for row in range(1, 300) if row - (1 << row.bit_length() - 1) < SIMILAR_SHAPES]


def test_a_call_is_not_recorded_again_however_its_line_was_saved(tmp_path):
    program, calls = "import tvmops; tvmops.p_norm([1.0], 2.0, axis=0)", tmp_path / "calls.jsonl"
    python(program, TVMOPS_RECORD=calls)
    edited = json.dumps(reordered(json.loads(calls.read_text()) | {"p": 2, "calls": 12}), separators=(",", ":"))
    calls.write_bytes(before := f"{edited}\r\n".encode())
    python(program, TVMOPS_RECORD=calls)
    assert calls.read_bytes() == before


@pytest.mark.skipif(host.family(host.architectures()[0]) != "x86-64", reason="the bundle is for x86-64")
def test_recording_needs_no_kernel_that_an_older_bundle_lacks(tmp_path):
    program = "import numpy as np, tvmops; print(tvmops.label_smooth_grad(np.ones((999, 999), 'f')[::2, ::2]).shape)"
    settings = {"TVMOPS_BUNDLE": ROOT / "tests/fixtures/0.1.0/bundle", "TVMOPS_JIT": 0, "TVMOPS_CACHE_DIR": tmp_path}
    assert python(program, TVMOPS_RECORD=tmp_path / "calls", **settings).stdout == "(500, 500)\n"


def test_the_order_of_keys_changes_neither_a_workload_nor_its_values(tmp_path):
    fields = {"call": "mul", "x": "float32[2, 3]", "y": "float32[3, 4]"}
    (tmp_path / "w").write_text(f"{json.dumps(fields)}\n{json.dumps(reordered(fields))}")
    assert len(workloads.read(tmp_path / "w")) == 1

    def values(given):
        random = np.random.default_rng(0)
        made = replay.Replay(Workload.from_fields(given), places.HOST, lambda _, array: random.random(array.shape))
        return made.values["x"].tolist()

    assert values(reordered(fields)) == values(fields)


@pytest.mark.parametrize("action", ["compile -o bundle", "tune"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--dtype float16", "w: no workload is in float16; they are in float32, float64\n"),
        ("p_norm --dtype float64", "w: no workload of p_norm is in float64; they are in float32\n"),
        ("normalize", "w: no workload calls normalize; they call label_smooth, p_norm\n"),
    ],
)
def test_a_choice_that_leaves_no_workload_is_named(tmp_path, monkeypatch, action, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w").write_text('{"call": "p_norm", "x": "float32[3]"}\n{"call": "label_smooth", "x": "float64[3]"}')
    assert command(*action.split(), "--workloads", "w", *arguments.split(), status=1) == f"Error: {cause}"


@pytest.mark.parametrize(("name", "cause"), [("train.py", "something other than workloads"), (".", "Is a directory")])
def test_a_file_that_cannot_be_recorded_to_costs_one_warning(tmp_path, name, cause):
    (tmp_path / "train.py").write_text("import torch\n")
    done = python(
        "import tvmops; tvmops.p_norm([1.0]); print(tvmops.p_norm([3.0, 4.0]))", TVMOPS_RECORD=tmp_path / name
    )
    assert (done.stdout, done.stderr.count(cause)) == ("5.0\n", 1)
    assert (tmp_path / "train.py").read_text() == "import torch\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    text = '\n# Norms\n  {"Call": "P_Norm", "X": " Float32 [ 1_000,3 ].t", "p": "-Inf", "ties": "SPLIT"}\t\n\n'
    (tmp_path / "w").write_text(text * 2, encoding, newline=newline)
    arguments = {"x": Shaped("float32", (3, 1000), True), "p": -float("inf"), "ties": "split"}
    assert workloads.read(tmp_path / "w") == [Workload("p_norm", arguments)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"call": "p_norm", "x": "float32[3]"', "this is not JSON"),
        ("[" * 50_000, "nested too deeply"),
        ("[]", "expected an object"),
        ('{"x": "float32[3]"}', '"call" is missing'),
        ('{"call": "norm"}', "expected one of box_iou_loss"),
        ('{"call": "p_norm"}', "p_norm needs x"),
        ('{"call": "p_norm", "x": "float32[3]", "X": "float32[4]"}', "'x' is given twice"),
        ('{"call": "p_norm", "x": "float32[3]", "dim": 0}', "takes no 'dim'"),
        ('{"call": "p_norm", "x": "float32[3]", "axis": 1}', "axis is 1; expected axes from -1 to 0"),
        ('{"call": "p_norm", "x": "float32[3]", "p": "float32[]"}', "p is an array"),
        ('{"call": "p_norm", "x": [3, 4]}', "expected a type and a shape"),
        ('{"call": "p_norm_grad", "grad_output": {"a": [1]}, "x": "float32[3]"}', "expected a plain value"),
        ('{"call": "p_norm_grad", "grad_output": {"a": 1}, "x": "float32[3]"}', "grad_output is dict"),
        ('{"call": "p_norm", "x": "fp32[3]"}', "has the type 'fp32'"),
        ('{"call": "p_norm", "x": "float32[50,000]"}', "expected plain whole numbers"),
        ('{"call": "p_norm", "x": "float32[9999999, 0, 9999999]"}', "x is too large"),
        ('{"call": "p_norm", "x": "float32[3]", "calls": 0}', "expected a number above 0"),
        ('{"call": "mul", "x": "float32[3, 4]", "y": "float32[5, 6]"}', "flattens to 5 rows"),
        ('{"format": 2, "call": "p_norm", "x": "float32[3]"}', "upgrade tvmops"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    (tmp_path / "w").write_text(f'{{"call": "p_norm", "x": "float32[3]"}}\n\n{line}\n')
    output = command("compile", "--workloads", tmp_path / "w", "-o", tmp_path / "bundle", status=1)
    assert f"{tmp_path / 'w'}:3: " in output
    assert cause in output


def test_a_device_needs_other_kernels_than_the_host():
    arguments = {"logits": Shaped("float32", (8, 3), True), "labels": Shaped("int64", (8,)), "reduction": "mean"}
    launches = replay.rehearse(Workload("sigmoid_focal_loss", arguments), "cuda")
    assert [form.entry.step for form, _ in launches] == ["copy", "forward", "copy", "gradient"]
    assert launches[1].sizes == {"rows": 8, "classes": 3}


@pytest.mark.parametrize("left", [1e-300, 1e300, np.nan])
def test_a_rehearsal_does_not_depend_on_what_new_memory_holds(left, monkeypatch):
    def scratch(*arguments, new=device.scratch):
        array = new(*arguments)
        array.view()[...] = left
        return array

    monkeypatch.setattr(device, "scratch", scratch)
    arguments = {"logits": Shaped("float32", (8, 3)), "labels": Shaped("float32", (8, 3)), "reduction": "mean"}
    launches = replay.rehearse(Workload("sigmoid_focal_loss", arguments), "llvm")
    assert [form.entry.step for form, _ in launches] == ["both", "rescale"]


def test_the_manual_s_example_is_a_workload_file(tmp_path):
    (tmp_path / "w").write_text((ROOT / "docs" / "bundles.md").read_text().split("```json")[1].split("```")[0])
    found = workloads.read(tmp_path / "w")
    assert len(found) >= 3
    assert all(replay.rehearse(workload, "cuda") for workload in found)
