"""The pages on commands, bundles and tuning say what the code does."""

import re
import runpy
import shlex

import click
import pytest

from bundle_helpers import command_here
from helpers import ROOT, command, python
from tuning_helpers import own_logs  # noqa: F401
from tvmops.cli import main
from tvmops.formats import jsonl, manifest, workloads

PAGES = {name: (ROOT / "docs" / f"{name}.md").read_text() for name in ("commands", "bundles", "tuning")}
TRAIN = "import numpy as np, tvmops; print(tvmops.label_smooth_grad(np.full(9, 2, np.float32), epsilon=0.5).sum())"


def shell_blocks(page):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[page], re.DOTALL)
    return [[shlex.split(line, comments=True) for line in block.splitlines()] for block in blocks]


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_flag_that_a_page_shows_exists(page):
    shown = re.findall(r"(?:^|`)tvmops ([a-z][^`#\n]*)", PAGES[page], re.MULTILINE)
    assert shown
    for text in shown:
        found, words = main, text.split()
        while isinstance(found, click.Group) and words:
            found = found.commands[words.pop(0)]
        assert set(re.findall(r"(?<!\w)--?[a-z][a-z-]*", text)) <= {flag for p in found.params for flag in p.opts}


def test_every_command_and_variable_is_listed():
    assert [name for name in main.commands if not re.search(rf"`(tvmops )?{name}\b", PAGES["commands"])] == []
    facts = runpy.run_path(str(ROOT / "tools" / "write_fixtures.py"))["interface"]()
    variables = {fact.removeprefix("variable ") for fact in facts if fact.startswith("variable ")}
    assert set(re.findall(r"^\| `(TVMOPS_\w+)`", PAGES["commands"], re.MULTILINE)) == variables


def test_the_limits_are_those_of_the_readers():
    figures = re.findall(r"\| ([0-9][^ |]*)[^|]*\|$", PAGES["bundles"].split("## Limits")[1].split("##")[0], re.M)
    sizes = (jsonl.LARGEST_FILE >> 20, jsonl.LONGEST_LINE, manifest.LARGEST >> 20, jsonl.DEEPEST)
    shapes = (workloads.MOST_AXES, workloads.MOST_ARRAYS, workloads.MOST_ELEMENTS)
    assert figures == [f"{limit:,}" for limit in (*sizes, *shapes)]


@pytest.mark.slow
def test_the_first_example_of_tuning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (setting, *_), tune, show = shell_blocks("tuning")[0]
    assert python(TRAIN, **dict([setting.split("=")])).stdout == "9.0\n"
    assert "label_smooth.gradient" in command(*tune[1:], "--trials", 2)
    assert "label_smooth.gradient" in command(*show[1:])
    assert (tmp_path / show[-1]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_first_example_of_bundles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (build, inspect), (*_, (setting, *_)) = shell_blocks("bundles")[:2]
    command_here(*build[1:], "label_smooth", "--dtype", "float32")
    assert "match their checksums" in command(*inspect[1:])
    settings = dict([setting.split("=")], TVMOPS_JIT=0, TVMOPS_CACHE_DIR="none")
    assert python(TRAIN, **settings).stdout == "9.0\n"
