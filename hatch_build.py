"""Puts the lessons into the wheel, and the prebuilt sidebar where it can be built."""

import os
import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WheelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        wish = os.environ.get("HVDNB_SIDEBAR", "auto")
        if wish not in ("auto", "require", "skip"):
            raise ValueError(f"HVDNB_SIDEBAR is {wish!r}. Set it to auto, require or skip.")
        # An editable installation reads the checkout's lessons; `make sidebar` adds the rest.
        if version != "editable":
            self._add_lessons(build_data["force_include"])
            if wish != "skip":
                self._add_sidebar(build_data["shared_data"], is_required=wish == "require")

    def _add_lessons(self, included: dict[str, str]) -> None:
        lessons = runpy.run_path(str(Path(self.root, "hvdnb", "tools", "lessons.py")))
        folder = Path(self.root, "notebooks")
        for name in lessons["lesson_files"](folder):
            included[str(folder / name)] = f"hvdnb/{lessons['FOLDER_NAME']}/{name}"

    def _add_sidebar(self, shared_data: dict[str, str], is_required: bool) -> None:
        bundle = runpy.run_path(str(Path(self.root, "extension", "bundle.py")))
        try:
            bundle["build"]()
        except (bundle["BuildError"], OSError) as error:
            if is_required:
                raise
            self.app.display_warning(f"hvdnb is built without its JupyterLab sidebar. {error}")
        else:
            shared_data["extension/dist"] = bundle["DESTINATION"]
