"""Calls of every operator and companion, at any size and in any type."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tvmops import dtypes, ops
from tvmops.checks.suite import Case, stored
from tvmops.nested import listed

OPERATORS = ops.catalogue()
#: The operators that are declared as a user's are.
FORMULAS = [name for name, operator in OPERATORS.items() if operator.definition]
#: Formulas share all their code but the mathematics. So CI's longer checks take one for each loop pattern.
CHECKED_IN_CI = [
    *(name for name in OPERATORS if name not in FORMULAS),
    "box_iou_loss",
    "dice_loss",
    "quality_focal_loss",
]
HEADS = ("linear_cross_entropy", "linear_token_stats", "linear_divergence")
STATS = ("log_probs", "entropy", "logsumexp", "argmax", "mean_logits", "log_sum_sq_probs")


def mapped(change, value):
    """`value` with each array changed, however deep in lists, tuples and dicts."""
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(change, item) for item in value)
    return change(value) if isinstance(value, np.ndarray) else value


class Call(NamedTuple):
    function: Callable
    arguments: tuple
    options: dict

    def run(self, convert=np.copy, **further):
        """The function's result on converted arrays, followed by any that it changes in place."""
        arguments = mapped(convert, self.arguments)
        options = {name: mapped(convert, value) for name, value in self.options.items()}
        result = self.function(*arguments, **options, **further)
        return [result, *(arguments[0] if self.function.__name__.endswith("_") else ())]

    def __str__(self):
        def brief(value):
            return mapped(lambda values: f"{values.dtype}{list(values.shape)}", value)

        options = {name: brief(value) for name, value in self.options.items()}
        return f"{self.function.__name__}{brief(self.arguments)} {options}"


def bits(results):
    return [values.tobytes() for values in listed(results) if values is not None]


def _of_detectors(random, x, z, weights, dtype, rare):
    (rows, columns), p = x.shape, stored(0.1 + 0.8 * z, dtype)
    boxes = [stored(random.random((rows, 4)) + np.array([0, 0, 1, 1]), dtype) for _ in range(2)]
    scored = random.integers(0, columns + 1, rows), random.random(rows, np.float32)
    by_row, dense = {"sample_weight": weights(rows)}, {"sample_weight": weights(rows, 1), "reduction": "mean"}
    yield "smooth_l1_loss", Case((x, z), dense)
    yield "squared_error", Case((x, z), {})
    for kind in ("giou", "iou", "diou", "ciou")[: 4 if rare else 1]:
        yield "box_iou_loss", Case(tuple(boxes), {"kind": kind, **by_row})
        yield "mmdet_box_loss", Case(tuple(boxes), {"kind": kind, "reduction": "sum"})
    for flag in (True, False)[: 1 + rare]:
        yield "dice_loss", Case((x, z), {"squared": not flag, **by_row})
        yield "mmdet_dice_loss", Case((p, z), {"activate": flag, "reduction": "sum"})
        yield "varifocal_loss", Case((x, z), {"iou_weighted": flag, "gamma": 2 if flag else 1.5})
        yield "quality_focal_loss", Case((x, *(scored if flag else [z])), dense)
        yield "probability_focal_loss", Case((p, *(scored if flag else [z])), dense)


