"""Looks for the prebuilt sidebar where JupyterLab does."""

from pathlib import Path

from jupyter_core.paths import jupyter_path


def find_sidebar() -> Path | None:
    folders = map(Path, jupyter_path("labextensions", "hvdnb-sidebar"))
    return next((folder for folder in folders if (folder / "package.json").is_file()), None)
