"""Check tvmops on this machine's GPU, and write a report. It installs nothing, and needs no network.

The most valuable steps come first: the usual kernels beside the simple ones, values, the tests that need a GPU, the
benchmark, and tuning.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from runner import OK, Commands, Runner, Step

KIT = Path(__file__).absolute().parent
KINDS = ("compare", "verify", "tests", "bench", "tune")
#: The seconds of each step. The last steps of tuning run only if earlier ones leave time.
BUDGETS = {
    "cuda": {"doctor": 20, "compare": 60, "verify": 80, "tests": 50, "bench": 120, "bench of lists": 20, "tune": 45},
    "opencl": {"doctor": 15, "verify": 55, "bench": 20, "tune": 45},
}
#: torch.compile is slow to compile the peers of these, which take lists of arrays.
LISTS = ("clip_by_global_norm_", "global_norm")
MINUTES, REHEARSAL_MINUTES = 9, 180
#: Seconds that are kept back from the limit, to end the last step and to clear up.
RESERVE = 10
VENDORS = Path("/etc/OpenCL/vendors")


def selection(words: list[str]) -> argparse.Namespace:
    """The `operators` and `dtypes` that follow ``--only``."""
    parser = argparse.ArgumentParser("--only")
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--dtype", dest="dtypes", action="append", default=[])
    return parser.parse_intermixed_args(words)


def unpack_wheels(site: Path) -> None:
    """Unpack tvmops, and those packages that the machine lacks. Its own are the ones that its PyTorch works with."""
    for wheel in (KIT / "wheels").glob("*.whl"):
        name = wheel.name.partition("-")[0]
        if name == "tvmops" or not any(metadata.distributions(name=name)):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def vendors(folder: Path) -> str:
    """A value for OCL_ICD_VENDORS. A container often has NVIDIA's OpenCL driver, but not the file that names it."""
    if chosen := os.environ.get("OCL_ICD_VENDORS"):
        return chosen
    folder.mkdir()
    listed = [Path(shutil.copy(path, folder)) for path in VENDORS.glob("*.icd") if path.is_file()]
    if not any(b"nvidia" in path.read_bytes() for path in listed):
        (folder / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    return f"{folder}/"


def environments(given: argparse.Namespace, scratch: Path) -> dict[str, dict[str, str]]:
    """The environment of each target's commands."""
    unpack_wheels(scratch / "site")
    paths = [scratch / "site", *[KIT / "rehearsal", KIT / "tests"] * given.rehearse, os.environ.get("PYTHONPATH")]
    common = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
        "TVMOPS_JIT": "0",
        "TVMOPS_CACHE_DIR": str(scratch / "cache"),
    }
    own = {"cuda": {}, "opencl": {"OCL_ICD_VENDORS": vendors(scratch / "vendors")}}
    return {target: {**common, **own[target], "TVMOPS_BUNDLE": str(KIT / target)} for target in given.targets}


def test_commands(rehearse: bool) -> dict[str, list[str]]:
    """A fault spoils CUDA for its whole process, so each test of a real GPU's features gets its own."""
    pytest = ["-m", "pytest", "-q", "-rsf", "--tb=short", "-p", "no:cacheprovider"]
    names = re.findall(r"^def test_(\w+)", (KIT / "tests" / "test_real_gpu.py").read_text(), re.MULTILINE)
    chosen = "not pyopencl" if rehearse else "not pyopencl and not emulated"
    arrays = {"device arrays": [*pytest, "tests/test_device_arrays.py", "-k", chosen]}
    return arrays | {name: [*pytest, f"tests/test_real_gpu.py::test_{name}"] for name in names}


