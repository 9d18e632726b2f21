"""The cells of a notebook file."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

from hvdnb.config.values import read_text
from hvdnb.errors import UsageError


@dataclass(frozen=True)
class NotebookCell:
    """One cell as it is saved."""

    # Its position from 1, text cells included, as in JupyterLab's status bar.
    number: int
    source: str
    is_code: bool = True
    may_fail: bool = False


def read_notebook(path: Path) -> list[NotebookCell]:
    import nbformat

    text = read_text(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # About cells without an id.
            notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        language = notebook.metadata.get("kernelspec", {}).get("language", "python").lower()
        cells = [
            NotebookCell(
                number,
                cell.source.replace("\r\n", "\n").replace("\r", "\n"),
                is_code=cell.cell_type == "code",
                may_fail="raises-exception" in tags,
            )
            for number, cell in enumerate(notebook.cells, start=1)
            if "skip-execution" not in (tags := cell.get("metadata", {}).get("tags", ()))
        ]
    except Exception as error:  # nbformat raises all sorts for what is not a notebook.
        cause = error.__cause__ if isinstance(error.__cause__, json.JSONDecodeError) else error
        raise UsageError(
            f"{path} is not a notebook ({str(cause)[:200]}). Give an .ipynb file as Jupyter "
            "saves it."
        ) from None
    if not language.startswith("python"):
        raise UsageError(f"{path} is a notebook in {language}. Give one in Python.")
    return cells
