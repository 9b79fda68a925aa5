"""Run Windows's Python under Wine, with this checkout installed in it: ``python tools/wine.py -m tvmops doctor``.

It needs ``wine`` and ``micromamba`` on the path, and keeps all that it makes in ``build/wine``.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
FOLDER = ROOT / "build" / "wine"
PYTHON = FOLDER / "python" / "python.exe"
PROGRAMS = ("wine", "micromamba")
#: Wine 8 lacks functions that Python 3.12 and NumPy 2 call.
_RELEASE, _OLD_PACKAGES = "3.11", ("numpy<2", "ml_dtypes<0.6")
_SETTINGS = {
    "WINEPREFIX": str(FOLDER / "prefix"),
    "WINEDEBUG": "-all",
    # Without these, Wine offers to download .NET and a browser, and opens a debugger at a crash.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=",
    # TVM catches hundreds of its own errors as it is imported, and Wine takes 20 seconds over their tracebacks.
    "TVM_TRACEBACK_LIMIT": "0",
    "LC_ALL": "C.UTF-8",
    "PYTHONSAFEPATH": "1",
}


def path(own: Path) -> str:
    """A path of this machine, as Wine's programs know it."""
    return "Z:" + str(own.absolute()).replace("/", "\\")


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TVMOPS_"))} | _SETTINGS


@functools.cache
def install() -> None:
    """Make Wine's folder and Python if they are missing, and install the checkout as it is now."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        raise SystemExit(f"Error: running Windows's Python needs {' and '.join(missing)}; see docs/systems.md")
    if not (ready := FOLDER / "ready").exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir(parents=True)
        source = ["--platform", "win-64", "--override-channels", "--channel", "conda-forge", f"python={_RELEASE}"]
        subprocess.run(["micromamba", "create", "--yes", "--quiet", "--prefix", PYTHON.parent, *source], check=True)
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=_environment(), capture_output=True, check=True)
        ready.touch()
    # pip would read the dependencies' markers as Linux does, whatever its --platform.
    where = ["--target", PYTHON.parent / "Lib/site-packages", "--python-platform=windows", "--python-version", _RELEASE]
    wanted = ["--reinstall-package=tvmops", f"tvmops[tune] @ {ROOT.as_uri()}", "pytest", *_OLD_PACKAGES]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "--quiet", *where, *wanted], check=True)


def run(*command: object, settings: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run a program of Windows to its end. Its streams are pipes, since Python cannot open others under Wine."""
    install()
    return subprocess.run(
        ["wine", *map(str, command)],
        env=_environment() | dict(settings or {}),
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )


if __name__ == "__main__":
    done = run(PYTHON, *sys.argv[1:], settings={n: v for n, v in os.environ.items() if n.startswith("TVMOPS_")})
    print(done.stdout, end="")
    sys.exit(done.returncode)