class Plan:
    """The steps of one target."""

    def __init__(self, target: str, given: argparse.Namespace, packed: dict, environment: dict[str, str]) -> None:
        self._target, self._given, self._packed, self._environment = target, given, packed, environment
        only = selection(given.only)
        self._operators, self._dtypes = only.operators or packed["operators"], only.dtypes or packed["dtypes"]

    def _step(self, kind: str, commands: Commands, lanes: int = 1, detail: str = "") -> Step:
        budget = self._given.tune if kind == "tune" and self._given.tune else BUDGETS[self._target][kind]
        name = f"{self._target} {kind} {detail}".strip()
        return Step(name, budget, commands, self._environment, max(lanes, 1))

    def _tvmops(self, command: str, *arguments: str) -> list[str]:
        types = [f"--dtype={dtype}" for dtype in self._dtypes]
        return ["-m", "tvmops", command, *arguments, *types, "--target", self._target]

    def _batches(self, folder: str) -> list[Path]:
        home = KIT / "rehearsal" if self._given.rehearse else KIT
        return [*filter(Path.exists, (home / folder / f"{operator}.zip" for operator in self._operators))]

    def values(self) -> Iterator[Step]:
        cpus = len(os.sched_getaffinity(0))
        yield self._step("doctor", lambda _: {"": ["-m", "tvmops", "doctor", "--target", self._target]})
        if "compare" in self._given.steps and self._target == "cuda" and (batches := self._batches("comparisons")):
            # Each checks both kernels' values, and then times them, so only one may run at once.
            log = f"--log={self._given.output}/comparison.jsonl"
            yield self._step(
                "compare", lambda _: {one.stem: ["-m", "tvmops", "measure", str(one), log] for one in batches}
            )
        if "verify" in self._given.steps:
            # Each command takes a process for each type.
            commands = {operator: self._tvmops("verify", operator) for operator in self._operators}
            yield self._step("verify", lambda _: commands, cpus // len(self._dtypes))
        if "tests" in self._given.steps and self._target == "cuda" and self._packed["has_tests"]:
            yield self._step("tests", lambda _: test_commands(self._given.rehearse), cpus // 2)

    def _bench(self, kind: str, operators: list[str], name: str) -> Step:
        # The peer of opencl is NumPy on the host, which would take minutes at the full sizes.
        options = ["--quick"] if self._given.quick or self._target == "opencl" else []
        options += ["--json", str(self._given.output / name)]

        def commands(seconds: float) -> dict[str, list[str]]:
            return {"": self._tvmops("bench", *operators, *options, f"--timeout={max(seconds / 3, 45):.0f}")}

        return self._step(kind, commands)

    def benchmarks(self) -> Iterator[Step]:
        lists = [operator for operator in self._operators if operator in LISTS and self._target == "cuda"]
        if others := [operator for operator in self._operators if operator not in lists]:
            yield self._bench("bench", others, f"bench-{self._target}.json")
        if lists:
            yield self._bench("bench of lists", lists, f"bench-{self._target}-lists.json")

    def _tune(self, batch: Path) -> Step:
        measure = ["-m", "tvmops", "measure", str(batch), f"--log={self._given.output}/tuning-{self._target}.jsonl"]
        # The rest of the time goes to the reference before the search, and to the verdict after it.
        return self._step("tune", lambda seconds: {"": [*measure, f"--time-limit={seconds / 3:.0f}"]}, 1, batch.stem)

    def tuning(self) -> Iterator[Step]:
        return map(self._tune, self._batches(f"candidates/{self._target}"))


def all_steps(given: argparse.Namespace, packed: dict, by_target: dict[str, dict[str, str]]) -> list[Step]:
    """The steps of a run, in order. `by_target` has the environment of each target."""
    plans = [Plan(target, given, packed, environment) for target, environment in by_target.items()]
    steps = [step for plan in plans for step in plan.values()]
    steps += [step for plan in plans for step in plan.benchmarks() if "bench" in given.steps]
    return steps + [step for plan in plans for step in plan.tuning() if "tune" in given.steps]


def arguments(packed: dict) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=lambda text: Path(text).absolute(), default="report", help="a folder")
    parser.add_argument("--minutes", type=float, help=f"the limit: {MINUTES}, or {REHEARSAL_MINUTES} in a rehearsal")
    parser.add_argument("--targets", nargs="+", choices=packed["targets"], default=packed["targets"])
    parser.add_argument("--steps", nargs="+", choices=KINDS, default=KINDS, help="only these, which share the time")
    parser.add_argument("--quick", action="store_true", help="time smaller shapes")
    parser.add_argument("--tune", type=int, metavar="SECONDS", help="the budget for tuning each operator")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: on an emulator, and on any OpenCL device")
    parser.add_argument("--only", nargs=argparse.REMAINDER, default=[], help="operators and --dtype")
    return parser.parse_args()


def main() -> None:
    start, packed = time.monotonic(), json.loads((KIT / "kit.json").read_text())
    given = arguments(packed)
    given.output.mkdir(parents=True, exist_ok=True)
    end = start + 60 * (given.minutes or (REHEARSAL_MINUTES if given.rehearse else MINUTES)) - RESERVE
    # The commands are in sessions of their own, so only this process can end them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        (given.output / "report.txt").open("a", encoding="utf-8") as report,
    ):
        steps = all_steps(given, packed, environments(given, Path(scratch)))
        runner = Runner(KIT, report)
        if given.rehearse:
            runner.say("This is a rehearsal with no GPU. Its times mean nothing.")
        outcomes = runner.run(steps, end - time.monotonic())
        runner.say("".join(f"\n{name}: {outcome}" for name, outcome in outcomes.items()))
    print(f"The report is in {given.output}.")
    sys.exit(set(outcomes.values()) != {OK})


if __name__ == "__main__":
    main()
