"""The kit's tuning candidates: one batch for each of a few calls, so that a short run finishes some."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tvmops.compiler import gpu
from tvmops.formats.artifact import Artifact
from tvmops.formats.spec import KernelSpec
from tvmops.formats.workloads import Workload
from tvmops.tuning import tasks
from tvmops.tuning.batch import Batch

Call = dict[str, Any]
#: A cubin or PTX, its architecture and its source.
Image = tuple[bytes, str, str]

#: A call with its sizes left open, its type, its sizes on a GPU, and those in a rehearsal. The data exceeds an H100's
#: L2 cache, and yet the tuner's reference, which NumPy computes in float64, takes only seconds.
_CALLS = (
    (
        {"call": "sigmoid_focal_loss", "logits": "{t}[{0}, {1}]", "labels": "int64[{0}]", "reduction": "sum"},
        "float32",
        (201_600, 80),
        (50, 80),
    ),
    ({"call": "mul", "x": "{t}[{0}, {1}]", "y": "{t}[{1}, {2}]"}, "bfloat16", (8192, 768, 3072), (24, 24, 24)),
    (
        {"call": "softmax_cross_entropy", "logits": "{t}[{0}, {1}]", "labels": "int64[{0}]", "reduction": "mean"},
        "bfloat16",
        (512, 50_257),
        (4, 1001),
    ),
    ({"call": "p_norm", "x": "{t}[{0}, {1}]", "axis": 1}, "float32", (25_152, 768), (6, 768)),
)


def chosen(operators: Sequence[str], types: Sequence[str]) -> list[tuple[Call, Call]]:
    """Each call of these operators and types, for a GPU and for a rehearsal."""

    def sized(call: Call, dtype: str, sizes: Sequence[int]) -> Call:
        fields = {name: one.format(*sizes, t=dtype) if isinstance(one, str) else one for name, one in call.items()}
        return {"format": 1, **fields, "gradient": True}

    return [
        (sized(call, dtype, large), sized(call, dtype, small))
        for call, dtype, large, small in _CALLS
        if call["call"] in operators and dtype in types
    ]


def export(call: Call, target: str, arch: str, trials: int, batch: Path) -> Path:
    """Build the batch of one call. Each of its kernels gets a candidate at least, and the first is the simple one."""
    trials = max(trials, len(tasks.find([Workload.from_fields(call)], target)))
    batch.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as workloads:
        print(json.dumps(call), file=workloads, flush=True)
        options = {"workloads": workloads.name, "target": target, "arch": arch, "trials": trials, "export": batch}
        command = [sys.executable, "-m", "tvmops", "tune", *(f"--{name}={value}" for name, value in options.items())]
        subprocess.run(command, check=True)
    return batch


def images(path: Path) -> Iterator[Image]:
    """Each cubin of a batch."""
    batch, wanted = Batch(path), []
    for task in batch.tasks:
        task.declared = batch.declared(task.form)
        wanted += [(form, ()) for use in task.uses for form in use.forms]
        wanted += [(task.form, knobs) for knobs in (batch.current(task, ()), *batch.propose(task, sys.maxsize, ()))]
    wanted = list(dict.fromkeys(wanted))
    for (form, knobs), code in zip(wanted, batch.build(wanted), strict=True):
        if isinstance(code, bytes):
            source, _ = gpu.generate(KernelSpec(*form, batch.target, batch.arch, knobs))
            yield Artifact.from_bytes(code).binary, batch.arch, source
