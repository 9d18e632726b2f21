"""Reads where pip and uv are configured to look for packages.

unearth then asks those places. Neither tool can: uv has no download command, its environments
have no pip, and `pip download` runs a source release's setup.py.
"""

import configparser
import os
import re
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hvdnb.errors import SetupError

PUBLIC_INDEX = "https://pypi.org/simple"


@dataclass
class IndexSettings:
    """Where to look for a package, and how to connect."""

    index: str | None = None
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    no_index: bool = False
    trusted_hosts: list[str] = field(default_factory=list)
    certificate: str | None = None
    client_certificate: str | None = None
    proxy: str | None = None

    def indexes(self) -> list[str]:
        """In the order to try them."""
        return [] if self.no_index else [*self.extra_indexes, self.index or PUBLIC_INDEX]


def configured_indexes() -> IndexSettings:
    """Both tools' settings together. The one that made the environment names the main index."""
    pip, uv = _pip_settings(), _uv_settings()
    first, second = (uv, pip) if _made_by_uv() else (pip, uv)
    return IndexSettings(
        index=first.index or second.index,
        extra_indexes=first.extra_indexes + second.extra_indexes,
        find_links=first.find_links + second.find_links,
        no_index=first.no_index or (second.no_index and not first.index),
        trusted_hosts=first.trusted_hosts + second.trusted_hosts,
        certificate=pip.certificate,
        client_certificate=first.client_certificate or second.client_certificate,
        proxy=pip.proxy,
    )


def _made_by_uv() -> bool:
    marker = Path(sys.prefix, "pyvenv.cfg")
    return marker.is_file() and bool(re.search(r"(?m)^uv = ", marker.read_text("utf-8")))


def _is_on(value: object) -> bool:
    return str(value).lower() in {"1", "true", "yes", "on"}


def _configuration_folders() -> tuple[list[Path], Path]:
    system = [*os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":"), "/etc"]
    user = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return [Path(folder) for folder in system], Path(user).expanduser()


def _pip_files() -> list[Path]:
    """Later files win."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    system, user = _configuration_folders()
    files = [*(folder / "pip/pip.conf" for folder in system[:-1]), system[-1] / "pip.conf"]
    if not (chosen and os.path.exists(chosen)):
        files += [Path("~/.pip/pip.conf").expanduser(), user / "pip/pip.conf"]
    return [*files, Path(sys.prefix, "pip.conf"), *([Path(chosen)] if chosen else [])]


def _pip_settings() -> IndexSettings:
    parser = configparser.RawConfigParser()
    try:
        parser.read(_pip_files(), encoding="utf-8")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise SetupError(f"pip's configuration cannot be read: {error}\nCorrect it.") from None
    sections = [name for name in ("global", "install") if parser.has_section(name)]
    pairs = [pair for section in sections for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    values = {name.lower().replace("_", "-"): value for name, value in pairs if value}
    return IndexSettings(
        index=values.get("index-url"),
        extra_indexes=values.get("extra-index-url", "").split(),
        find_links=values.get("find-links", "").split(),
        no_index=_is_on(values.get("no-index")),
        trusted_hosts=values.get("trusted-host", "").split(),
        certificate=values.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE"),
        client_certificate=values.get("client-cert"),
        proxy=values.get("proxy"),
    )


def _uv_table(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8"))
    except OSError:
        return {}
    except ValueError as error:
        raise SetupError(f"{path} cannot be read: {error}. Correct it.") from None
    if path.name == "pyproject.toml":
        table = table.get("tool", {}).get("uv", {})
    return table | table.get("pip", {})


def _uv_tables() -> list[dict[str, Any]]:
    """Earlier tables win."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [_uv_table(Path(chosen))]
    if _is_on(os.environ.get("UV_NO_CONFIG")):
        return []
    folders = [Path.cwd(), *Path.cwd().parents]
    nearby = (folder / name for folder in folders for name in ("uv.toml", "pyproject.toml"))
    project = next(filter(None, map(_uv_table, nearby)), {})
    system, user = _configuration_folders()
    return [project, *(_uv_table(folder / "uv/uv.toml") for folder in (user, *system))]


def _uv_index_url(name: str | None, url: str) -> str:
    """uv keeps the credentials of a named index in variables of their own."""
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", name or "").upper()
    user, password = (os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if not (user or password):
        return url
    return url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)


def _uv_settings() -> IndexSettings:
    def urls(*variables: str) -> list[str]:
        entries = [entry for name in variables for entry in os.environ.get(name, "").split()]
        matches = [re.fullmatch(r"(?:([\w.-]+)=)?(.*)", entry) for entry in entries]
        return [_uv_index_url(match[1], match[2]) for match in matches if match]

    defaults = urls("UV_DEFAULT_INDEX", "UV_INDEX_URL")
    settings = IndexSettings(
        extra_indexes=urls("UV_INDEX", "UV_EXTRA_INDEX_URL"),
        find_links=[link for link in os.environ.get("UV_FIND_LINKS", "").split(",") if link],
        no_index=_is_on(os.environ.get("UV_OFFLINE")),
        trusted_hosts=os.environ.get("UV_INSECURE_HOST", "").split(),
        client_certificate=os.environ.get("SSL_CLIENT_CERT"),
    )
    for table in _uv_tables():
        for index in table.get("index", []):
            if "url" not in index or index.get("explicit"):
                continue
            url = _uv_index_url(index.get("name"), index["url"])
            if index.get("format") == "flat":
                settings.find_links.append(url)
            else:
                (defaults if index.get("default") else settings.extra_indexes).append(url)
        defaults += [table["index-url"]] if "index-url" in table else []
        settings.extra_indexes += table.get("extra-index-url", [])
        settings.find_links += table.get("find-links", [])
        settings.trusted_hosts += table.get("allow-insecure-host", [])
        settings.no_index |= bool(table.get("no-index") or table.get("offline"))
    settings.index = next(iter(defaults), None)
    return settings
