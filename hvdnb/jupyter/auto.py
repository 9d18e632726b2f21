"""`%hvd auto`: rewrites plain cells into %%hvd cells."""

import re

_OWN_MAGIC = re.compile(r"\s*(%%?hvd\b|%(re)?load_ext\s+hvdnb\b)")


def to_workers(lines: list[str]) -> list[str]:
    """A cell that holds one of hvdnb's own magics stays as it is."""
    is_empty = all(not line.strip() or line.lstrip().startswith("#") for line in lines)
    stays = is_empty or any(map(_OWN_MAGIC.match, lines))
    return lines if stays else ["%%hvd\n", *lines]
