"""``tvmops list``."""

from __future__ import annotations

import click

from tvmops import ops
from tvmops.cli import common


@click.command("list")
@common.import_option
def command() -> None:
    """List the operators, their companions and how many kernels each has."""
    rows = [
        (
            name,
            ", ".join(function.__name__.removeprefix(name) for function in operator.functions[1:]),
            ", ".join(dict.fromkeys(variant for entry in operator.own_entries for variant in entry.variants)),
            str(sum(1 for entry in operator.own_entries for _ in entry.forms("llvm"))),
        )
        for name, operator in ops.catalogue().items()
    ]
    common.show_table(("operator", "companions", "variants", "kernels"), rows, left=3)
