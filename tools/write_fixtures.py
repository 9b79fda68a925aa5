"""Write ``tests/fixtures/VERSION``: the files that this version stores, which every later version must open.

Run it just before a release, on x86-64 Linux. Never run it again for a version that is out.
"""

from __future__ import annotations

import gzip
import importlib
import importlib.util
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import click

import tvmops
from tvmops import cli, dtypes, ops
from tvmops.arrays import copying
from tvmops.formats import buckets
from tvmops.formats.spec import Form, KernelSpec, Knobs
from tvmops.runtime import artifact, tuned
from tvmops.tuning.tasks import Outcome

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
#: Calls with every kind of argument.
PROGRAM = """
import numpy as np, torch, tvmops
x, classes = np.ones((6, 4), np.float32), np.zeros(6, np.int64)
tvmops.label_smooth(torch.ones(6, 4, requires_grad=True), None, epsilon=0.25)
tvmops.label_smooth_grad(np.ones((0, 3), np.float64))
tvmops.p_norm(np.ones((2, 3, 4), np.float16), -np.inf, axis=(0, 2), keepdims=True, ties="split")
tvmops.mul(torch.ones(6, 4, dtype=torch.bfloat16), torch.ones(5, 4, dtype=torch.bfloat16).T, x_num_col_dims=1)
tvmops.mul_grad(1.0, x, x.T, needs=(True, False))
tvmops.sigmoid_focal_loss(x, classes, alpha=None, sample_weight=x > 0, reduction="sum", normalizer=np.array(3.0))
tvmops.softmax_cross_entropy_and_grad(x, classes.astype(np.uint8), grad_scale=2, ignore_index=-1, reduction="mean")
tvmops.clip_by_global_norm_([x, x[0].copy()], 1e9)
tvmops.global_norm([x[0, 0], x])
"""
TUNED_CALL = '{"call": "label_smooth", "x": "float32[1000, 100]"}'
CUDA_CALL = '{"call": "p_norm", "x": "float32[64, 80]", "gradient": false}'
#: The operators and the options of each bundle. A GPU's bundle stores plans, which a CPU's has compiled in.
BUNDLES = {
    "bundle": "label_smooth mul --arch x86-64",
    "bundle-opencl": "label_smooth --target opencl --arch group256",
}
#: The calls of one more bundle: those whose launches a later version is most likely to change.
TRAINING_CALLS = """\
{"call": "clip_by_global_norm_", "arrays": ["float32[64, 80]"], "max_norm": 1}
{"call": "p_norm", "x": "float32[64, 80]", "axis": 1}
{"call": "linear_cross_entropy", "x": "bfloat16[8,4]", "w": "bfloat16[9,4]", "labels": "int64[8]", "reduction": "mean"}
"""
#: A user's module. A bundle knows its kernels by a digest of each formula, which later versions must find again.
OWN_OPERATORS = """\
import tvmops
from tvmops import lang


@tvmops.rowwise
def stored_norm(x, w, *, eps=1e-6):
    return x * lang.rsqrt(lang.mean(x * x) + eps) * w
"""
#: The calls of a bundle with that operator, a built-in formula and a routine that has a dict of results.
FORMULA_CALLS = """\
{"call": "stored_norm", "x": "float32[64, 80]", "w": "float32[80]"}
{"call": "smooth_l1_loss", "x": "float32[64, 4]", "y": "float32[64, 4]", "reduction": "sum"}
{"call": "linear_token_stats", "x": "float32[8, 4]", "w": "float32[9, 4]", "labels": "int64[8]"}
"""


def _signature(name: str, function: Callable[..., Any]) -> Iterator[str]:
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(required)})"
    for position, p in enumerate(parameters):
        where = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f" {position}"
        default = "" if p.default is p.empty else " = " + re.sub(r" at 0x\w+", "", repr(p.default))
        yield f"{name} takes {p.name}{default}, {p.kind.description}{where}"


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").partition(".")[0] == "tvmops"


def _member(name: str, value: Any) -> Iterator[str]:
    yield f"{name} exists"
    if inspect.isclass(value):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1] if not _is_ours(base))
        for key, method in inspect.getmembers(value, inspect.isfunction):
            if _is_ours(method) and (key in ("__init__", "__call__") or not key.startswith("_")):
                yield from _signature(f"{name}.{key}", method)
    elif callable(value):
        yield from _signature(name, value)


def _modules() -> Iterator[ModuleType]:
    yield tvmops
    if importlib.util.find_spec("tvmops.torch"):
        yield (package := importlib.import_module("tvmops.torch"))
        for _, name, _ in pkgutil.walk_packages(getattr(package, "__path__", ()), "tvmops.torch."):
            # A plug-in has no names of its own, and needs its library.
            if "._" not in name and not name.endswith("_plugin"):
                yield importlib.import_module(name)


def _command(name: str, command: click.Command) -> Iterator[str]:
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    flags = {
        p: [f"argument {arguments.index(p)}"] if p in arguments else [*p.opts, *p.secondary_opts]
        for p in command.params
    }
    yield f"{name} requires ({', '.join(flags[p][0] for p in command.params if p.required)})"
    for p in command.params:
        described = p.to_info_dict()
        for flag in flags[p]:
            yield f"{name} takes {flag}{' as a switch' if described.get('is_flag') else ''}"
            if p.multiple or p.nargs == -1:
                yield f"{name} takes {flag} many times"
            if isinstance(default := described["default"], str | int | float) and default is not False:
                yield f"{name} takes {flag} = {default}"
            yield from (f"{name} takes {flag} {choice}" for choice in described["type"].get("choices", ()))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


