"""What the tests of tuning share."""

import json

import pytest

from tvmops.compiler import entry, toolchain
from tvmops.formats import records
from tvmops.formats.records import Record
from tvmops.runtime import kernels, llvm, tuned
from tvmops.tuning import measure

KERNEL = "label_smooth.gradient.general.float32"
CALL = {"call": "label_smooth_grad", "grad_output": "float32[100000]"}
#: Its work, in C.
RIGHT = "for (int64_t i = 0; i < f->size; i++) f->out[i] = (1 - f->epsilon) * f->in[i]"


@pytest.fixture(autouse=True)
def own_logs(tmp_path, monkeypatch):
    """The user's log is new, and none is shipped."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(tuned, "own_log", lambda: tmp_path / "data" / "tvmops" / "tuning.jsonl")
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path / "shipped")
    kernels.forget()
    yield
    monkeypatch.undo()
    kernels.forget()


@pytest.fixture
def calls(tmp_path):
    (tmp_path / "calls.jsonl").write_text(json.dumps(CALL))
    return tmp_path / "calls.jsonl"


def record(knobs, outcome="adopted", size=100_000, day=1, seconds=1e-5, **device):
    here = measure.identity("llvm")._replace(**device)
    return Record(f"2026-01-{day:02}T00:00:00Z", here, KERNEL, {"size": size}, outcome, seconds, 2e-5, knobs, CALL)


def write(path, *found):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{one if isinstance(one, str) else one.line()}\n" for one in found))
    kernels.forget()
    return path


def outcomes(log):
    return [found.outcome for found in records.read([log])]


def planted(body):
    """A library that stands in for `KERNEL`, with `body` in place of its work."""
    headers = "".join(f"#include <{name}.h>\n" for name in ("fcntl", "stdio", "unistd"))
    frame = "struct { int64_t header[3], size; double epsilon; float *in; int64_t rest[6]; float *out; }"
    source = f"{headers}{entry.PREAMBLE}int32_t tvmops_run({frame} *f) {{ {body}; return 0; }}"
    return toolchain.link({"main.c": source, "launcher.c": llvm.LAUNCHER_SOURCE.read_text()})
