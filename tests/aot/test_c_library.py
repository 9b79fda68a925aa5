"""A bundle's C library: on this CPU, and under QEMU on others."""

import re
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bundle_helpers import HOST, command_here, qemu
from helpers import ROOT, assert_close, require_program
from tvmops.compiler import toolchain
from tvmops.runtime import host

pytestmark = pytest.mark.slow

FAMILY = host.family(HOST)
OTHER = {"x86-64": "aarch64", "aarch64": "x86-64"}[FAMILY]
EXAMPLE = ROOT / "examples" / "c" / "train.c"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    archs = f"x86-64-v2,x86-64-v3,aarch64,{HOST}"
    command_here("compile", "--workloads", ROOT / "tests/aot/train.jsonl", "--arch", archs, "-o", folder / "bundle")
    return folder / "bundle"


def compiled(bundle, source, family, folder, *flags):
    require_program("pkg-config")
    flags += (*subprocess.check_output(["pkg-config", "--cflags", "--libs", bundle / family / "tvmops.pc"]).split(),)
    compiler = toolchain.require(family)[0]
    # Without -O2, zig would first build its sanitiser's library.
    subprocess.run(
        [*compiler, "-O2", "-Wall", "-Wextra", "-Werror", source, *flags, "-o", folder / "program"], check=True
    )
    return folder / "program"


