"""The kit's ``conftest.py``. The tests' own one would hide the kit's bundle, and needs TVM."""

import numpy as np
import pytest

from tvmops.runtime import places


def pytest_configure(config):
    for marker in ("slow", "exhaustive"):
        config.addinivalue_line("markers", f"{marker}: the kit runs these too")


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def real_gpu():
    """A missing GPU is a failure here. In a rehearsal this is the emulated one."""
    return places.for_host_arrays("cuda").device


@pytest.fixture
def emulator():
    from emulator import rehearsal

    return rehearsal.emulator
