"""The examples in docstrings and in ``examples/`` run, and give what they show."""

import doctest
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tvmops
from calls import FORMULAS, OPERATORS
from helpers import ROOT, assert_close, require_module

#: Those of a formula all have one docstring, which the manual shows at work.
COMPANIONS = [function.__name__ for name in FORMULAS for function in OPERATORS[name].functions[1:]]


@pytest.mark.parametrize("name", [name for name in tvmops.__all__ if name not in ("Error", "lang", *COMPANIONS)])
def test_docstring_example(name):
    (example,) = doctest.DocTestFinder().find(getattr(tvmops, name), extraglobs={"np": np})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


def plain_objective(images, labels, first, second):
    logits, hot = torch.tanh(images.flatten(1) @ first) @ second, F.one_hot(labels, 10).float()
    error = (hot - logits.sigmoid()).abs()
    focal = (0.75 - 0.5 * hot) * error**2 * F.binary_cross_entropy_with_logits(logits, hot, reduction="none")
    entropy = F.binary_cross_entropy_with_logits(logits, 0.9 * hot + 0.01)
    return focal.sum() / len(labels) + entropy + 1e-3 * first.norm(dim=0).sum()


def test_digits_trains_as_in_plain_pytorch():
    example = runpy.run_path(str(ROOT / "examples" / "digits.py"))
    (losses, accuracy), (expected, _) = example["train"](example["objective"]), example["train"](plain_objective)
    assert_close(losses, expected, 1e-4)
    assert losses[-1] < losses[0] / 4
    assert accuracy > 0.93


@pytest.mark.slow
def test_fine_tuning_follows_stock_on_a_tiny_model(tmp_path):
    require_module("trl", imported=False)
    import language_models

    language_models.tiny().save_pretrained(tmp_path)
    language_models.tokenizer().save_pretrained(tmp_path)
    options = ["--model", tmp_path, "--steps", "3", "--length", "24", "--prompt", "0.5"]
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "fine_tune.py", *options], capture_output=True, text=True
    )
    stock, patched = ([*map(float, line.split())] for line in re.findall(r"losses (.*)", done.stdout))
    assert_close(patched, stock, 1e-4)
    assert stock[-1] < stock[0]
    assert len(re.findall(r"[\d.]+ s a step, \d+ MB", done.stdout)) == 2
    assert "replaced the head of TRL: ran 3 times" in done.stdout


def test_the_detection_head_trains_as_with_the_stock_formula():
    example = runpy.run_path(str(ROOT / "examples" / "detection_head.py"))
    ours, stock = (
        [loss for loss, _ in example["train"](example[name], steps=40, size=96, channels=8)]
        for name in ("sigmoid_focal_loss", "stock_focal_loss")
    )
    assert_close(ours, stock, 1e-3)
    assert sum(ours[-10:]) < 0.95 * sum(ours[:10])
