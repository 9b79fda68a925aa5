"""Runs under Oclgrind: each kernel of one operator and type, at sizes small enough for an interpreter.

Usage: under_oclgrind.py OPERATOR DTYPE [OLD NEW], where OLD is replaced by NEW in the source, to plant a fault.
"""

import math
import sys

import numpy as np

import libraries
import tvmops
from calls import FORMULAS, HEADS, STATS, cases, mapped
from helpers import loading, normal
from tvmops import dtypes, ops
from tvmops.checks import accuracy
from tvmops.checks.suite import Case, stored
from tvmops.lang.graph import PIECE
from tvmops.ops.families.head import chunks
from tvmops.runtime import artifact, kernels, older_bundles, opencl, tuned
from tvmops.tracing.call import with_gradient
from tvmops.tracing.functions import of

operator, dtype, *fault = sys.argv[1:]
random, library = np.random.default_rng(0), libraries.OpenCl()
function, *companions = ops.catalogue()[operator].functions
# Small shares bring every regime within reach of small arrays.
KNOBS = {"map_threads": 64, "map_vectors": 1, "reduce_threads": 64, "reduce_vectors": 1}
KNOBS |= {"matmul_threads": 64, "matmul_large_from": 1}
#: One for each variant of the norms.
POWERS = (0, 1, 2, 3, math.inf, 2.5, 1.5, 0.3)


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
        for width in (3, 19, 32):
            yield (values(43, width), library.put(random.integers(-1, width + 2, 43))), {**own, "reduction": "mean"}
        yield (x, weight), {**own, "sample_weight": values(43, 1), "normalizer": values(1)}


def norms():
    for p in POWERS:
        for shape, axis in (((2, 2100), 1), ((5, 3), 1), ((90, 9), 0), ((3, 2, 5), (0, 2))):
            x = random.standard_normal(shape)
            x[0] = 0
            yield (library.put(stored(x, dtype)),), {"p": p, "axis": axis, "ties": "split"}


def smoothings():
    yield (values(43, 13), values(13)), {}
    yield (library.put(stored(np.ones((41, 16)), dtype)[:, ::3]),), {}


def products():
    yield (values(67, 19), values(19, 72)), {}
    yield (values(3, 1030), values(1030, 5)), {}
    yield (library.put(stored(np.ones((5, 9)), dtype).T), library.put(stored(np.ones((3, 5)), dtype).T)), {}


def layers():
    yield (values(67, 19), values(37, 19), values(37)), {}


def softmax_losses():
    is_focal = operator == "softmax_focal_loss"
    for own in [{"gamma": 2}, {"gamma": 9}] if is_focal else [{"label_smoothing": 0.1}]:
        for rows, classes in ((21, 13), (1, 2100), (5, 45)):
            options = {**own, "weight": library.put(np.arange(classes)), "sample_weight": values(rows)}
            yield (values(rows, classes), library.put(random.integers(-1, 15, rows))), {**options, "reduction": "mean"}
    if not is_focal:
        yield (values(3, 5, 7), values(3, 5, 7)), {"axis": 1}
        yield (values(3, 5, 7), library.put(random.integers(0, 5, (3, 7)))), {"axis": 1}


def heads():
    """In three chunks, of which the last has no row that is kept."""
    layer, is_kept = (values(11, 5), values(19, 5)), np.arange(11) % 2 == 0
    labels, chunks.CHUNK_BYTES = library.put(np.where(is_kept, random.integers(-1, 21, 11), -100)), 700
    if operator == "linear_divergence":
        for beta in (0, 0.5, 1):
            yield (*layer, values(11, 3), values(19, 3)), {"beta": beta, "sample_weight": library.put(is_kept)}
    elif operator == "linear_token_stats":
        yield (*layer, labels), {"outputs": STATS}
    else:
        for is_older in (False, True):
            with older_bundles.forcing(is_older):
                yield (*layer, labels), {"bias": values(19), "reduction": "mean"}
                yield (*layer, labels), {"softcap": 3, "weight": values(19)}
        wide = [library.put(normal(random, count, 5)) for count in (11, 19)]
        for mixed in ((layer[0], wide[1]), (wide[0], layer[1])) if dtype in dtypes.HALVES else ():
            yield (*mixed, labels), {}


def normalisations():
    for p in (2, math.inf):
        for shape, axis in (((2, 2100), 1), ((5, 3), 1), ((90, 9), 0)):
            yield (values(*shape),), {"p": p, "axis": axis}


def lists():
    # A single array has a launch of its own, and several have a table.
    for arrays in ([values(43, 13)], [values(43, 13), values(1), values(0), values(PIECE + 5)]):
        yield (arrays,), {"max_norm": 1} if operator.endswith("_") else {}
    for p in POWERS if operator == "global_norm" else ():
        yield ([values(43, 13), values(1)],), {"p": p}


def formulas():
    for name, (arguments, options) in cases(random, 21, 13, dtype, rare=True):
        if name == operator:
            yield mapped(library.put, arguments), mapped(library.put, options)


CALLS = {
    **dict.fromkeys(FORMULAS, formulas),
    "clip_by_global_norm_": lists,
    "global_norm": lists,
    "label_smooth": smoothings,
    "linear": layers,
    **dict.fromkeys(HEADS, heads),
    "mul": products,
    "normalize": normalisations,
    "p_norm": norms,
    "sigmoid_cross_entropy_with_logits": losses,
    "sigmoid_focal_loss": losses,
    "softmax_cross_entropy": softmax_losses,
    "softmax_focal_loss": softmax_losses,
}


def cases_for_autograd():
    """These reach kernels that no companion does."""
    x, labels = stored(random.standard_normal((21, 13)), dtype), random.integers(0, 13, 21)
    if operator == "linear_cross_entropy":
        yield Case((x, x[:13], labels), {"reduction": "sum"})
    if operator == "softmax_cross_entropy":
        yield Case((x, labels), {"reduction": "mean"})
        yield Case((x, labels), {"weight": random.random(13), "label_smoothing": 0.1})


def knobs(spec):
    return {"knobs": tuple((knob.name, KNOBS[knob.name]) for knob in tuned.declared_now(spec) if knob.name in KNOBS)}


def faulty(spec, fetch=artifact.fetch):
    found = fetch(spec)
    assert fault[0] in found.source
    return found._replace(source=found.source.replace(*fault))


if fault:
    artifact.fetch = faulty
device = opencl.default_stream().device
assert "Oclgrind" in device.model
with loading(knobs):
    for arguments, options in CALLS[operator]():
        result = function(*arguments, **options)
        for gradient in companions[:1]:
            gradient(
                with_gradient(result, of(function).without_gradient),
                *(() if function is tvmops.label_smooth else arguments),
                **options,
            )
        for both in companions[1:]:
            both(*arguments, **options)
        if operator in FORMULAS:
            first = (True, *[False] * (len(ops.catalogue()[operator].differentiable) - 1))
            function.grad(result, *arguments, **options, needs=first)
            function.and_grad(*arguments, **options, needs=first)
    for case in cases_for_autograd():
        list(accuracy.through_autograd(operator, case, dtype, random, "opencl"))
    library.queue.finish()
    forms = [form for entry in ops.catalogue()[operator].own_entries for form in entry.forms("opencl")]
    missed = [form for form in forms if form[1] == dtype and (form[0], device, *form[1:]) not in kernels.loaded]
    assert not missed, [(form[0].name, *form[1:]) for form in missed]
