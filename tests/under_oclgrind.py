"""Runs under Oclgrind: each kernel of one operator and type, at sizes small enough for an interpreter.

Usage: under_oclgrind.py OPERATOR DTYPE [OLD NEW], where OLD is replaced by NEW in the source, to plant a fault.
"""

import math
import sys

import numpy as np

import libraries
import tvmops
from helpers import loading
from tvmops import ops
from tvmops.evaluation.suite import stored
from tvmops.runtime import artifact, kernels, opencl

operator, dtype, *fault = sys.argv[1:]
random, library = np.random.default_rng(0), libraries.OpenCl()
function, gradient, *fused = ops.catalogue()[operator].functions
# Small shares bring every regime within reach of small arrays.
KNOBS = {
    "map": {"map_threads": 64, "map_vectors": 1},
    "reduce": {"reduce_threads": 64, "reduce_vectors": 1},
    "matmul": {"matmul_threads": 64, "matmul_large_from": 1},
}


def values(*shape):
    return library.put(stored(random.standard_normal(shape), dtype))


def losses():
    gammas = [{"gamma": gamma} for gamma in (2, 1.5, 9)] if operator == "sigmoid_focal_loss" else [{}]
    for own in gammas:
        x, weight = values(43, 13), library.put(random.random((13, 43)).T)
        classes = random.integers(-1, 15, 43)
        table = {"weight": library.put(np.arange(13))} if own else {"pos_weight": values(13)}
        yield (x, library.put(classes)), {**own, **table, "reduction": "mean", "sample_weight": values(43)}
        yield (x, values(43, 13)), {**own, "reduction": "mean"}
        yield (x, weight), {**own, "sample_weight": values(43, 1), "normalizer": values(1)}


def norms():
    for p in (0, 1, 2, 3, math.inf, 2.5, 0.3):
        for shape, axis in (((2, 2100), 1), ((5, 3), 1), ((90, 9), 0), ((3, 2, 5), (0, 2))):
            x = random.standard_normal(shape)
            x[0] = 0
            yield (library.put(stored(x, dtype)),), {"p": p, "axis": axis, "ties": "split"}


def smoothings():
    yield (values(43, 13), values(13)), {}
    yield (library.put(stored(np.ones((41, 16)), dtype)[:, ::3]),), {}


def products():
    yield (values(67, 19), values(19, 72)), {}
    yield (library.put(stored(np.ones((5, 9)), dtype).T), library.put(stored(np.ones((3, 5)), dtype).T)), {}


def knobs(spec):
    pattern = {"p_norm.forward": "reduce", "mul.forward": "matmul", "layout.copy": ""}.get(spec.entry.name, "map")
    return {"knobs": tuple(KNOBS.get(pattern, {}).items())}


def faulty(spec, fetch=artifact.fetch):
    found = fetch(spec)
    assert fault[0] in found.source
    return found._replace(source=found.source.replace(*fault))


if fault:
    artifact.fetch = faulty
device = opencl.default_stream().device
assert "Oclgrind" in device.model
with loading(knobs):
    for arguments, options in {"p_norm": norms, "label_smooth": smoothings, "mul": products}.get(operator, losses)():
        result = function(*arguments, **options)
        gradient(result, *(() if function is tvmops.label_smooth else arguments), **options)
        for both in fused:
            both(*arguments, **options)
    library.queue.finish()
    forms = [form for entry in ops.catalogue()[operator].entries for form in entry.forms("opencl")]
    assert not [form for form in forms if form[1] == dtype and (form[0], device, *form[1:]) not in kernels.loaded]
