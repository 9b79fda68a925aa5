"""A user's operator in commands, workload files, tuning jobs and bundles."""

import ctypes
import json
import runpy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import tvmops
from bundle_helpers import HOST, LIBRARY, command_here
from helpers import ROOT, command, python, require_program
from own_operators import huber, register
from tuning_helpers import own_logs  # noqa: F401
from tvmops import lang
from tvmops.formats import workloads
from tvmops.runtime import bundles, host, kernels
from tvmops.tracing import functions, recording, replay

#: Names that C, a file system or a workload file could take for something else.
MODULE = """
import tvmops
from tvmops import lang

def formula(int, gradient, *, double=2.0, Art="Soft"):
    return int * gradient * double + {"Soft": 1, "Hard */ ../x": FACTOR}[Art]

formula.__name__ = "Größe; /*"
odd = tvmops.elementwise(formula)
FACTOR = 10
"""
CALLS = """
import numpy as np, odd_names
x = np.float32([1, 2])
print(odd_names.odd(x, x), odd_names.odd(x, x, Art="Hard */ ../x", double=3))
odd_names.odd.grad(1.0, x, x, needs=(False, True))
"""


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(sys.modules):
        yield tmp_path


def test_import_takes_a_module_or_a_file_and_a_user_s_name_wins(in_folder):
    (in_folder / "mine.py").write_text("import tvmops\n@tvmops.elementwise\ndef normalize(x):\n    return 3 * x\n")
    assert "a Map, gives result" in command("show", "normalize", "--import", "mine", "--form", "te")
    assert "huber" in command("list", "--import", ROOT / "examples" / "own_operator.py")
    assert "No module named 'absent'" in command("list", "--import", "absent", status=1)
    assert tvmops.normalize([3.0, 4.0]).tolist() == [0.6, 0.8]


def test_verify_finds_a_wrong_gradient_and_accepts_a_formula_that_cancels():
    @tvmops.elementwise
    def cancelling(x):
        return (x + 1000) - 1000

    assert "within their bounds" in command_here("verify", "cancelling", "--dtype", "float32")
    cancelling.gradient(lambda grad_output, x: 1.0001 * grad_output)
    assert "not verified: cancelling" in command_here("verify", "cancelling", "--dtype", "float32", status=1)


@pytest.mark.slow
def test_verify_tries_other_numbers_and_allows_a_gradient_of_none():
    @tvmops.elementwise
    def scaled(x, y, *, k=1.0):
        return k * x * y

    scaled.gradient(lambda g, x, y, *, k: (g * y, None))
    printed = command_here("verify", "scaled", "--dtype", "float32", status=1)
    assert "not verified: scaled in float32" in printed and "o case reaches" not in printed


def test_commands_know_each_bool_both_ways():
    tvmops.elementwise(lambda x, *, flip=False: -x if flip else x)
    assert len(tvmops.ops.catalogue()["<lambda>"].definition.formulas()) == 2


def test_verify_asks_for_ranges_where_it_would_show_nothing():
    tvmops.elementwise(lambda p: lang.log(p - 5))
    assert 'ranges={"p"' in command_here("verify", "<lambda>", "--dtype", "float32", status=1)


def test_a_workload_says_which_gradients_it_needs():
    fields = {"call": register(huber).upper(), "x": "float32[8, 3]", "y": "float32[3]", "reduction": "None"}
    for needs, variant in (({}, "11"), ({"needs": [False, True]}, "01")):
        launches = replay.rehearse(workloads.Workload.from_fields(fields | needs), "llvm")
        assert [form.name for form, _ in launches][1] == f"huber.gradient.{variant}.float32"


def test_a_built_in_call_is_not_recorded_under_the_name_of_a_user_s_operator(in_folder, monkeypatch):
    @tvmops.elementwise
    def label_smooth(x):
        return x

    monkeypatch.setenv("TVMOPS_RECORD", "calls.jsonl")
    function = functions.of(tvmops.label_smooth)
    with pytest.warns(RuntimeWarning, match="your operator label_smooth has the name of a built-in"):
        recording.recorded(function)(function.ordered({next(iter(function.roles)): np.ones(3, np.float32)}))
    assert not (in_folder / "calls.jsonl").exists()


