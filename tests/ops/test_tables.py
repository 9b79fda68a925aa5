"""Many arrays take a few launches, on every target."""

import numpy as np

import tvmops
from helpers import assert_close, normal
from tvmops.formats.workloads import Several, Shaped, Workload
from tvmops.lang.graph import MOST_ARGUMENT_ARRAYS, MOST_PACKED_ARRAYS, PIECE
from tvmops.runtime import places
from tvmops.tracing import replay, watching


def test_many_arrays_are_clipped_in_a_few_launches(random, target):
    most = MOST_PACKED_ARRAYS if target == "cuda" else MOST_ARGUMENT_ARRAYS
    sizes = [*random.integers(1, 500, 2 * most), PIECE - 1, PIECE, PIECE + 1, 3 * PIECE + 5]
    before, place, steps = [normal(random, size) for size in sizes], places.for_host_arrays(target), []
    arrays = [replay.put(place, one.copy()) for one in before]
    norm = np.linalg.norm(np.concatenate(before).astype(float))
    with watching.launches(lambda form, _: steps.append(form.entry.operator)):
        assert_close(replay.get(tvmops.clip_by_global_norm_(arrays, norm / 4)), norm)
    tables = 1 if target == "llvm" else 3
    assert steps == [*["global_norm"] * tables, "p_norm", "p_norm", *["clip_by_global_norm_"] * tables]
    assert_close(np.concatenate([*map(replay.get, arrays)]), np.concatenate(before) / 4)


def test_every_launch_on_a_model_s_gradients_has_work_for_64_cores():
    arrays = Several(Shaped("float32", shape) for shape in [(768,), (768, 768), (3072, 768)] * 12)
    launches = replay.rehearse(Workload("clip_by_global_norm_", {"arrays": arrays, "max_norm": 1}), "llvm")
    sizes = [
        np.prod([*sizes.values()])
        for form, sizes in launches
        if form.dtype == "float32" and form.entry.step != "settle"
    ]
    assert len(sizes) == 2 * (1 + 12)
    assert min(sizes) >= 64 * PIECE
