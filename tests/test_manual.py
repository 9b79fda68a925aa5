"""The manual's examples run, its links lead somewhere, and its commands and limits are those of the code."""

import contextlib
import doctest
import re
import runpy
import shlex
import textwrap
from unittest import mock

import click
import pytest

from bundle_helpers import command_here
from helpers import ROOT, command, python, require_module, require_opencl
from tuning_helpers import own_logs  # noqa: F401
from tvmops.cli import main
from tvmops.formats import jsonl, manifest, workloads
from tvmops.torch import patch

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CALL, PATCH, OWN_OPERATOR = re.findall(r"```python\n(.*?)```", MANUAL[0].read_text(), re.DOTALL)
PAGES = {name: (ROOT / "docs" / f"{name}.md").read_text() for name in ("commands", "bundles", "tuning")}
TRAIN = "import numpy as np, tvmops; print(tvmops.label_smooth_grad(np.full(9, 2, np.float32), epsilon=0.5).sum())"


def run_examples(text, name, **names):
    example = doctest.DocTestParser().get_doctest(text.replace("```", ""), names, name, name, 0)
    failed, attempted = doctest.DocTestRunner().run(example, clear_globs=False)
    assert attempted
    assert not failed
    return example.globs


@pytest.mark.parametrize("page", [one for one in MANUAL[1:] if "\n>>>" in one.read_text()], ids=lambda page: page.name)
def test_the_examples_of_a_page(page):
    if page.stem == "frameworks":
        require_module("jax")
    if page.stem == "gpu":
        require_opencl()
    run_examples(page.read_text(), page.name)


@pytest.mark.parametrize("example", [CALL, OWN_OPERATOR], ids=["call", "own operator"])
def test_an_example_of_the_readme_needs_no_framework(example, tmp_path):
    (tmp_path / "example.txt").write_text(example)
    program = f"""
import doctest, sys
sys.modules.update(torch=None, jax=None, paddle=None, transformers=None)
print(*doctest.testfile({str(tmp_path / "example.txt")!r}, module_relative=False))
"""
    assert python(program).stdout == f"0 {example.count('>>>')}\n"


@pytest.mark.slow
def test_the_patch_of_the_readme():
    require_module("transformers")
    # The example never undoes its patch, which would reach the later tests.
    with contextlib.ExitStack() as undone:
        undone.enter_context(mock.patch("tvmops.torch.patch", lambda model: undone.enter_context(patch(model))))
        names = run_examples(PATCH, "README.md")
    assert names["model"].lm_head.weight.grad.any()


def test_the_operator_that_a_contributor_adds(tmp_path):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "contributing.md").read_text(), re.DOTALL)[1]
    (tmp_path / "softsign.py").write_text(textwrap.dedent(source))
    softsign = runpy.run_path(str(tmp_path / "softsign.py"))["softsign"]
    run_examples(softsign.__doc__, "contributing.md", softsign=softsign)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    """With the anchors that a git host makes. `test_site.py` checks the site's."""
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", MANUAL[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / name for name in listed) == MANUAL[1:]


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
