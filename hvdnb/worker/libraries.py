"""Fits libraries that people bring along to a worker."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import wrapt

from hvdnb.internals.optional import TQDM


def adapt_when_imported() -> None:
    wrapt.register_post_import_hook(_show_tqdm_as_text, "tqdm.notebook")


def open_mlflow_run() -> str | None:
    mlflow = sys.modules.get("mlflow")
    run = mlflow.active_run() if mlflow else None
    return run.info.run_id if run else None


@contextmanager
def own_mlflow_runs() -> Iterator[None]:
    """MLflow opens a run at the first value that is logged, and the next trial would join it."""
    before, status = open_mlflow_run(), "FAILED"
    try:
        yield
        status = "FINISHED"
    finally:
        while open_mlflow_run() not in (None, before):
            sys.modules["mlflow"].end_run(status)


def _show_tqdm_as_text(notebook: ModuleType) -> None:
    """Its widgets would stay on the worker, while a line of text shows live in the notebook."""
    from tqdm import std

    for name in ("tqdm", "tqdm_notebook"):
        TQDM.patch(notebook, name, std.tqdm)
    for name in ("trange", "tnrange"):
        TQDM.patch(notebook, name, std.trange)
