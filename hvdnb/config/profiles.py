"""Named sets of start options, from the project's, the user's and the site's `hvdnb.toml`."""

import os
import re
import stat
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdnb.config.values import read_text
from hvdnb.errors import UsageError, suggestion

FORMAT = 1
_FILE = "hvdnb.toml"


def profile_files() -> list[Path]:
    """The files that may hold profiles; an earlier one wins."""
    import platformdirs

    here = Path.cwd()
    # Anyone can leave a file in a folder such as /tmp, and a profile names programs to run.
    project = [here, *(p for p in here.parents if not p.stat().st_mode & stat.S_IWOTH)]
    site = platformdirs.site_config_dir("hvdnb", multipath=True).split(os.pathsep)
    others = [platformdirs.user_config_dir("hvdnb"), f"{sys.prefix}/etc/hvdnb", *site, "/etc/hvdnb"]
    return [folder / _FILE for folder in [*project, *map(Path, others)]]


def profile_names(skip_faulty: bool = False) -> list[str]:
    names: set[str] = set()
    for path in filter(os.path.isfile, profile_files()):
        try:
            names |= _read(path).keys()
        except UsageError:
            if not skip_faulty:
                raise
    return sorted(names)


def load_profile(name: str, known: Mapping[str, bool]) -> list[tuple[Path, dict[str, Any]]]:
    """Each file's options for the profile, in Python's spelling; a later file wins.

    `known` says for each option whether it is a path.
    """
    layers = [
        (path, _options(path, name, profiles[name], known))
        for path, profiles in _read_all().items()
        if name in profiles
    ]
    if not layers:
        names = profile_names()
        hint = f"Define [profiles.{name}] in a {_FILE} beside the notebook."
        raise UsageError(
            f"There is no profile {name!r}. {suggestion(name, names) if names else hint}"
        )
    return layers


def _read_all() -> dict[Path, dict[str, Any]]:
    return {path: _read(path) for path in reversed(profile_files()) if os.path.isfile(path)}


def _read(path: Path) -> dict[str, Any]:
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Text needs plain quotes, as in time = "30".'
        ) from None
    if (version := content.pop("format", FORMAT)) != FORMAT:
        raise UsageError(f"{path} has format {version!r}; this hvdnb reads {FORMAT}. Upgrade it.")
    profiles = content.pop("profiles", {})
    tables = profiles.items() if isinstance(profiles, dict) else [("profiles", None)]
    if strays := [*content, *(name for name, table in tables if not isinstance(table, dict))]:
        raise UsageError(
            f"{path}: {strays[0]!r} is out of place. Put options under [profiles.NAME]."
        )
    return profiles


def _options(
    path: Path, name: str, table: dict[str, Any], known: Mapping[str, bool]
) -> dict[str, Any]:
    options = {}
    for key, value in table.items():
        option = key.replace("-", "_")
        if option not in known:
            hint = suggestion(key, [choice.replace("_", "-") for choice in known])
            raise UsageError(f"{path}: profile {name!r} has no option {key!r}. {hint}")
        options[option] = _beside(path, option, value) if known[option] else value
    return options


def _beside(path: Path, option: str, value: Any) -> Any:
    """A relative path counts from the profile's file, so that it works from every notebook."""
    if isinstance(value, list):
        return [_beside(path, option, entry) for entry in value]
    if not isinstance(value, str) or re.match(r"~|[a-z-]+://", value):
        return value
    is_command = option in ("python", "mpiexec") and "/" not in value
    return value if is_command else str(path.parent / value)
