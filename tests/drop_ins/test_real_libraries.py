"""The replacements against mmdetection and transformers themselves, and the manual's line for the latter."""

import functools
import inspect
import itertools
import re

import pytest
import torch

import detectors
from helpers import ROOT, require_module
from tvmops.torch import mmcv, mmdet, transformers
from variations import assert_same_layout, changes, classes, differences, floats, permuted

pytestmark = pytest.mark.slow
for package in ("mmdet", "transformers"):
    require_module(package, imported=False)

PAGE = (ROOT / "docs" / "migration.md").read_text()
#: The blocks that are not doctests.
ADOPTIONS = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if ">>>" not in block]


def test_every_adoption_is_run_here():
    assert [re.search(r"tvmops\.torch\.(\w+)", block)[1] for block in ADOPTIONS] == ["transformers"]


def test_adoption_by_transformers():
    library = require_module("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, tokens = library.LlamaForCausalLM(library.LlamaConfig(vocab_size=3, **sizes)), classes(2, 5)
    expected = model(tokens, labels=tokens).loss
    exec(ADOPTIONS[0], {"model": model})
    got = model(tokens, labels=tokens).loss
    assert ["Tvmops" in loss.grad_fn.name() for loss in (got, expected)] == [True, False]
    mine, wanted = (torch.autograd.grad(loss, model.lm_head.weight)[0] for loss in (got, expected))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)
    assert (mine - wanted).abs().max() <= 1e-5 * wanted.abs().max()


@pytest.fixture(scope="module")
def losses():
    return detectors.mmdet_losses()


def test_signatures(losses):
    pairs = [(transformers.ForCausalLMLoss, require_module("transformers.loss.loss_utils").ForCausalLMLoss)]
    for ours, theirs in ((mmdet, losses), (mmcv, require_module("mmcv.ops"))):
        for name in (name for name in ours.__all__ if name[0].isupper()):
            mine, wanted = getattr(ours, name), getattr(theirs, name)
            pairs += [(mine, wanted), (mine.forward, wanted.forward)]
    for pair in pairs:
        mine, wanted = ([(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()] for f in pair)
        assert mine == wanted


def _call(kind, fixed, **arguments):
    options = {name: arguments.pop(name) for name in inspect.signature(kind).parameters if name in arguments}
    return kind(**fixed, **options)(**arguments)


X, Y, Z, ROWS = floats(4, 3), classes(4), floats(4, 3), floats(4)
REDUCING = {"reduction": "mean", "loss_weight": 2.0, "reduction_override": None}
SIGMOID = {"use_sigmoid": True}
#: A class, how it is made, and a good call.
CALLS = {
    "focal": ("FocalLoss", {}, {"pred": X, "target": Y, "weight": ROWS, "gamma": 2.0, **REDUCING}),
    "dense focal": ("FocalLoss", {}, {"pred": X, "target": Z, "weight": Z, "avg_factor": 2.0}),
    "three axes": ("FocalLoss", {}, dict.fromkeys(("pred", "target", "weight"), floats(3, 3, 3))),
    "softmax": ("CrossEntropyLoss", {}, {"cls_score": X, "label": Y, "weight": ROWS, **REDUCING}),
    "probabilities": ("CrossEntropyLoss", {}, {"cls_score": X, "label": Z, "reduction": "sum"}),
    "sigmoids": ("CrossEntropyLoss", SIGMOID, {"cls_score": X, "label": Y, "weight": ROWS}),
    "dense sigmoids": ("CrossEntropyLoss", SIGMOID, {"cls_score": X, "label": Z, "weight": Z}),
    "masks": (
        "CrossEntropyLoss",
        {"use_mask": True},
        {"cls_score": floats(4, 3, 2), "label": floats(4, 2), "weight": Y, "reduction_override": None},
    ),
}
#: The differences that the manual lists. With sigmoids, the refusals are of labels above background.
KNOWN = {
    "softmax": changes("refused", "weight", "float32 int64", (3, 4), (4, 1)),
    "sigmoids": {
        *changes("taken", "weight", "int64", (4,), (4, 1)),
        *("weight=bool[4] taken", "label=int64[4] refused", "cls_score=float32[4, 1] refused"),
    },
    "dense sigmoids": changes("refused", "weight", "float32 int64", (1, 4, 3)),
    "masks": changes("taken", "label", "bool int64", (4, 2)),
}


@pytest.mark.parametrize("case", CALLS)
def test_results_and_errors_are_mmdetection_s(losses, case):
    name, fixed, good = CALLS[case]
    ours, theirs = (functools.partial(_call, getattr(module, name), fixed) for module in (mmdet, losses))
    assert differences(ours, theirs, **good) == KNOWN.get(case, set())


def test_results_and_errors_are_transformers():
    theirs = require_module("transformers.loss.loss_utils").ForCausalLMLoss
    good = {"logits": floats(4, 3, 3), "labels": classes(4, 3), "vocab_size": 3, "ignore_index": -100}
    assert differences(transformers.ForCausalLMLoss, theirs, **good, num_items_in_batch=5) == set()


@pytest.mark.parametrize(
    ("name", "fixed"), [("FocalLoss", {}), ("CrossEntropyLoss", SIGMOID), ("CrossEntropyLoss", {})]
)
def test_strides_are_mmdetection_s(losses, name, fixed):
    pair = [getattr(module, name)(**fixed, reduction="none") for module in (mmdet, losses)]
    is_softmax = (name, fixed) == ("CrossEntropyLoss", {})
    for orders in itertools.product(itertools.permutations(range(3)), repeat=3):
        x, z, weight = map(permuted, orders)
        assert_same_layout(*pair, x, z, weight[:, 0] if is_softmax else weight)
    for x, labels in itertools.product((X, floats(3, 4).T), (Y, Z, floats(3, 4).T)):
        assert_same_layout(*pair, x, labels, ROWS[:, None] if fixed and labels is not Y else ROWS)
