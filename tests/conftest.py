import functools
import gc
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import tvmops
from emulator.driver import Emulator
from helpers import DEVICES, TARGETS, marks_of, require_opencl, require_program
from tvmops.arrays import validate
from tvmops.arrays.array import Array
from tvmops.runtime import kernels, places
from tvmops.tracing.functions import OPERATORS

# The tests keep their kernels between runs, apart from the user's own kernels and tuning log.
for name in [name for name in os.environ if name.startswith("TVMOPS_")]:
    del os.environ[name]
CACHE = Path(__file__).parent.parent / "build" / "test-cache"
os.environ.update(TVMOPS_CACHE_DIR=str(CACHE), POCL_CACHE_DIR=str(CACHE / "pocl"), XDG_DATA_HOME=str(CACHE / "data"))
# PoCL would compile each kernel a second time, for the size of its work-group.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# The tests' processes share the cores, where a thread that spins while it waits takes another's time.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")
# With all the frameworks loaded, the collector would take a tenth of the time.
gc.set_threshold(50_000, 20, 20)
# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def apart_from_other_tests():
    """A test neither meets the prepared calls of another, nor leaves its operators to the next."""
    kernels.prepared.clear()
    with mock.patch.dict(OPERATORS):
        yield


@pytest.fixture
def random():
    return np.random.default_rng(0)


_usual_emulator = functools.cache(Emulator)


@pytest.fixture
def emulator():
    require_program("g++")
    with _usual_emulator().installed() as installed:
        installed.calls.clear()
        installed.launched.clear()
        yield installed


@pytest.fixture
def real_gpu():
    try:
        return places.for_host_arrays("cuda").device
    except tvmops.Error as error:
        pytest.skip(f"needs a real GPU, and {error}")


def _target(request):
    if request.param == "opencl":
        require_opencl()
    if needed := {"cuda": "real_gpu", "cuda-emulated": "emulator"}.get(request.param):
        request.getfixturevalue(needed)
    return request.param.removesuffix("-emulated")


target = pytest.fixture(_target, name="target", params=[pytest.param(name, marks=marks_of(name)) for name in TARGETS])
# For tests of the code that is generated for devices, which CI runs on all of them.
device_target = pytest.fixture(
    _target, name="device_target", params=[pytest.param(name, marks=pytest.mark.slow) for name in DEVICES]
)


@pytest.fixture
def default_target(target, monkeypatch):
    """Calls that name no target run on each in turn."""
    place = validate.place
    monkeypatch.setattr(validate, "place", lambda function, given, *rest: place(function, given or target, *rest))


@pytest.fixture
def copying_all(monkeypatch):
    """No array is read with its axes in another order."""
    monkeypatch.setattr(Array, "order", lambda _: None)
    monkeypatch.setattr(Array, "column_major", lambda *_: None)
