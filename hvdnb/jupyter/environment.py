"""Notes what `%env` sets, so that the workers get it before their next cell."""

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from hvdnb.launchers.variables import is_tied_to_host

# By name. The clusters of the magics read this.
VARIABLES: dict[str, str] = {}

_READ_AT_START = re.compile(r"(TF|XLA|KERAS|HOROVOD|NCCL|CUDA|OMPI?|KMP|UCX|LD)_.*|PYTHON.*")
_OWN_TO_EACH_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TF_CONFIG")


def install(shell: InteractiveShell, is_running: Callable[[], bool]) -> None:
    for name in ("env", "set_env"):
        original = getattr(shell.magics_manager.registry["OSMagics"], name)
        shell.register_magic_function(_noting(original, is_running), "line", name)


def _noting(magic: Any, is_running: Callable[[], bool]) -> Callable[..., Any]:
    @functools.wraps(magic)
    def env(line: str = "") -> Any:
        result = magic(line)
        name, *value = re.split(r"[=\s]", line.strip(), maxsplit=1)
        if value and name in os.environ:
            _note(name, is_running())
        return result

    return env


def _note(name: str, is_running: bool) -> None:
    if is_tied_to_host(name) or name in _OWN_TO_EACH_RANK:
        remark = f"each worker has its own {name}, so the running ones keep theirs."
    elif _READ_AT_START.fullmatch(name):
        VARIABLES[name] = os.environ[name]
        remark = f"libraries read {name} as they load. To be sure, start with --env {name}."
    else:
        VARIABLES[name] = os.environ[name]
        return
    if is_running:
        print(f"hvdnb: {remark}", file=sys.stderr)
