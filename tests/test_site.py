"""The manual builds as a site, whose reference has every public name, and a broken link stops the build."""

import html
import importlib
import inspect
import pkgutil
import re
import shutil
import subprocess
import sys

import pytest

import tvmops.torch
from helpers import ROOT, require_module

pytestmark = pytest.mark.slow
require_module("mkdocs", imported=False)

SUBMODULES = [f"tvmops.torch.{one.name}" for one in pkgutil.iter_modules(tvmops.torch.__path__) if one.name[0] != "_"]
#: `make docs` has no PyTorch.
MKDOCS = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('mkdocs', run_name='__main__')"


def build(project, site):
    command = [sys.executable, "-c", MKDOCS, "build", "--strict", "--site-dir", site]
    return subprocess.run(command, cwd=project, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    done = build(ROOT, folder := tmp_path_factory.mktemp("site"))
    assert done.returncode == 0, done.stderr
    return folder


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def entries(site, module):
    """The HTML of each name on a module's page."""
    parts = re.split(r'<h\d id="(tvmops\.[\w.]+)"', (site / "reference" / f"{module}.html").read_text("utf-8"))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def parameters_shown(entry):
    signature = text_of(re.search(r'class="doc-signature.*?</pre>', entry, re.DOTALL)[0])
    return re.findall(r"[(,] ?\**(\w+)(?=:|=)", signature)


def test_the_reference_has_every_public_name_with_its_parameters_and_docstring(site):
    # One test for all, so that the workers of pytest build the site once.
    for name in ("tvmops", "tvmops.lang", "tvmops.torch", *SUBMODULES):
        found = entries(site, name)
        if name.endswith("_plugin"):
            # It has no names of its own, and needs its library.
            continue
        module = importlib.import_module(name)
        public = {key: value for key in module.__all__ if not inspect.ismodule(value := getattr(module, key))}
        assert public
        for key, value in public.items():
            entry = found[f"{name}.{key}"]
            assert re.search(r'class="doc doc-contents[^>]*>\s*<p>', entry), key
            if inspect.isfunction(value) or hasattr(value, "forward"):
                assert parameters_shown(entry) == [*inspect.signature(value).parameters], key
                assert (">>>" in value.__doc__) == (">>>" in text_of(entry)), key
            assert not hasattr(value, "forward") or f"{name}.{key}.forward" in found


def test_the_readme_is_the_home_page_and_links_to_the_examples(site):
    links = re.findall(r'href="((?:examples|docs)/[^"#]*)', (site / "index.html").read_text("utf-8"))
    assert {"examples/digits.py.html", "docs/operators.html"} <= {*links}
    assert [link for link in links if not (site / link).is_file()] == []
    assert "def objective(images" in text_of((site / "examples" / "digits.py.html").read_text("utf-8"))


@pytest.mark.parametrize(
    ("page", "link"),
    [("README.md", "examples/absent.py"), ("docs/tuning.md", "operators.md#absent")],
    ids=["file", "anchor"],
)
def test_a_broken_link_fails_the_build(tmp_path, page, link):
    ignored = shutil.ignore_patterns(".venv*", ".git", ".*_cache", "build", "dist", "__pycache__")
    project = shutil.copytree(ROOT, tmp_path / "project", symlinks=True, ignore=ignored)
    with (project / page).open("a") as file:
        file.write(f"\n[A link]({link})\n")
    done = build(project, tmp_path / "site")
    assert done.returncode == 1
    assert link in done.stderr
    assert "Aborted with 1 warnings" in done.stdout + done.stderr