def cases(random, rows, columns, dtype="float32", rare=False, weight_type=None):
    """Pairs of an operator and a `Case`. With the `rare` ones they reach every kernel, and else a few of each."""
    turn = rows + columns

    def values(*shape):
        return stored(random.standard_normal(shape, np.float32), dtype)

    def weights(*shape):
        return stored(random.uniform(1, 3, shape), weight_type or dtypes.ALL[turn % len(dtypes.ALL)])

    def classes(count, length):
        kind = dtypes.INTEGERS[turn % len(dtypes.INTEGERS)]
        return stored(random.integers(0, min(count, np.iinfo(kind).max), length), kind)

    x, z, other = values(rows, columns), random.random((rows, columns), np.float32), turn % 37 + 1
    reduced, reduction = {"reduction": "mean"}, {"reduction": ("none", "sum")[turn // 2 % 2]}
    hard = {"label_kind": "class", "sample_weight": weights(rows), **reduction}
    soft = {"sample_weight": weights(rows, columns), **reduced}
    if columns:
        labels, with_background = classes(columns, rows), classes(columns + 1, rows)
        yield "sigmoid_focal_loss", Case((x, with_background), {**hard, "weight": weights(columns + turn % 2)})
        yield "sigmoid_cross_entropy_with_logits", Case((x, z), {**soft, "pos_weight": weights(columns)})
        yield "softmax_cross_entropy", Case((x, labels), {"label_smoothing": 0.1, **reduced})
        yield "softmax_focal_loss", Case((x, labels), {"weight": weights(columns), **reduced})
        head = {"bias": values(columns), "weight": weights(columns), **reduced}
        layer, teacher = (values(rows, other), values(columns, other)), (values(rows, 3), values(columns, 3))
        yield "linear_cross_entropy", Case((*layer, labels), head)
        yield "linear_token_stats", Case((*layer, labels), {"outputs": STATS, "ignore_index": 1})
        yield "linear_divergence", Case((*layer, *teacher), {"return_entropy": True, **reduction})
        yield "distribution_focal_loss", Case((x, z[:, 0] * (columns - 1)), {"sample_weight": weights(rows), **reduced})
    yield from _of_detectors(random, x, z, weights, dtype, rare)
    yield "label_smooth", Case((x, weights(columns)), {})
    yield "mul", Case((x, values(columns, other)), {})
    yield "mul", Case((values(other, rows).T, values(columns, other).T), {})
    yield "linear", Case((x, values(other, columns), values(other)), {})
    yield "global_norm", Case(([x, values(rows)],), {})
    yield "clip_by_global_norm_", Case(([x, values(rows)],), {"max_norm": 0.01})
    for axis in (None, 0, 1):
        yield "p_norm", Case((x,), {"axis": axis})
    for axis in (0, 1):
        yield "normalize", Case((x,), {"axis": axis})
    if not rare:
        return

    for p in (0, 1, 3, math.inf, 2.5, 1.5, 0.4):
        yield "p_norm", Case((x,), {"p": p, "axis": 0, "ties": "split"})
        yield "p_norm", Case((x,), {"p": p, "axis": 1})
        yield "global_norm", Case(([x, values(rows)],), {"p": p})
    yield "clip_by_global_norm_", Case(([x],), {"max_norm": 0.01})
    for p in (2, 0.4):
        yield "p_norm", Case((values(2, rows, 2, min(columns, 70)),), {"p": p, "axis": (1, 3)})
    for axis in (0, 1):
        yield "normalize", Case((x,), {"p": 1.5, "axis": axis})
    if dtype == "float32":
        yield "label_smooth", Case((stored(z < 0.5, (*dtypes.INTEGERS, "bool")[turn % 9]), weights(rows, 1)), {})
    for labels in (z, z.astype(np.float64)):
        yield "sigmoid_cross_entropy_with_logits", Case((x, labels), {"sample_weight": weights(rows, 1)})
        for gamma in (2, 1.5):
            yield "sigmoid_focal_loss", Case((x, labels), {**soft, "gamma": gamma})
    for gamma in (2, 1.5):
        yield "sigmoid_focal_loss", Case((x, z), {"gamma": gamma, **reduction})
    if rows:
        yield "softmax_cross_entropy", Case((x, z), {"axis": 0, "sample_weight": weights(columns)})
        yield "softmax_cross_entropy", Case((x, classes(rows, columns)), {"axis": 0, "weight": weights(rows)})
    if columns:
        labels = classes(columns, rows)
        for gamma in (1.5, 20):
            yield "sigmoid_focal_loss", Case((x, with_background), {**hard, "gamma": gamma})
        for gamma in (2, 1.5):
            yield "sigmoid_focal_loss", Case((x, with_background), {**soft, "label_kind": "class", "gamma": gamma})
        yield "sigmoid_cross_entropy_with_logits", Case((x, with_background), {**hard, "pos_weight": weights(columns)})
        smoothed = {"weight": weights(columns), "label_smoothing": 0.1, **reduced}
        yield "softmax_cross_entropy", Case((x, labels), smoothed)
        yield "softmax_cross_entropy", Case((x, z), {"weight": weights(columns), **reduction})
        yield "softmax_cross_entropy", Case((x, labels), {"weight": weights(columns), "sample_weight": weights(rows)})
        yield "softmax_focal_loss", Case((x, labels), {"gamma": 20, "sample_weight": weights(rows)})
        yield "linear_cross_entropy", Case((values(rows, other), values(other, columns).T, labels), {"softcap": 2.0})
        for beta in (0.4, 1):
            yield "linear_divergence", Case((*layer, *teacher), {"beta": beta, "sample_weight": weights(rows) > 1.5})
        for at in range(2 * (dtype in dtypes.HALVES)):
            mixed = (one.astype(np.float32) if number == at else one for number, one in enumerate(layer))
            yield "linear_cross_entropy", Case((*mixed, labels), {"z_loss": 0.1})


def _result_shape(operator, case):
    (x, *rest), options = case
    if operator == "mul":
        return len(x), rest[0].shape[1]
    if operator == "linear":
        return len(x), len(rest[0])
    if options.get("reduction", "none") != "none" or (operator == "p_norm" and options["axis"] is None):
        return ()
    if operator.startswith(("softmax", "linear", "p_norm", "box", "dice", "distribution", "mmdet")):
        return tuple(np.delete(x.shape, options.get("axis", -1)))
    return x.shape


def calls_of(random, operator, case):
    """A `Call` of the operator and of each companion. Making them runs no kernel."""
    (function, *companions), (arguments, options) = OPERATORS[operator].functions, case
    yield Call(function, arguments, options)
    for gradient in companions[:1]:
        dtype = arguments[0].dtype.name if arguments[0].dtype.name in dtypes.FLOATS else "float32"
        upstream = stored(random.standard_normal(_result_shape(operator, case), np.float32), dtype)
        upstream = dict.fromkeys(STATS[:3], upstream) if operator == "linear_token_stats" else upstream
        yield Call(gradient, (upstream, *(() if operator == "label_smooth" else arguments)), options)
    for fused in companions[1:]:
        yield Call(fused, arguments, options)


def every_call(random, rows, columns, dtype="float32", rare=False):
    return [call for named in cases(random, rows, columns, dtype, rare) for call in calls_of(random, *named)]
