"""Gives the wheel the same files as that of tvmops. Hatch's own settings cannot choose among files above a project."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Sources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        checkout = Path(self.root).parent
        parts = {path.name: path for path in (checkout / "tvmops").iterdir() if path.name != "__pycache__"}
        parts |= {name: checkout / name for name in ("schedules", "tuning_logs")}
        build_data["force_include"] |= {str(path): f"tvmops/{name}" for name, path in parts.items()}
