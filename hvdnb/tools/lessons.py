"""The workshop's files. The build reads this module too, so it imports nothing of hvdnb."""

from pathlib import Path

# Where a wheel has them, within the package.
FOLDER_NAME = "workshop"
_PATTERNS = ("README.md", "course.py", "[0-9][0-9]_*.ipynb", "pictures/*.svg")


def lesson_files(folder: Path) -> list[Path]:
    """Relative to `folder`, and without what running the lessons has left there."""
    return sorted(path.relative_to(folder) for name in _PATTERNS for path in folder.glob(name))


def installed_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    shipped = package / FOLDER_NAME
    return shipped if shipped.is_dir() else package.parent / "notebooks"  # An editable install.