@pytest.mark.slow
def test_odd_names_stay_text_from_recording_to_a_bundle_and_an_edit_is_not_served(in_folder):
    require_program("g++")
    (in_folder / "odd_names.py").write_text(MODULE, encoding="utf-8")
    expected = python(CALLS, TVMOPS_RECORD="calls.jsonl").stdout
    assert expected == "[3. 9.] [13. 22.]\n"
    assert json.loads((in_folder / "calls.jsonl").read_text().splitlines()[1])["Art"] == "Hard */ ../x"
    command_here("compile", "--import", "odd_names", "--workloads", "calls.jsonl", "--arch", HOST, "-o", "bundle")
    subprocess.run(["g++", "-fsyntax-only", "-x", "c++", "bundle/tvmops.h"], check=True)
    deployed = {"TVMOPS_BUNDLE": "bundle", "TVMOPS_JIT": 0, "TVMOPS_CACHE_DIR": "none", "PYTHONDONTWRITEBYTECODE": 1}
    assert python(CALLS, **deployed).stdout == expected
    assert "within their bounds" in command_here("verify", "--import", "odd_names", "--bundle", "bundle", "Größe; /*")
    (in_folder / "odd_names.py").write_text(MODULE.replace("= 10", "= 100"), encoding="utf-8")
    assert "has it with another formula" in python(CALLS, check=False, **deployed).stderr


class Operand(ctypes.Structure):
    _fields_ = [("address", ctypes.c_void_p), ("code", ctypes.c_int64), ("constant", ctypes.c_double)]
    _fields_ += [(name, ctypes.c_int64) for name in ("outer", "outer_repeat", "inner", "inner_repeat")]


@pytest.mark.slow
def test_the_example_goes_through_every_step_and_its_bundle_serves_c(tmp_path, capfd, monkeypatch):
    runpy.run_path(str(ROOT / "examples" / "own_operator.py"))["main"](tmp_path, trials=2)
    printed = capfd.readouterr().out
    assert all(
        part in printed for part in ("within their bounds", "huber.both.10.float32", "speed-up", "Built 11 kernels")
    )
    assert "loss 2.625, gradient [0.5 1. ], TVM imported: False" in printed

    library = tmp_path / "bundle" / host.family(HOST) / LIBRARY
    x, loss, address = np.float32([0.5, 3]), np.zeros((), np.float32), ctypes.c_void_p
    given = [Operand(x.ctypes.data, 1, 0, 1, 1, 2, 1), *(Operand(None, 0, value, 1, 1, 1, 1) for value in (0, 1, 1))]
    forward = ctypes.CDLL(str(library)).tvmops_huber_forward_float32
    assert forward(ctypes.c_int64(2), ctypes.c_double(1), *given, None, address(loss.ctypes.data), None) == 0
    assert loss == 2.625

    # The kernel for both gradients serves a call that needs only the second.
    monkeypatch.setattr(bundles, "_added", [])
    monkeypatch.setenv("TVMOPS_JIT", "0")
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "none"))
    with mock.patch.dict(kernels.loaded, clear=True):
        tvmops.load_bundle(tmp_path / "bundle")
        assert huber.grad(1.0, x, np.float32(0), needs=(False, True)) == (None, -1.5)


@pytest.mark.slow
def test_tuning_an_operator_that_no_module_holds(tmp_path):
    @tvmops.elementwise
    def local(x):
        return x * x

    (tmp_path / "calls.jsonl").write_text('{"call": "local", "x": "float32[100, 100]", "gradient": false}')
    (outcome,) = tvmops.tune(local, workloads=tmp_path / "calls.jsonl", trials=1, progress=False)
    assert (outcome.kernel, outcome.trials) == ("local.forward.general.float32", 1)
    assert "only measure built-in" in command("tune", "local", "--export", tmp_path / "batch", "--arch", HOST, status=1)
