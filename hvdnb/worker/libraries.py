"""Fits libraries that people bring along to a worker, at the moment they are imported."""

from types import ModuleType

import wrapt

from hvdnb.internals.optional import TQDM


def adapt_when_imported() -> None:
    wrapt.register_post_import_hook(_show_tqdm_as_text, "tqdm.notebook")


def _show_tqdm_as_text(notebook: ModuleType) -> None:
    """Its widgets would stay on the worker, while a line of text shows live in the notebook."""
    from tqdm import std

    for name in ("tqdm", "tqdm_notebook"):
        TQDM.patch(notebook, name, std.tqdm)
    for name in ("trange", "tnrange"):
        TQDM.patch(notebook, name, std.trange)
