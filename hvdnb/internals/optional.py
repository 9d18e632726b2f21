"""What hvdnb patches in libraries that it does not need, once a cell has imported them."""

from hvdnb.internals.library import Library

TQDM = Library(
    "tqdm",
    "Install an earlier release.",
    patches={"tqdm.notebook": "tqdm tqdm_notebook trange tnrange"},
    private_names={},
)
