"""Which of the notebook's environment variables other hosts get."""

import os
import re

from hvdnb.placement.gpus import MASKS

_NEEDED_TO_START = ("PYTHONPATH", "LD_LIBRARY_PATH")
_TIED_TO_THIS_HOST = re.compile(
    r"_|HOST(NAME)?|HOME|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|MAIL|TE?MP(DIR)?|DISPLAY|XAUTHORITY"
    r"|KRB5CCNAME|(SSH|XDG_RUNTIME|XDG_SESSION|DBUS|JPY|JUPYTERHUB|SLURMD?|PBS|LSB)_.*"
)


def needed_to_start() -> list[str]:
    """As arguments of `env`. The others follow on the encrypted line."""
    return [f"{name}={os.environ[name]}" for name in _NEEDED_TO_START if name in os.environ]


def is_tied_to_host(name: str) -> bool:
    return name in MASKS or bool(_TIED_TO_THIS_HOST.fullmatch(name))


def for_other_hosts() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not is_tied_to_host(name)}
