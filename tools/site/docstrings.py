"""An extension of Griffe, which reads the source for the API reference. It adapts Griffe to how tvmops is written."""

from __future__ import annotations

import itertools
import re
from typing import Any

import griffe


def fenced(docstring: str) -> str:
    """`docstring` with each doctest as a block of code. Markdown would take ``>>>`` for a quotation."""
    plain = re.sub(r" +# doctest: .*", "", docstring)
    return re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", plain, flags=re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = fenced(obj.docstring.value)

    def on_attribute_instance(self, *, attr: griffe.Attribute, agent: griffe.Visitor, **_: Any) -> None:
        """The lines of ``#:`` above an assignment are its docstring."""
        above = reversed(agent.code.splitlines()[: attr.lineno - 1])
        if comment := [line[3:] for line in itertools.takewhile(lambda line: line.startswith("#: "), above)]:
            attr.docstring = griffe.Docstring("\n".join(reversed(comment)), parent=attr)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """A Module's attributes only repeat the parameters that it is made with."""
        for name in [name for name, member in cls.members.items() if member.is_attribute]:
            cls.del_member(name)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """Take the operators from the stub, which is written from their declarations.

        Left alone, Griffe would show a formula's own signature, without the keywords that its decorator adds.
        """
        path = pkg.filepath.with_suffix(".pyi")
        stub = griffe.visit(pkg.name, path, path.read_text("utf-8"), extensions=griffe.Extensions(self))
        for name, member in stub.members.items():
            if not member.is_alias and member.is_function:
                pkg.set_member(name, member)
