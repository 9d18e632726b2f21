"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "notebooks/README.md"]
_FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def examples(page, language):
    return [text for found, text in _FENCE.findall(page.read_text()) if found == language]


def all_examples(language):
    return [text for page in PAGES for text in examples(page, language)]


def prose(page):
    return _FENCE.sub("", page.read_text())
