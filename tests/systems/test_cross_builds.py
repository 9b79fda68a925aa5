"""Bundles and batches for another system: what their files are, and that this system refuses them."""

import hashlib
import re
import shutil
import struct

import lief
import pytest

import tvmops
from bundle_helpers import command_here, smoothing_bundle
from helpers import command, python
from tvmops import system
from tvmops.formats import manifest
from tvmops.runtime import host
from tvmops.tuning import serving

pytestmark = pytest.mark.skipif(system.OWN != system.LINUX, reason="builds for the other systems")
#: All that the library may need of macOS.
FROM_MACOS = (
    r"_(pthread_\w+|mem(cpy|set|move)|bzero|malloc|free|posix_memalign|getenv|strtol|sysconf|sysctlbyname|sched_yield"
    r"|clock_gettime|__stack_chk_\w+)|dyld_stub_binder"
)
LINKER_S_OWN = {"__dso_handle", "_mh_dylib_header"}


def built(folder, name, *options):
    """The functions that the bundle's library is to export."""
    command_here("compile", "label_smooth", "--dtype", "float16", "--system", name, *options, "-o", folder)
    declared = re.findall(
        r"^(?:int32_t |int64_t |const char \*)(tvmops_\w+)\(", (folder / "tvmops.h").read_text(), re.M
    )
    kernels = manifest.read(folder).kernels.values()
    runs = {choice.symbol for named in kernels for choices in named.values() for choice in choices}
    return {*declared, *runs, "tvmops_launch", "tvmops_use_openmp"}


def is_signed(data, signature):
    """Whether the signature's code directory has the hash of each page. macOS on Arm runs no other code."""
    (start,) = (match.start() for match in re.finditer(b"\xfa\xde\x0c\x02", signature))
    hashes, _, _, pages, limit, size, _, _, page_bits = struct.unpack_from(">5I4B", signature, start + 16)
    expected = (hashlib.sha256(data[:limit][n << page_bits : n + 1 << page_bits]).digest() for n in range(pages))
    return pages > 0 and signature[start + hashes :][: pages * size] == b"".join(expected)


@pytest.mark.slow
def test_a_library_for_macos(tmp_path):
    interface = built(tmp_path, "macOS")
    path = tmp_path / "aarch64/libtvmops.dylib"
    library = lief.MachO.parse(path).at(0)
    assert (manifest.read(tmp_path).system, [*manifest.read(tmp_path).kernels]) == (
        "Darwin",
        ["aarch64", "aarch64-bf16"],
    )
    assert library.header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64
    assert library.header.file_type == lief.MachO.Header.FILE_TYPE.DYLIB
    assert list(library.build_version.minos) == [11, 0, 0]
    assert {one.name for one in library.libraries} == {"@rpath/libtvmops.dylib", "/usr/lib/libSystem.B.dylib"}
    # zig's linker takes no list of exports. The others have names of our own, so they replace nothing in a program.
    exported = {symbol.name.removeprefix("_") for symbol in library.exported_symbols}
    assert interface <= exported
    assert {name for name in exported - interface if not name.startswith("tvmops_k")} <= LINKER_S_OWN
    needed = {binding.symbol.name for binding in library.bindings}
    assert "_pthread_create" in needed
    assert [name for name in needed if not re.fullmatch(FROM_MACOS, name)] == []
    assert is_signed(path.read_bytes(), bytes(library.code_signature.content))
    with pytest.raises(tvmops.Error, match="built for macOS, and this is Linux; build it again with --system linux"):
        tvmops.load_bundle(tmp_path)


@pytest.mark.slow
def test_a_library_for_windows(tmp_path):
    interface = built(tmp_path, "windows", "--arch", "x86-64")
    library = lief.PE.parse(tmp_path / "x86-64/tvmops.dll")
    assert {one.name for one in library.get_export().entries} == interface
    assert {one.name for one in library.imports} <= {"kernel32.dll", "ntdll.dll", "ucrtbase.dll"}
    assert b"__imp_tvmops_version" in (tmp_path / "x86-64/tvmops.lib").read_bytes()
    assert "A bundle for llvm on Windows" in command("inspect", tmp_path)


@pytest.mark.parametrize(("name", "arch"), [("windows", "aarch64"), ("macos", "x86-64")])
def test_a_system_on_a_cpu_that_it_lacks_is_refused(tmp_path, name, arch):
    chosen = ["label_smooth", "--system", name, "--arch", arch]
    assert f"on {arch}; expected" in command_here("compile", *chosen, "-o", tmp_path / "bundle", status=1)
    assert f"on {arch}; expected" in command_here("tune", *chosen, "--export", tmp_path / "batch", status=1)
    assert not list(tmp_path.iterdir())


def test_only_a_batch_is_tuned_for_another_system():
    assert "--system goes with --export" in command("tune", "--system", "macos", status=2)
    with pytest.raises(ValueError, match="system goes with export"):
        tvmops.tune(system="macos")


@pytest.mark.slow
def test_a_batch_for_another_system_is_refused(tmp_path):
    options = {"dtype": "float32", "trials": 0, "arch": "x86-64", "system": "windows"}
    tvmops.tune("label_smooth", export=tmp_path / "batch", **options)
    output = command("measure", tmp_path / "batch", "--log", tmp_path / "log", status=1)
    assert "built for Windows; export it with --system linux" in output


def test_a_farm_s_worker_refuses_a_job_from_another_system():
    reply = serving._reply({"tvmops": tvmops.__version__, "system": "macOS", "target": "llvm"})
    assert reply["error"] == "it runs Linux, and the job builds kernels for macOS"


def test_git_may_convert_the_pkg_config_file(tmp_path):
    bundle = shutil.copytree(smoothing_bundle(), tmp_path / "bundle")
    path = bundle / host.architectures()[0] / "tvmops.pc"
    path.write_text(path.read_text(), newline="\r\n")
    assert "match their checksums" in command("inspect", bundle)


@pytest.mark.parametrize(("name", "best"), [("Apple M1 Pro", "aarch64"), ("Apple M3", "aarch64-bf16")])
def test_a_mac_s_features_follow_from_what_sysctl_prints(tmp_path, name, best):
    (tmp_path / "sysctl").write_text(f"#!/bin/sh\necho 'machdep.cpu.brand_string: {name}'\n")
    (tmp_path / "sysctl").chmod(0o755)
    program = """
    import platform
    from tvmops import system
    from tvmops.runtime import host
    system.OWN, platform.system, platform.machine = system.MACOS, lambda: "Darwin", lambda: "arm64"
    print(host.cpu_name(), host.architectures()[-1])
    """
    assert python(program, PATH=tmp_path).stdout == f"{name} {best}\n"
