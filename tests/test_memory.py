"""Large results are recycled safely, and contiguous input is never copied."""

import tracemalloc

import numpy as np
import pytest
import torch

import tvmops
from helpers import call_with, every_function, python
from tvmops.runtime import pool

LARGE = np.ones(2**21, np.float32)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_block_is_reused_only_after_its_last_view(convert):
    def smoothed(epsilon):
        result = tvmops.label_smooth_grad(convert(LARGE), epsilon=epsilon)
        return result[5:], np.asarray(result).ctypes.data

    pool.clear()
    view, address = smoothed(0.5)
    other, second = smoothed(0.25)
    assert second != address
    assert (view == 0.5).all()
    del view
    assert smoothed(0)[1] == address
    assert (other == 0.75).all()


@pytest.mark.parametrize(("megabytes", "kept"), [(0, 0), (20, 16)])
def test_the_pool_keeps_to_its_limit(megabytes, kept):
    source = """
    import numpy as np, tvmops
    results = [tvmops.label_smooth(np.ones(2**21, np.float32)) for _ in range(5)]
    del results
    print(tvmops.runtime.pool.kept() >> 20)
    """
    assert int(python(source, TVMOPS_POOL_MB=megabytes).stdout) == kept


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_contiguous_input_is_not_copied(random, convert):
    calls = every_function(random, 1500, 500)
    x = calls[0][1][0]
    for call in [*calls, (tvmops.mul, (x.T, x), {})]:
        results = call_with(convert, *call)
        tracemalloc.start()
        call_with(convert, *call)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < sum(values.nbytes for values in results if isinstance(values, np.ndarray)) + x.nbytes / 20
