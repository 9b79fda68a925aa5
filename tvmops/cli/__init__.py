"""The ``tvmops`` command."""

import importlib.util

# An install of the runtime alone has the command's script, and not its packages.
if _missing := [name for name in ("click", "rich", "threadpoolctl") if not importlib.util.find_spec(name)]:
    raise SystemExit(f"Error: the tvmops command needs further packages; run: pip install {' '.join(_missing)}")

from tvmops.cli.group import main

__all__ = ["main"]
