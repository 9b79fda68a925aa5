"""A hook of MkDocs that gives the site the layout of the repository, so that one link serves it and a git host.

The README is the home page, the manual is under ``docs/``, and each source file that they link to becomes a page.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel


class Listing(File):
    """A source file, shown as a page. As a plain file, a browser would download it."""

    def __init__(self, path: str, root: Path, config: MkDocsConfig) -> None:
        super().__init__(
            path, None, config.site_dir, False, dest_uri=f"{path}.html", inclusion=InclusionLevel.NOT_IN_NAV
        )
        source = root / path
        self.content_string = f"# `{path}`\n\n````{source.suffix[1:]}\n{source.read_text('utf-8')}````\n"

    def is_documentation_page(self) -> bool:
        return True


def linked_files(page: Path, root: Path) -> Iterator[str]:
    """The files of the repository that `page` links to. MkDocs itself reports the links that lead nowhere."""
    for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text("utf-8")):
        target = Path(os.path.normpath(page.parent / link))
        if target.is_file() and target.is_relative_to(root):
            yield target.relative_to(root).as_posix()


def on_files(files: Files, config: MkDocsConfig) -> Files:
    docs = Path(config.docs_dir)
    root = docs.parent
    own = ["README.md", *(f"{docs.name}/{file.src_uri}" for file in files if file.src_dir == config.docs_dir)]
    linked = {path for page in own if page.endswith(".md") for path in linked_files(root / page, root)}
    return Files(
        [
            *(file for file in files if file.src_dir != config.docs_dir),
            *(File(path, str(root), config.site_dir, config.use_directory_urls) for path in own),
            *(Listing(path, root, config) for path in sorted(linked - {*own})),
        ]
    )
