"""What the tests of bundles share."""

import functools
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from helpers import command, require_program
from tvmops import system
from tvmops.aot import build
from tvmops.cli import common
from tvmops.formats import manifest
from tvmops.runtime import host

HOST = host.architectures()[-1]
#: A bundle for a CPU with bfloat16 instructions also has the architecture without them.
BUILT = sorted({host.base(HOST), HOST})
LIBRARY = build.library_name(system.OWN)
_FOLDER = tempfile.TemporaryDirectory(prefix="tvmops-bundles-")


def without_workers():
    """A command's jobs run in this process, which has the compiler loaded and knows of what a test has planted."""
    return mock.patch.object(
        common, "run_jobs", lambda function, jobs, _=1, **__: [function(*j) for j in jobs.values()]
    )


def command_here(*arguments, status=0):
    with without_workers():
        return command(*arguments, status=status)


@functools.cache
def bundle_of(*calls):
    """A bundle for this CPU with the kernels of some workloads. It is built once, so copy it to change it."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    (folder / "calls.jsonl").write_text("\n".join(calls))
    command_here("compile", "--workloads", folder / "calls.jsonl", "--arch", HOST, "-o", folder / "bundle")
    return folder / "bundle"


def smoothing_bundle():
    """Both float32 kernels of label_smooth."""
    return bundle_of('{"call": "label_smooth", "x": "float32[3, 4]"}')


def rewrite(bundle, change):
    """Change the manifest as another release might have written it."""
    fields = json.loads((bundle / manifest.NAME).read_text())
    del fields["checksum"]
    change(fields)
    (bundle / manifest.NAME).write_text(json.dumps({**fields, "checksum": manifest._checksum(fields)}))


def reordered(value):
    """With the keys of every object in the opposite order."""
    if isinstance(value, dict):
        return {key: reordered(item) for key, item in reversed(value.items())}
    return [*map(reordered, value)] if isinstance(value, list) else value


def qemu(family):
    """The command that runs a program for a family of CPUs."""
    machine = family.replace("-", "_")
    require_program(f"qemu-{machine}")
    is_foreign = family != host.family(HOST)
    libraries = Path(f"/usr/{machine}-linux-gnu")
    if is_foreign and not (libraries / "lib").is_dir():
        require_program(f"{libraries}/lib/libc.so.6")
    return [shutil.which(f"qemu-{machine}"), *(["-L", libraries] if is_foreign else [])]