def interface() -> list[str]:
    """What programs, scripts and bundles depend on, as statements that stay true when something is added."""
    found = [
        fact
        for module in _modules()
        for name in getattr(module, "__all__", ())
        for fact in _member(f"{module.__name__}.{name}", getattr(module, name))
    ]
    found += [f"tvmops.tune gives {name}" for name in Outcome._fields]
    found += _command("$ tvmops", cli.main)
    sources = "".join(path.read_text() for path in Path(tvmops.__file__).parent.rglob("*.py"))
    found += [f"variable {name}" for name in sorted(re.findall(r'environ\.get\(\s*"(TVMOPS_\w+)"', sources))]
    for entry in (*(entry for each in ops.catalogue().values() for entry in each.entries), *copying.ENTRIES):
        listed = ", ".join(f"{'size' if p.is_size else p.kind.name.lower()} {p.name}" for p in entry.params)
        found.append(f"entry {entry.name}({listed})")
        found += [f"entry {entry.name} has the variant {variant}" for variant in entry.variants]
    found += [f"operand type {name} = {code}" for name, code in dtypes.CODE.items()]
    return list(dict.fromkeys(found))


def _with_a_bucket(form: Form, target: str, arch: str, *_: Any, **__: Any) -> Sequence[tuple[buckets.Bucket, Knobs]]:
    """Stands in for the logs, so that a bundle has a bucket whatever they hold. Any knobs give right results."""
    if form.entry.name != "label_smooth.gradient":
        return [((), ())]
    knob = next(knob for knob in tuned.declared_now(KernelSpec(*form, target, arch)) if len(knob.choices) > 1)
    other = next(value for value in knob.choices if value != knob.default)
    return [(buckets.bucket_of({"size": 100_000}), ((knob.name, other),)), ((), ())]


def write_for_cuda(folder: Path, scratch: Path) -> None:
    """A bundle whose plan has many launches, and the source of that kernel, which the tests' emulator runs."""
    (scratch / "calls.jsonl").write_text(CUDA_CALL)
    chosen = ["--workloads", str(scratch / "calls.jsonl"), "--target=cuda", "--arch=sm_80"]
    cli.main(["compile", *chosen, "-o", str(folder / "bundle-cuda")], standalone_mode=False)
    (entry,) = (entry for entry in ops.catalogue()["p_norm"].entries if entry.step == "forward")
    source = artifact.fetch(KernelSpec(entry, "float32", "float32", "2", "cuda", "sm_80")).source
    (folder / "p_norm.cu.gz").write_bytes(gzip.compress(source.encode(), mtime=0))


def _write(folder: Path, scratch: Path) -> None:
    recording = {**os.environ, "TVMOPS_RECORD": str(folder / "workloads.jsonl")}
    subprocess.run([sys.executable, "-c", PROGRAM], env=recording, check=True)
    (scratch / "calls.jsonl").write_text(TUNED_CALL)
    tune = ["tune", "--workloads", scratch / "calls.jsonl", "--trials", "8", "--log", folder / "tuning.jsonl"]
    subprocess.run([sys.executable, "-m", "tvmops", *tune], check=True)
    for name, options in BUNDLES.items():
        with mock.patch.object(tuned, "choices", _with_a_bucket):
            cli.main(["compile", *options.split(), "--dtype=float32", "-o", str(folder / name)], standalone_mode=False)
    (scratch / "calls.jsonl").write_text(TRAINING_CALLS)
    training = ["--workloads", str(scratch / "calls.jsonl"), "--arch=x86-64", "-o", str(folder / "bundle-training")]
    cli.main(["compile", *training], standalone_mode=False)
    write_for_cuda(folder, scratch)
    (folder / "own.py").write_text(OWN_OPERATORS)
    (folder / "formulas.jsonl").write_text(FORMULA_CALLS)
    formulas = ["--import", "own.py", "--workloads", "formulas.jsonl", "--arch=x86-64", "-o", "bundle-formulas"]
    subprocess.run([sys.executable, "-B", "-m", "tvmops", "compile", *formulas], cwd=folder, check=True)
    (folder / "interface.txt").write_text("".join(f"{fact}\n" for fact in interface()))


def main() -> None:
    # The user's own logs, bundles and settings must have no part in it.
    for name in [name for name in os.environ if name.startswith("TVMOPS_") and name != "TVMOPS_CACHE_DIR"]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ["XDG_DATA_HOME"] = str(scratch / "data")
        _write(new := scratch / "new", scratch)
        local = {temporary, str(FIXTURES.parent.parent), sys.prefix, str(Path.home() / "_")[:-1]}
        for path in filter(Path.is_file, new.rglob("*")):
            if held := [text for text in local if len(text) > 1 and text.encode() in path.read_bytes()]:
                sys.exit(f"{path.name} holds the path {held[0]}, so nothing was written")
        shutil.rmtree(destination := FIXTURES / tvmops.__version__, ignore_errors=True)
        shutil.copytree(new, destination)
    print(f"Wrote {destination}.")


if __name__ == "__main__":
    main()
