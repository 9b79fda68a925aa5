"""Pack the kit that checks a GPU machine with no network and no TVM: ``make kit``."""

from __future__ import annotations

import argparse
import hashlib
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import candidates
import shrinking
from check import selection

from tvmops import dtypes, ops
from tvmops.aot.selection import for_operators, specs
from tvmops.runtime import artifact

HERE = Path(__file__).absolute().parent
ROOT = HERE.parent.parent
LIMIT = 60_000_000
#: What the commands import. PyTorch and CuPy are the machine's own.
PACKAGES = ("numpy", "ml_dtypes", "click", "loky", "rich", "threadpoolctl", "platformdirs", "pyopencl", "pytest")
#: These come first in each step, since the most depends on them.
FIRST = ("sigmoid_focal_loss", "mul", "softmax_cross_entropy", "linear_cross_entropy", "p_norm")
#: All the formulas would not fit. These stand for them, one for each loop pattern, and are those that the tests call.
FORMULAS = ("box_iou_loss", "dice_loss", "quality_focal_loss")
TESTS = ("runtime/test_real_gpu.py", "arrays/test_device_arrays.py", "calls.py", "helpers.py", "libraries.py")
#: Python runs this as it starts, in every process of a rehearsal.
SITECUSTOMIZE = """\
from pathlib import Path

from emulator import rehearsal

rehearsal.begin(Path(__file__).parent)
"""


def run(*command: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True)


def add_wheels(folder: Path, python: str) -> None:
    tags = [f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in ("2014", "_2_17", "_2_27", "_2_28")]
    wanted = ["--only-binary=:all:", f"--python-version={python}", *tags, *PACKAGES]
    run("pip", "download", "--quiet", "--dest", folder, *wanted)
    run("pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT)


def add_programs(kit: Path) -> None:
    shutil.copytree(ROOT / "tests/emulator", kit / "tests/emulator", ignore=shutil.ignore_patterns("__pycache__"))
    for name in TESTS:
        shutil.copy(ROOT / "tests" / name, kit / "tests")
    shutil.copy(HERE / "fixtures.py", kit / "tests/conftest.py")
    # Without it, pytest would take its settings from a project that the kit is unpacked in.
    (kit / "tests/pytest.ini").write_text("[pytest]\n")
    for name in ("check.py", "runner.py"):
        shutil.copy(HERE / name, kit)
    (kit / "rehearsal").mkdir()
    (kit / "rehearsal/sitecustomize.py").write_text(SITECUSTOMIZE)


def bundled_images(operators: list[str], types: list[str], arch: str) -> Iterator[candidates.Image]:
    """The cubin and the PTX of each kernel in the cuda bundle, which is in the cache by now."""
    for form in for_operators(operators, types, "cuda"):
        for _, spec in specs(form, None, "cuda", arch):
            built = artifact.fetch(spec)
            yield built.binary, arch, built.source
            built = artifact.for_later_gpus(spec, built)
            yield built.shipped(as_ptx=True).binary, arch.replace("sm", "compute"), built.source


def add_sources(folder: Path, images: list[candidates.Image]) -> None:
    """The emulator runs a kernel's source, which bundles and batches leave out."""
    (folder / "sources").mkdir()
    names: dict[str, str] = {}
    for *_, source in images:
        # Kernels of one entry are numbered in a row, which lets the kit's compression see how alike they are.
        (folder / names.setdefault(source, f"sources/{len(names):04}.cu")).write_text(source)
    index = {hashlib.sha256(image).hexdigest(): (arch, names[source]) for image, arch, source in images}
    (folder / "images.json").write_text(json.dumps(index))


def fill(kit: Path, given: argparse.Namespace) -> None:
    only = selection(given.only)
    others = (name for name, operator in ops.catalogue().items() if not operator.definition)
    operators, types = only.operators or list(dict.fromkeys([*FIRST, *others, *FORMULAS])), only.dtypes or dtypes.FLOATS
    add_wheels(kit / "wheels", given.python)
    add_programs(kit)
    for target in given.targets:
        arch, workloads = getattr(given, target), candidates.chosen(operators, types) if given.trials else []
        chosen = [*operators, *(f"--dtype={dtype}" for dtype in types)]
        run("tvmops", "compile", *chosen, "--target", target, "--arch", arch, "-o", kit / target)
        small = []
        for call, small_call in workloads:
            name = Path("candidates", target, f"{call['call']}.zip")
            candidates.export(call, target, arch, -(-given.trials // len(workloads)), kit / name)
            small.append(candidates.export(small_call, target, arch, 4, kit / "rehearsal" / name))
            if target == "cuda":
                name = Path("comparisons", name.name)
                candidates.export(call, target, arch, 0, kit / name)
                small.append(candidates.export(small_call, target, arch, 0, kit / "rehearsal" / name))
        if target == "cuda":
            images = [image for batch in small for image in candidates.images(batch)]
            add_sources(kit / "rehearsal", [*bundled_images(operators, list(types), arch), *images])
    # The tests call every operator of the usual kit.
    contents = {"targets": given.targets, "operators": operators, "dtypes": types, "has_tests": not given.only}
    (kit / "kit.json").write_text(json.dumps(contents, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--python", default="3.12", help="the machine's release of Python")
    parser.add_argument("--cuda", default="sm_90", help="its GPU's architecture, as tvmops doctor shows it")
    parser.add_argument("--opencl", default="group256", help="the same for OpenCL")
    parser.add_argument("--trials", type=int, default=64, help="the tuning candidates of each target")
    parser.add_argument("--targets", nargs="+", choices=("cuda", "opencl"), default=["cuda", "opencl"])
    parser.add_argument("--only", nargs=argparse.REMAINDER, default=[], help="operators and --dtype, for a small kit")
    given = parser.parse_args()
    given.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        fill(kit := Path(temporary) / "tvmops-kit", given)
        shrinking.prepare(kit, given.targets)
        with tarfile.open(given.output, "w:xz", preset=3) as archive:
            archive.add(kit, kit.name)
    size = given.output.stat().st_size
    print(f"{given.output}: {size:,} bytes. Unpack it on the machine, and run: python tvmops-kit/check.py")
    if size > LIMIT:
        sys.exit(f"that is more than {LIMIT:,}; ask for fewer --trials or --targets")


if __name__ == "__main__":
    main()
