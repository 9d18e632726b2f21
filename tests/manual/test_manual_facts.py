"""The manual's links, quotations and lists agree with the code."""

import ast
import re
import tomllib

import pytest
from pages import PAGES, ROOT, prose

from hvdnb.cli.main import _COMMANDS
from hvdnb.jupyter import parsers
from hvdnb.system import versions

SOURCES = sorted((ROOT / "hvdnb").rglob("*.py"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme
    ] == []


def test_every_command_and_flag_is_in_the_manual():
    manual = "".join(map(prose, PAGES))
    flags = [*parsers.command_parser("start").metavars(), *parsers.CELL.metavars()]
    names = [*(f"hvdnb {command}" for command in _COMMANDS), *parsers.COMMANDS, *flags]
    assert [n for n in names if n != "-h" and not re.search(rf"[` ]{n}[` =]", manual)] == []


def test_troubleshooting_quotes_real_messages():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = prose(ROOT / "docs/troubleshooting.md").partition("## Without a message")[0]
    quotes = re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\| (`.*?) \|", page)))
    assert len(quotes) > 30 and [quote for quote in quotes if quote not in texts] == []


def test_the_architecture_page_has_every_package_and_the_enforced_layers():
    page = prose(ROOT / "docs/architecture.md")
    packages = [path.parent.name for path in ROOT.glob("hvdnb/*/__init__.py")]
    assert [name for name in packages if f"`{name}`" not in page] == []
    contracts = PROJECT["tool"]["importlinter"]["contracts"]
    chains = [contract["layers"] for contract in contracts if "layers" in contract]
    assert set(packages) <= set(re.findall(r"\w+", str(chains)))
    for layers in chains:
        assert " → ".join(layers).replace(" | ", ", ") in page


@pytest.mark.parametrize("tested", [versions.TESTED_TENSORFLOW, versions.TESTED_KERAS])
def test_a_tested_range_is_stated_alike(tested):
    oldest, newest = (".".join(map(str, v)) for v in (tested.oldest, tested.newest))
    assert f"{tested.distributions[0]}>={oldest}" in str(PROJECT["project"]["dependencies"])
    assert f"{tested.name} {oldest} to {newest}" in prose(ROOT / "README.md")
