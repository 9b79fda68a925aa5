"""A hook of MkDocs that adds the API reference: a page for each public module, with each name in its ``__all__``."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

#: What a module's page says after its docstring, since the docstrings take it for granted.
INTRODUCTIONS = {
    "tvmops": "[Operators](../docs/operators.md) explains the types, the errors and the keywords that these functions "
    "share, such as `reduction`, `target` and `out`. In the examples, `np` is NumPy.",
    "tvmops.lang": "[Your own operators](../docs/own-operators.md) shows how to use them. Where a function is "
    "*within* two numbers, they bound its relative error in float32 and in float64. A `Value` is an argument of the "
    "formula or something computed from one, and `Like` also allows a plain number.",
    "tvmops.torch": "See [Frameworks](../docs/frameworks.md#pytorch) for the Modules, and "
    "[Training language models](../docs/language-models.md) or [Training detectors](../docs/detectors.md) for `patch`.",
    "tvmops.torch.mmdet_plugin": "See [Training detectors](../docs/detectors.md#in-a-configuration-of-mmdetection).",
}
FOR_DROP_INS = "[Migration](../docs/migration.md) lists where these differ from their originals."
#: Classes that a program never names, but gets from a public function.
RETURNED = {"tvmops.torch": ["_patch.Patch"]}


def modules(config: MkDocsConfig) -> dict[str, Path]:
    """The source file of each public module."""
    package = Path(config.docs_dir).parent / "tvmops"
    return {
        "tvmops": package / "__init__.py",
        "tvmops.lang": package / "lang" / "__init__.py",
        "tvmops.torch": package / "torch" / "__init__.py",
        **{f"tvmops.torch.{path.stem}": path for path in sorted(package.glob("torch/[!_]*.py"))},
    }


def paragraphs(name: str, public: dict[str, Path]) -> Iterator[str]:
    """The page of one module, in which mkdocstrings expands each line that begins with ``:::``."""
    module = griffe.visit(name, public[name], public[name].read_text("utf-8"))
    yield f"# {name}"
    # The plug-in's docstring ends with a line of code.
    yield module.docstring.value.replace("\n\ncustom_imports", "\n\n    custom_imports")
    yield INTRODUCTIONS.get(name, FOR_DROP_INS)
    members = [f"{name}.{member}" for member in (*(module.exports or ()), *RETURNED.get(name, ()))]
    if inner := [f"[`{member}`]({member}.md)" for member in members if member in public]:
        yield f"Submodules: {', '.join(inner)}."
    yield from (f"::: {member}" for member in members if member not in public)


def on_config(config: MkDocsConfig) -> None:
    config.nav.append({"API reference": [f"reference/{name}.md" for name in modules(config)]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in (public := modules(config)):
        files.append(File.generated(config, f"reference/{name}.md", content="\n\n".join(paragraphs(name, public))))
