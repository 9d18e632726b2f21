"""Whether JupyterLab will show the sidebar. All else works without it."""

from pathlib import Path

from hvdnb.tools.doctor.finding import Finding


def judge_sidebar(folder: Path | None) -> Finding:
    if folder:
        return Finding("sidebar", "ok", f"The JupyterLab sidebar is installed in {folder}.")
    return Finding(
        "sidebar",
        "warning",
        "The JupyterLab sidebar is not installed, as after an installation from source without "
        "Node, or an editable one. All else works without it.",
        "With Node 20.19 or newer on PATH, install hvdnb again where JupyterLab runs, or run "
        "`make sidebar` in a checkout. Then reload JupyterLab.",
    )
