"""Pack the kit that checks a GPU machine with no network and no TVM: ``make kit``."""

import argparse
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
LIMIT = 60_000_000
#: What the commands import. PyTorch is the machine's own.
PACKAGES = ("numpy", "ml_dtypes", "click", "rich", "threadpoolctl", "platformdirs", "pyopencl")


def run(*command):
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True)


def wheels(folder, python):
    tags = [f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in ("2014", "_2_17", "_2_27", "_2_28")]
    wanted = ["--only-binary=:all:", f"--python-version={python}", *tags, *PACKAGES]
    run("pip", "download", "--quiet", "--dest", folder, *wanted)
    run("pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT)


def store(archive):
    """Undo a ZIP file's own compression. The kit's, over all files at once, takes half the room."""
    with zipfile.ZipFile(archive) as packed:
        members = [(info, packed.read(info)) for info in packed.infolist()]
    with zipfile.ZipFile(archive, "w") as stored:
        for info, content in members:
            stored.writestr(info, content, zipfile.ZIP_STORED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--python", default="3.12", help="the machine's release of Python")
    parser.add_argument("--cuda", default="sm_90", help="its GPU's architecture, for the tuning candidates")
    parser.add_argument("--trials", type=int, default=120, help="the tuning candidates of each target")
    parser.add_argument("--targets", nargs="+", default=["cuda", "opencl"])
    parser.add_argument("--only", nargs=argparse.REMAINDER, default=[], help="operators and --dtype, for a small kit")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        kit = Path(temporary) / "tvmops-kit"
        wheels(kit / "wheels", given.python)
        shutil.copy(Path(__file__).with_name("check.py"), kit)
        for target in given.targets:
            # A bundle's sm_80 code runs on later cards too, through its PTX.
            archs = ("sm_80", given.cuda) if target == "cuda" else ("group256", "group256-nofp64")
            options = [*given.only, "--target", target]
            run("tvmops", "compile", *options, "--arch", ",".join(archs), "-o", kit / target)
            batch = kit / f"{target}-candidates.zip"
            arch = given.cuda if target == "cuda" else archs[0]
            run("tvmops", "tune", *options, "--trials", given.trials, "--export", batch, "--arch", arch)
            store(batch)
        given.output.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(given.output, "w:xz", preset=1) as archive:
            archive.add(kit, kit.name)
    size = given.output.stat().st_size
    print(f"{given.output}: {size / 1e6:.1f} MB. Unpack it on the machine, and run: python tvmops-kit/check.py")
    if size > LIMIT:
        sys.exit(f"that is more than {LIMIT / 1e6:.0f} MB; ask for fewer --trials")


if __name__ == "__main__":
    main()
