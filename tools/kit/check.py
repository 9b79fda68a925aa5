"""Check tvmops on this machine's GPU, and write a report. It installs nothing, and needs no network."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

KIT = Path(__file__).absolute().parent


def steps(target, given):
    """The arguments of each tvmops command, by its name in the report."""
    chosen, report = [*given.only, "--target", target], given.output
    yield "doctor", ["doctor", "--target", target]
    yield "verify", ["verify", *chosen]
    yield "bench", ["bench", *chosen, *["--quick"] * given.quick, "--json", str(report / f"bench-{target}.json")]
    if given.tune:
        limit = ["--time-limit", str(given.tune), "--log", str(report / f"tuning-{target}.jsonl")]
        yield "tune", ["measure", str(KIT / f"{target}-candidates.zip"), *limit]


def run(arguments, environment, report):
    """Run a command, with its output on the screen and in the report as it comes. True if it succeeds."""
    start, command = time.monotonic(), [sys.executable, "-m", "tvmops", *arguments]
    print(f"\n$ tvmops {' '.join(arguments)}", file=report, flush=True)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    with subprocess.Popen(command, env=environment, cwd=KIT, **output) as process:
        for line in process.stdout:
            for stream in (sys.stdout, report):
                print(line, end="", file=stream, flush=True)
    print(f"(status {process.returncode} after {time.monotonic() - start:.0f} s)", file=report, flush=True)
    return process.returncode == 0


def main():
    bundled = [target for target in ("cuda", "opencl") if (KIT / target).is_dir()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=lambda text: Path(text).absolute(), default="report", help="a folder")
    parser.add_argument("--targets", nargs="+", choices=bundled, default=bundled)
    parser.add_argument("--quick", action="store_true", help="time smaller shapes")
    parser.add_argument("--tune", type=int, metavar="SECONDS", help="also measure the kit's tuning candidates")
    parser.add_argument("--only", nargs=argparse.REMAINDER, default=[], help="operators and --dtype")
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as site, (given.output / "report.txt").open("a", encoding="utf-8") as report:
        for wheel in (KIT / "wheels").glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(site)
        environment = {**os.environ, "PYTHONPATH": site, "PYTHONUTF8": "1", "TVMOPS_JIT": "0"}
        for target in given.targets:
            for name, arguments in steps(target, given):
                results[target, name] = run(arguments, {**environment, "TVMOPS_BUNDLE": str(KIT / target)}, report)
                if name == "doctor" and not results[target, name]:
                    break
        summary = "\n".join(f"{target} {name}: {'ok' if ok else 'FAILED'}" for (target, name), ok in results.items())
        for stream in (sys.stdout, report):
            print(f"\n{summary}", file=stream)
    print(f"The report is in {given.output}.")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
