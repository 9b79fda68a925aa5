"""Bad input is refused by name, before anything is written."""

import re

import numpy as np
import pytest

import tvmops
from helpers import entropy, focal, python

X, LABELS, Z = np.zeros((2, 3), np.float32), np.array([0, 3]), np.ones((2, 3), np.float32)
V, T = ValueError, TypeError

REFUSED = [
    (V, "labels[1] is 4; expected a class from 0 to 3", focal, X, [0, 4], {}),
    (V, "labels[0] is -1", entropy, X, [-1, 0], {}),
    (V, "labels[0] is -100", focal, X, [-100, 0], {"ignore_index": None}),
    (V, "labels[1] is 4294967296", focal, X, [0, 2**32], {"weight": [1, 2, 3]}),
    (V, "labels[0, 1] is 9", focal, X[None], [[0, 9]], {}),
    (V, "labels has shape (3,); expected (2, 3) for dense labels or (2,)", focal, X, [0, 1, 2], {}),
    (V, "labels has shape (2, 3); expected (2,) for class", focal, X, Z, {"label_kind": "class"}),
    (V, "ambiguous with a single class", focal, X[:, :1], [0, 1], {}),
    (T, "labels holds float64; expected integers", focal, X, [0.0, 1.0], {}),
    (T, "logits holds int64", focal, [[1, 2]], [0], {}),
    (T, "logits holds complex64", focal, X.astype(np.complex64), LABELS, {}),
    (T, "logits is NoneType", focal, None, LABELS, {}),
    (T, "logits is str", focal, "text", LABELS, {}),
    (V, "logits is a list that NumPy cannot convert", focal, [[1.0], [1.0, 2.0]], LABELS, {}),
    (T, "logits is a masked array", focal, np.ma.array(X), LABELS, {}),
    (V, "gamma is -1.0", focal, X, LABELS, {"gamma": -1}),
    (V, "gamma is inf", focal, X, LABELS, {"gamma": np.inf}),
    (V, "gamma is nan", focal, X, LABELS, {"gamma": np.nan}),
    (T, "gamma is str '2'", focal, X, LABELS, {"gamma": "2"}),
    (V, "alpha is 1.5; expected a number from 0 to 1", focal, X, LABELS, {"alpha": 1.5}),
    (V, "weight has shape (2,); expected (3,) or (4,)", focal, X, LABELS, {"weight": [1, 2]}),
    (V, "weight was given with dense labels", focal, X, Z, {"weight": [1, 2, 3]}),
    (V, "sample_weight has shape (2, 2, 3)", focal, X, Z, {"sample_weight": np.ones((2, 2, 3))}),
    (V, "reduction is 'avg'; expected one of", focal, X, Z, {"reduction": "avg"}),
    (V, "label_kind is 'soft'", focal, X, Z, {"label_kind": "soft"}),
    (V, "normalizer has shape (2,)", focal, X, Z, {"normalizer": [1, 2]}),
    (T, "ignore_index is float 1.5", focal, X, Z, {"ignore_index": 1.5}),
    (V, "target is 'tpu'", focal, X, Z, {"target": "tpu"}),
    (V, "normalizer was given with normalize=True", entropy, X, Z, {"normalize": True, "normalizer": 2}),
    (V, "pos_weight has shape (2,)", entropy, X, Z, {"pos_weight": [1, 2]}),
    (V, "grad_output has shape (2,)", tvmops.sigmoid_focal_loss_grad, [1, 2], X, Z, {}),
    (V, "grad_scale has shape (2,)", tvmops.sigmoid_focal_loss_and_grad, X, Z, {"grad_scale": [1, 2]}),
    (V, "epsilon is 1.1", tvmops.label_smooth, Z, {"epsilon": 1.1}),
    (V, "prior_dist has shape (2,)", tvmops.label_smooth, Z, [0.5, 0.5], {}),
    (V, "x has no axes", tvmops.label_smooth, 1.0, {}),
    (V, "p is nan", tvmops.p_norm, X, np.nan, {}),
    (T, "p is str 'fro'", tvmops.p_norm, X, "fro", {}),
    (V, "axis is 2; expected axes from -2 to 1", tvmops.p_norm, X, {"axis": 2}),
    (V, "each axis at most once", tvmops.p_norm, X, {"axis": (1, -1)}),
    (V, "ties is 'first'", tvmops.p_norm, X, {"ties": "first"}),
    (T, "keepdims is str", tvmops.p_norm, X, {"keepdims": "no"}),
    (V, "is empty along a reduced axis", tvmops.p_norm, X[:0], -1, {}),
    (V, "norm has shape (3,)", tvmops.p_norm_grad, 1.0, X, {"axis": 1, "norm": Z[0]}),
    (V, "y of shape (2, 3) flattens to 2 rows; expected 3", tvmops.mul, X, X, {}),
    (T, "y holds float64; expected float32", tvmops.mul, X, np.ones((3, 2)), {}),
    (V, "x has shape (3,); expected at least two axes", tvmops.mul, X[0], X.T, {}),
    (V, "x_num_col_dims is 2", tvmops.mul, X, X.T, {"x_num_col_dims": 2}),
    (V, "y_num_col_dims is 0", tvmops.mul, X, X.T, {"y_num_col_dims": 0}),
]


@pytest.mark.parametrize("row", REFUSED, ids=lambda row: row[1])
def test_refusal(row, default_target):
    kind, text, function, *arguments, options = row
    out = np.full((1, 2, 3) if text.startswith("labels[0, 1]") else (2, 3), 7, np.float32)
    with pytest.raises(kind, match=f"^{function.__name__}: .*{re.escape(text)}") as caught:
        function(*arguments, **options, out=out)
    assert isinstance(caught.value, tvmops.Error)
    assert (out == 7).all()


def test_a_bad_label_in_the_last_row_stops_the_first_write(default_target):
    x, labels = np.zeros((100_000, 3), np.float32), np.zeros(100_000, int)
    labels[-1] = 4
    with pytest.raises(ValueError, match=re.escape("labels[99999] is 4")):
        tvmops.sigmoid_focal_loss_and_grad(x, labels, reduction="sum", out=x)
    assert not x.any()


@pytest.mark.parametrize(("name", "value"), [("TVMOPS_NUM_THREADS", "0"), ("TVMOPS_POOL_MB", "lots")])
def test_a_bad_setting_is_named(name, value):
    done = python("import tvmops, numpy; tvmops.label_smooth(numpy.ones(2**21, 'f'))", check=False, **{name: value})
    assert f"{name} is '{value}'; expected" in done.stderr
