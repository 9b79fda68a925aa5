"""The OpenCL kernels have no race and no access out of bounds."""

import itertools
import os
import subprocess
import sys

import pytest

from helpers import ROOT, require_program, sweep
from tvmops import dtypes, ops

pytestmark = pytest.mark.slow


def findings(tmp_path, *arguments):
    """Oclgrind's log. Its status says nothing of what it found."""
    require_program("oclgrind")
    log = tmp_path / "log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--check-api", "--num-threads", "1", "--log", log]
    command += [sys.executable, ROOT / "tests" / "under_oclgrind.py", *arguments]
    done = subprocess.run(command, env={**os.environ, "PYOPENCL_NO_CACHE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return log.read_text()


#: One for each template: a product, a reduction, a map with sums, and those that order rows.
IN_CI = [("mul", "float16"), ("softmax_cross_entropy", "float32"), ("sigmoid_cross_entropy_with_logits", "float32")]
IN_CI += [("linear_token_stats", "float32")]


@pytest.mark.parametrize("choice", sweep(itertools.product(ops.catalogue(), dtypes.FLOATS), IN_CI), ids="-".join)
def test_every_kernel_is_clean(tmp_path, choice):
    assert findings(tmp_path, *choice)[:3000] == ""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("barrier(CLK_LOCAL_MEM_FENCE);", "", "data race"),
        ("(result_at >> ", "((result_at + 4) >> ", "Invalid write"),
        ("(size_t)(address) & 15", "0", "not aligned"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, old, new, text):
    assert text in findings(tmp_path, "mul", "float32", old, new)
