"""Print ``tvmops/__init__.pyi``, from which editors and type checkers learn the built-in functions' signatures.

python tools/write_stub.py > tvmops/__init__.pyi
"""

import inspect
import subprocess
import sys
import textwrap

import tvmops
from tvmops import ops

HEAD = """\
# Written by tools/write_stub.py.
from collections.abc import Iterable, Sequence
from typing import Any

from tvmops import lang as lang
from tvmops import torch as torch
"""


def declaration(function):
    signature = inspect.signature(function)
    # Without their quotes.
    hints = [
        one.replace(annotation=type("Hint", (), {"__repr__": lambda _, one=one: one.annotation})())
        for one in signature.parameters.values()
    ]
    doc = textwrap.indent(f'"""{function.__doc__}\n"""', "    ")
    return f"def {function.__name__}{inspect.Signature(hints)} -> Any:\n{doc}\n"


def stub():
    declared = {
        function.__name__: function
        for one in ops.catalogue().values()
        if one.name in tvmops.__all__
        for function in one.functions
    }
    others = sorted(
        (getattr(tvmops, name).__module__, name) for name in tvmops.__all__ if name not in (*declared, "lang")
    )
    parts = [HEAD + "".join(f"from {module} import {name} as {name}\n" for module, name in others)]
    text = "\n".join([*parts, "__version__: str\n", *map(declaration, declared.values())])
    command = [sys.executable, "-m", "ruff", "format", "--line-length=120", "--stdin-filename=__init__.pyi"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    print(stub(), end="")