def run(*program, status=0):
    done = subprocess.run(program, env={}, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def expected():
    """The example's figures, from the same training in PyTorch with float64."""
    rows, features, classes = 4001, 37, 11
    noise = (np.arange(rows * features, dtype=np.uint32) * np.uint32(2654435761) >> 24) / 256 - 0.5
    hot = F.one_hot(torch.arange(rows) % classes).double()
    x = torch.from_numpy(noise).reshape(rows, features) + F.pad(hot, (0, features - classes))
    weights, figures = torch.zeros(features, classes, dtype=torch.float64, requires_grad=True), []
    for _ in range(20):
        logits, norms = x @ weights, torch.linalg.vector_norm(weights, dim=0)
        entropies = F.binary_cross_entropy_with_logits(logits, hot, reduction="none")
        focal = ((0.75 - 0.5 * hot) * (hot - logits.sigmoid()) ** 2 * entropies).sum() / rows
        entropy = F.binary_cross_entropy_with_logits(logits, 0.9 * hot + 0.1 / classes)
        figures.append([focal.item(), entropy.item(), norms[0].item()])
        weights = (weights - 2 * torch.autograd.grad(focal + entropy + 0.001 * norms.sum(), weights)[0]).detach()
        weights.requires_grad_()
    return figures


def assert_trains(output, arch, expected):
    assert f"the kernels of {arch}\n" in output
    assert_close(re.findall(r"focal (\S+), cross-entropy (\S+), norm (\S+)", output), expected)


def test_the_example(bundle, tmp_path, expected):
    assert_trains(run(compiled(bundle, EXAMPLE, FAMILY, tmp_path, "-std=c99")), HOST, expected)


def test_the_example_on_the_other_family_of_cpus(bundle, tmp_path, expected):
    output = run(*qemu(OTHER), compiled(bundle, EXAMPLE, OTHER, tmp_path))
    assert_trains(output, "aarch64" if OTHER == "aarch64" else "x86-64-v3", expected)


@pytest.mark.exhaustive
def test_an_older_cpu_gets_older_code_or_an_error(bundle, tmp_path, expected):
    program = compiled(bundle, EXAMPLE, "x86-64", tmp_path)
    for cpu, arch in (("Haswell", "x86-64-v3"), ("Haswell,-fma", "x86-64-v2"), ("Nehalem", "x86-64-v2")):
        assert_trains(run(*qemu("x86-64"), "-cpu", cpu, program), arch, expected)
    assert "no code that this CPU can run" in run(*qemu("x86-64"), "-cpu", "core2duo", program, status=1)


_CHECKS = r"""
#include <assert.h>
#include <dirent.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include "tvmops.h"

static int threads() {
  int count = 0;
  for (DIR *tasks = opendir("/proc/self/task"); dirent *task = readdir(tasks);) count += task->d_name[0] != '.';
  return count;
}

static int32_t focal(const float *x, tvmops_operand labels, double gamma, float *dx, int64_t rules = 0) {
  tvmops_operand one = tvmops_constant(1);
  return tvmops_sigmoid_focal_loss_both_float32(2, 2, 0, /* ignore_index */ 3, rules, TVMOPS_BY_NORMALIZER, x, labels,
                                                one, one, one, gamma, 1, 1, 0, 0, one, 0, 0, 0, dx, 0);
}

int main() {
  float x[4] = {3, 4, 0, 0}, dx[4] = {7, 7, 7, 7}, norm;
  int64_t labels[2] = {0, 3};
  assert(focal(x, tvmops_array(labels, TVMOPS_INT64, 2), 2, dx) == TVMOPS_BAD_LABEL);
  assert(focal(x, tvmops_array(labels, TVMOPS_INT64, 2), 1.5, dx) == TVMOPS_NOT_BUILT);
  assert(focal(x, tvmops_array(labels, TVMOPS_INT64, 2), NAN, dx) == TVMOPS_BAD_ARGUMENT);
  assert(focal(x, tvmops_array(labels, TVMOPS_INT64, 3), 2, dx) == TVMOPS_BAD_ARGUMENT);
  assert(focal(x, tvmops_array(x, TVMOPS_FLOAT32, 2), 2, dx) == TVMOPS_BAD_ARGUMENT);
  assert(focal(0, tvmops_array(labels, TVMOPS_INT64, 2), 2, dx) == TVMOPS_BAD_ARGUMENT);
  assert(dx[0] == 7 && dx[3] == 7);
  int64_t odd[2] = {-1, 3};
  tvmops_operand unusual = tvmops_array(odd, TVMOPS_INT64, 2);
  assert(focal(x, unusual, 2, dx, TVMOPS_IGNORE_INDEX) == TVMOPS_BAD_LABEL);
  assert(focal(x, unusual, 2, dx, TVMOPS_IGNORE_INDEX | TVMOPS_IGNORE_NEGATIVE) == TVMOPS_OK && !dx[0] && !dx[3]);
  assert(focal(x, unusual, 2, dx, TVMOPS_NEGATIVE_IS_BACKGROUND | TVMOPS_NAN_OUT_OF_RANGE) == TVMOPS_OK);
  assert(dx[0] > 0 && isnan(dx[3]));
  assert(tvmops_p_norm_forward_float32(1, -4, 1, 2, x, &norm, 0, 0, 0) == TVMOPS_BAD_ARGUMENT);
  assert(tvmops_p_norm_forward_float32_workspace(1LL << 40, 1LL << 40, 1, 2, x, &norm, 0, 0) == TVMOPS_BAD_ARGUMENT);
  assert(tvmops_p_norm_forward_float32(1, 0, 1, 2, 0, &norm, 0, 0, 0) == TVMOPS_OK && norm == 0);
  assert(tvmops_mul_forward_float32(2, 2, 2, 0, 0, 1, x, x, 0, 0) == TVMOPS_BAD_ARGUMENT);
  assert(!strcmp(tvmops_version(), TVMOPS_VERSION));
  assert(tvmops_set_num_threads(-1) == TVMOPS_BAD_ARGUMENT);

  int64_t size = 1 << 22;
  float *many = (float *)calloc(size, 4);
  many[0] = 3, many[size - 1] = 4;
  int64_t bytes = tvmops_p_norm_forward_float32_workspace(1, size, 1, 2, many, &norm, 0, 0);
  char *workspace = (char *)memset(malloc(bytes + 1), 7, bytes + 1);
  assert(bytes > 0 && threads() == 1 && tvmops_set_num_threads(3) == TVMOPS_OK);
  assert(tvmops_p_norm_forward_float32(1, size, 1, 2, many, &norm, 0, 0, workspace) == TVMOPS_OK && norm == 5);
  assert(threads() == 3 && workspace[0] != 7 && workspace[bytes] == 7);
}
"""


def test_statuses_threads_and_the_workspace_from_cpp(bundle, tmp_path):
    require_program("g++")
    (tmp_path / "checks.cpp").write_text(_CHECKS)
    linking = [f"-I{bundle}", f"-L{bundle / FAMILY}", "-ltvmops", f"-Wl,-rpath,{bundle / FAMILY}"]
    subprocess.run(["g++", tmp_path / "checks.cpp", *linking, "-o", tmp_path / "checks"], check=True)
    assert run(tmp_path / "checks") == ""
