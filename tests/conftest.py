import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

# The tests keep their kernels between runs, apart from the user's own.
for name in [name for name in os.environ if name.startswith("TVMOPS_")]:
    del os.environ[name]
os.environ["TVMOPS_CACHE_DIR"] = str(Path(__file__).parent.parent / "build" / "test-cache")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def random():
    return np.random.default_rng(0)
