"""``tvmops inspect``."""

from __future__ import annotations

from pathlib import Path

import click

from tvmops import system
from tvmops.cli import common
from tvmops.errors import SetupError
from tvmops.runtime import bundles


@click.command("inspect")
@click.argument("folder", type=click.Path(path_type=Path))
def command(folder: Path) -> None:
    """Check a bundle's files, and list its kernels. None of its code is run."""
    folder = folder.expanduser()
    bundle = bundles.Bundle(folder)
    described = bundle.manifest
    size = sum((folder / name).stat().st_size for name in described.files) / 1e6
    where = f" on {system.name_of(described.system)}" if described.system else ""
    click.echo(f"A bundle for {described.target}{where}, built by tvmops {described.tvmops}.")
    click.echo(f"Its {len(described.files)} files ({size:.1f} MB) match their checksums.")
    click.echo(f"Architectures: {', '.join(sorted(described.kernels))}.")
    if described.target == "llvm":
        try:
            click.echo(f"This machine uses {bundle.best_for_cpu()}.")
        except SetupError as error:
            click.echo(f"This machine cannot use it: {error}.")
    types: dict[tuple[str, str], dict[str, None]] = {}
    tuned: dict[tuple[str, str], int] = {}
    for kernels in described.kernels.values():
        for name, choices in kernels.items():
            entry, variant, dtype = name.rsplit(".", 2)
            types.setdefault((entry, variant), {})[dtype] = None
            tuned[entry, variant] = tuned.get((entry, variant), 0) + len(choices) - 1
    click.echo()
    rows = sorted((*key, ", ".join(sorted(names)), str(tuned[key] or "")) for key, names in types.items())
    common.show_table(("entry", "variant", "types", "tuned buckets"), rows, left=3)
