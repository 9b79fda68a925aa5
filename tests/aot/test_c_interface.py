"""What a bundle's header offers, and what its library exports."""

import ctypes
import re
import subprocess

import pytest

import tvmops
from bundle_helpers import HOST, LIBRARY, bundle_of, command_here, smoothing_bundle
from helpers import ROOT, require_program
from tvmops import dtypes, ops
from tvmops.aot import c_header, selection
from tvmops.arrays import copying
from tvmops.formats import manifest
from tvmops.runtime import host

FAMILY = host.family(HOST)
NORM = '{"call": "p_norm", "x": "float32[2]", "gradient": false}'
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic-errors", "-fsyntax-only"]


def declared(header):
    return set(re.findall(r"^(?:int32_t |int64_t |const char \*)(tvmops_\w+)\(", header, re.MULTILINE))


@pytest.mark.parametrize("language", ["gcc -x c -std=c99", "g++ -x c++ -std=c++11", "g++ -x c++ -std=c++20"])
def test_the_header_of_every_kernel_compiles_alone_with_the_manual_s_example(tmp_path, language):
    require_program("g++")
    (tmp_path / "tvmops.h").write_text(c_header.render(selection.for_operators(ops.catalogue(), dtypes.FLOATS, "llvm")))
    example = (ROOT / "docs" / "bundles.md").read_text().split("```c\n")[1].split("```")[0]
    (tmp_path / "a.c").write_text(f'#include "tvmops.h"\nint main(void) {{\n{example}return status;\n}}\n')
    done = subprocess.run([*language.split(), *STRICT, tmp_path / "a.c"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_header_offers_only_what_was_built():
    header = (bundle_of(NORM) / "tvmops.h").read_text()
    assert re.findall(r"^// kernel .*", header, re.MULTILINE) == ["// kernel 2: p 2"]
    general = {"tvmops_version", "tvmops_status_text", "tvmops_architecture", "tvmops_set_num_threads"}
    assert declared(header) == {*general, "tvmops_p_norm_forward_float32", "tvmops_p_norm_forward_float32_workspace"}


def test_a_shared_kernel_has_no_function():
    assert "layout" not in c_header.render(form for entry in copying.ENTRIES for form in entry.forms("llvm"))


def test_the_library_tells_its_release():
    version = ctypes.CDLL(str(smoothing_bundle() / FAMILY / LIBRARY)).tvmops_version
    version.restype = ctypes.c_char_p
    assert version().decode() == tvmops.__version__
    assert f'#define TVMOPS_VERSION "{tvmops.__version__}"' in (smoothing_bundle() / "tvmops.h").read_text()


@pytest.mark.parametrize(("arch", "compiler"), [(HOST, None), (HOST, "cc"), ("aarch64", None)])
def test_the_library_exports_only_its_interface(tmp_path, monkeypatch, arch, compiler):
    require_program("readelf")
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC", raising=False)
    command_here("compile", "label_smooth", "--dtype", "float16", "--arch", arch, "-o", bundle := tmp_path / "b")
    library = bundle / host.family(arch) / LIBRARY
    listed = subprocess.run(
        ["readelf", "--dyn-syms", "-dW", library], capture_output=True, text=True, check=True
    ).stdout
    exported = set(re.findall(r"(?:GLOBAL|WEAK) +\w+ +\d+ (\S+)", listed))
    runs = {choice.symbol for choices in manifest.read(bundle).kernels[arch].values() for choice in choices}
    assert exported == declared((bundle / "tvmops.h").read_text()) | runs | {"tvmops_launch", "tvmops_use_openmp"}
    assert "NODELETE" in listed
    assert f"[{LIBRARY}]" in listed
