"""Runs ``with_paddle.py``."""

import subprocess
import sys

import pytest

from helpers import ROOT, require_module


@pytest.mark.slow
def test_paddle():
    require_module("paddle", imported=False)
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "tests/with_paddle.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
